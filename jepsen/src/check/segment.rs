//! A watch's log, cut at each progress.

use std::collections::HashMap;
use std::ops::Range;
use std::time::Duration;

use crate::history::{Change, History, Log, Op, Operation, Seen, Version};

const MISSED_SHOWN_MAX: usize = 4;

/// What a client applied to get from one progress to the next.
pub struct Segment<'a> {
    pub log: &'a Log<Seen>,
    /// `None` if the client had nothing before.
    pub from: Option<Version>,
    pub to: Version,
    /// The entries between the one that set `from` and the progress.
    pub entries: Range<usize>,
}

pub fn segments(log: &Log<Seen>) -> Vec<Segment<'_>> {
    let mut all = Vec::new();
    let mut from = None;
    let mut start = 0;
    for (index, (_, seen)) in log.entries.iter().enumerate() {
        match *seen {
            Seen::Opened { after } => {
                from = after;
                start = index + 1;
            }
            Seen::Progress(to) => {
                all.push(Segment { log, from, to, entries: start..index });
                from = Some(to);
                start = index + 1;
            }
            _ => {}
        }
    }
    all
}

/// Its last progress.
pub fn reached(log: &Log<Seen>) -> Option<Version> {
    segments(log).last().map(|last| last.to)
}

impl Segment<'_> {
    pub fn seen(&self) -> impl Iterator<Item = &Seen> {
        self.log.entries[self.entries.clone()].iter().map(|(_, seen)| seen)
    }

    pub fn ended_at(&self) -> Duration {
        self.log.entries[self.entries.end].0
    }

    pub fn resyncs(&self, of: usize) -> bool {
        self.seen().any(|seen| matches!(seen, Seen::Resync { table, .. } if *table == of))
    }

    /// `None` if the table has no repair. Otherwise, whether one says that events are missing.
    pub fn repair_misses_events(&self, of: usize) -> Option<bool> {
        let repairs = self.seen().filter_map(|seen| match seen {
            Seen::Repair { table, misses_events, .. } if *table == of => Some(*misses_events),
            _ => None,
        });
        repairs.max()
    }

    /// Whether it was told that the table's events have a gap.
    pub fn has_gap(&self, table: usize) -> bool {
        self.resyncs(table) || self.repair_misses_events(table) == Some(true)
    }

    /// The switch point, if it has led from one history into another that branches there.
    pub fn switch_point(&self, history: &History) -> Option<u64> {
        history.switch_point(self.from?, self.to)
    }

    /// The changes that it had before this segment, or got in it, and that a promotion has lost.
    pub fn lost(&self, history: &History) -> Vec<(u64, Change)> {
        let (Some(from), Some(switch_point)) = (self.from, self.switch_point(history)) else {
            return Vec::new();
        };
        let commits = history.commits_of(from).iter();
        let had = commits.filter(|commit| switch_point < commit.lsn && commit.lsn <= from.lsn);
        let had = had.flat_map(|commit| commit.changes.iter().map(|change| (commit.lsn, *change)));
        let got = self.seen().filter_map(|seen| match *seen {
            Seen::Event { version, change, .. } => (version.lsn
                > history.switch_point(version, self.to)?)
            .then_some((version.lsn, change)),
            _ => None,
        });
        had.chain(got).filter(|(_, change)| self.log.covers(change)).collect()
    }

    /// The changes that the source made in this segment, with no event, and no resync or repair
    /// that stands in for one. A rewritten row that was then written again needs none.
    pub fn missed(&self, history: &History) -> Vec<(u64, Change)> {
        let Some(from) = self.from else { return Vec::new() };
        let mut delivered = HashMap::<_, usize>::new();
        for seen in self.seen() {
            if let Seen::Event { version, change, .. } = seen {
                *delivered.entry((version.lsn, change)).or_default() += 1;
            }
        }
        let tables = self.log.spans.iter().map(|span| span.table);
        let with_gap = Vec::from_iter(tables.clone().filter(|table| self.has_gap(*table)));
        let repaired = Vec::from_iter(tables.filter(|it| self.repair_misses_events(*it).is_some()));
        let is_rewrite = |change: &Change| matches!(change.op, Op::Rewrite(_));
        let owed = |change: &&Change| {
            self.log.covers(change)
                && !with_gap.contains(&change.table)
                && !(is_rewrite(change) && repaired.contains(&change.table))
        };
        let commits = history.commits_of(self.to);
        let mut missed = Vec::<(u64, Change)>::new();
        // Above a switch point, the new primary has other commits at the positions that it had passed.
        let kept = self.switch_point(history).map_or(from.lsn, |lsn| lsn.min(from.lsn));
        let later = &commits[commits.partition_point(|commit| commit.lsn <= kept)..];
        for commit in later.iter().take_while(|commit| commit.lsn <= self.to.lsn) {
            for change in commit.changes.iter().filter(owed) {
                missed.retain(|(_, old)| {
                    !(is_rewrite(old) && old.table == change.table && change.concerns(old.key))
                });
                match delivered.get_mut(&(commit.lsn, change)) {
                    Some(count @ 1..) => *count -= 1,
                    _ => missed.push((commit.lsn, *change)),
                }
            }
        }
        missed
    }

    /// Its two ends, around some operations.
    pub fn shown_around(&self, middle: impl IntoIterator<Item = Operation>) -> Vec<Operation> {
        let start = self.entries.start.checked_sub(1).map(|index| self.log.shown(index));
        start.into_iter().chain(middle).chain([self.log.shown(self.entries.end)]).collect()
    }

    pub fn shown_without(&self, missed: &[(u64, Change)]) -> Vec<Operation> {
        // Deletes first, since no later write is bound to mend a row that should be gone.
        let mut worst = missed.to_vec();
        worst.sort_by_key(|(_, change)| change.op != Op::Delete);
        worst.truncate(MISSED_SHOWN_MAX);
        worst.sort_by_key(|(lsn, _)| *lsn);
        self.shown_around(worst.iter().map(|(lsn, change)| Operation::commit(*lsn, change)))
    }
}
