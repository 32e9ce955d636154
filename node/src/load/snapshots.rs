//! One snapshot of the source for all the tables that are waiting when it is taken.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::{OnceCell, watch};
use watchd_proto::pb;
use watchd_source::{Snapshot, Source, SourceError};

#[derive(Default)]
pub struct Snapshots {
    next: Mutex<Weak<SharedSnapshot>>,
}

/// The source keeps old rows for it until the last of its seeds has ended.
#[derive(Default)]
pub struct SharedSnapshot {
    taken: OnceCell<Result<Box<dyn Snapshot>, Arc<SourceError>>>,
    /// What keeps it from being taken.
    pub obstacle: watch::Sender<String>,
}

impl Snapshots {
    /// One that has yet to be taken, though the source may be about to fix its position.
    pub fn join(&self) -> Arc<SharedSnapshot> {
        let mut next = self.next.lock();
        let shared = next.upgrade().filter(|it| !it.is_taken()).unwrap_or_default();
        *next = Arc::downgrade(&shared);
        shared
    }
}

impl SharedSnapshot {
    pub fn is_taken(&self) -> bool {
        self.taken.initialized()
    }

    /// The first caller takes it. A failure is that of all, so that they do not each try in turn.
    pub async fn get(
        &self,
        source: &dyn Source,
        identity: &pb::SourceIdentity,
    ) -> Result<&dyn Snapshot, Arc<SourceError>> {
        let waiting = |what| _ = self.obstacle.send_replace(what);
        let take = async || source.snapshot(identity, &waiting).await.map_err(Arc::new);
        self.taken.get_or_init(take).await.as_deref().map_err(Arc::clone)
    }
}
