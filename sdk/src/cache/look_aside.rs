//! Values that are loaded on a miss, and dropped when the watch says that their rows changed.
//!
//! A fill is registered before its loader starts, and from then on is told of each commit to its key.
//! It is kept only once the watch has passed all that the loader can have seen, and only if the
//! loader saw each of those commits. Both steps and every invalidation hold one lock, so a commit
//! either stops the fill or finds its entry.
//!
//! Entries belong to a generation, which ends with the copy, and at a resync, a truncate, an alter,
//! a repair or a new history. A fill that outlasts its generation is cancelled, and the next generation takes no
//! fill before its first progress. Only after the last two does it inherit the entries: the repair's
//! differences drop those that are wrong, but have no commit by which to judge a fill.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use quick_cache::sync::{Cache, DefaultLifecycle};
use quick_cache::{DefaultHashBuilder, OptionsBuilder, Weighter};
use tokio::sync::{Semaphore, watch};
use tokio::task::AbortHandle;
use tokio_util::sync::CancellationToken;
use watchd_net::cluster::{Retry, WaitReason};
use watchd_proto::{Key, Version, planted};

use super::fill::{Commit, LoadOutcome, Loader};
use super::tables::{ProjectionFactory, ShardedTables};
use super::{CacheWriter, Contents, Flow, Found, NewWriter, Value};
use crate::{Answer, Error, Event, Signal};

const FILLS_MAX: usize = 1024;
/// Commits to one key during one fill.
const COMMITS_MAX: usize = 65_536;
/// What an entry takes beyond its key and value.
const ENTRY_BYTES: u64 = 128;
/// Only a hint, by which the cache sizes its memory of evicted keys.
const TYPICAL_BYTES: u64 = 1024;

/// `None`: the value reflects no single version, so try again.
type Filled<V> = Result<Option<Answer<Arc<V>>>, Error>;

/// A load under way, for all who miss its key.
pub struct Fill<V> {
    pub result: Shared<BoxFuture<'static, Filled<V>>>,
    pub wait_reason: WaitReason,
}

impl<V> Clone for Fill<V> {
    fn clone(&self) -> Self {
        Self { result: self.result.clone(), wait_reason: self.wait_reason.clone() }
    }
}

struct Entry<V> {
    value: Arc<V>,
    /// It is right from this version until it is removed.
    since: Version,
    bytes: u64,
}

#[derive(Clone)]
struct ByBytes;

impl<V> Weighter<(u64, Key), Arc<Entry<V>>> for ByBytes {
    fn weight(&self, (_, key): &(u64, Key), entry: &Arc<Entry<V>>) -> u64 {
        entry.bytes.saturating_add(key.0.len() as u64 + ENTRY_BYTES)
    }
}

/// What all of a member's ranges share, so that one bound holds for them together.
struct Store<V> {
    tables: Arc<ShardedTables>,
    loader: Loader<V>,
    entries: Cache<(u64, Key), Arc<Entry<V>>, ByBytes>,
    generations: AtomicU64,
    fills: Arc<Semaphore>,
}

struct Generation<V> {
    /// Part of the key of each entry. A change to a shared table drops them all by drawing another.
    id: AtomicU64,
    store: Arc<Store<V>>,
    keeps_fills: bool,
    fills: Mutex<Fills<V>>,
    progress: watch::Sender<Option<Version>>,
    ended: CancellationToken,
}

struct Fills<V> {
    /// The newest version of which any event or progress has come.
    reached: Option<Version>,
    running: HashMap<Key, Running<V>>,
}

struct Running<V> {
    fill: Fill<V>,
    commits: Vec<Commit>,
    task: AbortHandle,
}

impl<V> Running<V> {
    fn note(&mut self, event: &Event) {
        let commit = Commit { version: event.version, xid: event.xid };
        if self.commits.last() != Some(&commit) && self.commits.len() < COMMITS_MAX {
            self.commits.push(commit);
        }
    }
}

struct LookAsideWriter<V>(Arc<Generation<V>>);

