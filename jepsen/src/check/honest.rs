//! Honest: a gap of any cause is a resync or a repair, and no error path advances progress.
//!
//! A client enters a history that branches from its own with neither, unless it had commits that were lost.
//! A gap for which the run knows no cause is left to Complete.

use std::collections::BTreeSet;

use super::segment::{Segment, segments};
use super::{CheckResult, Violation, violated};
use crate::history::{Change, History, Log, Seen};

pub fn check(history: &History) -> CheckResult {
    history.watches.iter().map(|log| check_watch(history, log)).sum()
}

/// Counts the times that the client had a cursor, and then met an error, a resync or a repair.
pub fn check_watch(history: &History, log: &Log<Seen>) -> CheckResult {
    let segments = segments(log);
    for segment in &segments {
        check_snapshots(history, segment)?;
        check_lost(history, segment)?;
        check_gap(history, segment)?;
    }
    let interrupts =
        |seen: &Seen| matches!(seen, Seen::Resync { .. } | Seen::Repair { .. } | Seen::Error(_));
    let resumed = segments.iter().filter(|segment| segment.from.is_some());
    Ok(resumed.filter(|segment| segment.seen().any(interrupts)).count())
}

fn check_snapshots(history: &History, segment: &Segment) -> Result<(), Violation> {
    let wrong = |how: String| {
        violated(format!("{} got progress {how}", segment.log.client), segment.shown_around([]))
    };
    let is_accounted_for = |table| match segment.from {
        Some(from) => {
            from.history == segment.to.history
                || segment.switch_point(history).is_some()
                || segment.has_gap(table)
        }
        None => segment.resyncs(table),
    };
    if let Some(span) = segment.log.spans.iter().find(|span| !is_accounted_for(span.table)) {
        return wrong(format!("in a history new to it, with no resync of t{}", span.table));
    }
    let mut loading = BTreeSet::new();
    let mut repairing = BTreeSet::new();
    for seen in segment.seen() {
        match seen {
            Seen::Resync { table, .. } => _ = loading.insert(table),
            Seen::Repair { table, .. } => _ = repairing.insert(table),
            Seen::Row { table, .. } if loading.contains(table) => {}
            Seen::Row { table, .. } | Seen::Remove { table, .. } if !repairing.contains(table) => {
                return wrong(format!(
                    "after a row of t{table} that no resync or repair announced"
                ));
            }
            Seen::SnapshotEnd { table } => _ = loading.remove(table),
            _ => {}
        }
    }
    loading
        .first()
        .map_or(Ok(()), |table| wrong(format!("before the snapshot of t{table} had ended")))
}

fn check_lost(history: &History, segment: &Segment) -> Result<(), Violation> {
    let mut kept = segment.lost(history);
    kept.retain(|(_, Change { table, .. })| {
        !segment.resyncs(*table) && segment.repair_misses_events(*table).is_none()
    });
    if kept.is_empty() {
        return Ok(());
    }
    let client = &segment.log.client;
    let count = kept.len();
    violated(
        format!("{client} got no resync or repair for {count} changes that a promotion had lost"),
        segment.shown_without(&kept),
    )
}

fn check_gap(history: &History, segment: &Segment) -> Result<(), Violation> {
    let missed = segment.missed(history);
    let now = segment.ended_at();
    let Some(from) = segment.from.filter(|_| !missed.is_empty()) else { return Ok(()) };
    let was_lost = |(_, change): &(u64, Change)| {
        history.losses.iter().any(|loss| loss.affects(change.table, Some(from), now))
    };
    let cause = if missed.iter().any(was_lost) {
        "a fault had destroyed"
    } else if history.may_have_trimmed(from.lsn, now) {
        "were old enough to be trimmed"
    } else if segment.seen().any(|seen| matches!(seen, Seen::Error(_))) {
        "an error had kept from it"
    } else {
        return Ok(());
    };
    let client = &segment.log.client;
    let count = missed.len();
    violated(
        format!("{client} got no resync or repair for {count} changes that {cause}"),
        segment.shown_without(&missed),
    )
}
