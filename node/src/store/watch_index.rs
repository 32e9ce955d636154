//! Which of a replica's watches a batch concerns. The others neither wake for it nor read it.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use bytes::Bytes;
use intervaltree::IntervalTree;
use parking_lot::Mutex;
use tokio::sync::Notify;
use watchd_proto::{Batch, KeyRange, Position};

/// About how many keys can be compared in the time that it takes to index one range of keys.
const INDEXING_COST: usize = 32;

/// Some keys, for all who watch exactly those.
pub struct WatchedKeys {
    keys: KeyRange,
    /// Inclusive: the log has no event for these keys above it.
    last: Mutex<Position>,
    watchers: Mutex<Vec<Weak<Notify>>>,
    /// The number of the last batch that concerned it.
    batch: AtomicU64,
}

impl WatchedKeys {
    pub fn is_quiet_after(&self, position: Position) -> bool {
        position >= *self.last.lock()
    }

    /// Some of them may have ended.
    pub fn watcher_count(&self) -> usize {
        self.watchers.lock().len()
    }

    fn is_watched(&self) -> bool {
        self.watchers.lock().iter().any(|watcher| watcher.strong_count() > 0)
    }
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Point {
    Key(Bytes),
    AboveAll,
}

#[derive(Default)]
pub struct WatchIndex {
    all: HashMap<KeyRange, Arc<WatchedKeys>>,
    index: Option<IntervalTree<Point, Arc<WatchedKeys>>>,
    /// Those that are not in the index. They are tried one by one, until that has cost as much as a new index.
    unindexed: Vec<Arc<WatchedKeys>>,
    comparisons: usize,
    batches: u64,
    /// Those whose watchers have yet to be woken.
    due: Vec<Arc<WatchedKeys>>,
}

impl WatchIndex {
    /// `last` is the log's newest event. The entry is kept up for as long as `watcher` lives.
    pub fn add(
        &mut self,
        keys: &KeyRange,
        last: Position,
        watcher: &Arc<Notify>,
    ) -> Arc<WatchedKeys> {
        // Watches come and go on a table that never changes, too.
        if self.unindexed.len() > INDEXING_COST.max(self.all.len() / 2) {
            self.reindex();
        }
        let watched = self.all.entry(keys.clone()).or_insert_with(|| {
            let watched = Arc::new(WatchedKeys {
                keys: keys.clone(),
                last: Mutex::new(last),
                watchers: Mutex::default(),
                batch: AtomicU64::new(0),
            });
            self.unindexed.push(watched.clone());
            watched
        });
        let mut watchers = watched.watchers.lock();
        if watchers.len() == watchers.capacity() {
            watchers.retain(|other| other.strong_count() > 0);
        }
        watchers.push(Arc::downgrade(watcher));
        watched.clone()
    }

    fn reindex(&mut self) {
        self.all.retain(|_, watched| watched.is_watched());
        let entry = |watched: &Arc<WatchedKeys>| {
            let end = watched.keys.end.clone().map_or(Point::AboveAll, |end| Point::Key(end.0));
            (Point::Key(watched.keys.start.0.clone())..end, watched.clone())
        };
        self.index = (!self.all.is_empty()).then(|| self.all.values().map(entry).collect());
        self.unindexed.clear();
        self.comparisons = 0;
    }

    /// Call it before the frontier passes `events`.
    pub fn note(&mut self, events: &Batch) {
        let Some(last) = events.last().filter(|_| !self.all.is_empty()) else { return };
        self.comparisons += self.unindexed.len() * events.frames().count();
        if self.comparisons > INDEXING_COST * self.all.len() {
            self.reindex();
        }
        self.batches += 1;
        let mut concerned = 0;
        for event in events.frames() {
            let mut mark = |watched: &Arc<WatchedKeys>| {
                if watched.batch.load(Ordering::Relaxed) != self.batches {
                    watched.batch.store(self.batches, Ordering::Relaxed);
                    *watched.last.lock() = last.position();
                    self.due.push(watched.clone());
                    concerned += 1;
                }
            };
            if event.is_table_wide() {
                return self.all.values().for_each(mark);
            }
            let point = || Point::Key(events.bytes().slice_ref(event.key()));
            self.index
                .iter()
                .flat_map(|index| index.query_point(point()))
                .for_each(|hit| mark(&hit.value));
            self.unindexed
                .iter()
                .filter(|watched| watched.keys.contains(event.key()))
                .for_each(mark);
            if concerned == self.all.len() {
                return;
            }
        }
    }

    /// For when the replica has lost keys.
    pub fn note_loss(&mut self) {
        self.due.extend(self.all.values().cloned());
    }

    /// How many watchers [`Self::wake`] would wake, at most.
    pub fn due_count(&self) -> usize {
        self.due.iter().map(|watched| watched.watcher_count()).sum()
    }

    pub fn wake(&mut self) {
        for watched in self.due.drain(..) {
            let wake =
                |watcher: &Weak<Notify>| watcher.upgrade().map(|it| it.notify_one()).is_some();
            watched.watchers.lock().retain(wake);
        }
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
                    watches.push((index.add(&range, before, &watcher), watcher));
                    if ending < watches.len() {
                        watches.swap_remove(ending);
                    }
                    let mut events = BatchBuilder::default();
                    for key in &keys {
                        let op = if *key == 0 { Op::Truncate } else { Op::Insert };
                        events.push(Header { op, position, ..Header::default() }, &[*key], &[]);
                    }
                    index.note(&events.finish());
                    index.wake();
                    for (watched, watcher) in &watches {
                        let is_concerned = keys.iter().any(|key| *key == 0 || watched.keys.contains(&[*key]));
                        prop_assert_eq!(watcher.notified().now_or_never().is_some(), is_concerned);
                        prop_assert_eq!(watched.is_quiet_after(before), !is_concerned);
                    }
                }
            }
        }
}
