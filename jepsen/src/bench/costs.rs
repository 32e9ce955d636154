//! What each part spends, from which to estimate a cluster that is too large to run here.

use std::time::Instant;

use anyhow::Context;
use futures::future::try_join_all;

use super::figure::Figure;
use super::growth::{cut, scattered};
use super::items::{self, Item, Tally};
use super::reads::Writer;
use super::rig::{self, Rig, caught_up, write_backlog};
use super::usage::cpu_seconds;
use super::watchers::{WATCHERS, idle_watches};

const CHANGES: u64 = 600_000;
/// Two copies of each go evenly to two nodes, and to six.
const RANGES: u64 = 12;
const COPIES: u64 = 2;
const SESSIONS: u64 = 100;
const SECONDS: u64 = 4;
const COMMITS_PER_SECOND: u32 = 1000;

/// Microseconds: the reader's for each change, and a node's for each change that it stores.
async fn feed(rig: &Rig, nodes: usize) -> anyhow::Result<[f64; 2]> {
    let changes = rig.scaled(CHANGES);
    let create = items::create("t0");
    let (postgres, sql) =
        rig::postgres(&format!("{create}; CREATE PUBLICATION watchd FOR ALL TABLES")).await?;
    let cluster = rig.cluster(&postgres, (1, nodes)).await?;
    cut(&cluster, "t0", changes, RANGES).await?;
    let client = cluster.client().await?;
    let mut watch = caught_up(client.watch(["t0"])?).await?;
    let reader = client.link().topology().reader.clone().context("there is no reader")?.node;
    let (reader, others): (Vec<_>, Vec<_>) =
        cluster.nodes.iter().partition(|node| node.name == reader);
    let spent = || {
        anyhow::Ok([
            cpu_seconds(reader.clone())?,
            cpu_seconds(others.clone())? / others.len() as f64,
        ])
    };

    write_backlog(&sql, &cluster.slot, &scattered(changes, 1)).await?;
    let before = spent()?;
    let received = Tally::of_inserts(&mut watch, changes).await?;
    let after = spent()?;
    received.check(Tally::of(&sql, "t0").await?, "the consumer")?;
    let [with_role, without] =
        [0, 1].map(|index| (after[index] - before[index]) * 1e6 / changes as f64);
    Ok([with_role - without, without * nodes as f64 / COPIES as f64])
}

/// The share of a core that the busiest of three coordinators spends while it renews sessions.
async fn sessions(rig: &Rig, count: u64) -> anyhow::Result<f64> {
    let (postgres, _) = rig::postgres(&items::published(0)).await?;
    let cluster = rig.cluster(&postgres, (3, 1)).await?;
    let join = async |index| {
        let group = cluster.client().await?.group(&format!("group-{index}")).table::<Item>("t");
        let member = group.advertise("member").join().await?;
        member.ready().await?;
        anyhow::Ok(member)
    };
    let _members = try_join_all((0..count).map(join)).await?;
    let spent = || {
        cluster
            .coordinators
            .iter()
            .map(|one| cpu_seconds([one]))
            .collect::<anyhow::Result<Vec<_>>>()
    };
    let began = Instant::now();
    let before = spent()?;
    tokio::time::sleep(rig.scaled_seconds(SECONDS)).await;
    let most =
        spent()?.iter().zip(before).map(|(after, before)| after - before).fold(0.0, f64::max);
    Ok(100.0 * most / began.elapsed().as_secs_f64())
}

/// The microseconds in each second that a node spends on a watch beside the keys that are written.
async fn bystander(rig: &Rig) -> anyhow::Result<f64> {
    let (postgres, sql) = rig::postgres(&items::published(1)).await?;
    let cluster = rig.cluster(&postgres, (1, 1)).await?;
    let count = rig.scaled(WATCHERS);
    let writer = Writer::start(sql, COMMITS_PER_SECOND);
    let share = async || {
        let began = Instant::now();
        let before = cpu_seconds(&cluster.nodes)?;
        tokio::time::sleep(rig.scaled_seconds(SECONDS)).await;
        anyhow::Ok((cpu_seconds(&cluster.nodes)? - before) / began.elapsed().as_secs_f64())
    };
    let alone = share().await?;
    let _watches = idle_watches(&cluster, "t", 2..2 + count).await?;
    let watched = share().await?;
    writer.stop().await.map(|()| (watched - alone) * 1e6 / count as f64)
}

pub async fn measure(rig: &Rig) -> anyhow::Result<Vec<Figure>> {
    let count = rig.scaled(SESSIONS);
    let mut figures = [
        Figure::new("The reader, feeding 2 nodes", "CPU µs a change"),
        Figure::new("The reader, feeding 6 nodes", "CPU µs a change"),
        Figure::new("One of 6 nodes", "CPU µs a change that it stores"),
        Figure::new(format!("The leader, with {count} sessions"), "% of a core"),
        Figure::new("A watch beside the keys that are written", "CPU µs a second"),
    ];
    for _ in 0..rig.rounds {
        let [of_two, _] = feed(rig, 2).await?;
        let [of_six, node] = feed(rig, 6).await?;
        let samples = [of_two, of_six, node, sessions(rig, count).await?, bystander(rig).await?];
        figures.iter_mut().zip(samples).for_each(|(figure, sample)| figure.add(sample));
    }
    Ok(figures.into())
}
