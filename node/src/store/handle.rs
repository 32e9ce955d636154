//! The store as its users share it. Other files add what concerns loading, pinning and trimming.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use prost::Message;
use rocksdb::WriteBatch;
use tokio::sync::watch;
use watchd_proto::{History, Lsn, TableId, Version, pb};

use super::db::{Db, IDENTITY, Identity, StoreError, WITNESSED, decode};
use super::frontier::{Frontier, Preview, Update};
use super::ingest::{RowIngest, remove_unfinished};
use super::log_pins::LogPins;
use super::replica::{Load, Replica};
use super::replica_set::ReplicaIndex;
use super::snapshot_cache::SnapshotCache;
use super::writer::{Assignment, Writer};

pub struct Store {
    pub(super) db: Arc<Db>,
    pub(super) writer: Mutex<Writer>,
    frontier: watch::Sender<Arc<Frontier>>,
    replicas: watch::Sender<Arc<ReplicaIndex>>,
    pub(super) snapshot_cache: SnapshotCache,
    pub(super) preview: Mutex<Option<Arc<Preview>>>,
    pub(super) wanted_indexes: Mutex<BTreeMap<TableId, Vec<String>>>,
    pub log_pins: LogPins,
    /// The last time that the disk cost us a replica.
    pub disk_problem: Mutex<String>,
}

impl Store {
    pub fn open(dir: &Path) -> Result<Self, StoreError> {
        let db = Arc::new(Db::open(dir)?);
        remove_unfinished(dir);
        let store = Self {
            writer: Mutex::new(Writer::recover(db.clone())?),
            db,
            frontier: watch::Sender::default(),
            replicas: watch::Sender::default(),
            snapshot_cache: SnapshotCache::default(),
            preview: Mutex::default(),
            wanted_indexes: Mutex::default(),
            log_pins: LogPins::default(),
            disk_problem: Mutex::default(),
        };
        store.write(|_| Ok(()))?;
        Ok(store)
    }

    /// The node's name, and a number that is this store's alone. Without `name` it keeps its first.
    pub fn identify(
        &self,
        name: Option<String>,
        default_name: &str,
    ) -> Result<pb::NodeRole, StoreError> {
        let fresh = || Identity { name: default_name.to_owned(), store: rand::random() };
        let known = decode(self.db.0.get(IDENTITY)?)?.unwrap_or_else(fresh);
        let identity = Identity { name: name.unwrap_or(known.name), ..known };
        self.db.0.put(IDENTITY, identity.encode_to_vec())?;
        Ok(pb::NodeRole { name: identity.name, store: identity.store, zone: String::new() })
    }

    /// The latest value of the coordinators' counter that was given to [`Self::witness`].
    pub fn witnessed(&self) -> Result<pb::CounterValue, StoreError> {
        Ok(decode(self.db.0.get(WITNESSED)?)?.unwrap_or_default())
    }

    pub fn witness(&self, value: pb::CounterValue) -> Result<(), StoreError> {
        Ok(self.db.0.put(WITNESSED, value.encode_to_vec())?)
    }

    pub fn frontiers(&self) -> watch::Receiver<Arc<Frontier>> {
        self.frontier.subscribe()
    }

    pub fn frontier(&self) -> Arc<Frontier> {
        self.frontier.borrow().clone()
    }

    pub fn replicas(&self) -> Arc<ReplicaIndex> {
        self.replicas.borrow().clone()
    }

    pub fn replica_changes(&self) -> watch::Receiver<Arc<ReplicaIndex>> {
        self.replicas.subscribe()
    }

    pub fn revision(&self) -> u64 {
        self.writer.lock().meta.revision
    }

    /// Where to join the feed, what it has beyond that, and the last commit by which to recognise it.
    pub fn position(&self) -> (Version, pb::Applied, pb::Commit) {
        let meta = &self.writer.lock().meta;
        let lagging = meta.lagging.iter().map(|(table, reach)| (*table, reach.applied)).collect();
        let applied = pb::Applied { through: meta.through, lagging };
        (Version { history: History(meta.history), lsn: meta.least() }, applied, meta.last_commit)
    }

    /// Gives up the keys that are not assigned, and makes room for those that are new.
    /// The feed must be joined again afterwards, for exactly these ranges.
    pub fn assign(&self, assignment: &Assignment) -> Result<(), StoreError> {
        self.write(|writer| writer.assign(assignment))
    }

    pub fn apply(&self, update: Update) -> Result<(), StoreError> {
        self.write(|writer| writer.apply(update))
    }

    /// `loads` are of one table.
    pub fn ingest(&self, loads: &[Load]) -> RowIngest<'_> {
        RowIngest::new(&self.db, loads)
    }

    /// Passes on the result of reading `replica`. If that showed damage, the replica is loaded again.
    pub fn checked<T>(
        &self,
        replica: &Replica,
        read: Result<T, StoreError>,
    ) -> Result<T, StoreError> {
        if let Some(error) =
            read.as_ref().err().filter(|error| error.is_damage() && !replica.is_retired())
        {
            let problem = format!("a replica was damaged on disk, and has been given up: {error}");
            tracing::error!("{problem}");
            *self.disk_problem.lock() = problem;
            self.discard(replica, None)?;
        }
        read
    }

    /// Throws `replica` away, and has its keys join the feed again.
    pub fn discard(&self, replica: &Replica, cause: Option<&pb::Cause>) -> Result<(), StoreError> {
        self.write(|writer| {
            let mut write = WriteBatch::default();
            writer.replicas.retire(&mut write, replica.id, cause);
            self.db.0.write(write)?;
            writer.start_loads();
            Ok(())
        })
    }

    /// Forces the store to disk, and returns a frontier that is safe there.
    pub async fn sync(&self) -> Result<Lsn, StoreError> {
        let through = self.frontier.borrow().least();
        let db = self.db.clone();
        let synced = tokio::task::spawn_blocking(move || db.0.sync()).await;
        match synced {
            Ok(synced) => Ok(synced.map(|()| through)?),
            // Only when the runtime is shutting down.
            Err(_) => std::future::pending().await,
        }
    }

    /// Runs `change`, and shows the result in the order that readers rely on: replicas, frontier, events.
    pub(super) fn write<T>(
        &self,
        change: impl FnOnce(&mut Writer) -> Result<T, StoreError>,
    ) -> Result<T, StoreError> {
        let mut writer = self.writer.lock();
        let result = change(&mut writer)?;
        self.snapshot_cache.clear();
        if let Some(replicas) = writer.replicas.take_unpublished() {
            self.replicas.send_replace(replicas);
        }
        if let Some(frontier) = writer.take_frontier() {
            self.frontier.send_replace(frontier.into());
        }
        writer.replicas.touched.drain(..).for_each(|replica| replica.wake_watchers());
        Ok(result)
    }
}
