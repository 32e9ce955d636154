//! What a node's loads are doing, for those who wait for them.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use watchd_proto::{Lsn, TableId};

#[derive(Clone)]
pub enum Activity {
    Busy(String),
    /// Only a change in the source can help. If a position is given, there was none through it.
    Refused(String, Option<Lsn>),
}

#[derive(Default)]
pub struct LoadStatus {
    pub(super) activities: Mutex<BTreeMap<TableId, Activity>>,
    headway: AtomicU64,
}

impl LoadStatus {
    pub fn activity(&self, table: TableId) -> Option<Activity> {
        self.activities.lock().get(&table).cloned()
    }

    /// A number that rises while any load or comparison gets further.
    pub fn headway(&self) -> u64 {
        self.headway.load(Ordering::Relaxed)
    }

    pub fn note_headway(&self) {
        self.headway.fetch_add(1, Ordering::Relaxed);
    }
}
