use std::time::Duration;

use super::broken;
use crate::history::History;
use crate::history::damage::{DamagedStart, Outcome, Recovery};

fn recovered() -> History {
    let start = DamagedStart {
        member: "coordinator-0".into(),
        damage: "a flipped bit in its log".into(),
        at: Duration::ZERO,
        outcome: Outcome::Refused,
    };
    let recovery = Recovery {
        at: Duration::ZERO,
        is_same_cluster: true,
        splits: vec![100, 200],
        splits_kept: vec![100, 200],
        epoch_before: 7,
        epoch_after: Some(8),
    };
    History { damaged_starts: vec![start], recoveries: vec![recovery], ..History::default() }
}

#[test]
fn durable_rejects_silent_recovery_forgotten_splits_and_epochs_issued_again() {
    type Spoiler = fn(&mut DamagedStart, &mut Recovery);
    let cases: [(&[&str], Spoiler); 8] = [
        (&[], |_, _| {}),
        (&[], |start, _| start.outcome = Outcome::StartedEmpty),
        (&[], |_, recovery| {
            recovery.is_same_cluster = false;
            recovery.splits_kept.clear();
        }),
        (&["Durable"], |start, _| start.outcome = Outcome::KeptStore),
        (&["Durable"], |_, recovery| recovery.splits_kept.truncate(1)),
        (&["Durable"], |_, recovery| recovery.epoch_after = Some(7)),
        (&["Durable"], |_, recovery| recovery.epoch_after = Some(6)),
        (&["Durable"], |_, recovery| {
            recovery.is_same_cluster = false;
            recovery.epoch_after = Some(7);
        }),
    ];
    for (index, (expected, spoil)) in cases.into_iter().enumerate() {
        let mut history = recovered();
        spoil(&mut history.damaged_starts[0], &mut history.recoveries[0]);
        assert_eq!(broken(history), expected, "case {index}");
    }
}
