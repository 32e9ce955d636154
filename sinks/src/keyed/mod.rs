//! `watchd sync` into a store that has values under keys, and no tables.

mod spill;
pub mod verify;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use async_trait::async_trait;
use watchd_sdk::sink::{Claim, Ledger, LedgerEntry, Sink, SinkError};
use watchd_sdk::{Cursor, Epoch, Row, Signal, Table, TableName, Version};

pub use self::spill::Spill;
use self::verify::StoredCopy;
use crate::stop;

pub struct Settings {
    pub name: String,
    /// With their columns as they were at the start.
    pub tables: Vec<Table>,
    /// The name of the source's database.
    pub database: String,
    /// Take over keys that this sync did not write.
    pub overwrite: bool,
    /// Cleared once the rebuild has committed.
    pub rebuild: AtomicBool,
}

impl Settings {
    pub(crate) fn is_rebuilding(&self) -> bool {
        self.rebuild.load(Ordering::SeqCst)
    }

    /// The cursor from which `forgotten` tables start with a snapshot, and the others go on.
    pub(crate) fn narrow(
        &self,
        cursor: Option<&Cursor>,
        forgotten: &BTreeSet<usize>,
    ) -> Option<Cursor> {
        let cursor = cursor?;
        let is_kept = |table: &&Table| {
            !forgotten.contains(&table.index()) && cursor.span_of(table.name()).is_some()
        };
        let kept = Vec::from_iter(self.tables.iter().filter(is_kept).map(|it| it.name().clone()));
        cursor.of_whole(&kept).filter(|_| !kept.is_empty())
    }

    /// Whether there is a cursor, and it covers every table.
    pub(crate) fn is_whole(&self, cursor: Option<&Cursor>) -> bool {
        cursor.is_some_and(|cursor| cursor.of_whole(&self.names()).is_some())
    }

    /// For a sync whose flags are not those that wrote the copy.
    pub(crate) fn other_flags(&self, flags: &str) -> SinkError {
        stop(format!(
            "sync {} has run with another {flags}: pass --rebuild once to change that, or another \
             --name to keep both copies",
            self.name
        ))
    }

    pub(crate) fn names(&self) -> Vec<TableName> {
        self.tables.iter().map(|table| table.name().clone()).collect()
    }
}

pub type NewWriter = Box<dyn Fn() -> Box<dyn Writer> + Send + Sync>;

#[async_trait]
pub trait Store: Send + Sync {
    /// Whether its writers take alters and repairs, or only resyncs.
    fn takes_patches(&self) -> bool;

    /// Fails if its flags do not fit the tables.
    fn prepare(&self, settings: Arc<Settings>) -> Result<NewWriter, SinkError>;

    /// What each sync keeps there.
    async fn copies(&self) -> Result<Vec<Box<dyn StoredCopy>>, SinkError>;
}

/// A [`Sink`] that can be boxed. Its claims are of all keys, and its events have the old row.
#[async_trait]
pub trait Writer: Send {
    async fn ledger(&mut self) -> Result<Ledger, SinkError>;
    async fn claim(&mut self, claim: &Claim) -> Result<Ledger, SinkError>;
    async fn write(&mut self, signals: &[Signal]) -> Result<(), SinkError>;
    async fn commit(&mut self, cursor: &Cursor) -> Result<(), SinkError>;
    async fn check(&mut self) -> Result<(), SinkError>;
}

pub struct KeyedSink {
    pub settings: Arc<Settings>,
    pub writer: Box<dyn Writer>,
}

impl Sink for KeyedSink {
    async fn ledger(&mut self) -> Result<Ledger, SinkError> {
        let is_rebuilding = self.settings.is_rebuilding();
        let mut ledger = self.writer.ledger().await?;
        if is_rebuilding {
            ledger.forget();
        }
        Ok(ledger)
    }

    async fn claim(&mut self, claim: &Claim) -> Result<Ledger, SinkError> {
        self.writer.claim(claim).await
    }

    async fn write(&mut self, signals: &[Signal]) -> Result<(), SinkError> {
        self.writer.write(signals).await
    }

    async fn commit(&mut self, _: &Claim, cursor: &Cursor) -> Result<(), SinkError> {
        self.writer.commit(cursor).await?;
        self.settings.rebuild.store(false, Ordering::SeqCst);
        Ok(())
    }

    async fn check(&mut self) -> Result<(), SinkError> {
        self.writer.check().await
    }
}

/// A ledger with one fence and one cursor for all keys.
pub(crate) fn whole_ledger(epoch: Epoch, cursor: Option<Cursor>) -> Result<Ledger, SinkError> {
    Ledger::new(vec![LedgerEntry { epoch, cursor, ..LedgerEntry::default() }])
}

/// `version` is that of the row's event, if it has one.
pub(crate) fn rejected(
    table: &TableName,
    key: &str,
    version: Option<Version>,
    why: &str,
) -> SinkError {
    let why = format!("the row of {table} with key {key} was rejected: {why}");
    match version {
        Some(version) => SinkError::Rejected { version, why },
        None => stop(why),
    }
}

pub(crate) fn key_of(row: &Row) -> String {
    format!("{:?}", row.key())
}

pub(crate) fn old_row(event: &watchd_sdk::Event) -> Result<&Row, SinkError> {
    event.old.as_ref().ok_or_else(|| stop("a change came without its old row: upgrade the nodes"))
}
