//! The member's RocksDB database, used off the async threads.
//!
//! Writes share one write-ahead log, so a crash keeps a prefix of them, and a sync makes all
//! earlier writes durable. That is the ordering Raft needs among votes, entries and snapshots.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::RwLock;
use rocksdb::{BlockBasedOptions, Cache, DB, Options, WriteBatch};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::{mpsc, oneshot};
use tokio::task::spawn_blocking;
use watchd_net::server::claim_data_dir;
use watchd_storage::{Database, Error};

use super::format;
use super::rollback::{self, START_EMPTY};

const WRITE_BUFFER_BYTES: usize = 4 << 20;
const BLOCK_CACHE_BYTES: usize = 2 << 20;
const INFO_LOG_BYTES: usize = 1 << 20;

/// The values that are stored once. Their keys sort below those of the log's entries.
#[derive(Clone, Copy)]
pub(super) enum Record {
    MemberId = 1,
    Vote = 2,
    Committed = 3,
    Purged = 4,
    Snapshot = 5,
    Removed = 6,
}

impl Record {
    pub fn key(self) -> [u8; 1] {
        [self as u8]
    }
}

type AfterSync = Box<dyn FnOnce(io::Result<()>) + Send>;

/// `None` once closed, so that the lock is released whoever still has a handle.
type SharedDb = Arc<RwLock<Option<Database>>>;

#[derive(Clone)]
pub(super) struct Disk {
    pub directory: PathBuf,
    db: SharedDb,
    /// Has no more than one item for each write that Raft has in flight.
    awaiting_sync: mpsc::UnboundedSender<AfterSync>,
}

impl Disk {
    pub async fn open(directory: &Path) -> anyhow::Result<Self> {
        let directory = directory.to_owned();
        let path = directory.clone();
        let db = Arc::new(RwLock::new(Some(spawn_blocking(move || open_db(&path)).await??)));
        let (awaiting_sync, queue) = mpsc::unbounded_channel();
        tokio::spawn(sync_in_batches(db.clone(), queue));
        Ok(Self { directory, db, awaiting_sync })
    }

    pub async fn close(&self) {
        let db = self.db.clone();
        // This fails only while the runtime is going down, which closes the database too.
        let _ = spawn_blocking(move || drop(db.write().take())).await;
    }

    pub async fn with_db<T: Send + 'static>(
        &self,
        work: impl FnOnce(&DB) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        with_db(self.db.clone(), |db| work(db)).await
    }

    pub async fn get<T: DeserializeOwned + Send + 'static>(
        &self,
        record: Record,
    ) -> io::Result<Option<T>> {
        self.with_db(move |db| {
            let bytes = db.get_pinned(record.key()).map_err(io::Error::other)?;
            bytes.map(|bytes| format::decode(&bytes)).transpose()
        })
        .await
    }

    /// Readable on return, and durable after the next sync.
    pub async fn put(
        &self,
        record: Record,
        value: impl Serialize + Send + 'static,
    ) -> io::Result<()> {
        self.with_db(move |db| {
            db.put(record.key(), format::encode(&value)?).map_err(io::Error::other)
        })
        .await
    }

    /// Readable on return, and durable after the next sync.
    pub async fn write(&self, batch: WriteBatch) -> io::Result<()> {
        self.with_db(move |db| db.write(batch).map_err(io::Error::other)).await
    }

    /// Calls `done` once every write so far is durable. Calls are made in the order asked for.
    pub fn after_sync(&self, done: impl FnOnce(io::Result<()>) + Send + 'static) -> io::Result<()> {
        self.awaiting_sync.send(Box::new(done)).map_err(|_| closed())
    }

    pub async fn sync(&self) -> io::Result<()> {
        let (done, synced) = oneshot::channel();
        self.after_sync(move |result| drop(done.send(result)))?;
        synced.await.map_err(|_| closed())?
    }
}

fn open_db(directory: &Path) -> anyhow::Result<Database> {
    let mut table = BlockBasedOptions::default();
    table.set_block_cache(&Cache::new_lru_cache(BLOCK_CACHE_BYTES));
    let mut options = Options::default();
    options.set_block_based_table_factory(&table);
    options.set_write_buffer_size(WRITE_BUFFER_BYTES);
    options.set_max_log_file_size(INFO_LOG_BYTES);
    options.set_keep_log_file_num(2);

    let shown = directory.display();
    claim_data_dir(directory, "coordinator", format::FORMAT)?;
    rollback::check_unmarked(directory)?;
    Database::open(directory, &options, &[], usize::MAX).map_err(|error| {
        if let Error::Damaged(damage) = &error {
            return anyhow::anyhow!(
                "the data directory {shown} is damaged: {damage}. {START_EMPTY}"
            );
        }
        // RocksDB reports a lock that is taken as a plain I/O error.
        let is_locked =
            ["While lock file", "lock hold by"].iter().any(|s| error.to_string().contains(s));
        let advice = if is_locked {
            "is in use by another coordinator: stop that one, or give each its own directory"
        } else {
            "cannot be opened: it must be writable by this user, on a disk with free space"
        };
        anyhow::Error::new(error).context(format!("the data directory {shown} {advice}"))
    })
}

async fn with_db<T: Send + 'static>(
    db: SharedDb,
    work: impl FnOnce(&Database) -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    spawn_blocking(move || work(db.read().as_ref().ok_or_else(closed)?)).await?
}

/// One fsync serves all who asked while the previous one ran.
async fn sync_in_batches(db: SharedDb, mut queue: mpsc::UnboundedReceiver<AfterSync>) {
    let mut batch = Vec::new();
    while queue.recv_many(&mut batch, usize::MAX).await > 0 {
        let result = with_db(db.clone(), |db| db.sync().map_err(io::Error::other)).await;
        for done in batch.drain(..) {
            done(result.as_ref().copied().map_err(|error| io::Error::other(error.to_string())));
        }
        // The kernel may have dropped the pages, so a later success would prove nothing.
        if result.is_err() {
            queue.close();
            while let Some(done) = queue.recv().await {
                done(Err(closed()));
            }
        }
    }
}

fn closed() -> io::Error {
    io::Error::other("the coordinator's database is closed")
}
