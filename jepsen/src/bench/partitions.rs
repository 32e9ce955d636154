//! Linearizable gets of a small table, while the publication also has a table of many partitions.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use tokio::time::{MissedTickBehavior, interval};

use super::figure::{Aim, Figure, millis, quantile};
use super::items::{self, Item};
use super::reads::Writer;
use super::rig::{self, Rig};
use super::usage::postgres_cpu_seconds;

const PARTITIONS: u64 = 1000;
const ROWS: u64 = 100;
const SECONDS: u64 = 5;
/// The WAL is never idle, so watchd can never take the catalog to be as it was.
const COMMIT_RATE: u32 = 100;
/// Both sides are asked at one rate, so that the source's processor time can be compared.
const GET_INTERVAL: Duration = Duration::from_millis(20);

/// Table `t`, and table `wide` with a row in each partition.
fn schema(partitions: u64) -> String {
    let create =
        "EXECUTE format('CREATE TABLE wide_%s PARTITION OF wide FOR VALUES IN (%s)', i, i)";
    let create = format!("DO $$ BEGIN FOR i IN 1..{partitions} LOOP {create}; END LOOP; END $$");
    // PostgreSQL 14 needs each partition listed.
    let publish = "DO $$ BEGIN IF current_setting('server_version_num')::int < 150000 THEN \
                   EXECUTE (SELECT 'ALTER PUBLICATION watchd ADD TABLE ' || string_agg(relid::text, ', ') \
                   FROM pg_partition_tree('wide') WHERE isleaf); END IF; END $$";
    format!(
        "{}; {} PARTITION BY LIST (id); {create}; {}; ALTER PUBLICATION watchd ADD TABLE wide; {publish}",
        items::published(ROWS),
        items::create("wide"),
        items::insert("wide", format!("1, {partitions}"))
    )
}

/// A get's median and 99th percentile in milliseconds, and the source's percentage of a core.
async fn measure(rig: &Rig, partitions: u64) -> anyhow::Result<[f64; 3]> {
    let (postgres, sql) = rig::postgres(&schema(partitions)).await?;
    let cluster = rig.cluster(&postgres, (1, 1)).await?;
    let client = cluster.client().await?;
    let writer = Writer::start(sql, COMMIT_RATE);
    let get = async || {
        let due = writer.committed.load(Ordering::SeqCst);
        let asked = Instant::now();
        let row = client.get("t", 1).await?.value.context("row 1 is missing")?;
        let delay = millis(asked.elapsed());
        ensure!(row.decode::<Item>()?.n >= due, "a linearizable get missed a commit");
        Ok(delay)
    };
    // The first also connects.
    get().await?;
    let mut pace = interval(GET_INTERVAL);
    pace.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut delays = Vec::new();
    let cpu_before = postgres_cpu_seconds(&postgres).await?;
    let began = Instant::now();
    while began.elapsed() < rig.scaled_seconds(SECONDS) {
        pace.tick().await;
        delays.push(get().await?);
    }
    let cpu_seconds = postgres_cpu_seconds(&postgres).await? - cpu_before;
    let cpu_percent = 100.0 * cpu_seconds / began.elapsed().as_secs_f64();
    writer.stop().await?;
    cluster.verify(&["t", "wide"]).await?;
    Ok([quantile(&delays, 0.5), quantile(&delays, 0.99), cpu_percent])
}

pub async fn compare(rig: &Rig) -> anyhow::Result<Vec<Figure>> {
    let partitions = rig.scaled(PARTITIONS);
    let work = format!("A linearizable get beside {partitions} partitions");
    let peer = "1 partition";
    let mut figures = [
        Figure::new(format!("{work}, p50"), "ms").against(peer, Aim::at_most(2.0)),
        Figure::new(format!("{work}, p99"), "ms").against(peer, None),
        Figure::new("The source during those gets", "% of a core").against(peer, None),
    ];
    for _ in 0..rig.rounds {
        let many = measure(rig, partitions).await?;
        let one = measure(rig, 1).await?;
        for (index, figure) in figures.iter_mut().enumerate() {
            figure.add_pair(many[index], one[index]);
        }
    }
    Ok(figures.into())
}
