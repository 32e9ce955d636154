//! What many watchers cost a server: time while they are busy, and memory while they are not.

use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, ensure};
use futures::future::try_join_all;
use tokio::task::JoinSet;
use tokio::time::{interval, sleep, timeout};
use watchd_sdk::{Selection, Watch};

use super::figure::{Aim, Figure};
use super::items::{self, Tally};
use super::peers::etcd::Etcd;
use super::rig::{self, Rig, TIME_MAX, Watchd, caught_up};
use super::usage::{cpu_seconds, postgres_cpu_seconds, resident_kib};

pub const WATCHERS: u64 = 1000;
const COMMITS: u64 = 150;
const COMMIT_INTERVAL: Duration = Duration::from_millis(40);
const ROWS_PER_COMMIT: u64 = 10;
const IDLE_WATCHES: u64 = 10_000;
const WATCHES_PER_CONNECTION: u64 = 100;
/// Long enough for every watch to have sent a few heartbeats.
const SETTLING: Duration = Duration::from_secs(3);

fn commits(rig: &Rig) -> u64 {
    rig.scaled(COMMITS).max(10)
}

/// Events delivered for each second of the cluster's time, and of that and PostgreSQL's together.
pub async fn fan_out(rig: &Rig, watchers: u64) -> anyhow::Result<[f64; 2]> {
    let (postgres, sql) = rig::postgres(&items::published(0)).await?;
    let cluster = rig.cluster(&postgres, (1, 1)).await?;
    let events = commits(rig) * ROWS_PER_COMMIT;
    let mut receivers = JoinSet::new();
    for _ in 0..watchers {
        let mut watch = caught_up(cluster.client().await?.watch(["t"])?).await?;
        receivers.spawn(async move {
            anyhow::Ok((Tally::of_inserts(&mut watch, events).await?, watch))
        });
    }
    let spent = async || {
        let members = cpu_seconds(cluster.nodes.iter().chain(&cluster.coordinators))?;
        anyhow::Ok([members, members + postgres_cpu_seconds(&postgres).await?])
    };
    let before = spent().await?;
    let mut pace = interval(COMMIT_INTERVAL);
    for first in (0..events).step_by(ROWS_PER_COMMIT as usize) {
        pace.tick().await;
        let ids = format!("{first}, {}", first + ROWS_PER_COMMIT - 1);
        sql.batch_execute(&items::insert("t", ids)).await?;
    }
    let received = timeout(TIME_MAX, receivers.join_all()).await?;
    let after = spent().await?;
    let expected = Tally::of(&sql, "t").await?;
    received.into_iter().try_for_each(|outcome| outcome?.0.check(expected, "a watcher"))?;
    Ok([0, 1].map(|index| (events * watchers) as f64 / (after[index] - before[index])))
}

async fn fan_out_of_etcd(rig: &Rig, watchers: u64) -> anyhow::Result<f64> {
    let etcd = Etcd::start().await?;
    let entry = |id: u64| (format!("t/{id:08}"), format!("{id:0100}"));
    let events = commits(rig) * ROWS_PER_COMMIT;
    let mut receivers = JoinSet::new();
    for _ in 0..watchers {
        let mut responses = etcd.connect().await?.watch("t/", "t0").await?;
        receivers.spawn(async move {
            let mut next = 0;
            while next < events {
                for event in responses.message().await?.context("etcd ended a watch")?.events {
                    let id = str::from_utf8(&event.entry.key)?.trim_start_matches("t/").parse();
                    ensure!(
                        id == Ok(next) && event.entry.value.len() == 100,
                        "etcd skipped an event"
                    );
                    next += 1;
                }
            }
            Ok(responses)
        });
    }
    let mut writer = etcd.connect().await?;
    let before = cpu_seconds([&etcd.process])?;
    let mut pace = interval(COMMIT_INTERVAL);
    for first in (0..events).step_by(ROWS_PER_COMMIT as usize) {
        pace.tick().await;
        writer.put((first..first + ROWS_PER_COMMIT).map(entry)).await?;
    }
    let received = timeout(TIME_MAX, receivers.join_all()).await?;
    let spent = cpu_seconds([&etcd.process])? - before;
    received.into_iter().try_for_each(|outcome| outcome.map(drop))?;
    Ok((events * watchers) as f64 / spent)
}

