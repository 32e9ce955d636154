//! Compares the rows of a table whose values may name something that has been renamed.

use std::time::Duration;

use tokio::sync::Semaphore;
use watchd_net::Backoff;
use watchd_proto::{Lsn, TableId, pb};
use watchd_source::SourceError;

use super::events::{ComparisonOutcome, PendingComparison};
use super::role::Role;
use crate::comparison::{COMPARISONS_MAX, Comparer, Finding};

const RETRY_PAUSE_MIN: Duration = Duration::from_millis(50);
const RETRY_PAUSE_MAX: Duration = Duration::from_secs(2);
/// After this many failures, the table is repaired instead.
const ATTEMPTS_MAX: u32 = 5;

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
        let mut backoff = Backoff::new(RETRY_PAUSE_MIN, RETRY_PAUSE_MAX);
        let mut outcome = ComparisonOutcome::NotEqual;
        for _ in 0..ATTEMPTS_MAX {
            match self.compare(table, &pending, &report).await {
                Ok(found) => {
                    outcome = found;
                    break;
                }
                Err(error)
                    if matches!(
                        error.downcast_ref(),
                        Some(SourceError::BadRow(_) | SourceError::LargeRow(_))
                    ) =>
                {
                    break;
                }
                Err(error) => report(format!("{error:#}")),
            }
            backoff.pause().await;
        }
        role.health().comparisons.remove(&table);
        outcome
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
            comparison.has_every_replica(),
            "some of its replicas are away or still loading"
        );
        let Finding { verdict, description } =
            comparison.compare(&*pending.verified, false, report).await?;
        let position = Lsn(verdict.version.unwrap_or_default().lsn);
        Ok(match verdict.ranges.is_empty() {
            true => ComparisonOutcome::Equal(position, description),
            false => ComparisonOutcome::NotEqual,
        })
    }
}
