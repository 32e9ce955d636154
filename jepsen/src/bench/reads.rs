//! Reads of random keys while a writer commits: an owner's, and linearizable ones.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use futures::future::try_join_all;
use tokio::task::JoinSet;
use tokio::time::interval;
use tokio_postgres::Client;
use tokio_util::task::AbortOnDropHandle;
use watchd_postgres::scratch::ScratchPostgres;
use watchd_sdk::{Error, Fresh, Group, Rows, View};

use super::figure::{Aim, Figure};
use super::items::{self, Item};
use super::peers::redis::Redis;
use super::rig::{self, Rig};

const ROWS: u64 = 100_000;
const SECONDS: u64 = 3;
const READERS: usize = 64;
/// A barrier costs less if no other transaction has come since the last, so both cases are measured.
const COMMIT_RATES: [u32; 2] = [100, 1000];
/// So that the clock is no part of what is timed.
const READS_PER_CLOCK_CHECK: u64 = 256;
/// One linearizable read in this many is of the row that the writer changes.
const CHECKED_SHARE: u64 = 8;

/// Keeps raising `n` of row 1 of `t`, until it is dropped.
pub struct Writer {
    pub committed: Arc<AtomicU64>,
    task: AbortOnDropHandle<anyhow::Result<()>>,
}

impl Writer {
    pub fn start(sql: Client, commits_per_second: u32) -> Self {
        let committed = Arc::new(AtomicU64::new(0));
        let latest = committed.clone();
        let mut pace = interval(Duration::from_secs(1) / commits_per_second);
        let task = tokio::spawn(async move {
            let raise = sql.prepare("UPDATE t SET n = n + 1 WHERE id = 1 RETURNING n").await?;
            loop {
                pace.tick().await;
                let n: i32 = sql.query_one(&raise, &[]).await?.get(0);
                latest.store(n as u64, Ordering::SeqCst);
            }
        });
        Self { committed, task: AbortOnDropHandle::new(task) }
    }

    pub async fn stop(self) -> anyhow::Result<()> {
        if self.task.is_finished() { self.task.await? } else { Ok(()) }
    }
}

/// Reads a second, one after another. `read` gives a row's `n`.
pub async fn rate_of_one(
    (rows, time): (u64, Duration),
    mut read: impl AsyncFnMut(u64) -> anyhow::Result<u64>,
) -> anyhow::Result<f64> {
    let began = Instant::now();
    let mut reads = 0;
    while began.elapsed() < time {
        for _ in 0..READS_PER_CLOCK_CHECK {
            let id = rand::random_range(2..=rows);
            ensure!(read(id).await? == id % 1000, "row {id} was read wrongly");
        }
        reads += READS_PER_CLOCK_CHECK;
    }
    Ok(reads as f64 / began.elapsed().as_secs_f64())
}

async fn read_as_owner(group: &Group<Rows<Item>>, id: u64) -> anyhow::Result<u64> {
    let fresh = Fresh::Within(Duration::from_secs(1));
    let answer = group.read(id, fresh, |rows| Ok::<_, Error>(rows.get(id)?.map(|item| item.n)));
    let answer = answer.await?.transpose()?;
    answer.epoch.and(answer.value).context("the owner has no such row")
}

enum Reader {
    View(View<Rows<Item>>),
    Sql(Client, tokio_postgres::Statement),
}

impl Reader {
    async fn of_source(postgres: &ScratchPostgres) -> anyhow::Result<Self> {
        let sql = postgres.client().await?;
        let select = sql.prepare("SELECT n, pad FROM t WHERE id = $1").await?;
        Ok(Self::Sql(sql, select))
    }

    async fn read(&self, id: u64) -> anyhow::Result<u64> {
        Ok(match self {
            Self::View(view) => {
                view.read(Fresh::Linearizable).await?.value.get(id)?.context("no such row")?.n
            }
            Self::Sql(sql, select) => {
                sql.query_one(select, &[&(id as i64)]).await?.get::<_, i32>(0) as u64
            }
        })
    }
}