pub async fn compare_fanout(rig: &Rig) -> anyhow::Result<Vec<Figure>> {
    let watchers = rig.scaled(WATCHERS);
    let mut figure = Figure::new("Many watchers of one range", "events per CPU second")
        .against("etcd", Aim::at_least(2.0).goal(5.0));
    for _ in 0..rig.rounds {
        let [_, with_source] = fan_out(rig, watchers).await?;
        figure.add_pair(with_source, fan_out_of_etcd(rig, watchers).await?);
    }
    Ok(vec![figure])
}

/// Watches of one key each, which are read for as long as the set is kept. None should end.
pub async fn idle_watches(
    cluster: &Watchd<'_>,
    table: &str,
    keys: Range<u64>,
) -> anyhow::Result<JoinSet<anyhow::Result<Tally>>> {
    idle_watches_of(cluster, keys, |key| Selection::table(table).prefix(key)).await
}

/// The same with any selection for each of `keys`. A watch ends after its first insert.
pub async fn idle_watches_of(
    cluster: &Watchd<'_>,
    keys: Range<u64>,
    select: impl Fn(u64) -> Selection,
) -> anyhow::Result<JoinSet<anyhow::Result<Tally>>> {
    let mut readers = JoinSet::new();
    for first in keys.clone().step_by(WATCHES_PER_CONNECTION as usize) {
        let client = cluster.client().await?;
        let open = async |key: u64| caught_up(client.watch([select(key)])?).await;
        let keys = first..keys.end.min(first + WATCHES_PER_CONNECTION);
        let watches: Vec<Watch> = try_join_all(keys.map(open)).await?;
        for mut watch in watches {
            readers.spawn(async move { Tally::of_inserts(&mut watch, 1).await });
        }
    }
    Ok(readers)
}

async fn kib_per_watch(rig: &Rig, count: u64) -> anyhow::Result<f64> {
    let (postgres, sql) = rig::postgres(&items::published(0)).await?;
    let cluster = rig.cluster(&postgres, (1, 1)).await?;
    let before = resident_kib(&cluster.nodes[0])?;
    let readers = idle_watches(&cluster, "t", 0..count).await?;
    sleep(SETTLING).await;
    let grown = resident_kib(&cluster.nodes[0])? - before;

    sql.batch_execute(&items::insert("t", format!("0, {count} - 1"))).await?;
    for tally in timeout(TIME_MAX, readers.join_all()).await? {
        ensure!(tally?.rows == 1, "a watch got more than its own row");
    }
    Ok(grown / count as f64)
}

async fn kib_per_watch_of_etcd(count: u64) -> anyhow::Result<f64> {
    let etcd = Etcd::start().await?;
    let mut watches = Vec::new();
    let before = resident_kib(&etcd.process)?;
    for first in (0..count).step_by(WATCHES_PER_CONNECTION as usize) {
        let connection = etcd.connect().await?;
        let open = async |key: u64| connection.clone().watch(&key.to_string(), "").await;
        let keys = first..count.min(first + WATCHES_PER_CONNECTION);
        watches.extend(try_join_all(keys.map(open)).await?);
    }
    sleep(SETTLING).await;
    let grown = resident_kib(&etcd.process)? - before;

    etcd.connect().await?.put([("0".into(), "changed".into())]).await?;
    let first = timeout(TIME_MAX, watches[0].message()).await??;
    ensure!(first.is_some_and(|first| first.events.len() == 1), "etcd's watch is not live");
    Ok(grown / count as f64)
}

pub async fn compare_memory(rig: &Rig) -> anyhow::Result<Vec<Figure>> {
    let count = rig.scaled(IDLE_WATCHES);
    let mut figure =
        Figure::new("Memory of an idle watch", "KiB").against("etcd", Aim::at_most(1.0).goal(0.5));
    for _ in 0..rig.rounds {
        figure.add_pair(kib_per_watch(rig, count).await?, kib_per_watch_of_etcd(count).await?);
    }
    Ok(vec![figure])
}
