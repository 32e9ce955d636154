//! Compares the rows of a table whose DDL the catalog cannot judge, until that succeeds.

use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::time::Instant;
use watchd_net::Backoff;
use watchd_proto::{Lsn, TableId, pb};
use watchd_source::SourceError;

use super::events::{ComparisonOutcome, PendingComparison};
use super::role::Role;
use crate::comparison::{COMPARISONS_MAX, Comparer, Finding};

const RETRY_PAUSE_MIN: Duration = Duration::from_millis(50);
const RETRY_PAUSE_MAX: Duration = Duration::from_secs(2);
/// Failures are logged once they have gone on for this long.
const QUIET_TIME: Duration = Duration::from_secs(3);

pub struct Comparisons {
    comparer: Comparer,
    turns: Semaphore,
}

impl Comparisons {
    pub fn new(comparer: Comparer) -> Self {
        Self { comparer, turns: Semaphore::new(COMPARISONS_MAX) }
    }

    pub async fn run(
        &self,
        role: &Role,
        table: TableId,
        pending: PendingComparison,
    ) -> ComparisonOutcome {
        let report = |what: String| {
            let activity = format!("its progress is held to compare its rows: {what}");
            let load = pb::Load { table: pending.name.to_string(), activity };
            role.health().comparisons.insert(table, load);
        };
        report(pending.why.clone());
        let began = Instant::now();
        let mut backoff = Backoff::new(RETRY_PAUSE_MIN, RETRY_PAUSE_MAX);
        loop {
            let error = match self.compare(table, &pending, &report).await {
                Ok(outcome) => {
                    role.health().comparisons.remove(&table);
                    return outcome;
                }
                Err(error) => format!("{error:#}"),
            };
            if began.elapsed() >= QUIET_TIME {
                tracing::warn!(table = %pending.name, "its progress is still held: {error}");
            }
            report(error);
            backoff.pause().await;
        }
    }

    async fn compare(
        &self,
        table: TableId,
        pending: &PendingComparison,
        report: &(dyn Fn(String) + Send + Sync),
    ) -> anyhow::Result<ComparisonOutcome> {
        let _turn = self.turns.acquire().await;
        let comparison = self.comparer.pin(table).await?;
        anyhow::ensure!(
            comparison.speaks_for_all_since(pending.since),
            "some of its replicas are away or still loading"
        );
        let found = match comparison.compare(&*pending.verified, false, report).await {
            // No replica can have that row. The seed that follows refuses the table.
            Err(error) if matches!(error.downcast_ref(), Some(SourceError::BadRow(_))) => {
                return Ok(ComparisonOutcome::Different);
            }
            found => found?,
        };
        let Finding { verdict, description } = found;
        let position = Lsn(verdict.version.unwrap_or_default().lsn);
        Ok(match verdict.ranges.is_empty() {
            true => ComparisonOutcome::Equal(position, description),
            false => ComparisonOutcome::Different,
        })
    }
}
