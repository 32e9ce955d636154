//! From sending COMMIT until a consumer has the row, at a steady rate.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use futures::future::try_join_all;
use tokio::time::{Instant, sleep_until};
use tokio_postgres::{AsyncMessage, NoTls};
use watchd_postgres::scratch::ScratchPostgres;
use watchd_sdk::{Change, Signal};

use super::figure::{Aim, Figure, millis, quantile};
use super::items::{self, Item};
use super::rig::{self, Rig, TIME_MAX, caught_up};

const COMMITS: u64 = 8000;
const COMMIT_INTERVAL: Duration = Duration::from_millis(1);
const WRITERS: u64 = 8;

type Times = HashMap<u64, Instant>;

/// Inserts a row a transaction, and notes when each COMMIT was sent.
async fn write(postgres: &ScratchPostgres, commits: u64, notifies: bool) -> anyhow::Result<Times> {
    let sessions = try_join_all((0..WRITERS).map(|_| postgres.client())).await?;
    let began = Instant::now();
    let writers = (0..).zip(sessions).map(|(writer, sql)| {
        tokio::spawn(async move {
            let mut sent = Times::new();
            for id in (writer..commits).step_by(WRITERS as usize) {
                sleep_until(began + COMMIT_INTERVAL * id as u32).await;
                let pad = format!("{id:096}");
                let notify =
                    if notifies { format!("NOTIFY t, '{id} {pad}'") } else { String::new() };
                sql.batch_execute(&format!(
                    "BEGIN; INSERT INTO t VALUES ({id}, 0, '{pad}'); {notify}"
                ))
                .await?;
                sent.insert(id, Instant::now());
                sql.batch_execute("COMMIT").await?;
            }
            anyhow::Ok(sent)
        })
    });
    let sent = try_join_all(writers.map(async |writer| writer.await?)).await?;
    Ok(sent.into_iter().flatten().collect())
}

/// The median and the 99th percentile in milliseconds, and the commits a second.
async fn time(
    writing: impl Future<Output = anyhow::Result<Times>>,
    receiving: impl Future<Output = anyhow::Result<Times>> + Send + 'static,
) -> anyhow::Result<[f64; 3]> {
    let receiver = tokio::spawn(tokio::time::timeout(TIME_MAX, receiving));
    let sent = writing.await?;
    let received = receiver.await???;
    let delay =
        |(id, at): (&u64, &Instant)| Some(millis(received.get(id)?.checked_duration_since(*at)?));
    let delays: Vec<f64> =
        sent.iter().map(delay).collect::<Option<_>>().context("a row was lost")?;
    let (first, last) = sent.values().min().zip(sent.values().max()).context("nothing was sent")?;
    let rate = sent.len() as f64 / (*last - *first).as_secs_f64();
    Ok([quantile(&delays, 0.5), quantile(&delays, 0.99), rate])
}

async fn watched(rig: &Rig, postgres: &ScratchPostgres, commits: u64) -> anyhow::Result<[f64; 3]> {
    let cluster = rig.cluster(postgres, (1, 1)).await?;
    let mut watch = caught_up(cluster.client().await?.watch(["t"])?).await?;
    let receiving = async move {
        let mut received = Times::new();
        while (received.len() as u64) < commits {
            let Signal::Event(event) = watch.next().await? else { continue };
            let Change::Insert(record) = event.change else { bail!("an insert was due") };
            let id = record.row.decode::<Item>()?.id;
            ensure!(received.insert(id, Instant::now()).is_none(), "row {id} came twice");
        }
        Ok(received)
    };
    time(write(postgres, commits, false), receiving).await
}

async fn notified(postgres: &ScratchPostgres, commits: u64) -> anyhow::Result<[f64; 3]> {
    let (listener, mut connection) = tokio_postgres::connect(&postgres.url(), NoTls).await?;
    let notifications = tokio::spawn(async move {
        let mut received = Times::new();
        while (received.len() as u64) < commits {
            let message = std::future::poll_fn(|context| connection.poll_message(context)).await;
            if let AsyncMessage::Notification(note) =
                message.context("the listener has ended")??
            {
                let id = note.payload().split(' ').next().unwrap_or_default().parse()?;
                received.insert(id, Instant::now());
            }
        }
        Ok(received)
    });
    listener.batch_execute("LISTEN t").await?;
    time(write(postgres, commits, true), async { notifications.await? }).await
}

pub async fn compare(rig: &Rig) -> anyhow::Result<Vec<Figure>> {
    let (postgres, sql) = rig::postgres(&items::published(0)).await?;
    let commits = rig.scaled(COMMITS);
    let peer = "LISTEN/NOTIFY";
    let mut figures = [
        Figure::new("COMMIT to consumer, p50", "ms").against(peer, Aim::at_most(2.0).goal(1.2)),
        Figure::new("COMMIT to consumer, p99", "ms").against(peer, Aim::at_most(4.0).goal(2.0)),
        Figure::new("The rate that those writers kept", "commits/s")
            .against(peer, Aim::at_least(0.95)),
    ];
    for _ in 0..rig.rounds {
        sql.batch_execute("TRUNCATE t").await?;
        let ours = watched(rig, &postgres, commits).await?;
        sql.batch_execute("TRUNCATE t").await?;
        let theirs = notified(&postgres, commits).await?;
        for (index, figure) in figures.iter_mut().enumerate() {
            figure.add_pair(ours[index], theirs[index]);
        }
    }
    Ok(figures.into())
}
