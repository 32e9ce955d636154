//! Consistent: a view equals the source at one version, and that version never falls.
//!
//! The same is checked of a cache's answers, and of the copy that a watch builds, at each progress.
//! An answer for a tenant must have that tenant's rows, so a row that moves leaves one owner and
//! reaches the other at the version of its commit.

use super::segment::{Segment, segments};
use super::{CheckResult, each_key, violated};
use crate::history::caches::GroupLog;
use crate::history::{
    Change, Commit, History, Log, Op, Operation, Read, Seen, States, Tables, Value, rows_at,
    tenants,
};

const ROWS_SHOWN_MAX: usize = 4;
const CHANGES_SHOWN_MAX: usize = 8;

pub fn check(history: &History) -> CheckResult {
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
pub fn check_reads(history: &History, log: &Log<Read>) -> CheckResult {
    let client = &log.client;
    let states = states(history, |change| log.covers(change));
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

pub fn check_watch(history: &History, log: &Log<Seen>) -> CheckResult {
    let states = states(history, |change| log.covers(change));
    let segments = segments(log);
    let mut copy = Tables::default();
    let mut copy_version = None;
    for segment in &segments {
        if segment.from != copy_version {
            let source =
                |from| rows_at(history.commits_of(from), from.lsn, |change| log.covers(change));
            copy = segment.from.map(source).unwrap_or_default();
        }
        let mut repairing = Vec::new();
        for (index, seen) in segment.entries.clone().zip(segment.seen()) {
            match *seen {
                Seen::Resync { table, .. } => copy.clear(table),
                Seen::Row { table, key, value } => copy.set(table, key, Some(value)),
                Seen::Repair { table, .. } => repairing.push(table),
                Seen::Remove { table, key } => copy.set(table, key, None),
                Seen::Event { change, .. }
                    if repairing.contains(&change.table) || follows(&change, &copy) =>
                {
                    copy.apply(&change)
                }
                Seen::Event { .. } => {
                    let summary =
                        format!("{} got an event that does not follow from its rows", log.client);
                    return violated(summary, segment.shown_around([log.shown(index)]));
                }
                _ => {}
            }
        }
        copy_version = Some(segment.to);
        if copy.digest != states[history.branch_of(segment.to)].at(segment.to.lsn).1 {
            return explain(history, segment, &copy);
        }
    }
    Ok(segments.len())
}

/// One that its snapshot had already, or one after a gap, may not.
fn follows(change: &Change, copy: &Tables) -> bool {
    let exists = copy.get(change.table, change.key).is_some();
    match change.op {
        Op::Insert(_) => !exists,
        Op::Update(_) | Op::Rewrite(_) | Op::Delete => exists,
        Op::Truncate => true,
    }
}

fn explain(history: &History, segment: &Segment, copy: &Tables) -> CheckResult {
    let Segment { log, to, .. } = *segment;
    let source = rows_at(history.commits_of(to), to.lsn, |change| log.covers(change));
    let mut wrong = Vec::from_iter(source.keys().chain(copy.keys()));
    wrong.retain(|&(table, key)| source.get(table, key) != copy.get(table, key));
    wrong.sort_unstable();
    wrong.dedup();
    let shown = |row: Option<Value>| row.map_or("no row".into(), |value| value.to_string());
    let rows = wrong.iter().take(ROWS_SHOWN_MAX).map(|&(table, key)| {
        let found = shown(copy.get(table, key));
        let truth = shown(source.get(table, key));
        let what = format!("holds {found} for t{table}[{key}], where the source has {truth}");
        Operation::new(segment.ended_at(), &log.client, what)
    });
    let summary =
        format!("{} rows of {} are not the source's at its progress", wrong.len(), log.client);
    violated(summary, segment.shown_around([]).into_iter().chain(rows))
}

/// For each of the source's lineages, the changes to the rows that `key` stands for in `group`.
fn commits_of_key(history: &History, group: &GroupLog, key: i64) -> Vec<Vec<Commit>> {
    let of_key = |commit: &Commit| Commit {
        lsn: commit.lsn,
        changes: commit.changes.iter().copied().filter(|change| change.concerns(key)).collect(),
    };
    let of_branch = |commits: &[Commit]| {
        if group.is_by_tenant {
            tenants::commits_of(&history.tenant_changes, key)
        } else {
            commits.iter().map(of_key).collect()
        }
    };
    history.branches().map(of_branch).collect()
}

fn check_key(history: &History, group: &GroupLog, key: i64) -> CheckResult {
    let branches = commits_of_key(history, group, key);
    let states = Vec::from_iter(branches.iter().map(|commits| States::new(commits, |_| true)));
    let reads = || group.reads.iter().filter(|read| read.key == key);
    for read in reads() {
        let branch = history.branch_of(read.version);
        let states = &states[branch];
        let (since, truth) = states.at(read.version.lsn);
        if read.digest != truth {
            let ended = states.end_of(read.digest).filter(|end| *end <= since);
            let (summary, lsn) = match ended {
                Some(end) => {
                    ("an answer has rows that a commit below its version had replaced", end)
                }
                None => ("an answer does not have the rows of its version", since),
            };
            let commit = branches[branch].iter().filter(|commit| commit.lsn == lsn);
            let changes = commit.flat_map(|commit| &commit.changes).take(CHANGES_SHOWN_MAX);
            let source = changes.map(|change| Operation::commit(lsn, change));
            return violated(summary, source.chain([read.shown()]));
        }
    }
    Ok(reads().count())
}
