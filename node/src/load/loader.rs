//! Chooses where each waiting replica gets its rows, and when to try again.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::task::JoinSet;
use tokio::time::Instant;
use watchd_net::Backoff;
use watchd_net::cluster::Link;
use watchd_proto::{Table, TableId, Topology};
use watchd_source::Source;

use super::copy::{Copier, CopyOutcome};
use super::seed::Seeder;
use super::stash;
use super::status::{Activity, LoadStatus};
use super::target::Target;
use crate::store::{Load, Store, StoreError};

const PAUSE_MIN: Duration = Duration::from_millis(20);
const PAUSE_MAX: Duration = Duration::from_millis(500);
/// Between two seeds of one table, so that no workload keeps the source copying it.
const SEED_INTERVAL_MIN: Duration = Duration::from_secs(1);
/// How long a peer that may have a range is awaited, before a seed costs its cursors a resync.
const PEER_GRACE: Duration = Duration::from_secs(10);
/// Between two questions to peers that bring nothing, whichever tables they are for.
const FRUITLESS_PAUSE: Duration = Duration::from_millis(4);
/// A seed that meets a row past the limit is repeated for about a tenth of the time at most.
const REFUSAL_REST: u32 = 10;
const REFUSAL_REST_MAX: Duration = Duration::from_secs(60);

pub struct Loaders {
    node: String,
    link: Arc<Link>,
    copier: Copier,
    seeder: Seeder,
    /// Thousands of tables may be waiting for their owners.
    pace: Mutex<()>,
}

impl Loaders {
    pub fn new(node: String, link: Arc<Link>, source: Arc<dyn Source>) -> Self {
        let copier = Copier::new(node.clone(), link.clone());
        let seeder = Seeder::new(source, link.clone());
        Self { node, link, copier, seeder, pace: Mutex::default() }
    }

    /// Runs a task for each table that needs one. Returns only if the store fails.
    pub async fn run(
        self,
        store: Arc<Store>,
        status: Arc<LoadStatus>,
        data_dir: PathBuf,
    ) -> Result<Infallible, StoreError> {
        let loaders = Arc::new(self);
        let mut changes = store.replica_changes();
        let mut tasks = JoinSet::new();
        let mut running = BTreeSet::new();
        let mut bounding = std::pin::pin!(stash::keep_within_disk(&store, &status, &data_dir));
        loop {
            let waiting = Vec::from_iter(changes.borrow_and_update().loading.tables());
            for table in waiting.into_iter().filter(|table| running.insert(*table)) {
                let target =
                    Target { store: store.clone(), status: status.clone(), table, failed_seeds: 0 };
                tasks.spawn(loaders.clone().load(target));
            }
            tokio::select! {
                _ = changes.changed() => {}
                failed = &mut bounding => return failed,
                Some(ended) = tasks.join_next() => {
                    let table = ended.unwrap_or_else(|panic| std::panic::resume_unwind(panic.into_panic()))?;
                    running.remove(&table);
                    status.activities.lock().remove(&table);
                }
            }
        }
    }

    async fn load(self: Arc<Self>, mut target: Target) -> Result<TableId, StoreError> {
        let mut unreachable_since = None;
        let mut backoff = Backoff::new(PAUSE_MIN, PAUSE_MAX);
        let mut next_seed = Instant::now();
        while !target.loads().is_empty() || Instant::now() < next_seed {
            let topology = self.link.topology();
            if let Some((name, table)) = topology.table_by_id(target.table) {
                let unseeded = self
                    .copy_from_peers(
                        &target,
                        &topology,
                        table,
                        &mut unreachable_since,
                        &mut backoff,
                    )
                    .await?;
                // The feed and the topology each bring a new layout, and a seed needs both.
                let layout =
                    target.store.frontier().layouts.get(&table.id).map(|it| it.stored.revision);
                let is_due = Instant::now() >= next_seed && layout == Some(table.layout_revision());
                if !unseeded.is_empty() && is_due && topology.is_attached() {
                    let reading =
                        self.seeder.seed_or_restart(&mut target, &topology, name, unseeded).await?;
                    backoff.reset();
                    let mut rest = SEED_INTERVAL_MIN * (1 << target.failed_seeds.min(6));
                    if let Some(Activity::Refused(_, None)) = target.status.activity(target.table) {
                        rest = rest.max(REFUSAL_REST_MAX.min(reading * REFUSAL_REST));
                    }
                    next_seed = Instant::now() + rest;
                } else if !target.loads().is_empty() {
                    let _turn = self.pace.lock().await;
                    tokio::time::sleep(FRUITLESS_PAUSE).await;
                }
            }
            stash::bound_between_attempts(&target)?;
            backoff.pause().await;
        }
        Ok(target.table)
    }

    /// Returns the loads that this node must seed, since it owns them and no peer has them.
    async fn copy_from_peers(
        &self,
        target: &Target,
        topology: &Topology,
        table: &Table,
        unreachable_since: &mut Option<Instant>,
        backoff: &mut Backoff,
    ) -> Result<Vec<Load>, StoreError> {
        let known_since = unreachable_since.take();
        let mut unseeded = Vec::new();
        for load in target.loads() {
            let range = table.ranges.get(&load.replica.span.keys.start.0);
            // The store is about to follow a topology in which the load's keys are cut or repaired.
            if load.replica.is_retired() || target.store.revision() < range.id.0 {
                continue;
            }
            let needs_seed = match self.copier.ask_peers(target, topology, range, &load).await? {
                CopyOutcome::Copied => {
                    backoff.reset();
                    false
                }
                CopyOutcome::Later => false,
                CopyOutcome::Unreachable => {
                    let since = unreachable_since.insert(known_since.unwrap_or_else(Instant::now));
                    since.elapsed() >= PEER_GRACE
                }
                CopyOutcome::NobodyHasIt => true,
            };
            unseeded
                .extend((needs_seed && range.replicas.first() == Some(&self.node)).then_some(load));
        }
        Ok(unseeded)
    }
}
