//! Honest: a gap of any cause is a resync, and no error path advances progress.
//!
//! A gap for which the run knows no cause is left to Complete.

use std::collections::BTreeSet;

use super::stretch::{Stretch, stretches};
use super::{Judged, Violation, violated};
use crate::history::{Change, History, Log, Seen};

pub fn check(history: &History) -> Judged {
    history.watches.iter().map(|log| check_watch(history, log)).sum()
}

/// Counts the times that it held a cursor, and then met an error or a resync.
pub fn check_watch(history: &History, log: &Log<Seen>) -> Judged {
    let stretches = stretches(log);
    for stretch in &stretches {
        check_snapshots(stretch)?;
        check_gap(history, stretch)?;
    }
    let interrupts = |seen: &Seen| matches!(seen, Seen::Resync { .. } | Seen::Error(_));
    let resumed = stretches.iter().filter(|stretch| stretch.from.is_some());
    Ok(resumed.filter(|stretch| stretch.seen().any(interrupts)).count())
}

fn check_snapshots(stretch: &Stretch) -> Result<(), Violation> {
    let wrong = |how: String| {
        violated(format!("{} got progress {how}", stretch.log.client), stretch.shown_around([]))
    };
    if stretch.from.is_none_or(|from| from.history != stretch.to.history)
        && let Some(span) = stretch.log.spans.iter().find(|span| !stretch.resyncs(span.table))
    {
        return wrong(format!("in a history new to it, with no resync of t{}", span.table));
    }
    let mut loading = BTreeSet::new();
    for seen in stretch.seen() {
        match seen {
            Seen::Resync { table, .. } => _ = loading.insert(table),
            Seen::Row { table, .. } if !loading.contains(table) => {
                return wrong(format!("after a row of t{table} that no resync announced"));
            }
            Seen::SnapshotEnd { table } => _ = loading.remove(table),
            _ => {}
        }
    }
    loading
        .first()
        .map_or(Ok(()), |table| wrong(format!("before the snapshot of t{table} had ended")))
}

fn check_gap(history: &History, stretch: &Stretch) -> Result<(), Violation> {
    let (missed, now) = (stretch.missed(history), stretch.ended_at());
    let Some(from) = stretch.from.filter(|_| !missed.is_empty()) else { return Ok(()) };
    let was_lost = |(_, change): &(u64, Change)| {
        history.losses.iter().any(|loss| loss.strikes(change.table, Some(from), now))
    };
    let cause = if missed.iter().any(was_lost) {
        "a fault had destroyed"
    } else if history.may_have_trimmed(from.lsn, now) {
        "were old enough to be trimmed"
    } else if stretch.seen().any(|seen| matches!(seen, Seen::Error(_))) {
        "an error had kept from it"
    } else {
        return Ok(());
    };
    let (client, count) = (&stretch.log.client, missed.len());
    violated(
        format!("{client} got no resync for {count} changes that {cause}"),
        stretch.shown_without(&missed),
    )
}
