//! Durable: a member with a damaged file refuses to start or starts empty. So a cluster never
//! forgets what it acknowledged, and never issues an epoch twice.

use super::{CheckResult, violated};
use crate::history::damage::{DamagedStart, Outcome, Recovery};
use crate::history::{History, Operation};

pub fn check(history: &History) -> CheckResult {
    // Recoveries come first, since the harm makes a better story than its cause.
    let recoveries = history.recoveries.iter().map(check_recovery);
    recoveries.chain(history.damaged_starts.iter().map(check_start)).sum()
}

fn check_recovery(recovery: &Recovery) -> CheckResult {
    let Recovery { at, splits, splits_kept, epoch_before, .. } = recovery;
    if recovery.is_same_cluster
        && let Some(key) = splits.iter().find(|key| !splits_kept.contains(key))
    {
        let shown = [
            Operation::untimed("operator", format!("is told that a range starts at key {key}")),
            Operation::new(*at, "the leader", "has no range that starts there"),
        ];
        return violated("the coordinators forgot a split that they had acknowledged", shown);
    }
    match recovery.epoch_after {
        Some(epoch) if epoch <= *epoch_before => {
            let shown = [
                Operation::untimed("a sink", format!("commits under epoch {epoch_before}")),
                Operation::new(*at, "the coordinators", "are back"),
                Operation::untimed("its next process", format!("commits under epoch {epoch}")),
            ];
            violated("an epoch was issued that was not above all before it", shown)
        }
        epoch => Ok(usize::from(epoch.is_some())),
    }
}

fn check_start(start: &DamagedStart) -> CheckResult {
    let DamagedStart { member, damage, at, outcome } = start;
    match outcome {
        Outcome::Refused | Outcome::StartedEmpty => Ok(1),
        Outcome::KeptStore => {
            let shown = Operation::new(*at, member, format!("serves, with {damage}"));
            violated(format!("{member} went on with a damaged store"), [shown])
        }
    }
}
