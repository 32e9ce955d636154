//! The standbys' copies of the slot.
//!
//! On 16 a copy is ours to make. It follows the primary's slot, so it is at or below every node's
//! frontier, and keeps no more WAL than that one does. On any version, one that cannot follow is dropped.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use tokio::time::sleep;
use tokio_postgres::Client;
use watchd_proto::{Lsn, pb};
use watchd_source::Claim;

use super::standby::{PrimaryState, StandbyState, is_in_recovery};
use super::timeline::identify;
use crate::settings::PostgresSource;
use crate::slot::{self, Slot};
use crate::wire::{ConnectionConfig, PostgresError, quote_literal};

const STEP_INTERVAL: Duration = Duration::from_secs(1);
/// For the standby to have begun waiting.
const CREATION_PAUSE: Duration = Duration::from_millis(200);

pub struct SlotKeeper<'a> {
    /// With only the primary's host.
    pub primary: &'a PostgresSource,
    pub identity: &'a pb::SourceIdentity,
    pub claim: &'a Claim,
}

impl SlotKeeper<'_> {
    /// It has a session of its own, since making or moving a slot can take long.
    pub async fn run(
        &self,
        standby: &ConnectionConfig,
        primary_state: impl Fn() -> Option<Arc<PrimaryState>>,
        report: impl Fn(StandbyState),
    ) -> Result<Infallible, PostgresError> {
        let found = identify(&mut standby.replication().await?, &self.primary.publication).await?;
        if found.system_id != self.identity.system_id {
            return Err(PostgresError::transient("it is a standby of another PostgreSQL cluster"));
        }
        let sql = standby.sql().await?;
        // So that the next reader may end it, if it still has the slot after a promotion.
        let name = quote_literal(&slot::reader_name(self.claim));
        sql.batch_execute(&format!("SET application_name = {name}")).await?;
        _ = sql.batch_execute("SET client_connection_check_interval = 1000").await;
        loop {
            if let Some(primary) = primary_state() {
                let state = StandbyState::read(&sql, &primary.slot_name).await?;
                let step = SlotStep::next(&primary, &state, self.primary.wal_budget_bytes);
                report(state);
                if step == SlotStep::Advance || self.claim.reader.has_lease() {
                    self.take_step(step, &sql, &primary).await?;
                }
            }
            sleep(STEP_INTERVAL).await;
        }
    }

    async fn take_step(
        &self,
        step: SlotStep,
        sql: &Client,
        primary: &PrimaryState,
    ) -> Result<(), PostgresError> {
        let name = &primary.slot_name;
        // After a promotion the slot is the reader's, and its position the evidence.
        let on_standby = |call: &str| format!("SELECT {call} WHERE pg_is_in_recovery()");
        match step {
            SlotStep::Leave => {}
            SlotStep::Drop => {
                tracing::warn!(
                    "dropping a standby's slot {name}, which does not follow the primary's"
                );
                sql.execute(&on_standby("pg_drop_replication_slot($1)"), &[name]).await?;
            }
            SlotStep::Advance => {
                let advance = on_standby("pg_replication_slot_advance($1, $2::text::pg_lsn)");
                sql.execute(
                    &advance,
                    &[name, &primary.confirmed().unwrap_or_default().to_string()],
                )
                .await?;
            }
            SlotStep::Create => {
                let create = on_standby("pg_create_logical_replication_slot($1, 'pgoutput')");
                tokio::select! {
                    created = async { sql.execute(&create, &[name]).await } => { created?; }
                    Err(error) = self.log_running_transactions() => return Err(error),
                }
            }
        }
        Ok(())
    }

    /// A new slot on a standby waits for such a record. Without the right to ask for one, any commit
    /// has the primary's background writer log one within 15 s.
    async fn log_running_transactions(&self) -> Result<Infallible, PostgresError> {
        let sql = self.primary.connection.sql().await?;
        sql.batch_execute("SET synchronous_commit = local").await?;
        loop {
            sleep(CREATION_PAUSE).await;
            _ = sql.batch_execute("SELECT pg_log_standby_snapshot()").await;
            sql.batch_execute("SELECT pg_logical_emit_message(true, 'watchd', '')").await?;
            sleep(STEP_INTERVAL).await;
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum SlotStep {
    Leave,
    Create,
    Advance,
    Drop,
}

impl SlotStep {
    fn next(primary: &PrimaryState, standby: &StandbyState, budget_bytes: u64) -> Self {
        let is_ours_to_keep = primary.major == 16;
        let Some(confirmed) = primary.confirmed() else { return Self::Leave };
        let Some(copy) = &standby.slot else {
            let can_last = standby.is_logical && standby.sends_feedback;
            return if is_ours_to_keep && can_last { Self::Create } else { Self::Leave };
        };
        // Over the budget, unless the standby is as far behind, and so has none of that WAL.
        let is_stuck =
            confirmed.min(standby.replayed).0.saturating_sub(copy.confirmed.0) > budget_bytes;
        if copy.is_synchronized || copy.holder.is_some() {
            Self::Leave
        } else if copy.is_left_over() || is_stuck || is_ours_to_keep && copy.unusable {
            Self::Drop
        } else if is_ours_to_keep && copy.confirmed < confirmed.min(standby.replayed) {
            Self::Advance
        } else {
            Self::Leave
        }
    }
}

impl PostgresSource {
    /// The position of the copy that is furthest behind, on the standbys that answer.
    pub(crate) async fn oldest_copy(
        &self,
        primary: &Self,
        name: &str,
    ) -> Result<Option<Lsn>, PostgresError> {
        let position = async |host: ConnectionConfig| {
            let copy = find_copy(&host.sql().await.ok()?, name).await.ok()??;
            (!copy.unusable).then_some(copy.confirmed)
        };
        Ok(join_all(self.hosts_besides(primary)?.into_iter().map(position))
            .await
            .into_iter()
            .flatten()
            .min())
    }

    /// A copy that is left on a standby would keep its WAL for ever. PostgreSQL drops its own.
    pub(crate) async fn remove_copies(
        &self,
        primary: &Self,
        name: &str,
    ) -> Result<(), PostgresError> {
        let remove_copy = async |host: ConnectionConfig| {
            let removed = async {
                let sql = host.sql().await?;
                let Some(copy) = find_copy(&sql, name).await? else { return Ok(()) };
                if let Some((pid, _)) =
                    copy.holder.filter(|(_, it)| it.starts_with(slot::READER_PREFIX))
                {
                    slot::evict(&sql, pid).await?;
                }
                slot::remove(&sql, name).await
            };
            if let Err(error) = removed.await {
                tracing::warn!(
                    "{error}. If the standby at {} has a slot {name}, run there: SELECT pg_drop_replication_slot('{name}')",
                    host.address()
                );
            }
        };
        join_all(self.hosts_besides(primary)?.into_iter().map(remove_copy)).await;
        Ok(())
    }
}

/// `None` on a primary, and for a copy that PostgreSQL keeps.
async fn find_copy(sql: &Client, name: &str) -> Result<Option<Slot>, PostgresError> {
    let is_standby = is_in_recovery(sql).await?;
    Ok(slot::find(sql, name).await?.filter(|copy| is_standby && !copy.is_synchronized))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(lsn: u64) -> Slot {
        Slot { confirmed: Lsn(lsn), ..Slot::default() }
    }

    #[test]
    fn a_copy_follows_the_primarys_slot_or_goes() {
        use SlotStep::*;
        for (major, copy, replayed, step) in [
            (16, None, 1000, Create),
            (17, None, 1000, Leave),
            (16, Some(at(950)), 1000, Advance),
            (16, Some(at(1050)), 1100, Leave),
            (16, Some(at(500)), 500, Leave),
            (16, Some(Slot { unusable: true, ..at(950) }), 1000, Drop),
            (15, Some(at(950)), 1000, Leave),
            (15, Some(at(500)), 1000, Drop),
            (17, Some(Slot { is_failover: true, ..at(950) }), 1000, Drop),
            (17, Some(Slot { is_failover: true, is_synchronized: true, ..at(500) }), 1000, Leave),
        ] {
            let primary = PrimaryState { major, slot: Some(at(1000)), ..PrimaryState::default() };
            let standby = StandbyState {
                is_logical: true,
                sends_feedback: true,
                replayed: Lsn(replayed),
                slot: copy,
                ..StandbyState::default()
            };
            assert_eq!(SlotStep::next(&primary, &standby, 100), step, "{major}, {replayed}");
        }
    }
}
