//! Getting rows for the replicas that wait for them: from a peer if one has them, else by a seed.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, bail};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::task::{JoinSet, block_in_place};
use tokio::time::Instant;
use tonic::{Code, Streaming};
use watchd_proto::pb::copy_response::Part;
use watchd_proto::pb::peer_service_client::PeerServiceClient;
use watchd_proto::{
    Assembler, Assignment, Lsn, Position, Table, TableId, TableName, Topology, Version, pb,
};
use watchd_sdk::internal::{explain, within};

use crate::node::Node;
use crate::source::catalog::Fingerprint;
use crate::source::seed::Frozen;
use crate::source::wire::SourceError;
use crate::store::{Load, Origin, StoreError};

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
const PEER_SILENCE_MAX: Duration = Duration::from_secs(10);
/// What a table's loads may stash while they have nowhere to get their rows from.
const IDLE_STASH_BYTES_MAX: usize = 16 << 20;
const REPORT_INTERVAL: Duration = Duration::from_secs(5);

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

/// What came of asking the peers for a range.
enum Asked {
    Copied,
    NobodyHasIt,
    /// A live peer may have it, and is worth any wait.
    Later,
    Unreachable,
    /// The load holds part of a copy.
    Broken,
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

    async fn ask_peers(
        &self,
        topology: &Topology,
        range: &Assignment,
        load: &Load,
    ) -> Result<Asked, StoreError> {
        let _turn = self.node.loads.copies.acquire().await;
        let mut asked = Asked::NobodyHasIt;
        for peer in range.replicas.iter().filter(|peer| **peer != self.node.name) {
            let at_least = Some(Version { history: topology.history(), lsn: load.joined }.into());
            let feed = self.node.store.frontier().feed;
            let open = async {
                let channel =
                    self.node.link.channel(topology.address_of(peer).unwrap_or_default())?;
                PeerServiceClient::new(channel)
                    .copy(pb::CopyRequest {
                        span: Some(load.replica.span.clone().into()),
                        at_least,
                        revision: range.id.0,
                    })
                    .await
            };
            match within(PEER_SILENCE_MAX, open).await {
                Ok(parts) => {
                    self.set_activity(Activity::Busy(format!("copying from node {peer}")));
                    let Err(error) = self.copy(load, parts.into_inner(), feed).await else {
                        return Ok(Asked::Copied);
                    };
                    let error = unless_of_store(error)?;
                    tracing::warn!(peer, "copying a replica failed: {error:#}");
                    return Ok(Asked::Broken);
                }
                Err(status) if status.code() == Code::NotFound => {}
                Err(status) => {
                    self.set_activity(Activity::Busy(format!(
                        "waiting for node {peer}: {}",
                        explain(&status)
                    )));
                    if topology.is_live(peer) {
                        return Ok(Asked::Later);
                    }
                    asked = Asked::Unreachable;
                }
            }
        }
        Ok(asked)
    }

