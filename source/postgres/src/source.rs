//! The contract's calls on a source as a whole.

use std::sync::Arc;

use tokio_postgres::Client;
use watchd_proto::{Key, Lsn, TableName, pb};
use watchd_source::{
    Backlog, Claim, Connection, Continuity, DecodeFingerprint, Notice, Result, Snapshot, Source,
    SourceError, TableDescription, async_trait,
};

use crate::attach::{self, PostgresConnection};
use crate::catalog::Description;
use crate::doctor::{Occasion, Severity};
use crate::settings::PostgresSource;
use crate::snapshot::ExportedSnapshot;
use crate::wire::PostgresError;
use crate::{cuts, slot};

#[async_trait]
impl Source for PostgresSource {
    async fn connect(&self, claim: Claim) -> Result<(Continuity, Box<dyn Connection>)> {
        let (continuity, connection) = PostgresConnection::open(self, claim).await?;
        Ok((continuity, Box::new(connection)))
    }

    async fn detach(&self, claim: Claim) -> Result<()> {
        let (primary, sql) = self.primary_for(&claim).await?;
        let Some(name) = self.our_slot(&sql, &claim).await? else {
            let name = self.survey(&sql).await?.slot?;
            let has_none = claim.slot.as_deref() == Some("");
            if has_none || claim.known.is_none() && slot::find(&sql, &name).await?.is_none() {
                return Ok(());
            }
            return Err(SourceError::unavailable(format!(
                "this cluster has not read this database through slot {name}, so it drops nothing here. \
                 If its slot is left anywhere, run there: SELECT pg_drop_replication_slot('{}')",
                claim.slot.as_ref().unwrap_or(&name)
            )));
        };
        attach::free_slot(&sql, &name, &claim).await?;
        claim.require_lease("drop the slot")?;
        slot::remove(&sql, &name).await?;
        tracing::info!("dropped replication slot {name}");
        Ok(self.remove_copies(&primary, &name).await?)
    }

    async fn backlog(&self, claim: Claim) -> Result<Option<Backlog>> {
        let (primary, sql) = self.primary_for(&claim).await?;
        let Some(name) = self.our_slot(&sql, &claim).await? else { return Ok(None) };
        let (end, retained_bytes) = slot::retention(&sql, &name).await?;
        let over_budget_at = match slot::find(&sql, &name).await?.filter(|slot| !slot.unusable) {
            Some(slot) => (slot.holder.is_none() && retained_bytes > self.wal_budget_bytes)
                .then_some(slot.confirmed),
            // Its copies outlive it, and nothing moves them.
            None => self
                .oldest_copy(&primary, &name)
                .await?
                .filter(|at| self.lag(*at, end) > self.wal_budget_bytes),
        };
        Ok(Some(Backlog { end, retained_bytes, over_budget_at }))
    }

    /// The slot is dropped, not advanced: an advance could discard the evidence of a fork.
    async fn discard_backlog(&self, claim: Claim) -> Result<()> {
        let (primary, sql) = self.primary_for(&claim).await?;
        let Some(name) = self.our_slot(&sql, &claim).await? else { return Ok(()) };
        let (_, bytes) = slot::retention(&sql, &name).await?;
        if slot::find(&sql, &name).await?.is_none_or(|slot| slot.holder.is_none()) {
            claim.require_lease("drop the slot")?;
            tracing::error!(
                "the WAL budget is spent and the reader cannot go on: dropping replication slot {name}, \
                 which holds {bytes} bytes, and its copies. The history is lost"
            );
            slot::remove(&sql, &name).await?;
            self.remove_copies(&primary, &name).await?;
        }
        Ok(())
    }

    async fn snapshot(
        &self,
        expected: &pb::SourceIdentity,
        waiting: Notice<'_>,
    ) -> Result<Box<dyn Snapshot>> {
        Ok(Box::new(ExportedSnapshot::open(self, expected, waiting).await?))
    }

    async fn cuts(
        &self,
        tables: &[(TableName, Arc<dyn TableDescription>)],
        spreads_small: bool,
    ) -> Result<Vec<Vec<Key>>> {
        Ok(cuts::sample_each(self, tables, spreads_small).await?)
    }

    async fn warnings(&self) -> Vec<String> {
        let findings = self.diagnose(Occasion::Start).await.findings.into_iter();
        findings.filter(|it| it.severity != Severity::Hint).map(|it| it.to_string()).collect()
    }

    fn fingerprint_decoder(&self) -> DecodeFingerprint {
        Description::decode
    }

    fn budget_bytes(&self) -> u64 {
        self.wal_budget_bytes
    }

    /// In bytes of WAL.
    fn lag(&self, position: Lsn, end: Lsn) -> u64 {
        end.0.saturating_sub(position.0)
    }
}

impl PostgresSource {
    pub(super) async fn primary_for(&self, claim: &Claim) -> Result<(Self, Client)> {
        let primary = self.on_primary(claim.known.as_ref(), &claim.old_primaries).await?;
        let sql = primary.connection.sql().await?;
        claim.reader.note_answer();
        Ok((primary, sql))
    }

    /// The slot's name, if the cluster made that slot in this database. Any other is another cluster's.
    async fn our_slot(
        &self,
        sql: &Client,
        claim: &Claim,
    ) -> std::result::Result<Option<String>, PostgresError> {
        let query = "SELECT system_identifier, oid FROM pg_control_system(), pg_database
                     WHERE datname = current_database()";
        let server = sql.query_one(query, &[]).await?;
        let system_id = (server.get::<_, i64>(0) as u64).to_string();
        let is_known = |known: &pb::SourceIdentity| {
            known.system_id == system_id && known.database_oid == server.get::<_, u32>(1)
        };
        if !claim.known.as_ref().is_some_and(is_known) {
            return Ok(None);
        }
        Ok(Some(self.survey(sql).await?.slot?).filter(|name| claim.owns_slot(name)))
    }
}
