//! Consistent: a view equals the source at one version, and that version never falls.
//!
//! A cache's answers are held to the same, and so is the copy that a watch builds, at each progress.

use super::stretch::{Stretch, stretches};
use super::{Judged, each_key, violated};
use crate::history::caches::GroupLog;
use crate::history::{
    Change, History, Log, Op, Operation, Read, Seen, States, Tables, Value, rows_at,
};

const ROWS_SHOWN_MAX: usize = 4;

pub fn check(history: &History) -> Judged {
    let watches = history.watches.iter().map(|log| check_watch(history, log));
    let views = history.views.iter().map(|log| check_reads(history, log));
    watches
        .chain(views)
        .chain([each_key(history, |group, key| check_key(history, group, key))])
        .sum()
}

fn states(history: &History, wanted: impl Fn(&Change) -> bool) -> Vec<States> {
    history.branches().map(|commits| States::new(commits, &wanted)).collect()
}

/// Counts the reads that found other rows than the one before.
pub fn check_reads(history: &History, log: &Log<Read>) -> Judged {
    let (client, states) = (&log.client, states(history, |change| log.covers(change)));
    for (index, (_, read)) in log.entries.iter().enumerate() {
        if index > 0 && log.entries[index - 1].1.version > read.version {
            return violated(
                format!("the version of {client} fell"),
                [log.shown(index - 1), log.shown(index)],
            );
        }
        let (since, truth) = states[history.branch_of(read.version)].at(read.version.lsn);
        if read.digest != truth {
            let source =
                Operation::of_source(format!("has {} rows there, since {since:016x}", truth.rows));
            return violated(
                format!("the rows of {client} are not the source's at its version"),
                [log.shown(index), source],
            );
        }
    }
    Ok(log.entries.array_windows().filter(|[(_, a), (_, b)]| a.digest != b.digest).count())
}

pub fn check_watch(history: &History, log: &Log<Seen>) -> Judged {
    let (states, stretches) = (states(history, |change| log.covers(change)), stretches(log));
    let (mut copy, mut held) = (Tables::default(), None);
    for stretch in &stretches {
        if stretch.from != held {
            let source =
                |from| rows_at(history.commits_of(from), from.lsn, |change| log.covers(change));
            copy = stretch.from.map(source).unwrap_or_default();
        }
        for (index, seen) in stretch.entries.clone().zip(stretch.seen()) {
            match *seen {
                Seen::Resync { table, .. } => copy.clear(table),
                Seen::Row { table, key, value } => copy.set(table, key, Some(value)),
                Seen::Event { change, .. } if follows(&change, &copy) => copy.apply(&change),
                Seen::Event { .. } => {
                    let summary =
                        format!("{} got an event that does not follow from its rows", log.client);
                    return violated(summary, stretch.shown_around([log.shown(index)]));
                }
                _ => {}
            }
        }
        held = Some(stretch.to);
        if copy.digest != states[history.branch_of(stretch.to)].at(stretch.to.lsn).1 {
            return explain(history, stretch, &copy);
        }
    }
    Ok(stretches.len())
}

/// One that its snapshot had already, or one after a gap, may not.
fn follows(change: &Change, copy: &Tables) -> bool {
    let exists = copy.get(change.table, change.key).is_some();
    match change.op {
        Op::Insert(_) => !exists,
        Op::Update(_) | Op::Delete => exists,
        Op::Truncate => true,
    }
}

fn explain(history: &History, stretch: &Stretch, copy: &Tables) -> Judged {
    let Stretch { log, to, .. } = *stretch;
    let source = rows_at(history.commits_of(to), to.lsn, |change| log.covers(change));
    let mut wrong = Vec::from_iter(source.keys().chain(copy.keys()));
    wrong.retain(|&(table, key)| source.get(table, key) != copy.get(table, key));
    wrong.sort_unstable();
    wrong.dedup();
    let shown = |row: Option<Value>| row.map_or("no row".into(), |value| value.to_string());
    let rows = wrong.iter().take(ROWS_SHOWN_MAX).map(|&(table, key)| {
        let (held, truth) = (shown(copy.get(table, key)), shown(source.get(table, key)));
        let what = format!("holds {held} for t{table}[{key}], where the source has {truth}");
        Operation::new(stretch.ended_at(), &log.client, what)
    });
    let summary =
        format!("{} rows of {} are not the source's at its progress", wrong.len(), log.client);
    violated(summary, stretch.shown_around([]).into_iter().chain(rows))
}

fn check_key(history: &History, group: &GroupLog, key: i64) -> Judged {
    let states = states(history, |change| change.concerns(key));
    let reads = || group.reads.iter().filter(|read| read.key == key);
    for read in reads() {
        let states = &states[history.branch_of(read.version)];
        let (since, truth) = states.at(read.version.lsn);
        if read.digest != truth {
            let ended = states.end_of(read.digest).filter(|end| *end <= since);
            let (summary, lsn) = match ended {
                Some(end) => {
                    ("an answer has rows that a commit below its version had replaced", end)
                }
                None => ("an answer does not have the rows of its version", since),
            };
            let commit = history.commits_of(read.version).iter().filter(|commit| commit.lsn == lsn);
            let changes =
                commit.flat_map(|commit| &commit.changes).filter(|change| change.concerns(key));
            let source = changes.map(|change| Operation::commit(lsn, change));
            return violated(summary, source.chain([read.shown()]));
        }
    }
    Ok(reads().count())
}
