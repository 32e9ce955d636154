//! Copying a table as it was at an exact version.
//!
//! A new slot exports a snapshot that holds exactly the commits up to its consistent point S, and
//! the feed carries exactly those after any point. So rows from this snapshot, followed by the
//! feed's events after S, miss nothing and repeat nothing, provided that the feed was joined first.
//!
//! DDL is not MVCC-safe, though. After TRUNCATE or a rewrite the snapshot would see an empty table,
//! and after ATTACH a partition that it did not have. We lock the table, and then check that its files
//! and its definition are still those of the snapshot.

mod commits;
mod copy;
mod definitions;
mod export;
mod sessions;

use std::sync::Arc;

use watchd_proto::{Batch, KeyRange, Lsn, TableName, pb};
use watchd_source::{Rows, Snapshot, SourceError, TableDescription, async_trait};

pub(crate) use self::copy::FILTER;
use self::copy::TableCopy;
use self::export::Export;
use self::sessions::Sessions;
use crate::catalog::{Description, Fingerprint, fingerprint_of};
use crate::settings::PostgresSource;
use crate::wire::PostgresError;

pub struct ExportedSnapshot {
    export: Export,
    sessions: Arc<Sessions>,
}

impl ExportedSnapshot {
    /// `waiting` is told what keeps the snapshot from being taken.
    pub async fn open(
        source: &PostgresSource,
        expected: &pb::SourceIdentity,
        waiting: impl Fn(String) + Sync,
    ) -> Result<Self, PostgresError> {
        let source = source.on_primary(Some(expected), &[]).await?;
        let export = Export::take(&source, expected, waiting).await?;
        Ok(Self { export, sessions: Sessions::new(source) })
    }

    async fn start_copy(
        &self,
        name: &TableName,
        known: &Fingerprint,
        ranges: &[KeyRange],
    ) -> Result<TableCopy, SourceError> {
        TableCopy::start(self.sessions.begin(&self.export.id).await?, name, known, ranges).await
    }
}

#[async_trait]
impl Snapshot for ExportedSnapshot {
    fn position(&self) -> Lsn {
        self.export.lsn
    }

    fn run(&self) -> u64 {
        self.export.run
    }

    async fn copy(
        &self,
        name: &TableName,
        known: &dyn TableDescription,
        ranges: &[KeyRange],
    ) -> Result<Box<dyn Rows>, SourceError> {
        Ok(Box::new(self.start_copy(name, fingerprint_of(known), ranges).await?))
    }

    async fn scan(
        &self,
        name: &TableName,
        known: &dyn TableDescription,
        visit: &mut (dyn FnMut(Batch) + Send),
    ) -> Result<Arc<dyn TableDescription>, SourceError> {
        let known = fingerprint_of(known);
        let mut copy = self.start_copy(name, known, &[KeyRange::default()]).await?;
        while let Some(rows) = copy.next().await? {
            visit(rows);
        }
        Ok(Arc::new(Description::of_snapshot(copy.fingerprint(), known, self.export.lsn)))
    }
}

#[cfg(test)]
mod tests;
