//! Which of a replica's watches a batch concerns. The others neither wake for it nor read it.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use intervaltree::IntervalTree;
use smallvec::{SmallVec, smallvec};
use tokio::sync::Notify;
use watchd_proto::{Batch, KeyRange, Position, Test};

use super::value_watches::ValueWatches;
use super::watched::{NewBatch, Watched};

/// About how many keys can be compared in the time that it takes to index one range of keys.
const INDEXING_COST: usize = 32;

/// What a watch wants of a replica's log.
pub struct Interest<'a> {
    pub keys: &'a KeyRange,
    /// A condition that its rows must meet.
    pub test: Option<&'a Test>,
    pub needs_old: bool,
}

/// One watch's place in the index.
pub struct Subscription {
    entries: SmallVec<[Arc<Watched>; 1]>,
    _needs_old: Option<Arc<()>>,
}

impl Subscription {
    /// Exclusive: where it must go on, having read through `position`. `None`: the log has nothing for it.
    pub fn next_after(&self, position: Position) -> Option<Position> {
        self.entries.iter().filter_map(|watched| watched.next_after(position)).min()
    }

    /// How many watch the same rows. Some of them may have ended.
    pub fn watcher_count(&self) -> usize {
        self.entries.first().map_or(0, |watched| watched.watcher_count())
    }
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Point {
    Key(Bytes),
    AboveAll,
}

#[derive(Default)]
pub struct WatchIndex {
    all: HashMap<KeyRange, Arc<Watched>>,
    index: Option<IntervalTree<Point, Arc<Watched>>>,
    /// Those that are not in the index. They are tried one by one, until that has cost as much as a new index.
    unindexed: Vec<(KeyRange, Arc<Watched>)>,
    comparisons: usize,
    /// These are in none of the above.
    by_value: ValueWatches,
    /// Each watch that needs old rows has a clone.
    needs_old: Arc<()>,
    batches: u64,
    /// Those whose watchers have yet to be woken.
    due: Vec<Arc<Watched>>,
}

impl WatchIndex {
    /// `last` is the log's newest event. The subscription is kept up for as long as `watcher` lives.
    pub fn add(
        &mut self,
        Interest { keys, test, needs_old }: Interest<'_>,
        last: Position,
        watcher: &Arc<Notify>,
    ) -> Subscription {
        let listed = test.and_then(|test| Some((&test.column, test.hashes()?)));
        let entries: SmallVec<_> = match listed.filter(|(_, hashes)| !hashes.is_empty()) {
            Some((column, hashes)) => {
                // Each addition counts for more than an entry, or tidying would never catch up.
                self.by_value.tidy(8 * hashes.len());
                hashes.into_iter().map(|hash| self.by_value.entry(column, hash, last)).collect()
            }
            None => smallvec![self.entry(keys, last)],
        };
        entries.iter().for_each(|watched: &Arc<Watched>| watched.add(watcher));
        Subscription { entries, _needs_old: needs_old.then(|| self.needs_old.clone()) }
    }

    fn entry(&mut self, keys: &KeyRange, last: Position) -> Arc<Watched> {
        // Watches come and go on a table that never changes, too.
        if self.unindexed.len() > INDEXING_COST.max(self.all.len() / 2) {
            self.reindex();
        }
        let entry = self.all.entry(keys.clone()).or_insert_with(|| {
            let watched = Watched::new(last);
            self.unindexed.push((keys.clone(), watched.clone()));
            watched
        });
        entry.clone()
    }

    fn reindex(&mut self) {
        self.all.retain(|_, watched| watched.is_watched());
        let entry = |(keys, watched): (&KeyRange, &Arc<Watched>)| {
            let end = keys.end.clone().map_or(Point::AboveAll, |end| Point::Key(end.0));
            (Point::Key(keys.start.0.clone())..end, watched.clone())
        };
        self.index = (!self.all.is_empty()).then(|| self.all.iter().map(entry).collect());
        self.unindexed.clear();
        self.comparisons = 0;
    }

    pub fn needs_old(&self) -> bool {
        Arc::strong_count(&self.needs_old) > 1
    }

