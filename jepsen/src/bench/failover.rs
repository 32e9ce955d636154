//! How soon a linearizable read succeeds once a standby is promoted.

use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use tokio::time::timeout;
use tokio_postgres::error::SqlState;
use watchd_sdk::{Client, Error};

use super::figure::{Aim, Figure};
use super::items::{self, Item};
use super::rig::{Rig, TIME_MAX, seconds_until};
use crate::{Cluster, Replicated};

const FEW_ROWS: u64 = 1_000;
const ROWS: u64 = 1_000_000;
const SECONDS_MAX: f64 = 2.0;
/// How long a crash goes unnoticed. By then the reader is at its longest pause between two tries.
const OUTAGE: Duration = Duration::from_secs(3);
/// Values of the first row, before and after the standby is cut off.
const KEPT: u64 = 1_000;
const LOST: u64 = 1_001;
const LOST_COMMITS: u64 = 100;

async fn first_row(client: &Client) -> anyhow::Result<u64> {
    let row = client.get("t", 1).await?.value.context("the first row is missing")?;
    Ok(row.decode::<Item>()?.n)
}

/// The old primary must be down. Returns the seconds until a get succeeds, and until a write does.
async fn promote(servers: &mut Replicated, client: &Client) -> anyhow::Result<(f64, f64)> {
    let sql = servers.standby.client().await?;
    let write =
        seconds_until(async || match sql.batch_execute("INSERT INTO probe DEFAULT VALUES").await {
            Err(error) if error.code() == Some(&SqlState::READ_ONLY_SQL_TRANSACTION) => Ok(false),
            written => Ok(written.map(|()| true)?),
        });
    let began = Instant::now();
    let read = async {
        let n = loop {
            match first_row(client).await {
                Err(error)
                    if matches!(
                        error.downcast_ref(),
                        Some(Error::Stale(_) | Error::Unavailable(_))
                    ) => {}
                n => break n?,
            }
        };
        ensure!(n == KEPT, "a get found {n}, and the new primary has {KEPT}");
        Ok(began.elapsed().as_secs_f64())
    };
    let all = async { tokio::try_join!(servers.promote(), read, write) };
    let ((), read, write) = timeout(TIME_MAX, all).await.context("no get succeeded")??;
    Ok((read, write))
}

async fn switch_over(
    cluster: &mut Cluster<Replicated>,
    client: &Client,
) -> anyhow::Result<(f64, f64)> {
    cluster.postgres.await_slot().await?;
    cluster.sql(&format!("UPDATE t SET n = {KEPT} WHERE id = 1")).await?;
    let history = client.barrier().await?.history;
    cluster.postgres.primary.stop().await?;
    let seconds = promote(&mut cluster.postgres, client).await?;
    ensure!(client.barrier().await?.history == history, "a switchover began a new history");
    cluster.postgres.rejoin().await?;
    Ok(seconds)
}

async fn crash(cluster: &mut Cluster<Replicated>, client: &Client) -> anyhow::Result<(f64, f64)> {
    cluster.postgres.await_slot().await?;
    cluster.postgres.cut_off_standby().await?;
    let sql = cluster.postgres.primary.client().await?;
    for id in 1..=LOST_COMMITS {
        sql.batch_execute(&format!("UPDATE t SET n = {LOST} WHERE id = {id}")).await?;
    }
    ensure!(first_row(client).await? == LOST, "watchd has not seen the commits that will be lost");
    cluster.postgres.primary.crash().await?;
    tokio::time::sleep(OUTAGE).await;
    promote(&mut cluster.postgres, client).await
}

pub async fn compare(rig: &Rig) -> anyhow::Result<Vec<Figure>> {
    let mut all = Vec::new();
    for rows in [FEW_ROWS, rig.scaled(ROWS)] {
        let mut figures = ["A switchover", "A crash that loses commits"].map(|what| {
            let figure =
                || Figure::new(format!("{what}, {rows} rows: the first linearizable get"), "s");
            [
                figure().against("the limit", Aim::at_most(1.0)),
                figure().against("the first write", None),
            ]
        });
        for _ in 0..rig.rounds {
            let schema = format!("{}; CREATE TABLE probe ()", items::published(rows));
            let mut cluster = rig.replicated_cluster(&schema).await?;
            let client = cluster.client().await?;
            let seconds =
                [switch_over(&mut cluster, &client).await?, crash(&mut cluster, &client).await?];
            for ([to_limit, to_peer], (read, write)) in figures.iter_mut().zip(seconds) {
                to_limit.add_pair(read, SECONDS_MAX);
                to_peer.add_pair(read, write);
            }
            cluster.succeed(&["verify", "t"]).await?;
        }
        all.extend(figures.into_iter().flatten());
    }
    Ok(all)
}
