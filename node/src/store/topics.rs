//! Which of a replica's watches a batch concerns. The others neither wake for it nor read it.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use bytes::Bytes;
use intervaltree::IntervalTree;
use parking_lot::Mutex;
use tokio::sync::Notify;
use watchd_proto::{Batch, KeyRange, Position};

/// About how many keys can be compared in the time that it takes to index one topic.
const INDEXING_COST: usize = 32;

/// Some keys, for all who watch exactly those.
pub struct Topic {
    keys: KeyRange,
    /// Inclusive: the log has no event for these keys above it.
    last: Mutex<Position>,
    watchers: Mutex<Vec<Weak<Notify>>>,
    /// The number of the last batch that concerned it.
    batch: AtomicU64,
}

impl Topic {
    pub fn is_quiet_after(&self, position: Position) -> bool {
        position >= *self.last.lock()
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
pub struct Topics {
    all: HashMap<KeyRange, Arc<Topic>>,
    index: Option<IntervalTree<Point, Arc<Topic>>>,
    /// Those that are not in the index. They are tried one by one, until that has cost as much as a new index.
    newcomers: Vec<Arc<Topic>>,
    comparisons: usize,
    batches: u64,
    /// Those whose watchers have yet to be woken.
    due: Vec<Arc<Topic>>,
}

impl Topics {
    /// `last` is the log's newest event. The topic is kept up for as long as `watcher` lives.
    pub fn add(&mut self, keys: &KeyRange, last: Position, watcher: &Arc<Notify>) -> Arc<Topic> {
        // Watches come and go on a table that never changes, too.
        if self.newcomers.len() > INDEXING_COST.max(self.all.len() / 2) {
            self.reindex();
        }
        let topic = self.all.entry(keys.clone()).or_insert_with(|| {
            let (watchers, batch) = Default::default();
            let topic =
                Arc::new(Topic { keys: keys.clone(), last: Mutex::new(last), watchers, batch });
            self.newcomers.push(topic.clone());
            topic
        });
        let mut watchers = topic.watchers.lock();
        if watchers.len() == watchers.capacity() {
            watchers.retain(|other| other.strong_count() > 0);
        }
        watchers.push(Arc::downgrade(watcher));
        topic.clone()
    }

    fn reindex(&mut self) {
        self.all.retain(|_, topic| topic.is_watched());
        let entry = |topic: &Arc<Topic>| {
            let end = topic.keys.end.clone().map_or(Point::AboveAll, |end| Point::Key(end.0));
            (Point::Key(topic.keys.start.0.clone())..end, topic.clone())
        };
        self.index = (!self.all.is_empty()).then(|| self.all.values().map(entry).collect());
        (self.newcomers, self.comparisons) = Default::default();
    }

    /// Call it before the frontier passes `events`.
    pub fn note(&mut self, events: &Batch) {
        let Some(last) = events.last().filter(|_| !self.all.is_empty()) else { return };
        self.comparisons += self.newcomers.len() * events.frames().count();
        if self.comparisons > INDEXING_COST * self.all.len() {
            self.reindex();
        }
        self.batches += 1;
        let mut concerned = 0;
        for event in events.frames() {
            let mut mark = |topic: &Arc<Topic>| {
                if topic.batch.load(Ordering::Relaxed) != self.batches {
                    topic.batch.store(self.batches, Ordering::Relaxed);
                    *topic.last.lock() = last.position();
                    self.due.push(topic.clone());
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
            self.newcomers.iter().filter(|topic| topic.keys.contains(event.key())).for_each(mark);
            if concerned == self.all.len() {
                return;
            }
        }
    }

    /// For when the replica has lost keys.
    pub fn note_loss(&mut self) {
        self.due.extend(self.all.values().cloned());
    }

    pub fn wake(&mut self) {
        for topic in self.due.drain(..) {
            let wake =
                |watcher: &Weak<Notify>| watcher.upgrade().map(|it| it.notify_one()).is_some();
            topic.watchers.lock().retain(wake);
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
            let (mut topics, mut watches) = (Topics::default(), Vec::new());
            for (lsn, (start, end, ending, keys)) in (1..).zip(steps) {
                let (before, position) = (Position::end_of(Lsn(lsn - 1)), Position::end_of(Lsn(lsn)));
                let range = KeyRange { start: vec![start].into(), end: (end < 24).then(|| vec![end].into()) };
                let watcher = Arc::new(Notify::new());
                watches.push((topics.add(&range, before, &watcher), watcher));
                if ending < watches.len() {
                    watches.swap_remove(ending);
                }
                let mut events = BatchBuilder::default();
                for key in &keys {
                    let op = if *key == 0 { Op::Truncate } else { Op::Insert };
                    events.push(Header { op, position, ..Header::default() }, &[*key], &[]);
                }
                topics.note(&events.finish());
                topics.wake();
                for (topic, watcher) in &watches {
                    let is_concerned = keys.iter().any(|key| *key == 0 || topic.keys.contains(&[*key]));
                    prop_assert_eq!(watcher.notified().now_or_never().is_some(), is_concerned);
                    prop_assert_eq!(topic.is_quiet_after(before), !is_concerned);
                }
            }
        }
    }
}