    /// For events of the log, with their old rows, that follow `after`. Call it before the frontier passes them.
    pub fn note(&mut self, events: &Batch, after: Position) {
        let Some(batch) = self.note_keys(events, after) else { return };
        if self.by_value.is_empty() {
            return;
        }
        let mut mark = |it: &Arc<Watched>| self.due.extend(it.mark(batch).then(|| it.clone()));
        let mut buffers = Default::default();
        let mut count = 0;
        for event in events.frames() {
            match event.is_table_wide() {
                true => self.by_value.all().for_each(&mut mark),
                false => self.by_value.concerned(event, &mut buffers, &mut mark),
            }
            count += 1;
        }
        self.by_value.tidy(count);
    }

    /// The same for the watches of keys alone, which need no old rows.
    pub fn note_keys(&mut self, events: &Batch, after: Position) -> Option<NewBatch> {
        self.batches += 1;
        let batch = NewBatch { number: self.batches, after, through: events.last()?.position() };
        if !self.unindexed.is_empty() {
            self.comparisons += self.unindexed.len() * events.frames().count();
        }
        if self.comparisons > INDEXING_COST * self.all.len() {
            self.reindex();
        }
        let all_due = self.due.len() + self.all.len();
        for event in events.frames() {
            if self.due.len() == all_due {
                break;
            }
            let mark = |it: &Arc<Watched>| self.due.extend(it.mark(batch).then(|| it.clone()));
            if event.is_table_wide() {
                self.all.values().for_each(mark);
                break;
            }
            let point = || Point::Key(events.bytes().slice_ref(event.key()));
            let indexed = self.index.iter().flat_map(|index| index.query_point(point()));
            let others = self.unindexed.iter().filter(|(keys, _)| keys.contains(event.key()));
            indexed.map(|hit| &hit.value).chain(others.map(|(_, watched)| watched)).for_each(mark);
        }
        Some(batch)
    }

    /// For when the replica has lost keys.
    pub fn note_loss(&mut self) {
        self.due.extend(self.all.values().chain(self.by_value.all()).cloned());
    }

    /// For when the log has been cut, so that its positions will come again. Its watches must be ending.
    pub fn forget(&mut self) {
        self.note_loss();
        *self = Self { due: std::mem::take(&mut self.due), ..Self::default() };
    }

    /// How many watchers [`Self::wake`] would wake, at most.
    pub fn due_count(&self) -> usize {
        self.due.iter().map(|watched| watched.watcher_count()).sum()
    }

    pub fn wake(&mut self) {
        self.due.drain(..).for_each(|watched| watched.wake());
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use watchd_proto::{BatchBuilder, Header, Lsn, Op};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, failure_persistence: None, ..ProptestConfig::default() })]

        /// Before each batch, one watch begins and one may end. A key of 0 stands for a truncate.
        #[test]
        fn a_batch_wakes_exactly_the_watches_that_a_linear_scan_finds(
            steps in vec((0..24u8, 0..26u8, 0..200usize, vec(0..24u8, 1..6)), 1..120),
        ) {
            let mut index = WatchIndex::default();
            let mut watches = Vec::new();
            for (lsn, (start, end, ending, keys)) in (1..).zip(steps) {
                let before = Position::end_of(Lsn(lsn - 1));
                let position = Position::end_of(Lsn(lsn));
                let range = KeyRange { start: vec![start].into(), end: (end < 24).then(|| vec![end].into()) };
                let watcher = Arc::new(Notify::new());
                let interest = Interest { keys: &range, test: None, needs_old: false };
                watches.push((index.add(interest, before, &watcher), watcher, range, before));
                if ending < watches.len() {
                    watches.swap_remove(ending);
                }
                let mut events = BatchBuilder::default();
                for key in &keys {
                    let op = if *key == 0 { Op::Truncate } else { Op::Insert };
                    events.push(Header { op, position, ..Header::default() }, &[*key], &[]);
                }
                index.note(&events.finish(), before);
                index.wake();
                for (subscription, watcher, range, read) in &mut watches {
                    let is_concerned = keys.iter().any(|key| *key == 0 || range.contains(&[*key]));
                    prop_assert_eq!(watcher.notified().now_or_never().is_some(), is_concerned);
                    // It passes over every batch since the last that it read.
                    prop_assert_eq!(subscription.next_after(*read), is_concerned.then_some(before));
                    *read = if is_concerned { position } else { *read };
                }
            }
        }
    }
}