/// Reads a second, by all of `readers` at once.
async fn rate_of_many(
    (rows, time): (u64, Duration),
    readers: Vec<Reader>,
    writer: &Writer,
) -> anyhow::Result<f64> {
    let began = Instant::now();
    let mut tasks = JoinSet::new();
    for reader in readers {
        let committed = writer.committed.clone();
        tasks.spawn(async move {
            let mut reads = 0u64;
            while began.elapsed() < time {
                if reads.is_multiple_of(CHECKED_SHARE) {
                    let due = committed.load(Ordering::SeqCst);
                    ensure!(reader.read(1).await? >= due, "a linearizable read missed a commit");
                } else {
                    let id = rand::random_range(2..=rows);
                    ensure!(reader.read(id).await? == id % 1000, "row {id} was read wrongly");
                }
                reads += 1;
            }
            Ok(reads)
        });
    }
    let reads = tasks.join_all().await.into_iter().sum::<anyhow::Result<u64>>()?;
    Ok(reads as f64 / began.elapsed().as_secs_f64())
}

async fn of_owner(
    rig: &Rig,
    postgres: &ScratchPostgres,
    size: (u64, Duration),
) -> anyhow::Result<Figure> {
    let server = Redis::with_items(size.0).await?;
    let mut redis = server.connect()?;
    let writer = Writer::start(postgres.client().await?, COMMIT_RATES[0]);
    let mut figure = Figure::new("An owner's read", "reads/s")
        .against("Redis GET", Aim::at_least(100.0).goal(200.0));
    let cluster = rig.cluster(postgres, (1, 1)).await?;
    let group =
        cluster.client().await?.group("bench").table::<Item>("t").advertise("owner").join().await?;
    group.ready().await?;
    for _ in 0..rig.rounds {
        let due = writer.committed.load(Ordering::SeqCst);
        let ours = rate_of_one(size, async |id| read_as_owner(&group, id).await).await?;
        ensure!(read_as_owner(&group, 1).await? >= due, "the owner is more than a second behind");
        figure.add_pair(ours, rate_of_one(size, async |id| Ok(redis.get(id)?.parse()?)).await?);
    }
    writer.stop().await.map(|()| figure)
}

async fn linearizable(
    rig: &Rig,
    postgres: &ScratchPostgres,
    size: (u64, Duration),
    commit_rate: u32,
) -> anyhow::Result<Figure> {
    let writer = Writer::start(postgres.client().await?, commit_rate);
    let work = format!("{READERS} linearizable reads at once, under {commit_rate} commits/s");
    let mut figure = Figure::new(work, "reads/s").against("SELECT", Aim::at_least(2.0).goal(5.0));
    for _ in 0..rig.rounds {
        let cluster = rig.cluster(postgres, (1, 1)).await?;
        let view = cluster.client().await?.view::<Item>("t").await?;
        let readers = (0..READERS).map(|_| Reader::View(view.clone())).collect();
        let ours = rate_of_many(size, readers, &writer).await?;
        drop((view, cluster));
        let readers = try_join_all((0..READERS).map(|_| Reader::of_source(postgres))).await?;
        figure.add_pair(ours, rate_of_many(size, readers, &writer).await?);
    }
    writer.stop().await.map(|()| figure)
}

pub async fn compare(rig: &Rig) -> anyhow::Result<Vec<Figure>> {
    let size = (rig.scaled(ROWS), rig.scaled_seconds(SECONDS));
    let (postgres, _) = rig::postgres(&items::published(size.0)).await?;
    let mut figures = vec![of_owner(rig, &postgres, size).await?];
    for commit_rate in COMMIT_RATES {
        figures.push(linearizable(rig, &postgres, size, commit_rate).await?);
    }
    Ok(figures)
}