pub fn factory<V: Send + Sync + 'static>(
    tables: Arc<ShardedTables>,
    loader: Loader<V>,
    capacity_bytes: u64,
) -> Result<ProjectionFactory<V>, Error> {
    let options = OptionsBuilder::new()
        .shards(1)
        .weight_capacity(capacity_bytes)
        .estimated_items_capacity((capacity_bytes / TYPICAL_BYTES).clamp(64, 1 << 20) as usize)
        .build()
        .map_err(|error| Error::Invalid(error.to_string()))?;
    let store = Arc::new(Store {
        tables: tables.clone(),
        loader,
        entries: Cache::with_options(
            options,
            ByBytes,
            DefaultHashBuilder::default(),
            DefaultLifecycle::default(),
        ),
        generations: AtomicU64::new(0),
        fills: Arc::new(Semaphore::new(FILLS_MAX)),
    });
    let new_writer = |keeps_fills| -> NewWriter<V> {
        let store = store.clone();
        Arc::new(move || Box::new(LookAsideWriter::new(&store, keeps_fills)))
    };
    Ok(ProjectionFactory {
        wants_old: tables.has_shard_column(),
        tables,
        new_writer: new_writer(true),
        new_transient_writer: new_writer(false),
        changes_only: true,
    })
}

impl<V> LookAsideWriter<V> {
    fn new(store: &Arc<Store<V>>, keeps_fills: bool) -> Self {
        Self(Arc::new(Generation {
            id: store.generations.fetch_add(1, Ordering::Relaxed).into(),
            store: store.clone(),
            keeps_fills,
            fills: Mutex::new(Fills { reached: None, running: HashMap::new() }),
            progress: watch::Sender::new(None),
            ended: CancellationToken::new(),
        }))
    }

    /// Begins a generation that inherits the entries.
    fn cancel_fills(&mut self) {
        let next = Self::new(&self.0.store, self.0.keeps_fills);
        next.0.id.store(self.0.id.load(Ordering::SeqCst), Ordering::SeqCst);
        *self = next;
    }
}

impl<V> Drop for LookAsideWriter<V> {
    fn drop(&mut self) {
        self.0.ended.cancel();
        // A fill that has its value already must not add to entries that are inherited.
        self.0.fills.lock().running.clear();
    }
}

impl<V: Send + Sync + 'static> CacheWriter<V> for LookAsideWriter<V> {
    fn apply(&mut self, signal: &Signal) -> Flow {
        let Generation { store, keeps_fills, fills, .. } = &*self.0;
        match (signal, signal.record()) {
            (Signal::Event(event), Some(record)) => {
                let mut fills = fills.lock();
                fills.reached = Some(event.version);
                for (key, _) in store.tables.split(event, record) {
                    match &key {
                        Some(key) => {
                            fills.running.get_mut(key).into_iter().for_each(|it| it.note(event))
                        }
                        None => fills.running.values_mut().for_each(|fill| fill.note(event)),
                    }
                    self.0.invalidate(key);
                }
            }
            (Signal::Row(record) | Signal::Remove(record), _) => {
                self.0.invalidate(store.tables.shard_key_of(record))
            }
            // With a shard column, a repair does not say under which key a row that it replaces was.
            (Signal::Repair(_), _) if !store.tables.has_shard_column() => self.cancel_fills(),
            (Signal::Event(_) | Signal::Resync(..) | Signal::Alter(_) | Signal::Repair(_), _) => {
                *self = Self::new(store, *keeps_fills)
            }
            _ => {}
        }
        Flow::Continue
    }

    /// A fill that missed a commit answers for the version before that, which may be one of these.
    fn pass_unobserved(&mut self) {
        self.cancel_fills();
    }

    fn publish(&mut self, version: Version) -> Arc<dyn Contents<V>> {
        // After a failover, they may be waiting for a version that will never come.
        if self.0.progress.borrow().is_some_and(|last| last.history != version.history) {
            self.cancel_fills();
        }
        self.0.fills.lock().reached = Some(version);
        self.0.progress.send_replace(Some(version));
        self.0.clone()
    }

    /// Eviction keeps it within the capacity, however many ranges there are.
    fn bytes(&self) -> u64 {
        0
    }
}