    async fn copy(
        &self,
        load: &Load,
        mut parts: Streaming<pb::CopyResponse>,
        feed: u64,
    ) -> anyhow::Result<()> {
        let mut next = async || {
            let message = within(PEER_SILENCE_MAX, parts.message()).await?;
            message.and_then(|message| message.part).context("the copy was cut short")
        };
        let Part::Start(start) = next().await? else { bail!("the copy has no start") };
        let (store, lsn) = (&self.node.store, Lsn(start.lsn));
        anyhow::ensure!(lsn >= load.joined, "the copy is older than was asked");
        let receive = async {
            let (mut assembler, mut intake) =
                (Assembler::default(), store.intake(std::slice::from_ref(load)));
            while !load.replica.is_retired() {
                match next().await? {
                    Part::Log(piece) => block_in_place(|| {
                        anyhow::Ok(store.put_log(load, &assembler.push(piece)?)?)
                    })?,
                    Part::Rows(piece) => {
                        _ = block_in_place(|| anyhow::Ok(intake.put(&assembler.push(piece)?)?))?
                    }
                    Part::End(_) => break,
                    Part::Start(_) => bail!("the copy starts twice"),
                }
                self.node.loads.headway.fetch_add(1, Ordering::Relaxed);
            }
            Ok(block_in_place(|| intake.flush())?)
        };
        tokio::try_join!(receive, self.reach(lsn, feed))?;
        let origin = Origin {
            lsn,
            log_floor: start.log_floor.unwrap_or_default().into(),
            horizon_micros: start.horizon_micros,
            cause: start.cause.unwrap_or_default(),
            schema: start.schema.unwrap_or_default(),
        };
        block_in_place(|| store.activate(load, origin))?;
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

    async fn seed_or_restart(
        &self,
        topology: &Topology,
        name: &TableName,
        table: &Table,
        loads: Vec<Load>,
    ) -> Result<(), StoreError> {
        let (mut changes, as_of) =
            (self.node.store.replica_changes(), self.node.store.frontier().through);
        let seeded = tokio::select! {
            seeded = self.node.while_attached(self.seed(topology, name, table, &loads)) => seeded,
            _ = changes.wait_for(|_| loads.iter().all(|load| load.replica.is_retired())) => Ok(()),
        };
        let Err(error) = seeded else { return Ok(()) };
        let error = unless_of_store(error)?;
        tracing::warn!(table = %name, "seeding failed, and is tried again: {error:#}");
        // Class 22 is bad data, such as bytes that are not text in a SQL_ASCII database.
        let bad_data = error
            .downcast_ref()
            .and_then(SourceError::code)
            .is_some_and(|code| code.starts_with("22"));
        self.set_activity(match bad_data {
            true => Activity::Refused(
                format!(
                    "PostgreSQL cannot send one of its rows: {error}. Correct or delete that row"
                ),
                as_of,
            ),
            false => Activity::Busy(format!("seeding failed, and is tried again: {error:#}")),
        });
        loads
            .iter()
            .try_for_each(|load| block_in_place(|| self.node.store.give_up(&load.replica, None)))
    }

    async fn seed(
        &self,
        topology: &Topology,
        name: &TableName,
        table: &Table,
        loads: &[Load],
    ) -> anyhow::Result<()> {
        let (node, busy) = (&self.node, |what: String| self.set_activity(Activity::Busy(what)));
        node.loads
            .activities
            .lock()
            .entry(self.table)
            .or_insert(Activity::Busy("waiting for its turn to be seeded".into()));
        let _turn = node.loads.seeds.acquire().await;
        let feed = node.store.frontier().feed;
        let identity = topology
            .source
            .as_ref()
            .and_then(|source| source.identity.as_ref())
            .context("there is no source")?;
        let frozen = Frozen::open(&node.source, identity, busy).await?;
        let lsn = frozen.lsn;
        anyhow::ensure!(
            loads.iter().all(|load| lsn >= load.joined),
            "the source is behind the feed"
        );

        let copy = async {
            let ranges: Vec<_> = loads.iter().map(|load| load.replica.span.keys.clone()).collect();
            let mut copy =
                frozen.copy(name, &Fingerprint::decode(&table.fingerprint)?, &ranges).await?;
            let expected =
                copy.rows_estimate * loads.len() as u64 / table.ranges.values().len() as u64;
            let mut intake = node.store.intake(loads);
            let (mut stored, mut report_at) = (0, Instant::now() + REPORT_INTERVAL);
            while let Some(rows) = copy.next().await? {
                stored += block_in_place(|| intake.put(&rows))?;
                node.loads.headway.fetch_add(1, Ordering::Relaxed);
                let of =
                    if expected > stored { format!(" of about {expected}") } else { String::new() };
                if Instant::now() >= report_at {
                    tracing::info!(table = %name, "seeding: {stored}{of} rows");
                    report_at += REPORT_INTERVAL;
                }
                busy(format!("seeding: {stored}{of} rows"));
            }
            block_in_place(|| intake.flush())?;
            anyhow::Ok((copy.schema, stored))
        };
        let ((schema, stored), ()) = tokio::try_join!(copy, self.reach(lsn, feed))?;
        let mut all_ready = true;
        for load in loads {
            let origin = Origin {
                lsn,
                log_floor: Position::end_of(lsn),
                horizon_micros: None,
                cause: load.cause.clone(),
                schema: schema.clone(),
            };
            all_ready &=
                load.replica.is_retired() || block_in_place(|| node.store.activate(load, origin))?;
        }
        if all_ready {
            self.spoilt.store(0, Ordering::Relaxed);
        } else if self.spoilt.fetch_add(1, Ordering::Relaxed) + 1 == SPOILT_SEEDS_MAX {
            let problem = format!(
                "rows keep entering its ranges with large values that the WAL leaves out, faster than it can be seeded. \
                 Run: ALTER TABLE {} REPLICA IDENTITY FULL",
                name.quoted()
            );
            tracing::error!(table = %name, "{problem}");
            node.loads
                .activities
                .lock()
                .insert(self.table, Activity::Refused(problem, Lsn(u64::MAX)));
        }
        node.loads.headway.fetch_add(1, Ordering::Relaxed);
        tracing::info!(table = %name, ranges = loads.len(), rows = stored, "seeded");
        Ok(())
    }
}
