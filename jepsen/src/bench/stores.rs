//! A backlog through `watchd sync` into Kafka and into Redis.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::time::Instant;

use anyhow::{Context, ensure};
use krafka::ConsumerRecord;
use serde::Deserialize;
use tokio_postgres::Client;

use super::figure::{Aim, Figure};
use super::items::{self, Item, Tally};
use super::rig::{self, PausedWalsender, Rig, seconds_until, transactions};
use super::sync::await_grants;
use crate::{Connect, Kafka, KafkaSetup, Redis};

/// Debezium writes 2.5 kB for each.
const KAFKA_CHANGES: u64 = 500_000;
const REDIS_CHANGES: u64 = 1_000_000;
const READ_STEP: usize = 10_000;

/// Inserts the ids from 2 to `changes + 1`, ten a transaction.
async fn write(source: &Client, changes: u64) -> anyhow::Result<()> {
    let insert = items::insert("t", "i * 10 + 2, i * 10 + 11");
    source.batch_execute(&transactions(changes / 10, &insert)).await?;
    Ok(source.batch_execute("CHECKPOINT").await?)
}

fn item(record: &ConsumerRecord) -> anyhow::Result<Item> {
    #[derive(Deserialize)]
    struct Value {
        payload: Payload,
    }
    #[derive(Deserialize)]
    struct Payload {
        after: Item,
    }
    let value: Value = serde_json::from_slice(record.value.as_deref().unwrap_or_default())?;
    Ok(value.payload.after)
}

/// Until a `read_committed` consumer can have the topic's first `records`.
async fn seconds_until_it_has(
    kafka: &Kafka,
    topic: &str,
    records: u64,
    last_id: u64,
) -> anyhow::Result<f64> {
    seconds_until(async || {
        let Ok(extent) = kafka.extent(topic).await else { return Ok(false) };
        let end = extent[&0].end;
        let mut has_last = false;
        if end >= records as i64 {
            let look = |record| item(&record).map(|item| has_last |= item.id == last_id);
            kafka.read(topic, [(0, (end - 2).max(0)..end)].into(), look).await?;
        }
        Ok(has_last)
    })
    .await
}

/// The seconds that watchd and Debezium take.
async fn kafka_round(rig: &Rig, changes: u64) -> anyhow::Result<[f64; 2]> {
    let topics = ["watchd.public.t", "debezium.public.t"];
    let (postgres, source) = rig::postgres(&items::published(1)).await?;
    let kafka = Kafka::start(KafkaSetup { is_timed: true, ..Default::default() }).await?;
    let peer = Connect::start(&postgres, &kafka).await?;
    let cluster = rig.cluster(&postgres, (1, 1)).await?;
    await_grants(&cluster, "t").await?;
    let sync = rig.command(&cluster, &["sync", "t", "--into", &kafka.url()])?;
    for topic in topics {
        seconds_until_it_has(&kafka, topic, 1, 1).await?;
    }
    let dam = PausedWalsender::new(&source, &cluster.slot).await?;
    let peer_dam = PausedWalsender::new(&source, Connect::SLOT).await?;
    write(&source, changes).await?;

    drop(dam);
    let ours = seconds_until_it_has(&kafka, topics[0], changes + 1, changes + 1).await?;
    drop((sync, cluster));
    drop(peer_dam);
    let theirs = seconds_until_it_has(&kafka, topics[1], changes + 1, changes + 1).await?;
    drop(peer);

    for topic in topics {
        let mut tally = Tally::default();
        kafka
            .read(topic, kafka.extent(topic).await?, |record| {
                item(&record).map(|it| tally.add(&it))
            })
            .await?;
        tally.check(Tally::of(&source, "t").await?, topic)?;
    }
    Ok([ours, theirs])
}

pub async fn compare_kafka(rig: &Rig) -> anyhow::Result<Vec<Figure>> {
    let changes = rig.scaled(KAFKA_CHANGES);
    let mut figure = Figure::new("Backlog into Kafka", "changes/s")
        .against("Debezium in Kafka Connect", Aim::at_least(2.0).goal(4.0));
    for _ in 0..rig.rounds {
        let [ours, theirs] = kafka_round(rig, changes).await?;
        figure.add_pair(changes as f64 / ours, changes as f64 / theirs);
    }
    Ok(vec![figure])
}

