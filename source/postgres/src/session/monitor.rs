//! Keeps the catalog up to date for one stream, and reads it only when something has happened.

use std::sync::Arc;
use std::time::Duration;

use futures::future::OptionFuture;
use tokio_postgres::Client;
use watchd_proto::{Lsn, micros_of};
use watchd_source::{Catalog, Listing, Scope, TableDescription};

use crate::catalog::{
    CatalogReader, DeletedRows, Description, Fingerprint, PartitionKeys, Published,
    PublishedTables, Tripwire,
};
use crate::invisible_xids::InvisibleXids;
use crate::settings::PostgresSource;
use crate::slot;
use crate::stream::{BARRIER_PREFIX, Sample};
use crate::wire::PostgresError;

const READ_TIMEOUT: Duration = Duration::from_secs(30);
const EMIT: &str = "SELECT (pg_logical_emit_message(true, $1::text, '') - '0/0')::int8";
const INSERTED: &str = "SELECT (pg_current_wal_insert_lsn() - '0/0')::int8";

pub struct CatalogMonitor {
    publication: String,
    /// Of the server that is streamed.
    run: u64,
    reader: CatalogReader,
    tripwire: Tripwire,
    /// `None` before the first reading.
    last: Option<Reading>,
}

struct Reading {
    published: Arc<PublishedTables>,
    /// The same tables, as the contract lists them.
    listing: Arc<Listing>,
    had_traces: bool,
    ddl_through: Lsn,
}

impl CatalogMonitor {
    pub async fn prepare(
        sql: &Client,
        source: &PostgresSource,
        run: u64,
    ) -> Result<Self, PostgresError> {
        let reader = CatalogReader::prepare(sql, source).await?;
        let tripwire = Tripwire::prepare(sql, &reader).await?;
        Ok(Self { publication: source.publication.clone(), run, reader, tripwire, last: None })
    }

    /// It also brings `invisible` up to date.
    pub async fn read(
        &mut self,
        sql: &Client,
        scope: Scope,
        invisible: &InvisibleXids,
    ) -> Result<(Catalog, Sample), PostgresError> {
        let late = |_| {
            let why = format!("reading the catalog took more than {READ_TIMEOUT:?}");
            Err(PostgresError::transient(why))
        };
        let read = self.bring_up_to_date(sql, scope, invisible);
        tokio::time::timeout(READ_TIMEOUT, read).await.unwrap_or_else(late)
    }

    async fn bring_up_to_date(
        &mut self,
        sql: &Client,
        scope: Scope,
        invisible: &InvisibleXids,
    ) -> Result<(Catalog, Sample), PostgresError> {
        let Self { publication, run, reader, tripwire, last } = self;
        let membership = (scope == Scope::All).then(|| tripwire.read_membership(sql, publication));
        let membership = async { OptionFuture::from(membership).await.transpose() };
        let (look, membership) =
            tokio::try_join!(biased; tripwire.look(sql, publication), membership)?;
        if micros_of(look.server_started).cast_unsigned() != *run {
            return Err(slot::on_another_server());
        }
        invisible.refresh(look.snapshot.clone());
        // A table's ancestor that joins the publication fires the tripwire, and changes no row of the table's.
        let membership = match membership {
            None if look.has_fired => Some(tripwire.read_membership(sql, publication).await?),
            read => read,
        };
        let has_changed =
            membership.is_some_and(|marks| tripwire.note_membership(marks)) || look.has_changed;

        let published = match last.as_ref().filter(|_| !has_changed).map(|last| &last.published) {
            Some(known) if !look.has_fired || !tripwire.finds_ddl(sql, known).await? => {
                known.clone()
            }
            _ => {
                // So that what this reading shows is no reason for another.
                let marks = tripwire.read_membership(sql, publication).await?;
                tripwire.note_membership(marks);
                let published = reader.read(sql, None).await?;
                tripwire.arm(sql, reader, &published).await?;
                published
            }
        };
        if last.is_none() {
            invisible.note_writers(sql, &published).await?;
        }
        let reading = match last.take().filter(|last| Arc::ptr_eq(&last.published, &published)) {
            Some(same) if !look.has_fired && !has_changed => same,
            same => describe(sql, published, same).await?,
        };
        let Reading { published, listing, ddl_through, .. } = last.insert(reading);
        let catalog = Catalog {
            tables: listing.clone(),
            changing: tripwire.changing(sql, &look, published).await?,
            covers: look.covers,
            ddl_through: *ddl_through,
        };
        Ok((catalog, Sample { end: look.covers, is_flushed: look.is_flushed }))
    }
}

/// `same` is an earlier reading of these very tables, which stands unless there are traces.
async fn describe(
    sql: &Client,
    published: Arc<PublishedTables>,
    same: Option<Reading>,
) -> Result<Reading, PostgresError> {
    let deleted = DeletedRows::read(sql, &published).await?;
    if let Some(same) = same.filter(|same| !same.had_traces && deleted.is_empty()) {
        return Ok(same);
    }
    let partition_keys = PartitionKeys::read(sql, &published).await?;
    let ddl_through = end_of_log(sql).await?;
    let describe = |table: &Published| {
        let mut fingerprint = table.fingerprint.clone()?;
        let unlistings = deleted.unlistings(table);
        if unlistings.is_some() {
            fingerprint = Arc::new(Fingerprint { unlistings, ..Fingerprint::clone(&fingerprint) });
        }
        let mut description = Description::new(fingerprint, ddl_through);
        description.movable = partition_keys.movable(&description.fingerprint);
        description.storage = table.storage.clone();
        description.traces = deleted.traces(table);
        Ok(Arc::new(description) as Arc<dyn TableDescription>)
    };
    let listing = published.tables.iter().map(|(name, table)| (name.clone(), describe(table)));
    let listing = Arc::new(listing.collect());
    Ok(Reading { published, listing, had_traces: !deleted.is_empty(), ddl_through })
}

/// A position above every commit that is visible. It writes a commit there, since the stream can
/// take many seconds to reach WAL that nothing flushes. That also gives each new stream a commit
/// by which to recognise a restore.
async fn end_of_log(sql: &Client) -> Result<Lsn, PostgresError> {
    let row = match sql.query_one(EMIT, &[&BARRIER_PREFIX]).await {
        Ok(row) => row,
        // A role that may not write barriers still gets changes.
        Err(_) => sql.query_one(INSERTED, &[]).await?,
    };
    Ok(Lsn(row.get::<_, i64>(0).cast_unsigned()))
}
