//! Reads the catalog again and again for one stream.

use std::sync::Arc;
use std::time::Duration;

use tokio_postgres::Client;
use watchd_source::{Catalog, Listing, TableDescription};

use crate::catalog::{CatalogReader, Description, PartitionKeys, Published, PublishedTables};
use crate::invisible_xids::InvisibleXids;
use crate::settings::PostgresSource;
use crate::wire::PostgresError;

const READ_TIMEOUT: Duration = Duration::from_secs(30);

pub struct CatalogMonitor {
    reader: CatalogReader,
    /// The tables as they were last read, and as the contract lists them.
    last: Option<(Arc<PublishedTables>, Arc<Listing>)>,
    /// Every transaction below it had ended when the catalog was last read, or is a barrier.
    pub first_unchecked_xid: i64,
    /// How many barriers in a row have followed another transaction.
    pub busy_barriers: u32,
}

impl CatalogMonitor {
    pub async fn prepare(sql: &Client, source: &PostgresSource) -> Result<Self, PostgresError> {
        let reader = CatalogReader::prepare(sql, source).await?;
        Ok(Self { reader, last: None, first_unchecked_xid: 0, busy_barriers: 0 })
    }

    /// It also brings `invisible` up to date.
    pub async fn read(
        &mut self,
        sql: &Client,
        invisible: &InvisibleXids,
    ) -> Result<Catalog, PostgresError> {
        let read = async {
            let (published, ()) =
                tokio::try_join!(self.reader.read(sql, None), invisible.refresh(sql))?;
            if self.last.is_none() {
                invisible.note_writers(sql, &published).await?;
            }
            let tables = match &self.last {
                Some((last, tables)) if Arc::ptr_eq(last, &published) => tables.clone(),
                _ => Arc::new(describe(sql, &published).await?),
            };
            self.last = Some((published, tables.clone()));
            self.first_unchecked_xid = self.reader.oldest_open;
            Ok(Catalog { tables, changing: self.reader.changing(sql).await? })
        };
        let late = |_| {
            let why = format!("reading the catalog took more than {READ_TIMEOUT:?}");
            Err(PostgresError::transient(why))
        };
        tokio::time::timeout(READ_TIMEOUT, read).await.unwrap_or_else(late)
    }
}

async fn describe(sql: &Client, published: &PublishedTables) -> Result<Listing, PostgresError> {
    let partition_keys = PartitionKeys::read(sql, published).await?;
    let describe = |table: &Published| {
        let fingerprint = table.fingerprint.clone()?;
        let movable = partition_keys.movable(&fingerprint);
        Ok(Arc::new(Description { fingerprint, movable }) as Arc<dyn TableDescription>)
    };
    Ok(published.iter().map(|(name, table)| (name.clone(), describe(table))).collect())
}
