//! What HTTP watches cost while keys that they do not cover are written.

use std::time::Instant;

use anyhow::{Context, ensure};
use axum::body::BodyDataStream;
use futures::StreamExt;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::figure::{Aim, Figure};
use super::http::Connection;
use super::items;
use super::reads::Writer;
use super::rig::{self, Rig, TIME_MAX};
use super::usage::cpu_seconds;
use super::watchers::WATCHERS;

const SECONDS: u64 = 4;
const COMMITS_PER_SECOND: u32 = 20;
const PERCENT_MAX: f64 = 20.0;
const CROWD: u64 = 5000;

/// Reads up to the first line of this type.
async fn read_until(lines: &mut BodyDataStream, kind: &str) -> anyhow::Result<()> {
    let wanted = format!(r#""type":"{kind}""#);
    let mut unfinished = String::new();
    loop {
        unfinished += str::from_utf8(&lines.next().await.context("a watch has ended")??)?;
        if unfinished.contains(&wanted) {
            return Ok(());
        }
        unfinished.drain(..unfinished.rfind('\n').unwrap_or(0));
    }
}

/// The share of a core that the node spends, with a watch of one key on each connection.
async fn share(rig: &Rig, watches: u64) -> anyhow::Result<f64> {
    let (postgres, sql) = rig::postgres(&items::published(1)).await?;
    let cluster = rig.cluster(&postgres, (1, 1)).await?;
    let mut readers = JoinSet::new();
    for key in 2..2 + watches {
        let mut connection = Connection::open(&cluster.nodes[0].address).await?;
        let body = connection.stream(&format!("/v1/watch?table=t&prefix={key}")).await?;
        let mut lines = body.into_data_stream();
        read_until(&mut lines, "progress").await?;
        readers.spawn(async move { read_until(&mut lines, "insert").await });
    }
    let writer = Writer::start(postgres.client().await?, COMMITS_PER_SECOND);
    let before = cpu_seconds(&cluster.nodes)?;
    let began = Instant::now();
    sleep(rig.scaled_seconds(SECONDS)).await;
    let share = (cpu_seconds(&cluster.nodes)? - before) / began.elapsed().as_secs_f64();
    writer.stop().await?;

    ensure!(readers.try_join_next().is_none(), "a watch has ended, or had another key's change");
    sql.batch_execute(&items::insert("t", format!("2, 1 + {watches}"))).await?;
    timeout(TIME_MAX, readers.join_all()).await?.into_iter().collect::<anyhow::Result<()>>()?;
    Ok(share)
}

pub async fn measure(rig: &Rig) -> anyhow::Result<Vec<Figure>> {
    let watches = rig.scaled(WATCHERS);
    let crowd = rig.scaled(CROWD);
    let work =
        format!("{watches} HTTP watches of other keys, under {COMMITS_PER_SECOND} commits/s");
    let mut cost = Figure::new(work, "% of a core").against("the limit", Aim::at_most(1.0));
    let mut density = Figure::new(format!("The same with {crowd}"), "watches a core");
    for _ in 0..rig.rounds {
        cost.add_pair(100.0 * share(rig, watches).await?, PERCENT_MAX);
        density.add(crowd as f64 / share(rig, crowd).await?);
    }
    Ok(vec![cost, density])
}
