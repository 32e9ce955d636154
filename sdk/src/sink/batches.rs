//! Cuts a stream of signals into writes, and says after which of them to commit.
//!
//! A commit needs a version at which every table is whole. Each progress is one. So is the point
//! just below an event's version, unless a resync or a patch has come since the last progress: until the next,
//! the tables are at different versions. Nor is it if the last progress precedes unobserved versions.

use watchd_proto::{Evidence, Lsn, TableName};

use crate::{Cursor, Signal, Version};

const BYTES_MAX: u64 = 8 << 20;

pub struct Batch {
    pub signals: Vec<Signal>,
    /// Without it, the transaction stays open.
    pub commit: Option<Cursor>,
}

pub struct Batches {
    tables: Vec<TableName>,
    signals_max: usize,
    signals: Vec<Signal>,
    bytes: u64,
    /// The last point at which all tables were whole. `None` after a resync.
    whole: Option<Cursor>,
    /// The last such point that has not been taken, and how many signals come before it.
    cut: Option<(usize, Cursor)>,
    /// Nothing above this is taken, unless a snapshot is.
    limit: Option<Version>,
    has_ended: bool,
    /// The cut must be committed, and no later one in its place. It is next to unobserved versions,
    /// a resync or a patch: an archive must record it, and a sink may stop at what follows.
    is_at_edge: bool,
    /// Something has been taken, and no commit after it.
    is_open: bool,
}

impl Batches {
    pub fn new(
        tables: &[TableName],
        after: Option<&Cursor>,
        limit: Option<Version>,
        signals_max: usize,
    ) -> Self {
        Self {
            tables: tables.to_vec(),
            signals_max,
            signals: Vec::new(),
            bytes: 0,
            whole: after.and_then(|cursor| cursor.of_whole(tables)),
            cut: None,
            limit,
            has_ended: false,
            is_at_edge: false,
            is_open: false,
        }
    }

    pub fn has_room(&self) -> bool {
        !self.has_ended && !self.is_at_edge && !self.is_full()
    }

    fn is_full(&self) -> bool {
        self.signals.len() >= self.signals_max || self.bytes >= BYTES_MAX
    }

    /// No more will be pushed. What follows the last cut is never committed.
    pub fn end(&mut self) {
        self.has_ended = true;
    }

    pub fn is_exhausted(&self) -> bool {
        self.has_ended && self.cut.is_none()
    }

    /// Whether there is a batch that should not wait.
    pub fn is_due(&self) -> bool {
        match &self.cut {
            Some((count, _)) => *count > 0 || self.is_open || !self.has_room(),
            None => self.is_full() && !self.has_ended,
        }
    }

    /// Whether there is a batch, even one that only moves the cursor.
    pub fn has_any(&self) -> bool {
        self.cut.is_some() || self.is_due()
    }

    pub fn push(&mut self, signal: Signal) {
        match &signal {
            // The ledger says which keys a cursor is for, so that it outlives splits and merges.
            Signal::Progress(cursor) => {
                return cursor.of_whole(&self.tables).into_iter().for_each(|at| self.cut_at(at));
            }
            Signal::Resync(..) | Signal::Alter(_) | Signal::Repair(_) => {
                self.whole = None;
                self.is_at_edge = self.cut.is_some();
            }
            Signal::Event(event) => {
                let below = Version { lsn: Lsn(event.version.lsn.0 - 1), ..event.version };
                if let Some(whole) = self.last_observed().filter(|whole| whole.version() < below) {
                    let cut = whole.at(below.lsn);
                    let sighting = event.sighting.or(cut.evidence().sighting);
                    let evidence = Evidence { sighting, ..cut.evidence() };
                    self.cut_at(cut.with_evidence(evidence));
                }
            }
            _ => {}
        }
        self.bytes += signal.record().map_or(0, |record| record.bytes());
        self.signals.push(signal);
    }

    /// The last whole point, if the versions that follow it are whole too.
    fn last_observed(&self) -> Option<&Cursor> {
        self.whole.as_ref().filter(|whole| !whole.evidence().precedes_unobserved)
    }

    fn cut_at(&mut self, mut cursor: Cursor) {
        let version = cursor.version();
        if let Some(limit) = self.limit.filter(|to| version >= *to || version.history > to.history)
        {
            // Every event so far is at or below the point after the last cut.
            let is_exact = |whole: &Cursor| whole.version() < limit && limit <= version;
            if self.last_observed().is_some_and(is_exact) {
                cursor = cursor.at(limit.lsn);
            }
            self.has_ended = true;
        }
        let before = self.whole.replace(cursor.clone());
        self.is_at_edge = before.is_none_or(|before| before.evidence().precedes_unobserved)
            || cursor.evidence().precedes_unobserved;
        self.cut = Some((self.signals.len(), cursor));
    }

