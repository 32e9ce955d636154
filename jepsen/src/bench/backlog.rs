//! One backlog behind stopped walsenders, which are let go one after another.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::time::Instant;

use serde::Deserialize;
use tokio_postgres::Client;

use super::figure::{Aim, Figure};
use super::items::{self, Item, Tally};
use super::peers::debezium::{self, Debezium};
use super::peers::subscription::Subscriber;
use super::rig::{self, PausedWalsender, Rig, caught_up, seconds_until, transactions};
use super::users;
use crate::Process;

const CHANGES: u64 = 1_000_000;
/// Those of transaction `i`. They begin at 2.
const IDS: &str = "i * 10 + 2, i * 10 + 11";
const TAIL_BYTES: u64 = 4096;
const TENANTS: u64 = 1000;
/// A prime, so that the rows that are looked up have every place in a transaction.
const LOOKUP_STEP: usize = 997;

fn has_printed(command: &Process, text: &str) -> anyhow::Result<bool> {
    let mut output = File::open(command.log_path())?;
    let mut tail = Vec::new();
    output.seek(SeekFrom::Start(output.metadata()?.len().saturating_sub(TAIL_BYTES)))?;
    output.take(TAIL_BYTES).read_to_end(&mut tail)?;
    Ok(String::from_utf8_lossy(&tail).contains(text))
}

fn tally_of_lines(command: &Process) -> anyhow::Result<Tally> {
    #[derive(Deserialize)]
    struct Line {
        row: Option<Item>,
    }
    let mut tally = Tally::default();
    for line in command.log().lines() {
        serde_json::from_str::<Line>(line)?.row.inspect(|item| tally.add(item));
    }
    Ok(tally)
}

/// `insert` is of the rows in [`IDS`].
async fn write(source: &Client, changes: u64, insert: &str) -> anyhow::Result<()> {
    source.batch_execute(&transactions(changes / 10, insert)).await?;
    Ok(source.batch_execute("CHECKPOINT").await?)
}

