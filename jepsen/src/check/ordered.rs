//! Ordered: the source's events arrive once and in its order, across reconnects and moves.
//!
//! A resync or a repair that nothing forced is a violation too: it takes the place of events that were owed.

use std::time::Duration;

use super::{CheckResult, violated};
use crate::history::{Change, History, Log, Seen, Version};

pub fn check(history: &History) -> CheckResult {
    history.watches.iter().map(|log| check_watch(history, log)).sum()
}

pub fn check_watch(history: &History, log: &Log<Seen>) -> CheckResult {
    // Each with the index of its entry.
    let mut progress = (0, None::<Version>);
    let mut last = None::<(usize, Version, u64)>;
    // The changes of the last event's commit that come after that event.
    let mut rest: &[Change] = &[];
    for (index, (now, seen)) in log.entries.iter().enumerate() {
        let wrong = |what: &str, earlier: usize| {
            violated(format!("{} got {what}", log.client), [log.shown(earlier), log.shown(index)])
        };
        match *seen {
            Seen::Opened { after } => {
                progress = (index, after);
                last = after.map(|version| (index, version, u64::MAX));
            }
            Seen::Resync { table, ref reason } | Seen::Repair { table, ref reason, .. } => {
                let since = log.entries[progress.0].0;
                let last_event = last.map(|(_, version, _)| version);
                let furthest =
                    progress.1.map(|cursor| last_event.map_or(cursor, |it| it.max(cursor)));
                let undoes = reason == "history_forked"
                    && !matches!(seen, Seen::Repair { misses_events: true, .. })
                    && is_past_a_switch(history, furthest, *now);
                if !undoes && !is_forced(history, (table, reason), (since, progress.1), *now) {
                    return wrong("a resync or a repair that no fault had forced", progress.0);
                }
            }
            Seen::Progress(version) => {
                let (earlier, before) = std::mem::replace(&mut progress, (index, Some(version)));
                if before > Some(version) {
                    return wrong("progress that falls", earlier);
                }
            }
            Seen::Event { version, ordinal, change } => {
                let before = last.replace((index, version, ordinal));
                let earlier = before.map_or(progress.0, |(earlier, ..)| earlier);
                if before.is_some_and(|(_, at, nth)| (at, nth) >= (version, ordinal)) {
                    return wrong("an event again, or out of order", earlier);
                }
                if before.is_none_or(|(_, at, _)| at != version) {
                    rest = changes_at(history, version);
                }
                if !log.covers(&change) {
                    return wrong("an event that it did not ask for", earlier);
                }
                let Some(place) = rest.iter().position(|made| *made == change) else {
                    return wrong("an event that the source did not make at that place", earlier);
                };
                rest = &rest[place + 1..];
            }
            Seen::Row { .. }
            | Seen::SnapshotEnd { .. }
            | Seen::Alter { .. }
            | Seen::Remove { .. }
            | Seen::Error(_) => {}
        }
    }
    Ok(log.count(|seen| matches!(seen, Seen::Event { .. })))
}

/// The client has been at `cursor` since that time.
fn is_forced(
    history: &History,
    (table, reason): (usize, &String),
    (since, cursor): (Duration, Option<Version>),
    now: Duration,
) -> bool {
    match (reason.as_str(), cursor) {
        ("initial", _) => cursor.is_none(),
        ("behind_retention", Some(cursor)) => history.may_have_trimmed(cursor.lsn, now),
        ("behind_retention", None) => history.log_min_age.is_some_and(|age| now >= since + age),
        _ => history
            .losses
            .iter()
            .any(|loss| loss.reasons.contains(reason) && loss.affects(table, cursor, now)),
    }
}

/// `furthest` is `None` in a first snapshot, whose version is not known until it ends.
fn is_past_a_switch(history: &History, furthest: Option<Version>, now: Duration) -> bool {
    let Some(version) = furthest else {
        return history.abandoned.iter().filter_map(|branch| branch.switch).any(|it| it.at <= now);
    };
    let switch = history.abandoned.get(history.branch_of(version)).and_then(|branch| branch.switch);
    switch.is_some_and(|switch| switch.at <= now && switch.lsn < version.lsn)
}

fn changes_at(history: &History, version: Version) -> &[Change] {
    let commits = history.commits_of(version);
    commits
        .binary_search_by_key(&version.lsn, |commit| commit.lsn)
        .map_or(&[], |at| &commits[at].changes)
}
