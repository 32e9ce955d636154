//! The reader's SQL sessions beside its stream: the catalog, barriers and the slot's status.
//!
//! A barrier is a commit of our own, begun after the request and seen through our own slot.
//! Whatever was visible before the request has its commit record earlier in the WAL, flushed or
//! not. No sampled LSN would do: the flush position can be behind a visible commit, and the insert
//! position may not be decoded for a long time.
//!
//! A barrier also vouches for the catalog, and reading that is most of its cost. It need not be read
//! again if the barrier's transaction id is the very next after those that the last reading covered:
//! every change to a catalog takes an id, so there has been none, finished or not.

mod acknowledge;
mod conditions;
mod monitor;

use std::sync::Arc;

use tokio::sync::Mutex;
use tokio_postgres::{Client, Statement};
use watchd_proto::Lsn;
use watchd_source::{Catalog, Positions, Result, Session, SourceError, SourceStatus, async_trait};

use self::monitor::CatalogMonitor;
use crate::settings::PostgresSource;
use crate::slot;
use crate::stream::{BARRIER_PREFIX, StreamShare};
use crate::wire::{PostgresError, WalSender};

const EMIT: &str = "SELECT pg_current_xact_id()::text::int8,
                           pg_logical_emit_message(true, $1::text, $2::text)::text";
/// After this many barriers in a row that had to read the catalog, the next reads it while it commits.
const BUSY_BARRIERS: u32 = 2;

pub struct PostgresSession {
    publication: String,
    slot: String,
    sql: Client,
    catalog: Mutex<CatalogMonitor>,
    /// Barriers have a connection of their own, so that one can overlap a reading of the catalog.
    barrier_sql: Client,
    emit: Statement,
    sender: Mutex<WalSender>,
    positions: parking_lot::Mutex<Positions>,
    share: Arc<StreamShare>,
}

impl PostgresSession {
    pub async fn open(
        source: PostgresSource,
        sql: Client,
        slot: String,
        sender: WalSender,
        floor: Lsn,
        share: Arc<StreamShare>,
    ) -> std::result::Result<Self, PostgresError> {
        let open_for_barriers = async {
            let sql = source.connection.sql().await?;
            // Flushed at once, so that it is streamed at once, and not waiting for a standby.
            sql.batch_execute("SET synchronous_commit = local").await?;
            let emit = sql.prepare(EMIT).await?;
            Ok((sql, emit))
        };
        let (catalog, (barrier_sql, emit)) =
            tokio::try_join!(CatalogMonitor::prepare(&sql, &source), open_for_barriers)?;
        Ok(Self {
            publication: source.publication,
            slot,
            sql,
            catalog: Mutex::new(catalog),
            barrier_sql,
            emit,
            sender: Mutex::new(sender),
            positions: parking_lot::Mutex::new(Positions { received: floor, acknowledged: floor }),
            share,
        })
    }

    /// Returns the id of the barrier's transaction.
    async fn commit_barrier(&self, id: u64) -> std::result::Result<i64, PostgresError> {
        let nonce = self.share.await_barrier(id);
        Ok(self.barrier_sql.query_one(&self.emit, &[&BARRIER_PREFIX, &nonce]).await?.get(0))
    }
}

#[async_trait]
impl Session for PostgresSession {
    async fn read_catalog(&self) -> Result<Catalog> {
        Ok(self.catalog.lock().await.read(&self.sql, &self.share.invisible).await?)
    }

    async fn write_barrier(&self, id: u64) -> Result<Option<Catalog>> {
        let monitor = &mut *self.catalog.lock().await;
        let next_xid = monitor.first_unchecked_xid;
        let is_busy = monitor.busy_barriers >= BUSY_BARRIERS;
        let invisible = &self.share.invisible;
        let (xid, catalog) = if is_busy {
            let read = monitor.read(&self.sql, invisible);
            let (xid, catalog) = tokio::try_join!(self.commit_barrier(id), read)?;
            (xid, Some(catalog))
        } else {
            match self.commit_barrier(id).await? {
                xid if xid == next_xid => (xid, None),
                xid => (xid, Some(monitor.read(&self.sql, invisible).await?)),
            }
        };
        monitor.busy_barriers =
            if xid == next_xid { 0 } else { monitor.busy_barriers.saturating_add(1) };
        monitor.first_unchecked_xid += i64::from(monitor.first_unchecked_xid == xid);
        Ok(catalog)
    }

    async fn status(&self) -> Result<SourceStatus> {
        let (end, retained_bytes) = slot::retention(&self.sql, &self.slot).await?;
        let conditions = conditions::read(&self.sql, &self.publication, &self.slot).await?;
        Ok(SourceStatus { end, retained_bytes, conditions })
    }

    fn acknowledge(&self, positions: Positions) {
        *self.positions.lock() = positions;
    }

    async fn keep_alive(&self) -> SourceError {
        let sender = &mut *self.sender.lock().await;
        let Err(error) = acknowledge::run(sender, &self.positions, &self.share.reply_asked).await;
        error.into()
    }
}