/// Checks the rows in Redis, and writes the commands that set them to `commands`.
async fn check_keys(
    redis: &Redis,
    source: &Client,
    mut commands: impl Write,
) -> anyhow::Result<()> {
    let expected = Tally::of(source, "t").await?;
    let mut connection = redis.connection().await?;
    let mut tally = Tally::default();
    for ids in Vec::from_iter(1..=expected.rows).chunks(READ_STEP) {
        let keys = Vec::from_iter(ids.iter().map(|id| format!("public.t:{id}")));
        let values: Vec<String> =
            redis::cmd("MGET").arg(&keys).query_async(&mut connection).await?;
        for (key, value) in keys.iter().zip(values) {
            tally.add(&serde_json::from_str(&value)?);
            commands.write_all(&redis::cmd("SET").arg(key).arg(value).get_packed_command())?;
        }
    }
    commands.flush()?;
    tally.check(expected, "Redis")
}

/// The seconds that a backlog takes from the source's log and from the nodes', and that `redis-cli` takes.
async fn redis_round(rig: &Rig, changes: u64) -> anyhow::Result<[f64; 3]> {
    let (postgres, source) = rig::postgres(&items::published(1)).await?;
    let cluster = rig.cluster(&postgres, (1, 1)).await?;
    await_grants(&cluster, "t").await?;
    let servers = [Redis::start(&[]).await?, Redis::start(&[]).await?, Redis::start(&[]).await?];
    let seconds_until_it_has = async |redis: &Redis, id: u64| {
        let mut connection = redis.connection().await?;
        let mut exists = redis::cmd("EXISTS");
        exists.arg(format!("public.t:{id}"));
        seconds_until(async || Ok(exists.query_async(&mut connection).await?)).await
    };
    let later = ["sync", "t", "--into", &servers[1].url(), "--until", "now"];
    cluster.succeed(&later).await?;
    let sync = rig.command(&cluster, &["sync", "t", "--into", &servers[0].url()])?;
    seconds_until_it_has(&servers[0], 1).await?;
    let dam = PausedWalsender::new(&source, &cluster.slot).await?;
    write(&source, changes).await?;

    drop(dam);
    let from_source = seconds_until_it_has(&servers[0], changes + 1).await?;
    drop(sync);
    let _sync = rig.command(&cluster, &later)?;
    let from_nodes = seconds_until_it_has(&servers[1], changes + 1).await?;

    let file = servers[2].root.path().join("commands");
    check_keys(&servers[0], &source, BufWriter::new(File::create(&file)?)).await?;
    check_keys(&servers[1], &source, std::io::sink()).await?;
    let mut pipe = tokio::process::Command::new("redis-cli");
    pipe.args(["-u", &servers[2].url(), "--pipe"]).stdin(File::open(&file)?);
    let began = Instant::now();
    ensure!(
        pipe.output().await.context("install redis-cli")?.status.success(),
        "redis-cli has failed"
    );
    let peer = began.elapsed().as_secs_f64();
    check_keys(&servers[2], &source, std::io::sink()).await?;
    Ok([from_source, from_nodes, peer])
}

pub async fn compare_redis(rig: &Rig) -> anyhow::Result<Vec<Figure>> {
    let changes = rig.scaled(REDIS_CHANGES);
    let mut figures = [
        Figure::new("Backlog into Redis, from PostgreSQL's log", "changes/s")
            .against("`redis-cli --pipe`", None),
        Figure::new("Backlog into Redis, from the nodes' log", "changes/s")
            .against("`redis-cli --pipe`", Aim::at_least(0.5)),
    ];
    for _ in 0..rig.rounds {
        let [from_source, from_nodes, peer] =
            redis_round(rig, changes).await?.map(|time| changes as f64 / time);
        figures[0].add_pair(from_source, peer);
        figures[1].add_pair(from_nodes, peer);
    }
    Ok(figures.into())
}
