//! Three caches of skewed tenants answer reads that ask for a second's freshness, through trouble.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use parking_lot::{Mutex, RwLock};
use serde::Deserialize;
use tokio::task::JoinSet;
use tokio::time::{Instant, interval, sleep};
use tokio_postgres::Client;
use watchd_sdk::{Error, Fresh, Group, Rows};

use super::figure::{Figure, millis, quantile};
use super::rig::{self, Rig, Watchd, seconds_until};

const TENANTS: u64 = 100_000;
/// Tenant `k` has this many rows divided by `k`, and at least one. Its reads are as skewed.
const LARGEST_TENANT_ROWS: u64 = 10_000;
const IMPORTED_ROWS_PER_TENANT: u64 = 5;
const CACHES: usize = 3;
const READ_INTERVAL: Duration = Duration::from_millis(1);
const WRITE_INTERVAL: Duration = Duration::from_millis(10);
const FRESHNESS: Duration = Duration::from_secs(1);
const HOPS_MAX: usize = 4;
/// The least that each phase lasts, so that their percentiles are of enough reads.
const PHASE_SECONDS: u64 = 10;

#[derive(Deserialize)]
struct Grant {
    n: i64,
}

#[derive(Default)]
struct Service {
    caches: RwLock<BTreeMap<String, Group<Rows<Grant>>>>,
    /// When each value of the first tenant's counter was known to be committed.
    commits: Mutex<Vec<(Instant, i64)>>,
}

impl Service {
    async fn add_cache(&self, cluster: &Watchd<'_>, name: String) -> anyhow::Result<()> {
        let group =
            cluster.client().await?.group("authz").table::<Grant>("grants").shard_columns(1);
        let cache = group.advertise(&name).join().await?;
        self.caches.write().insert(name, cache.clone());
        Ok(cache.ready().await?)
    }

    /// Asks any cache, and then whichever is named as the owner. `None` is a refusal.
    async fn read(&self, tenant: u64, fresh: Fresh) -> Option<i64> {
        let mut owner = None;
        for _ in 0..HOPS_MAX {
            let cache = {
                let caches = self.caches.read();
                let any = || caches.values().nth(rand::random_range(0..caches.len()));
                owner.and_then(|name| caches.get(&name)).or_else(any)?.clone()
            };
            match cache.read(tenant, fresh, |rows| rows.iter().next().map_or(-1, |row| row.n)).await
            {
                Err(Error::NotOwner { owner: named, .. }) => owner = named,
                answer => return answer.ok().map(|answer| answer.value),
            }
        }
        None
    }

    /// Milliseconds since the read was due, and whether it was answered. A wrong answer is an error.
    async fn checked_read(&self, due: Instant, tenants: u64) -> anyhow::Result<(f64, bool)> {
        let tenant = (tenants as f64).powf(rand::random()) as u64;
        let answer = self.read(tenant, Fresh::Within(FRESHNESS)).await;
        let took = millis(due.elapsed());
        let commits = self.commits.lock();
        let old_enough = &commits[..commits.partition_point(|(at, _)| *at + FRESHNESS < due)];
        let owed = old_enough.last().filter(|_| tenant == 1).map_or(0, |(_, n)| *n);
        ensure!(
            answer.is_none_or(|n| n >= owed),
            "tenant {tenant} was read as {answer:?}, not {owed}"
        );
        Ok((took, answer.is_some()))
    }

    async fn keep_writing(&self, sql: &Client) -> anyhow::Result<()> {
        let raise = "UPDATE grants SET n = n + 1 WHERE tenant = 1 AND id = 1 RETURNING n::int8";
        loop {
            let n = sql.query_one(raise, &[]).await?.get(0);
            self.commits.lock().push((Instant::now(), n));
            sleep(WRITE_INTERVAL).await;
        }
    }

    /// Waits until every range has all that was committed.
    async fn recover(&self, tenants: u64) -> anyhow::Result<()> {
        for tenant in (1..=tenants).step_by(tenants.div_ceil(64) as usize) {
            seconds_until(async || Ok(self.read(tenant, Fresh::Linearizable).await.is_some()))
                .await?;
        }
        Ok(())
    }

