//! What a cluster with default settings takes: memory at its busiest, and time at rest.

use std::time::Instant;

use anyhow::bail;
use watchd_sdk::{Change, Event, Options, Signal, Watch};

use super::figure::{Aim, Figure};
use super::items::{self, Tally};
use super::rig::{self, Rig, TIME_MAX};
use super::usage::{cpu_seconds, peak_mib};

const SEEDED: u64 = 10_000_000;
/// Less than the rows' own size, so nothing that keeps them all in memory can pass.
pub const MEMORY_MIB_MAX: f64 = 512.0;
const IDLE_SECONDS: u64 = 10;
const IDLE_PERCENT_MAX: f64 = 5.0;

/// The rows or updates that come before the first progress that follows any.
async fn tally_to_progress(watch: &mut Watch) -> anyhow::Result<Tally> {
    let mut tally = Tally::default();
    loop {
        match watch.next().await? {
            Signal::Resync(_, cause) if cause.reason != "initial" => {
                bail!("a resync: {}", cause.detail)
            }
            Signal::Resync(..) => tally = Tally::default(),
            Signal::Row(record) | Signal::Event(Event { change: Change::Update(record), .. }) => {
                tally.add(&record.row.decode()?)
            }
            Signal::Progress(_) if tally.rows > 0 => return Ok(tally),
            _ => {}
        }
    }
}

/// One round, since it takes minutes.
pub async fn peak_memory(rig: &Rig) -> anyhow::Result<Vec<Figure>> {
    let seeded = rig.scaled(SEEDED);
    let (postgres, sql) = rig::postgres(&items::published(seeded)).await?;
    let cluster = rig.start(&postgres, (1, 3)).await?;
    let client = Options::default().timeout(TIME_MAX).connect(&cluster.endpoints()).await?;
    let mut watch = client.watch(["t"])?;
    let snapshot = tally_to_progress(&mut watch).await?;
    snapshot.check(Tally::of(&sql, "t").await?, "the snapshot")?;
    cluster.settled().await?;

    sql.batch_execute("UPDATE t SET n = n + 1 WHERE id % 2 = 0").await?;
    let updates = tally_to_progress(&mut watch).await?;
    updates.check(Tally::of(&sql, "t WHERE id % 2 = 0").await?, "the first progress")?;

    let peaks = cluster
        .nodes
        .iter()
        .chain(&cluster.coordinators)
        .map(peak_mib)
        .collect::<anyhow::Result<Vec<f64>>>()?;
    let work = format!("The largest member through a seed of {seeded} rows and an update of half");
    let mut figure = Figure::new(work, "MiB").against("the limit", Aim::at_most(1.0));
    figure.add_pair(peaks.into_iter().fold(0.0, f64::max), MEMORY_MIB_MAX);
    Ok(vec![figure])
}

pub async fn idle_time(rig: &Rig) -> anyhow::Result<Vec<Figure>> {
    let (postgres, _) = rig::postgres(&items::published(10_000)).await?;
    let cluster = rig.cluster(&postgres, (3, 3)).await?;
    let spent = || cpu_seconds(cluster.nodes.iter().chain(&cluster.coordinators));
    let mut figure = Figure::new("Three coordinators and three nodes at rest", "% of a core")
        .against("the limit", Aim::at_most(1.0));
    for _ in 0..rig.rounds {
        let began = Instant::now();
        let before = spent()?;
        tokio::time::sleep(rig.scaled_seconds(IDLE_SECONDS)).await;
        figure.add_pair(
            100.0 * (spent()? - before) / began.elapsed().as_secs_f64(),
            IDLE_PERCENT_MAX,
        );
    }
    cluster.verify(&["t"]).await?;
    Ok(vec![figure])
}
