//! The reader's SQL session beside its stream: the catalog, barriers and the slot's status.
//!
//! Whatever was visible before a barrier was asked for has its commit record before the position at
//! which the log ends afterwards, flushed or not. So a barrier is that position, once the stream has
//! reached it, or else a commit of our own. The flush position would not do: it can be behind a visible
//! commit. The stream reaches only what is flushed, so unless others soon flush the log, we do.

mod acknowledge;
mod conditions;
mod monitor;

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio_postgres::{Client, Statement};
use watchd_proto::pb;
use watchd_source::{
    BarrierKind, Catalog, Positions, Result, Scope, Session, SourceError, SourceStatus, async_trait,
};

use self::monitor::CatalogMonitor;
use crate::failover::{PrimaryState, StandbyWatch};
use crate::settings::PostgresSource;
use crate::slot;
use crate::stream::{BARRIER_PREFIX, Sample, StreamShare};
use crate::wire::PostgresError;

const EMIT: &str = "SELECT pg_logical_emit_message(true, $1::text, $2::text)::text";
/// While commits come this often, a sample waits as long for one of them to flush the log.
const FLUSH_WAIT: Duration = Duration::from_millis(2);
/// A server reports how far it has read only when it has caught up, which under load may be never.
const REPORT_WAIT: Duration = Duration::from_millis(20);

pub struct PostgresSession {
    publication: String,
    slot: String,
    standbys: StandbyWatch,
    sql: Arc<Client>,
    catalog: Mutex<CatalogMonitor>,
    emit: Statement,
    share: Arc<StreamShare>,
}

impl PostgresSession {
    pub async fn open(
        source: PostgresSource,
        standbys: StandbyWatch,
        sql: Arc<Client>,
        slot: String,
        run: u64,
        share: Arc<StreamShare>,
    ) -> std::result::Result<Self, PostgresError> {
        // A barrier is flushed at once, so that it is streamed at once, and waits for no standby.
        sql.batch_execute("SET synchronous_commit = local").await?;
        let emit = sql.prepare(EMIT).await?;
        let catalog = CatalogMonitor::prepare(&sql, &source, run).await?;
        Ok(Self {
            publication: source.publication,
            slot,
            standbys,
            sql,
            catalog: Mutex::new(catalog),
            emit,
            share,
        })
    }

    async fn check(&self, scope: Scope) -> Result<(Catalog, Sample)> {
        Ok(self.catalog.lock().await.read(&self.sql, scope, &self.share.invisible).await?)
    }

    async fn commit(&self, content: &str) -> Result<()> {
        let committed = self.sql.execute(&self.emit, &[&BARRIER_PREFIX, &content]).await;
        Ok(committed.map(drop).map_err(PostgresError::from)?)
    }
}

#[async_trait]
impl Session for PostgresSession {
    async fn read_catalog(&self, scope: Scope) -> Result<Catalog> {
        Ok(self.check(scope).await?.0)
    }

    async fn write_barrier(&self, id: u64, kind: BarrierKind, scope: Scope) -> Result<Catalog> {
        if kind == BarrierKind::Sample {
            let (catalog, sample) = self.check(scope).await?;
            self.share.await_sample(id, sample);
            return Ok(catalog);
        }
        let nonce = self.share.await_commit(id);
        // In one round trip, and in this order, so that the catalog covers the barrier.
        let (_, catalog) = tokio::try_join!(biased; self.commit(&nonce), self.read_catalog(scope))?;
        Ok(catalog)
    }

    async fn flush_barrier(&self, id: u64) -> Result<()> {
        let Some(sample) = self.share.sample(id) else { return Ok(()) };
        let is_busy = self.share.last_commit_at.lock().is_some_and(|at| at.elapsed() < FLUSH_WAIT);
        if sample.is_flushed || is_busy {
            tokio::time::sleep(if sample.is_flushed { REPORT_WAIT } else { FLUSH_WAIT }).await;
        }
        match self.share.sample(id) {
            Some(_) => self.commit("").await,
            None => Ok(()),
        }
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
        *self.share.positions.lock() = positions;
    }

    async fn confirm_primary(&self) {
        self.standbys.confirm_primary().await;
    }

    async fn keep_alive(&self) -> SourceError {
        tokio::select! {
            Err(error) = acknowledge::run(&self.share) => error.into(),
            promoted = self.standbys.run() => promoted,
        }
    }
}
