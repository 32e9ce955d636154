//! Loading a table's replicas from the source, when no peer has them.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use tokio::sync::Semaphore;
use tokio::task::block_in_place;
use tokio::time::Instant;
use watchd_net::cluster::Link;
use watchd_proto::{Shape, TableName, Topology};
use watchd_source::{Rows, SEEDS_MAX, Source, SourceError};

use super::status::Activity;
use super::target::{FAILED_SEEDS_MAX, Target, unless_of_store};
use crate::attached::while_attached;
use crate::store::{Load, Origin, StoreError};

const REPORT_INTERVAL: Duration = Duration::from_secs(5);

pub struct Seeder {
    source: Arc<dyn Source>,
    link: Arc<Link>,
    turns: Semaphore,
}

impl Seeder {
    pub fn new(source: Arc<dyn Source>, link: Arc<Link>) -> Self {
        Self { source, link, turns: Semaphore::new(SEEDS_MAX) }
    }

    pub async fn seed_or_restart(
        &self,
        target: &mut Target,
        topology: &Topology,
        name: &TableName,
        loads: Vec<Load>,
    ) -> Result<(), StoreError> {
        let mut changes = target.store.replica_changes();
        let as_of = target.store.frontier().through;
        let seeded = tokio::select! {
            seeded = while_attached(&self.link, self.seed(target, topology, name, &loads)) => seeded,
            _ = changes.wait_for(|_| loads.iter().all(|load| load.replica.is_retired())) => Ok(()),
        };
        let Err(error) = seeded else { return Ok(()) };
        let error = unless_of_store(error)?;
        tracing::warn!(table = %name, "seeding failed, and is tried again: {error:#}");
        target.set_activity(match error.downcast_ref() {
            Some(SourceError::BadRow(problem)) => Activity::Refused(problem.clone(), Some(as_of)),
            _ => Activity::Busy(format!("seeding failed, and is tried again: {error:#}")),
        });
        target.restart(&loads)
    }

    async fn seed(
        &self,
        target: &mut Target,
        topology: &Topology,
        name: &TableName,
        loads: &[Load],
    ) -> anyhow::Result<()> {
        if target.status.activity(target.table).is_none() {
            target.set_activity(Activity::Busy("waiting for its turn to be seeded".into()));
        }
        let _turn = self.turns.acquire().await;
        let before = target.store.frontier();
        let identity = topology.source_identity().context("there is no source")?;
        let waiting = |what| target.set_activity(Activity::Busy(what));
        let snapshot = self.source.snapshot(identity, &waiting).await?;
        let lsn = snapshot.position();
        // Otherwise it may have been restored, and the reader has yet to notice that its connection is dead.
        anyhow::ensure!(
            [0, snapshot.run()].contains(&before.run)
                && lsn >= before.through
                && loads.iter().all(|load| lsn >= load.joined),
            "the source has restarted since the feed began"
        );

        let layout = before.layouts.get(&target.table).context("the table has gone")?;
        let is_repair = loads.iter().any(|load| target.store.base_of(load).is_some());
        let copy = async {
            let table = &topology.tables[name];
            anyhow::ensure!(
                table.layout_revision() == layout.stored.revision,
                "the table has just been altered"
            );
            let known = self.source.fingerprint_decoder()(&table.fingerprint)?;
            let ranges = Vec::from_iter(loads.iter().map(|load| load.replica.span.keys.clone()));
            let mut rows = snapshot.copy(name, &*known, &ranges, is_repair).await?;
            let expected =
                rows.estimate() * loads.len() as u64 / table.ranges.values().len() as u64;
            let stored =
                store_rows(target, name, loads, (&mut *rows, layout.latest()), expected).await?;
            anyhow::Ok((rows, stored))
        };
        // The snapshot keeps its locks until the reader has passed it, and so has seen the table as it does.
        let ((rows, stored), ()) = tokio::try_join!(copy, target.reach(lsn, before.feed))?;
        drop((rows, snapshot));
        let mut are_all_ready = true;
        for load in loads.iter().filter(|load| !load.replica.is_retired()) {
            are_all_ready &= target.finish(load, Origin::seeded(lsn, load.cause.clone())).await?;
        }
        if !are_all_ready && target.failed_seeds + 1 == FAILED_SEEDS_MAX {
            let problem = format!(
                "rows keep entering its ranges with large values that the WAL leaves out, faster than it can be seeded. \
                 Run: ALTER TABLE {} REPLICA IDENTITY FULL",
                name.quoted()
            );
            tracing::error!(table = %name, "{problem}");
            target.set_activity(Activity::Refused(problem, None));
        }
        target.failed_seeds = if are_all_ready { 0 } else { target.failed_seeds + 1 };
        target.status.note_headway();
        tracing::info!(table = %name, ranges = loads.len(), rows = stored, "seeded");
        Ok(())
    }
}

/// Returns how many rows it has stored.
async fn store_rows(
    target: &Target,
    name: &TableName,
    loads: &[Load],
    (rows, shape): (&mut dyn Rows, &Shape),
    expected: u64,
) -> anyhow::Result<u64> {
    let mut ingest = target.store.ingest(loads);
    let mut stored = 0;
    let mut report_at = Instant::now() + REPORT_INTERVAL;
    while let Some(batch) = rows.next().await? {
        stored += block_in_place(|| ingest.put(&batch, Some(shape)))?;
        target.status.note_headway();
        let of = if expected > stored { format!(" of about {expected}") } else { String::new() };
        if Instant::now() >= report_at {
            tracing::info!(table = %name, "seeding: {stored}{of} rows");
            report_at += REPORT_INTERVAL;
        }
        target.set_activity(Activity::Busy(format!("seeding: {stored}{of} rows")));
    }
    block_in_place(|| ingest.flush())?;
    Ok(stored)
}
