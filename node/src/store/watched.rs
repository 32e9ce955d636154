//! Some of a replica's rows, for all who watch exactly those.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::Notify;
use watchd_proto::Position;

pub struct Watched {
    quiet: Mutex<Quiet>,
    watchers: Mutex<Vec<Weak<Notify>>>,
    /// The number of the last batch that concerned it.
    batch: AtomicU64,
}

/// Where the log has no event for the rows.
#[derive(Clone, Copy, Default)]
struct Quiet {
    /// Exclusive: from here to its end.
    after: Position,
    /// Above the first, through the second.
    earlier: (Position, Position),
}

/// A batch that has just entered the log.
#[derive(Clone, Copy)]
pub struct NewBatch {
    pub number: u64,
    /// Exclusive and inclusive.
    pub after: Position,
    pub through: Position,
}

impl Watched {
    /// `last` is the log's newest event.
    pub fn new(last: Position) -> Arc<Self> {
        let quiet = Mutex::new(Quiet { after: last, ..Quiet::default() });
        Arc::new(Self { quiet, watchers: Mutex::default(), batch: AtomicU64::new(0) })
    }

    pub fn add(&self, watcher: &Arc<Notify>) {
        let mut watchers = self.watchers.lock();
        if watchers.len() == watchers.capacity() {
            watchers.retain(|other| other.strong_count() > 0);
        }
        watchers.push(Arc::downgrade(watcher));
    }

    /// Exclusive: where a watch that has read through `position` must go on. `None`: there is nothing.
    pub fn next_after(&self, position: Position) -> Option<Position> {
        let Quiet { after, earlier: (start, end) } = *self.quiet.lock();
        (position < after).then(|| if start <= position { end.max(position) } else { position })
    }

    /// Notes that `batch` concerns it. False if that was known.
    pub fn mark(&self, batch: NewBatch) -> bool {
        let is_new = self.batch.load(Ordering::Relaxed) != batch.number;
        if is_new {
            self.batch.store(batch.number, Ordering::Relaxed);
            let quiet = &mut *self.quiet.lock();
            *quiet = Quiet { after: batch.through, earlier: (quiet.after, batch.after) };
        }
        is_new
    }

    /// Some of them may have ended.
    pub fn watcher_count(&self) -> usize {
        self.watchers.lock().len()
    }

    pub fn is_watched(&self) -> bool {
        self.watchers.lock().iter().any(|watcher| watcher.strong_count() > 0)
    }

    pub fn wake(&self) {
        let wake = |watcher: &Weak<Notify>| watcher.upgrade().map(|it| it.notify_one()).is_some();
        self.watchers.lock().retain(wake);
    }
}
