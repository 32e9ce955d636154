//! Loading a table's replicas from PostgreSQL, when no peer has them.

use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::Context;
use tokio::task::block_in_place;
use tokio::time::Instant;
use watchd_proto::{Lsn, Position, Table, TableName, Topology};

use super::{Activity, Loader, SPOILT_SEEDS_MAX, unless_of_store};
use crate::source::catalog::Fingerprint;
use crate::source::seed::Frozen;
use crate::source::wire::SourceError;
use crate::store::{Load, Origin, StoreError};

const REPORT_INTERVAL: Duration = Duration::from_secs(5);

impl Loader {
    pub(super) async fn seed_or_restart(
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