    pub fn take(&mut self) -> Batch {
        let (count, commit) = match self.cut.take() {
            Some((count, cursor)) => (count, Some(cursor)),
            None => (self.signals.len(), None),
        };
        // The next batch is likely as large, and growing to that would copy it twice over.
        let mut rest = Vec::with_capacity(self.signals.len());
        rest.extend(self.signals.drain(count..));
        self.bytes = rest.iter().filter_map(Signal::record).map(|record| record.bytes()).sum();
        self.is_open = commit.is_none();
        self.is_at_edge = false;
        Batch { signals: std::mem::replace(&mut self.signals, rest), commit }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use watchd_proto::{History, KeyRange, Span, pb};

    use super::*;
    use crate::{Cause, Change, Event, Table};

    fn name() -> TableName {
        TableName::new("public", "t")
    }

    fn at(lsn: u64) -> Cursor {
        let version = Version { history: History(1), lsn: Lsn(lsn) };
        Cursor::new(1, version, [(name(), Span::default())].into())
    }

    fn table() -> Table {
        Table::new(name(), 0, KeyRange::default(), Arc::default())
    }

    fn event(lsn: u64) -> Signal {
        let change = Change::Truncate(table());
        let version = at(lsn).version();
        let commit_time = std::time::UNIX_EPOCH;
        Signal::Event(Event {
            change,
            version,
            ordinal: 0,
            xid: 0,
            commit_time,
            old: None,
            sighting: None,
        })
    }

    /// Each batch's size and commit, from LSN 10 on and three signals at a time.
    fn cut(limit: Option<u64>, signals: Vec<Signal>) -> Vec<(usize, Option<u64>)> {
        let limit = limit.map(|lsn| at(lsn).version());
        let mut batches = Batches::new(&[name()], Some(&at(10)), limit, 3);
        let mut taken = vec![];
        let mut signals = signals.into_iter();
        while !batches.is_exhausted() {
            if batches.has_room() {
                match signals.next() {
                    Some(signal) => batches.push(signal),
                    None => batches.end(),
                }
            } else {
                let Batch { signals, commit } = batches.take();
                taken.push((signals.len(), commit.map(|cursor| cursor.version().lsn.0)));
            }
        }
        taken
    }

    #[test]
    fn a_commit_never_falls_inside_a_transaction() {
        let events = [20, 30, 30, 30, 30, 40].map(event).into();
        assert_eq!(cut(None, events), [(1, Some(29)), (3, None), (1, Some(39))]);
    }

    #[test]
    fn after_a_resync_only_a_progress_is_committed() {
        let resync = Signal::Resync(table(), Cause::new(pb::Cause::default()));
        let signals = vec![resync, event(20), event(30), event(40), Signal::Progress(at(50))];
        assert_eq!(cut(Some(25), signals), [(3, None), (1, Some(50))]);
    }

    #[test]
    fn what_precedes_a_resync_is_committed_alone() {
        let resync = Signal::Resync(table(), Cause::new(pb::Cause::default()));
        let signals = vec![event(20), Signal::Progress(at(30)), resync, Signal::Progress(at(50))];
        assert_eq!(cut(None, signals), [(1, Some(30)), (1, Some(50))]);
    }

    #[test]
    fn nothing_is_committed_among_unobserved_versions() {
        let evidence = Evidence { precedes_unobserved: true, ..Evidence::default() };
        let edge = Signal::Progress(at(15).with_evidence(evidence));
        let signals = vec![edge, event(20), event(30), Signal::Progress(at(50))];
        assert_eq!(cut(Some(25), signals), [(0, Some(15)), (2, Some(50))]);
    }

    #[test]
    fn a_cut_between_events_has_their_sighting() {
        let sighting = Some(pb::Sighting { run: 2, through: 40, last_commit: None });
        let Signal::Event(event) = event(30) else { unreachable!() };
        let mut batches = Batches::new(&[name()], Some(&at(10)), None, 3);
        batches.push(Signal::Event(Event { sighting, ..event }));
        assert_eq!(batches.take().commit.unwrap().evidence().sighting, sighting);
    }

    #[test]
    fn it_ends_exactly_at_a_limit() {
        assert_eq!(cut(Some(25), [20, 30].map(event).into()), [(1, Some(25))]);
        assert_eq!(cut(Some(20), vec![event(20), Signal::Progress(at(50))]), [(1, Some(20))]);
    }
}
