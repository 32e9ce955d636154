//! What a read of one row costs its server: over HTTP, as a prepared SELECT, and from Redis.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::ensure;
use futures::future::try_join_all;
use tokio_postgres::{Client, Statement};
use watchd_postgres::scratch::ScratchPostgres;

use super::figure::{Aim, Figure};
use super::http::Connection;
use super::items::{self, Item};
use super::peers::redis::Redis;
use super::reads::Writer;
use super::rig::{self, Rig, Watchd};
use super::usage::{cpu_seconds, postgres_cpu_seconds};

const ROWS: u64 = 100_000;
const SECONDS: u64 = 2;
/// One read in this many is of the row that the writer changes.
const CHECKED_SHARE: u64 = 8;

#[derive(Clone, Copy)]
pub struct Load {
    nodes: usize,
    pub connections: usize,
    fresh: &'static str,
    commits_per_second: u32,
}

pub const CACHED: Load = Load { nodes: 1, connections: 8, fresh: "any", commits_per_second: 10 };

pub trait ReadRow {
    /// Gives the row's `n`.
    async fn read(&mut self, id: u64) -> anyhow::Result<u64>;
}

enum Reader {
    Http(Connection, &'static str),
    Sql(Client, Statement),
}

impl ReadRow for Reader {
    async fn read(&mut self, id: u64) -> anyhow::Result<u64> {
        Ok(match self {
            Self::Http(connection, fresh) => {
                let body =
                    connection.get(&format!("/v1/get?table=t&key={id}&fresh={fresh}")).await?;
                serde_json::from_slice::<Item>(&body)?.n
            }
            Self::Sql(sql, select) => {
                sql.query_one(&*select, &[&(id as i64)]).await?.get::<_, i32>(1) as u64
            }
        })
    }
}

/// The servers' microseconds for each read. Both sides are charged for PostgreSQL, and so for the writer.
pub async fn micros_per_read<R: ReadRow>(
    (rows, time): (u64, Duration),
    (postgres, cluster): (&ScratchPostgres, Option<&Watchd<'_>>),
    readers: Vec<R>,
    load: Load,
) -> anyhow::Result<f64> {
    let writer = Writer::start(postgres.client().await?, load.commits_per_second);
    let spent = async || {
        let members = cluster.iter().flat_map(|it| it.nodes.iter().chain(&it.coordinators));
        anyhow::Ok(cpu_seconds(members)? + postgres_cpu_seconds(postgres).await?)
    };
    let before = spent().await?;
    let began = Instant::now();
    let committed = &writer.committed;
    let read_all = |mut reader: R| async move {
        let mut reads = 0u64;
        while began.elapsed() < time {
            if load.fresh == "linearizable" && reads.is_multiple_of(CHECKED_SHARE) {
                let due = committed.load(Ordering::SeqCst);
                ensure!(reader.read(1).await? >= due, "a linearizable read missed a commit");
            } else {
                let id = rand::random_range(2..=rows);
                ensure!(reader.read(id).await? == id % 1000, "row {id} was read wrongly");
            }
            reads += 1;
        }
        Ok((reads, reader))
    };
    let done = try_join_all(readers.into_iter().map(read_all)).await?;
    let micros = (spent().await? - before) * 1e6;
    writer.stop().await?;
    Ok(micros / done.iter().map(|(reads, _)| *reads as f64).sum::<f64>())
}

async fn over_http(
    rig: &Rig,
    postgres: &ScratchPostgres,
    size: (u64, Duration),
    load: Load,
) -> anyhow::Result<f64> {
    let cluster = rig.cluster(postgres, (1, load.nodes)).await?;
    let mut readers = Vec::new();
    for node in cluster.nodes.iter().cycle().take(load.connections) {
        readers.push(Reader::Http(Connection::open(&node.address).await?, load.fresh));
    }
    micros_per_read(size, (postgres, Some(&cluster)), readers, load).await
}

async fn by_select(
    postgres: &ScratchPostgres,
    size: (u64, Duration),
    load: Load,
) -> anyhow::Result<f64> {
    let connect = async |_| {
        let sql = postgres.client().await?;
        let select = sql.prepare("SELECT id, n, pad FROM t WHERE id = $1").await?;
        anyhow::Ok(Reader::Sql(sql, select))
    };
    let readers = try_join_all((0..load.connections).map(connect)).await?;
    micros_per_read(size, (postgres, None), readers, load).await
}

async fn from_redis(redis: &Redis, (rows, time): (u64, Duration)) -> anyhow::Result<f64> {
    let before = cpu_seconds([&redis.server.process])?;
    let began = Instant::now();
    let read_all = |_| {
        let connection = redis.connect();
        tokio::task::spawn_blocking(move || {
            let mut connection = connection?;
            let mut reads = 0u64;
            while began.elapsed() < time {
                let id = rand::random_range(2..=rows);
                ensure!(connection.get(id)?.parse() == Ok(id % 1000), "key {id} was read wrongly");
                reads += 1;
            }
            Ok(reads)
        })
    };
    let reads = try_join_all((0..CACHED.connections).map(read_all)).await?;
    let reads = reads.into_iter().sum::<anyhow::Result<u64>>()?;
    Ok((cpu_seconds([&redis.server.process])? - before) * 1e6 / reads as f64)
}

pub async fn compare(rig: &Rig) -> anyhow::Result<Vec<Figure>> {
    let size = (rig.scaled(ROWS), rig.scaled_seconds(SECONDS));
    let (postgres, _) = rig::postgres(&items::published(size.0)).await?;
    let redis = Redis::with_items(size.0).await?;
    let half = Some(Aim::at_most(0.5));
    let linearizable =
        Load { connections: 64, fresh: "linearizable", commits_per_second: 1000, ..CACHED };
    let mut cases = [
        ("An HTTP get with `fresh=any`", CACHED, half),
        ("An HTTP get with `fresh=2s`", Load { fresh: "2s", ..CACHED }, half),
        ("An HTTP get with `fresh=any`, one at a time", Load { connections: 1, ..CACHED }, None),
        ("An HTTP get with `fresh=any`, of three nodes", Load { nodes: 3, ..CACHED }, None),
        (
            "64 linearizable HTTP gets at once, under 1000 commits/s",
            linearizable,
            Some(Aim::at_most(1.0).goal(0.5)),
        ),
    ]
    .map(|(work, load, aim)| (Figure::new(work, "CPU µs").against("prepared SELECT", aim), load));
    let mut beside_redis = Figure::new("An HTTP get with `fresh=any`, beside Redis", "CPU µs")
        .against("Redis GET", None);
    for _ in 0..rig.rounds {
        for (index, (figure, load)) in cases.iter_mut().enumerate() {
            let ours = over_http(rig, &postgres, size, *load).await?;
            figure.add_pair(ours, by_select(&postgres, size, *load).await?);
            if index == 0 {
                beside_redis.add_pair(ours, from_redis(&redis, size).await?);
            }
        }
    }
    Ok(cases.into_iter().map(|(figure, _)| figure).chain([beside_redis]).collect())
}
