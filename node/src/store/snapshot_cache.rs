//! One snapshot for all the reads between two writes.

use std::sync::Arc;

use parking_lot::Mutex;

use super::db::{Db, DbSnapshot, META, Meta, StoreError, decode};

pub struct CachedSnapshot {
    /// From just before the snapshot was taken, so that it can only be too old to match.
    revision: [u64; 2],
    pub snapshot: Arc<DbSnapshot>,
    pub meta: Meta,
}

#[derive(Default)]
pub struct SnapshotCache(Mutex<Option<Arc<CachedSnapshot>>>);

impl SnapshotCache {
    /// It has every write that ended before the call.
    pub fn get(&self, db: &Arc<Db>) -> Result<Arc<CachedSnapshot>, StoreError> {
        let revision = db.revision();
        if let Some(cached) = self.0.lock().clone().filter(|it| it.revision == revision) {
            return Ok(cached);
        }
        let snapshot = DbSnapshot::of(db);
        let meta = decode(snapshot.borrow_dependent().get(META)?)?.unwrap_or_default();
        let cached = Arc::new(CachedSnapshot { revision, snapshot, meta });
        *self.0.lock() = Some(cached.clone());
        Ok(cached)
    }

    /// An old snapshot would keep old rows from being compacted away.
    pub fn clear(&self) {
        self.0.lock().take();
    }
}
