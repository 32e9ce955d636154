//! A node's replicas: their rows and logs, and the one frontier that they share.
//!
//! Every batch of the feed is one atomic write of rows, log entries and the frontier. It is shown
//! to watchers at once, since PostgreSQL has committed it already; only the acknowledgement waits
//! for the disk. A transaction that spans batches moves `applied` but not the frontier, so it is
//! never visible in part, and a crash in the middle of it resumes at the next event.

mod changes;
mod damage;
mod db;
mod holdings;
mod horizon;
mod intake;
mod loading;
mod pinned;
mod replica;
mod retention;
#[cfg(test)]
mod tests;
mod topics;
mod writer;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use prost::Message;
use rocksdb::WriteBatch;
use tokio::sync::watch;
use watchd_proto::{Batch, History, Lsn, RangeId, TableId, Version, pb};

use self::db::{Db, IDENTITY, Identity, WITNESSED, decode};
pub use self::db::{FORMAT, StoreError};
pub use self::holdings::{Assigned, Replicas};
pub use self::loading::{Load, Origin};
pub use self::pinned::{Piece, Pinned};
pub use self::replica::{Reading, Replica};
use self::retention::LogPins;
pub use self::retention::Retention;
pub use self::topics::Topic;
use self::writer::Writer;

pub struct Store {
    db: Arc<Db>,
    writer: Mutex<Writer>,
    frontier: watch::Sender<Frontier>,
    replicas: watch::Sender<Arc<Replicas>>,
    log_pins: Mutex<LogPins>,
    /// The last time that the disk cost us a replica.
    pub disk_problem: Mutex<String>,
}

/// How far the ready replicas are complete. Published again on every word from the reader.
#[derive(Clone, Default)]
pub struct Frontier {
    pub history: History,
    /// Inclusive. Zero until the feed has been joined.
    pub through: Lsn,
    /// Rises while a large transaction is being applied.
    pub ordinal: u64,
    held: Arc<BTreeMap<u64, u64>>,
    /// Wide enough for every row and event through here.
    pub schemas: Arc<BTreeMap<TableId, Arc<pb::Schema>>>,
    /// The reader's connection that this came from.
    pub feed: u64,
}

impl Frontier {
    /// Inclusive: the progress that a table may show.
    pub fn visible(&self, table: TableId) -> Lsn {
        self.held.get(&table.0).map_or(self.through, |held| Lsn(*held).min(self.through))
    }
}

/// One message of the feed.
#[derive(Default)]
pub struct Update {
    pub start: Option<pb::FeedStart>,
    pub tables: Option<pb::FeedTables>,
    pub events: Batch,
    pub through: Lsn,
    pub last_commit: Option<pb::Commit>,
}

impl Store {
    pub fn open(dir: &Path) -> Result<Self, StoreError> {
        let db = Arc::new(Db::open(dir)?);
        intake::remove_unfinished(dir);
        let writer = Mutex::new(Writer::recover(db.clone())?);
        let (frontier, replicas, log_pins, disk_problem) = Default::default();
        let store = Self { db, writer, frontier, replicas, log_pins, disk_problem };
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

    pub fn frontiers(&self) -> watch::Receiver<Frontier> {
        self.frontier.subscribe()
    }

    pub fn frontier(&self) -> Frontier {
        self.frontier.borrow().clone()
    }

    pub fn replicas(&self) -> Arc<Replicas> {
        self.replicas.borrow().clone()
    }

    pub fn replica_changes(&self) -> watch::Receiver<Arc<Replicas>> {
        self.replicas.subscribe()
    }

    pub fn revision(&self) -> u64 {
        self.writer.lock().meta.revision
    }

    /// Where to join the feed, and the last commit by which to recognise it.
    pub fn position(&self) -> (Version, pb::Commit) {
        let meta = &self.writer.lock().meta;
        (Version { history: History(meta.history), lsn: Lsn(meta.through) }, meta.last_commit)
    }

    /// Gives up the keys that are not in `ranges`, and makes room for those that are new.
    /// The feed must be joined again afterwards, for exactly these ranges.
    pub fn assign(
        &self,
        history: History,
        revision: u64,
        ranges: &BTreeMap<RangeId, Assigned>,
    ) -> Result<(), StoreError> {
        self.write(|writer| writer.assign(history, revision, ranges))
    }

    pub fn apply(&self, update: Update) -> Result<(), StoreError> {
        self.write(|writer| writer.apply(update))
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
            self.give_up(replica, None)?;
        }
        read
    }

    /// Throws `replica` away, and has its keys join the feed again.
    pub fn give_up(&self, replica: &Replica, cause: Option<&pb::Cause>) -> Result<(), StoreError> {
        self.write(|writer| {
            let mut write = WriteBatch::default();
            writer.holdings.retire(&mut write, replica.id, cause);
            self.db.0.write(write)?;
            writer.start_loads();
            Ok(())
        })
    }

    /// Forces the store to disk, and returns a frontier that is safe there.
    pub async fn sync(&self) -> Result<Lsn, StoreError> {
        let (through, db) = (self.frontier.borrow().through, self.db.clone());
        let synced = tokio::task::spawn_blocking(move || db.0.sync()).await;
        match synced {
            Ok(synced) => Ok(synced.map(|()| through)?),
            // Only when the runtime is shutting down.
            Err(_) => std::future::pending().await,
        }
    }

    /// Runs `change`, and shows the result in the order that readers rely on: replicas, frontier, events.
    fn write<T>(
        &self,
        change: impl FnOnce(&mut Writer) -> Result<T, StoreError>,
    ) -> Result<T, StoreError> {
        let mut writer = self.writer.lock();
        let result = change(&mut writer)?;
        if let Some(replicas) = writer.holdings.take_unshown() {
            self.replicas.send_replace(replicas);
        }
        if let Some(frontier) = writer.take_frontier() {
            self.frontier.send_replace(frontier);
        }
        writer.holdings.touched.drain(..).for_each(|replica| replica.wake_watchers());
        Ok(result)
    }
}
