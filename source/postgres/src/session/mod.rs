//! The reader's SQL session beside its stream: the catalog, barriers and the slot's status.
//!
//! A barrier is a commit of our own, begun after the request and seen through our own slot.
//! Whatever was visible before the request has its commit record earlier in the WAL, flushed or
//! not. No sampled LSN would do: the flush position can be behind a visible commit, and the insert
//! position may not be decoded for a long time.

mod acknowledge;
mod conditions;
mod monitor;

use std::sync::Arc;

use tokio::sync::Mutex;
use tokio_postgres::{Client, Statement};
use watchd_proto::{Lsn, pb};
use watchd_source::{
    Catalog, Positions, Result, Scope, Session, SourceError, SourceStatus, async_trait,
};

use self::monitor::CatalogMonitor;
use crate::failover::{PrimaryState, StandbyWatch};
use crate::settings::PostgresSource;
use crate::slot;
use crate::stream::{BARRIER_PREFIX, StreamShare};
use crate::wire::{PostgresError, WalSender};

const EMIT: &str = "SELECT pg_logical_emit_message(true, $1::text, $2::text)::text";

pub struct PostgresSession {
    publication: String,
    slot: String,
    standbys: StandbyWatch,
    sql: Arc<Client>,
    catalog: Mutex<CatalogMonitor>,
    emit: Statement,
    sender: Mutex<WalSender>,
    positions: parking_lot::Mutex<Positions>,
    share: Arc<StreamShare>,
}

impl PostgresSession {
    pub async fn open(
        source: PostgresSource,
        standbys: StandbyWatch,
        sql: Arc<Client>,
        slot: String,
        sender: WalSender,
        floor: Lsn,
        share: Arc<StreamShare>,
    ) -> std::result::Result<Self, PostgresError> {
        // A barrier is flushed at once, so that it is streamed at once, and waits for no standby.
        sql.batch_execute("SET synchronous_commit = local").await?;
        let emit = sql.prepare(EMIT).await?;
        let catalog = CatalogMonitor::prepare(&sql, &source).await?;
        Ok(Self {
            publication: source.publication,
            slot,
            standbys,
            sql,
            catalog: Mutex::new(catalog),
            emit,
            sender: Mutex::new(sender),
            positions: parking_lot::Mutex::new(Positions { received: floor, acknowledged: floor }),
            share,
        })
    }
}

#[async_trait]
impl Session for PostgresSession {
    async fn read_catalog(&self, scope: Scope) -> Result<Catalog> {
        Ok(self.catalog.lock().await.read(&self.sql, scope, &self.share.invisible).await?)
    }

    async fn write_barrier(&self, id: u64) -> Result<Catalog> {
        let nonce = self.share.await_barrier(id);
        let commit = async {
            let committed = self.sql.execute(&self.emit, &[&BARRIER_PREFIX, &nonce]).await;
            Ok(committed.map_err(PostgresError::from)?)
        };
        // In one round trip, and in this order, so that the catalog covers the barrier.
        let (_, catalog) = tokio::try_join!(biased; commit, self.read_catalog(Scope::All))?;
        Ok(catalog)
    }

    async fn status(&self) -> Result<SourceStatus> {
        let (end, retained_bytes) = slot::retention(&self.sql, &self.slot).await?;
        let primary = PrimaryState::read(&self.sql, &self.slot).await?;
        let conditions = pb::SourceConditions {
            awaited_standby: primary.awaited_standby(&self.sql).await?,
            failover: self.standbys.note_primary(primary),
            ..conditions::read(&self.sql, &self.publication, &self.slot).await?
        };
        Ok(SourceStatus { end, retained_bytes, conditions })
    }

    fn acknowledge(&self, positions: Positions) {
        *self.positions.lock() = positions;
    }

    async fn confirm_primary(&self) {
        self.standbys.confirm_primary().await;
    }

    async fn keep_alive(&self) -> SourceError {
        let sender = &mut *self.sender.lock().await;
        tokio::select! {
            Err(error) = acknowledge::run(sender, &self.positions, &self.share.reply_asked) => error.into(),
            promoted = self.standbys.run() => promoted,
        }
    }
}
