//! What the reader asks of the server beside its stream.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bytes::Bytes;
use tokio::sync::Mutex;
use watchd_proto::Lsn;
use watchd_source::{
    BarrierKind, Catalog, Positions, Scope, SourceError, SourceStatus, async_trait,
};

use crate::catalog::CatalogReader;
use crate::gtid::GtidSet;
use crate::requirements;
use crate::resume::{self, Token};
use crate::server::{Server, Sql, failure};
use crate::stream::Shared;

/// How often every table is read again, for DDL that was kept out of the binlog.
const CHECK_INTERVAL: Duration = Duration::from_secs(30);

pub struct Session {
    pub server: Server,
    /// As in [`Token`].
    pub joined: GtidSet,
    pub shared: Arc<Shared>,
    pub checker: Mutex<Checker>,
    /// For the status, which must not wait for a check.
    pub monitor: Mutex<Sql>,
}

pub struct Checker {
    pub sql: Sql,
    pub catalog: CatalogReader,
    pub checked_at: Instant,
}

impl Session {
    async fn check(&self, barrier: Option<u64>, scope: Scope) -> Result<Catalog> {
        let Checker { sql, catalog, checked_at } = &mut *self.checker.lock().await;
        let end = match barrier {
            Some(id) => Some((id, sql.log_end().await?.at)),
            None => None,
        };
        // After the sample, so that the server was the primary when that was taken.
        let (is_read_only, purged): (bool, String) =
            sql.one("SELECT @@read_only, @@gtid_purged").await?;
        ensure!(!is_read_only || barrier.is_none(), "{}", self.server.read_only());
        let (point, has_met_ddl, is_check_due) = {
            let mut state = self.shared.state.lock();
            let is_due = std::mem::take(&mut state.is_check_due);
            (state.point.clone(), std::mem::take(&mut state.has_met_ddl), is_due)
        };
        // As after an import that sets it. Snapshots count those, and the stream does not.
        let unread = purged.parse::<GtidSet>()?.without(&point.executed);
        ensure!(
            unread.is_empty(),
            "gtid_purged has gained transactions that were not streamed: {unread}"
        );
        if is_check_due || scope == Scope::All && checked_at.elapsed() >= CHECK_INTERVAL {
            catalog.check_all(&point).await?;
            *checked_at = Instant::now();
        }
        if has_met_ddl && catalog.point.position() <= point.position() {
            catalog.run_ahead(&point, false).await?;
        }
        let covered = catalog.point.position();
        let mut state = self.shared.state.lock();
        state.covered = covered;
        state.interest = catalog.interest.clone();
        if end.is_some() {
            state.barrier = end;
            self.shared.changed.notify_one();
        }
        Ok(Catalog {
            tables: catalog.listing.clone(),
            changing: Default::default(),
            covers: covered.max(point.position()),
            ddl_through: covered.max(point.position()),
        })
    }

    async fn measure(&self) -> Result<SourceStatus> {
        let mut sql = self.monitor.lock().await;
        let variables = sql.variables().await?;
        ensure!(variables.get("read_only") == "OFF", "{}", self.server.read_only());
        requirements::check(requirements::unmet(&variables))?;
        let mut status = SourceStatus {
            end: Lsn(sql.gtids("gtid_executed").await?.len()),
            ..Default::default()
        };
        status.conditions.expiry =
            resume::expiry(&variables, self.shared.state.lock().marks.needed_since());
        Ok(status)
    }
}

#[async_trait]
impl watchd_source::Session for Session {
    async fn read_catalog(&self, scope: Scope) -> watchd_source::Result<Catalog> {
        self.check(None, scope).await.map_err(failure)
    }

    /// Every kind is a sample, so the user needs no right to write.
    async fn write_barrier(
        &self,
        id: u64,
        _: BarrierKind,
        scope: Scope,
    ) -> watchd_source::Result<Catalog> {
        self.check(Some(id), scope).await.map_err(failure)
    }

    async fn status(&self) -> watchd_source::Result<SourceStatus> {
        self.measure().await.map_err(failure)
    }

    fn acknowledge(&self, positions: Positions) {
        self.shared.state.lock().marks.acknowledge(positions.acknowledged);
    }

    fn resume_token(&self) -> Bytes {
        let point = self.shared.state.lock().marks.resume().clone();
        Token {
            server: self.server.uuid(),
            joined: self.joined.clone(),
            executed: point.executed,
            last: point.last,
        }
        .encode()
    }

    /// The server sends heartbeats, and expects none.
    async fn keep_alive(&self) -> SourceError {
        std::future::pending().await
    }
}