impl<V: Send + Sync + 'static> Contents<V> for Generation<V> {
    fn lookup(&self, key: &Key) -> Result<Option<Found<V>>, Error> {
        let entry = self.store.entries.get(&self.entry_key(key));
        Ok(entry.map(|entry| Found {
            value: Value::Shared(entry.value.clone()),
            since: Some(entry.since),
        }))
    }

    fn fill(self: Arc<Self>, key: &Key) -> Result<Option<Fill<V>>, Error> {
        let mut fills = self.fills.lock();
        let Some(reached) = fills.reached.filter(|_| !self.ended.is_cancelled()) else {
            return Ok(None);
        };
        // A task that is still registered when it has ended was stopped with its runtime.
        if let Some(running) = fills.running.get(key).filter(|running| !running.task.is_finished())
        {
            return Ok(Some(running.fill.clone()));
        }
        // A fill may have ended since the miss.
        if self.store.entries.peek(&self.entry_key(key)).is_some() {
            let result = std::future::ready(Ok(None)).boxed().shared();
            return Ok(Some(Fill { result, wait_reason: WaitReason::default() }));
        }
        let permit = self.store.fills.clone().try_acquire_owned().map_err(|_| {
            Error::Unavailable(format!("{FILLS_MAX} misses are being filled already"))
        })?;
        let retry = Retry::new(self.store.tables.client.read_timeout());
        let wait_reason = retry.wait_reason.clone();
        let run = self.clone().run(key.clone(), reached, retry);
        // A task, so that it does not depend on the reader that began it.
        let task = tokio::spawn(run.inspect(move |_| drop(permit)));
        let stopped = |_| Err(Error::Unavailable("the runtime of the fill has stopped".into()));
        let abort = task.abort_handle();
        let result = task.map(move |ran| ran.unwrap_or_else(stopped));
        let fill = Fill { result: result.boxed().shared(), wait_reason };
        fills
            .running
            .insert(key.clone(), Running { fill: fill.clone(), commits: Vec::new(), task: abort });
        Ok(Some(fill))
    }
}

impl<V: Send + Sync + 'static> Generation<V> {
    fn entry_key(&self, key: &Key) -> (u64, Key) {
        (self.id.load(Ordering::SeqCst), key.clone())
    }

    /// Drops the entry of `key`. With none, as for a row of a shared table, drops all.
    fn invalidate(&self, key: Option<Key>) {
        match key {
            Some(key) => _ = self.store.entries.remove(&self.entry_key(&key)),
            None => {
                let id = self.store.generations.fetch_add(1, Ordering::Relaxed);
                self.id.store(id, Ordering::SeqCst);
            }
        }
    }

    async fn run(self: Arc<Self>, key: Key, reached: Version, mut retry: Retry) -> Filled<V> {
        let load = async {
            let loaded =
                self.store.loader.load(&self.store.tables, &key, reached, &mut retry).await?;
            *retry.wait_reason.lock() = Some("the watch has not caught up with the loader".into());
            _ = self
                .progress
                .subscribe()
                .wait_for(|at| at.is_some_and(|at| at >= loaded.through))
                .await;
            Ok(loaded)
        };
        let limit = self.store.tables.client.timeout();
        let loaded = self.ended.run_until_cancelled(tokio::time::timeout(limit, load)).await;

        let mut fills = self.fills.lock();
        let commits = fills.running.remove(&key).map(|running| running.commits);
        let (Some(loaded), Some(commits)) = (loaded, commits.filter(|all| all.len() < COMMITS_MAX))
        else {
            return Ok(None);
        };
        let late = |_| Err(Error::Stale(format!("the miss was not filled within {limit:?}")));
        let loaded: LoadOutcome<V> = loaded.unwrap_or_else(late)?;
        let Some((version, is_current)) = loaded.resolve_version(&commits) else { return Ok(None) };
        if (is_current || planted!(StaleFill)) && self.keeps_fills {
            let entry = Entry { value: loaded.value.clone(), since: version, bytes: loaded.bytes };
            self.store.entries.insert(self.entry_key(&key), Arc::new(entry));
        }
        Ok(Some(Answer::new(loaded.value, version)))
    }
}