/// The seconds that the SDK, the command and the subscription take.
async fn round(rig: &Rig, changes: u64) -> anyhow::Result<[f64; 3]> {
    let (postgres, source) = rig::postgres(&items::published(1)).await?;
    let subscriber = Subscriber::start().await?;
    subscriber.subscribe(&postgres, "watchd").await?;
    // It streams only once it has caught up after its copy.
    subscriber.seconds_until_it_has(1).await?;
    source.batch_execute(&items::insert("t", "0, 0")).await?;
    subscriber.seconds_until_it_has(0).await?;

    let for_sdk = rig.cluster(&postgres, (1, 1)).await?;
    let mut watch = caught_up(for_sdk.client().await?.watch(["t"])?).await?;
    let for_command = rig.cluster(&postgres, (1, 1)).await?;
    let command = rig.command(&for_command, &["watch", "t"])?;
    seconds_until(async || has_printed(&command, "progress")).await?;

    let peer_dam = PausedWalsender::new(&source, "peer").await?;
    let sdk_dam = PausedWalsender::new(&source, &for_sdk.slot).await?;
    let command_dam = PausedWalsender::new(&source, &for_command.slot).await?;
    write(&source, changes, &items::insert("t", IDS)).await?;

    let began = Instant::now();
    drop(sdk_dam);
    let received = Tally::of_inserts(&mut watch, changes).await?;
    let sdk = began.elapsed().as_secs_f64();
    drop((watch, for_sdk));

    let last = format!(r#""key":["{}"]"#, changes + 1);
    drop(command_dam);
    let printing = seconds_until(async || has_printed(&command, &last)).await?;
    let printed = tally_of_lines(&command)?;
    drop((command, for_command));

    drop(peer_dam);
    let peer = subscriber.seconds_until_it_has(changes + 1).await?;

    let all = Tally::of(&source, "t").await?;
    received.check(Tally::of(&source, "t WHERE id > 1").await?, "the SDK")?;
    printed.check(all, "the command")?;
    subscriber.check(all).await?;
    Ok([sdk, printing, peer])
}

pub async fn compare(rig: &Rig) -> anyhow::Result<Vec<Figure>> {
    let changes = rig.scaled(CHANGES);
    let mut figures = ["Backlog to an SDK consumer", "Backlog to `watchd watch`"].map(|work| {
        Figure::new(work, "changes/s").against("subscription", Aim::at_least(2.0).goal(3.0))
    });
    for _ in 0..rig.rounds {
        let [sdk, command, peer] = round(rig, changes).await?.map(|time| changes as f64 / time);
        figures[0].add_pair(sdk, peer);
        figures[1].add_pair(command, peer);
    }
    Ok(figures.into())
}

/// The seconds that the SDK and Debezium take.
async fn round_with_debezium(rig: &Rig, changes: u64) -> anyhow::Result<[f64; 2]> {
    let (postgres, source) = rig::postgres(&items::published(1)).await?;
    let mut peer = Debezium::start(&postgres, &source, changes + 1).await?;
    source.batch_execute(&items::insert("t", "0, 0")).await?;
    peer.await_first().await?;
    let cluster = rig.cluster(&postgres, (1, 1)).await?;
    let mut watch = caught_up(cluster.client().await?.watch(["t"])?).await?;

    let peer_dam = PausedWalsender::new(&source, debezium::SLOT).await?;
    let dam = PausedWalsender::new(&source, &cluster.slot).await?;
    write(&source, changes, &items::insert("t", IDS)).await?;

    let began = Instant::now();
    drop(dam);
    let received = Tally::of_inserts(&mut watch, changes).await?;
    let ours = began.elapsed().as_secs_f64();
    drop((watch, cluster));
    drop(peer_dam);
    let (theirs, tallied) = peer.await_last().await?;

    let written = Tally::of(&source, "t WHERE id > 1").await?;
    received.check(written, "the SDK")?;
    tallied.check(written, "Debezium")?;
    Ok([ours, theirs])
}

pub async fn compare_with_debezium(rig: &Rig) -> anyhow::Result<Vec<Figure>> {
    let changes = rig.scaled(CHANGES);
    let mut figure = Figure::new("Backlog to an SDK consumer, beside Debezium", "changes/s")
        .against("its embedded engine", Aim::at_least(2.0).goal(3.0));
    for _ in 0..rig.rounds {
        let [ours, theirs] = round_with_debezium(rig, changes).await?;
        figure.add_pair(changes as f64 / ours, changes as f64 / theirs);
    }
    Ok(vec![figure])
}

/// The seconds that the SDK takes with an index on the nodes, and with none.
async fn round_with_index(
    rig: &Rig,
    changes: u64,
    is_indexed_first: bool,
) -> anyhow::Result<[f64; 2]> {
    let (postgres, source) = rig::postgres(&users::published(1, TENANTS)).await?;
    let mut sides = Vec::new();
    for is_indexed in [is_indexed_first, !is_indexed_first] {
        let cluster = rig.cluster(&postgres, (1, 1)).await?;
        if is_indexed {
            cluster.succeed(&["index", "add", "users", "email"]).await?;
        }
        let watch = caught_up(cluster.client().await?.watch(["users"])?).await?;
        sides.push((is_indexed, cluster, watch));
    }
    let mut dams = Vec::new();
    for (_, cluster, _) in &sides {
        dams.push(PausedWalsender::new(&source, &cluster.slot).await?);
    }
    write(&source, changes, &users::insert(IDS, TENANTS)).await?;
    let written = Tally::of(&source, "users WHERE id > 1").await?;

    let mut seconds = [0.0; 2];
    for ((is_indexed, cluster, mut watch), dam) in sides.into_iter().zip(dams) {
        let began = Instant::now();
        drop(dam);
        let received = Tally::of_inserts(&mut watch, changes).await?;
        seconds[usize::from(!is_indexed)] = began.elapsed().as_secs_f64();
        received.check(written, "the SDK")?;
        if is_indexed {
            let client = cluster.client().await?;
            // The newest first, since an index that lagged would lack it.
            for id in (1..=changes + 1).rev().step_by(LOOKUP_STEP) {
                users::find_by_email(&client, id).await?;
            }
        }
    }
    Ok(seconds)
}

pub async fn compare_with_index(rig: &Rig) -> anyhow::Result<Vec<Figure>> {
    let changes = rig.scaled(CHANGES);
    let mut figure = Figure::new("Backlog to an SDK consumer, with one index", "µs a change")
        .against("with none", Aim::at_most(1.33));
    for round in 0..rig.rounds {
        let seconds = round_with_index(rig, changes, round.is_multiple_of(2)).await?;
        let [indexed, plain] = seconds.map(|time| time * 1e6 / changes as f64);
        figure.add_pair(indexed, plain);
    }
    Ok(vec![figure])
}
