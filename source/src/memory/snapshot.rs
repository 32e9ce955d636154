//! A copy of the whole database is its snapshot.

use std::sync::Arc;

use async_trait::async_trait;
use watchd_proto::{Batch, BatchBuilder, Header, KeyRange, Lsn, TableName, pb};

use super::database::Database;
use super::table::{Definition, push_row};
use crate::catalog::{TableChange, TableDescription};
use crate::error::{Result, SourceError};
use crate::snapshot::{Rows, Snapshot};

impl Database {
    fn copy_of(&self, name: &TableName, known: &dyn TableDescription) -> Result<MemoryRows> {
        let definition = self.definitions(self.end()).remove(name);
        let definition = definition
            .filter(|now| !matches!(known.classify(now), TableChange::Breaking(_)))
            .ok_or_else(|| SourceError::unavailable(format!("{name} has changed")))?;
        let mut rows = BatchBuilder::default();
        for (id, value) in self.rows(name, self.end()).unwrap_or_default() {
            push_row(&mut rows, Header::default(), id, value);
        }
        Ok(MemoryRows { definition, rows: rows.finish() })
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
        let MemoryRows { definition, rows } = self.copy_of(name, known)?;
        visit(rows);
        Ok(Arc::new(definition))
    }
}

struct MemoryRows {
    definition: Definition,
    rows: Batch,
}

#[async_trait]
impl Rows for MemoryRows {
    fn schema(&self) -> pb::Schema {
        self.definition.schema()
    }

    fn estimate(&self) -> u64 {
        0
    }

    async fn next(&mut self) -> Result<Option<Batch>> {
        Ok(Some(std::mem::take(&mut self.rows)).filter(|rows| !rows.is_empty()))
    }
}
