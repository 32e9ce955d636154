//! Getting rows for the replicas that wait for them: from a peer if one has them, else by a seed.

mod copy;
mod seed;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::task::{JoinSet, block_in_place};
use tokio::time::Instant;
use watchd_proto::{Lsn, TableId};

use self::copy::Asked;
use crate::node::Node;
use crate::store::{Load, StoreError};

/// Tables that a node seeds at once, and copies from peers at once.
pub const SEEDS_MAX: usize = 3;
const COPIES_MAX: usize = 4;
/// Tables that it compares with the source at once.
pub const AUDITS_MAX: usize = 3;
const PAUSE_MIN: Duration = Duration::from_millis(20);
const PAUSE_MAX: Duration = Duration::from_millis(500);
/// Between two seeds of one table, so that no workload keeps PostgreSQL copying it.
const SEED_INTERVAL_MIN: Duration = Duration::from_secs(1);
const SPOILT_SEEDS_MAX: u32 = 3;
/// How long a peer that may have a range is awaited, before a seed costs its cursors a resync.
const PEER_GRACE: Duration = Duration::from_secs(10);
/// What a table's loads may stash while they have nowhere to get their rows from.
const IDLE_STASH_BYTES_MAX: usize = 16 << 20;

#[derive(Clone)]
pub enum Activity {
    Busy(String),
    /// Only a change in PostgreSQL can help, and there was none through this position.
    Refused(String, Lsn),
}

pub struct Loads {
    activities: Mutex<BTreeMap<TableId, Activity>>,
    /// Rises while any load gets further.
    pub headway: AtomicU64,
    seeds: Semaphore,
    copies: Semaphore,
    pub audits: Semaphore,
}

impl Default for Loads {
    fn default() -> Self {
        let (activities, headway) = Default::default();
        Self {
            activities,
            headway,
            seeds: Semaphore::new(SEEDS_MAX),
            copies: Semaphore::new(COPIES_MAX),
            audits: Semaphore::new(AUDITS_MAX),
        }
    }
}

impl Loads {
    pub fn activity(&self, table: TableId) -> Option<Activity> {
        self.activities.lock().get(&table).cloned()
    }
}

/// Runs one loader for each table that needs one. Returns only if the store fails.
pub async fn run(node: Arc<Node>) -> Result<Infallible, StoreError> {
    let (mut changes, mut loaders, mut running) =
        (node.store.replica_changes(), JoinSet::new(), Vec::new());
    loop {
        let replicas = changes.borrow_and_update().clone();
        for table in replicas.loading.tables() {
            if !running.contains(&table) {
                running.push(table);
                loaders.spawn(Loader { node: node.clone(), table, spoilt: 0.into() }.run());
            }
        }
        drop(replicas);
        tokio::select! {
            _ = changes.changed() => {}
            Some(ended) = loaders.join_next() => {
                let table = ended.unwrap_or_else(|panic| std::panic::resume_unwind(panic.into_panic()))?;
                running.retain(|other| *other != table);
                node.loads.activities.lock().remove(&table);
            }
        }
    }
}

struct Loader {
    node: Arc<Node>,
    table: TableId,
    /// Seeds in a row that were thrown away for a change that could not be applied to them.
    spoilt: AtomicU32,
}

/// Trying again on a full disk would keep the range from every other node, and the source busy.
fn unless_of_store(error: anyhow::Error) -> Result<anyhow::Error, StoreError> {
    error.downcast().map_or_else(Ok, Err)
}

impl Loader {
    fn set_activity(&self, activity: Activity) {
        if self.spoilt.load(Ordering::Relaxed) < SPOILT_SEEDS_MAX {
            self.node.loads.activities.lock().insert(self.table, activity);
        }
    }

    fn loads(&self) -> Vec<Load> {
        self.node
            .store
            .replicas()
            .loading
            .of_table(self.table)
            .iter()
            .map(|(_, load)| load.clone())
            .collect()
    }

    async fn run(self) -> Result<TableId, StoreError> {
        let (mut unreachable_since, mut pause, mut next_seed) = (None, PAUSE_MIN, Instant::now());
        loop {
            let (loads, topology) = (self.loads(), self.node.link.topology());
            if loads.is_empty() && Instant::now() >= next_seed {
                return Ok(self.table);
            }
            if let Some((name, table)) = topology.table_by_id(self.table) {
                let (mut unseeded, known_since) = (Vec::new(), unreachable_since.take());
                for load in loads {
                    let range = table.ranges.get(&load.replica.span.keys.start.0);
                    // The store is about to follow a topology in which the load's keys are cut or repaired.
                    if load.replica.is_retired() || self.node.store.revision() < range.id.0 {
                        continue;
                    }
                    let is_owner = range.replicas.first() == Some(&self.node.name);
                    match self.ask_peers(&topology, range, &load).await? {
                        Asked::Copied => pause = PAUSE_MIN,
                        Asked::Broken => {
                            block_in_place(|| self.node.store.give_up(&load.replica, None))?
                        }
                        Asked::Later => {}
                        Asked::Unreachable
                            if unreachable_since
                                .insert(known_since.unwrap_or_else(Instant::now))
                                .elapsed()
                                < PEER_GRACE => {}
                        Asked::NobodyHasIt | Asked::Unreachable => {
                            unseeded.extend(is_owner.then_some(load))
                        }
                    }
                }
                if !unseeded.is_empty() && Instant::now() >= next_seed && topology.is_attached() {
                    self.seed_or_restart(&topology, name, table, unseeded).await?;
                    (pause, next_seed) = (
                        PAUSE_MIN,
                        Instant::now()
                            + SEED_INTERVAL_MIN * (1 << self.spoilt.load(Ordering::Relaxed).min(6)),
                    );
                }
            }
            self.bound_stash()?;
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(PAUSE_MAX);
        }
    }

    /// Between attempts, the loads lose nothing by joining the feed anew: their rows will be newer.
    fn bound_stash(&self) -> Result<(), StoreError> {
        let loads = self.loads();
        let bytes: usize =
            loads.iter().map(|load| load.stashed_bytes.load(Ordering::Relaxed)).sum();
        if bytes > IDLE_STASH_BYTES_MAX {
            tracing::info!(
                bytes,
                "dropping the changes that were kept for rows that have not come"
            );
            for load in loads {
                block_in_place(|| self.node.store.give_up(&load.replica, None))?;
            }
        }
        Ok(())
    }

    /// Waits for the frontier to reach a copy's version, on the connection that was up before the
    /// copy began. Otherwise the source might have been restored in between, unnoticed.
    async fn reach(&self, lsn: Lsn, feed: u64) -> anyhow::Result<()> {
        let mut frontiers = self.node.store.frontiers();
        let same_feed =
            frontiers.wait_for(|now| now.through >= lsn || now.feed != feed).await?.feed == feed;
        anyhow::ensure!(
            same_feed,
            "the reader reconnected before it had reached the copy's version"
        );
        Ok(())
    }
}
