//! Keeps the log above a snapshot that is being served, for the watch that will follow it.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use watchd_proto::{Lsn, TableId};

/// A consumer needs the log from its snapshot on, and asks for it only once it has the rows.
const PIN_GRACE: Duration = Duration::from_secs(10);

/// For each table and version under which a snapshot is served: by how many, and when one last ended.
#[derive(Default)]
pub struct LogPins(Mutex<BTreeMap<(TableId, Lsn), (usize, Instant)>>);

/// Keeps a table's log above a version until shortly after it is dropped.
pub struct LogPin<'a>(&'a LogPins, (TableId, Lsn));

impl Drop for LogPin<'_> {
    fn drop(&mut self) {
        if let Some((users, ended)) = self.0.0.lock().get_mut(&self.1) {
            *users -= 1;
            *ended = Instant::now();
        }
    }
}

impl LogPins {
    pub fn pin(&self, table: TableId, after: Lsn) -> LogPin<'_> {
        self.0.lock().entry((table, after)).or_insert((0, Instant::now())).0 += 1;
        LogPin(self, (table, after))
    }

    pub(super) fn oldest(&self) -> BTreeMap<TableId, Lsn> {
        let mut pins = self.0.lock();
        pins.retain(|_, (users, ended)| *users > 0 || ended.elapsed() < PIN_GRACE);
        let mut oldest = BTreeMap::new();
        for (table, lsn) in pins.keys() {
            oldest.entry(*table).or_insert(*lsn);
        }
        oldest
    }
}
