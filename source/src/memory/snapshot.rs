//! A copy of the whole database is its snapshot.

use std::sync::Arc;

use async_trait::async_trait;
use watchd_proto::{Batch, BatchBuilder, Header, KeyRange, Lsn, TableName};

use super::database::Database;
use super::table::push_row;
use crate::catalog::{TableChange, TableDescription};
use crate::error::{Result, SourceError};
use crate::snapshot::{Rows, Snapshot};

impl Database {
    fn copy_of(&self, name: &TableName, known: &dyn TableDescription) -> Result<MemoryRows> {
        let definition = self.definitions(self.end()).remove(name);
        definition
            .filter(|now| !matches!(known.classify(now), TableChange::Breaking(_)))
            .ok_or_else(|| SourceError::unavailable(format!("{name} has changed")))?;
        let mut rows = BatchBuilder::default();
        for (id, value) in self.rows(name, self.end()).unwrap_or_default() {
            push_row(&mut rows, Header::default(), id, value);
        }
        Ok(MemoryRows(rows.finish()))
    }
}

#[async_trait]
impl Snapshot for Database {
    fn run(&self) -> u64 {
        Database::run(self)
    }

    fn position(&self) -> Lsn {
        self.end()
    }

    async fn copy(
        &self,
        name: &TableName,
        known: &dyn TableDescription,
        _: &[KeyRange],
    ) -> Result<Box<dyn Rows>> {
        Ok(Box::new(self.copy_of(name, known)?))
    }

    async fn scan(
        &self,
        name: &TableName,
        known: &dyn TableDescription,
        visit: &mut (dyn FnMut(Batch) + Send),
    ) -> Result<Arc<dyn TableDescription>> {
        visit(self.copy_of(name, known)?.0);
        Ok(Arc::new(self.definitions(self.end())[name]))
    }
}

struct MemoryRows(Batch);

#[async_trait]
impl Rows for MemoryRows {
    fn estimate(&self) -> u64 {
        0
    }

    async fn next(&mut self) -> Result<Option<Batch>> {
        Ok(Some(std::mem::take(&mut self.0)).filter(|rows| !rows.is_empty()))
    }
}