    /// Reads at a steady rate during `trouble`. Gives the p99.9 of all, the percentage refused,
    /// and the seconds that it took.
    async fn through(
        self: &Arc<Self>,
        rig: &Rig,
        trouble: impl Future<Output = anyhow::Result<()>>,
    ) -> anyhow::Result<[f64; 3]> {
        let service = self.clone();
        let tenants = rig.scaled(TENANTS);
        let stop = tokio_util::sync::CancellationToken::new();
        let stopped = stop.clone();
        let reading = tokio::spawn(async move {
            let mut reads = JoinSet::new();
            let mut pace = interval(READ_INTERVAL);
            while let Some(due) = stopped.run_until_cancelled(pace.tick()).await {
                let service = service.clone();
                reads.spawn(async move { service.checked_read(due, tenants).await });
            }
            reads.join_all().await.into_iter().collect::<anyhow::Result<Vec<_>>>()
        });
        let stop = stop.drop_guard();
        let least = sleep(rig.scaled_seconds(PHASE_SECONDS));
        trouble.await?;
        self.recover(tenants).await?;
        least.await;
        drop(stop);
        let (times, answered): (Vec<f64>, Vec<bool>) = reading.await??.into_iter().unzip();
        let refused = answered.iter().filter(|answered| !**answered).count();
        Ok([
            quantile(&times, 0.999),
            100.0 * refused as f64 / times.len() as f64,
            times.len() as f64 * READ_INTERVAL.as_secs_f64(),
        ])
    }
}

async fn restart_all(cluster: &mut Watchd<'_>, service: &Service) -> anyhow::Result<()> {
    for index in 0..cluster.coordinators.len() {
        let coordinator = &mut cluster.coordinators[index];
        coordinator.terminate().await?;
        coordinator.start()?;
        seconds_until(async || Ok(coordinator.is_ready().await)).await?;
    }
    for index in 0..cluster.nodes.len() {
        cluster.nodes[index].terminate().await?;
        cluster.nodes[index].start()?;
        cluster.settled().await?;
    }
    let old = service.caches.read().clone();
    for (name, cache) in old {
        service.add_cache(cluster, format!("{name}-again")).await?;
        cache.leave().await?;
        service.caches.write().remove(&name);
    }
    Ok(())
}

async fn day(rig: &Rig) -> anyhow::Result<[[f64; 3]; 4]> {
    let tenants = rig.scaled(TENANTS);
    let largest = rig.scaled(LARGEST_TENANT_ROWS);
    let fill = |ids: &str| {
        format!(
            "INSERT INTO grants SELECT tenant, id, 0 FROM generate_series(1, {tenants}) tenant, generate_series({ids}) id"
        )
    };
    let (postgres, sql) = rig::postgres(&format!(
        "CREATE TABLE grants (tenant int, id int, n int, PRIMARY KEY (tenant, id)); {}; \
         CREATE PUBLICATION watchd FOR TABLE grants",
        fill(&format!("1, greatest(1, {largest} / tenant)"))
    ))
    .await?;
    let mut cluster = rig.cluster(&postgres, (3, 3)).await?;
    let service = Arc::new(Service::default());
    for index in 0..CACHES {
        service.add_cache(&cluster, format!("cache-{index}")).await?;
    }
    let run = async |statement: &str| Ok(sql.batch_execute(statement).await?);
    let import = fill(&format!("{largest} + 1, {largest} + {IMPORTED_ROWS_PER_TENANT}"));
    let phases = async {
        let outcomes = [
            service.through(rig, async { Ok(()) }).await?,
            service.through(rig, restart_all(&mut cluster, &service)).await?,
            service.through(rig, run(&import)).await?,
            service.through(rig, run("ALTER TABLE grants ALTER n TYPE bigint")).await?,
        ];
        let count: i64 =
            sql.query_one("SELECT count(*) FROM grants WHERE tenant = 2", &[]).await?.get(0);
        let cache = service.caches.read().values().next().cloned().context("no cache is left")?;
        let read = cache.read_through(2, Fresh::Linearizable, |rows| rows.iter().count()).await?;
        ensure!(read.value as i64 == count, "the import did not arrive whole");
        Ok(outcomes)
    };
    let writer = postgres.client().await?;
    tokio::select! {
        Err(error) = service.keep_writing(&writer) => Err(error),
        outcome = phases => outcome,
    }
}

pub async fn measure_bad_day(rig: &Rig) -> anyhow::Result<Vec<Figure>> {
    let mut figures =
        ["in calm", "in a rolling restart", "in a bulk import", "in a repair"].map(|phase| {
            [
                Figure::new(format!("Reads {phase}, p99.9"), "ms"),
                Figure::new(format!("Reads {phase}"), "% refused"),
                Figure::new(format!("Reads {phase}, for"), "s"),
            ]
        });
    for _ in 0..rig.rounds {
        let samples = day(rig).await?;
        let pairs = figures.as_flattened_mut().iter_mut().zip(samples.as_flattened());
        pairs.for_each(|(figure, sample)| figure.add(*sample));
    }
    Ok(figures.into_iter().flatten().collect())
}
