//! The tables, and the transactions that change them.

use std::ops::Range;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::task::JoinSet;
use tokio_postgres::Client;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::outbox;
use super::session::Session;
use super::source::{Gate, Source};
use crate::history::{Acknowledged, Stopwatch, Value};

pub const TABLES: [&str; 3] = ["t0", "t1", "t2"];
pub const KEYS: Range<i64> = 0..1200;
/// With a kilobyte in each, they overflow a node's batch of 512 KiB.
pub const LARGE_ROWS: i64 = 600;
const LARGE_EVERY: u64 = 250;
const WRITERS: u64 = 3;
const THINK_MILLIS: Range<u64> = 5..50;
pub const HOT_KEY_STEP: usize = 50;
const HOT_PACE: Duration = Duration::from_millis(15);
const FLOOD_TRANSACTIONS: usize = 30;

pub async fn create_tables(postgres: &Client) -> anyhow::Result<()> {
    for table in TABLES {
        let columns = "id bigint PRIMARY KEY, stamp bigint NOT NULL, pad text NOT NULL";
        postgres.batch_execute(&format!("CREATE TABLE {table} ({columns})")).await?;
    }
    let publish = format!("CREATE PUBLICATION watchd FOR TABLE {}", TABLES.join(", "));
    Ok(postgres.batch_execute(&publish).await?)
}

pub fn hot_keys() -> impl Iterator<Item = i64> {
    KEYS.step_by(HOT_KEY_STEP)
}

/// Gives an empty table every second key.
pub fn fill(table: &str) -> String {
    format!(
        "INSERT INTO {table} SELECT id, 0, 'x' FROM generate_series({}, {}, 2) id",
        KEYS.start,
        KEYS.end - 1
    )
}

pub async fn fill_tables(postgres: &Client) -> anyhow::Result<()> {
    for table in TABLES {
        postgres.batch_execute(&format!("{}; ANALYZE {table}", fill(table))).await?;
    }
    Ok(())
}

/// Large transactions, each after a delete from every range.
pub fn flood() -> impl Iterator<Item = String> {
    (0..FLOOD_TRANSACTIONS).flat_map(|turn| {
        let (table, first) = (TABLES[turn % TABLES.len()], turn as i64 % 2 * LARGE_ROWS);
        [
            format!("DELETE FROM {table} WHERE id % 97 = {turn}"),
            upsert(table, first..first + LARGE_ROWS, turn as u32, 32),
        ]
    })
}

fn upsert(table: &str, keys: Range<i64>, stamp: u32, pad_hashes: u32) -> String {
    let (first, last) = (keys.start, keys.end - 1);
    format!(
        "INSERT INTO {table} SELECT id, {stamp}, repeat(md5((id + {stamp})::text), {pad_hashes}) \
         FROM generate_series({first}::bigint, {last}) id \
         ON CONFLICT (id) DO UPDATE SET stamp = excluded.stamp, pad = excluded.pad"
    )
}

pub struct Writers {
    stop: CancellationToken,
    tasks: JoinSet<anyhow::Result<()>>,
    hot: AbortOnDropHandle<anyhow::Result<Vec<Acknowledged>>>,
}

impl Writers {
    pub fn start(source: &Source, seeds: &mut StdRng, stopwatch: Stopwatch) -> Self {
        let stop = CancellationToken::new();
        let desk = || Desk {
            session: Session::new(&source.postgres.url()),
            gate: source.gate.clone(),
            stop: stop.clone(),
        };
        let hot = AbortOnDropHandle::new(tokio::spawn(write_hot_keys(
            desk(),
            StdRng::from_rng(seeds),
            stopwatch,
        )));
        let writer =
            |index| Writer { random: StdRng::from_rng(seeds), index, written: 0 }.run(desk());
        let mut tasks: JoinSet<_> = (0..WRITERS).map(writer).collect();
        for _ in (0..outbox::WRITERS).filter(|_| source.has_outbox) {
            tasks.spawn(write_outbox(desk(), StdRng::from_rng(seeds)));
        }
        Self { tasks, stop, hot }
    }

    /// Returns once no transaction is in flight.
    pub async fn stop(self) -> anyhow::Result<Vec<Acknowledged>> {
        self.stop.cancel();
        self.tasks.join_all().await.into_iter().collect::<anyhow::Result<()>>()?;
        self.hot.await?
    }
}

/// Where one writer works.
struct Desk {
    session: Session,
    gate: Gate,
    stop: CancellationToken,
}

impl Desk {
    async fn write(&self, statements: &str) -> anyhow::Result<bool> {
        let _open = self.gate.read().await;
        self.session.write(statements).await
    }
}

struct Writer {
    random: StdRng,
    index: u64,
    written: u64,
}

impl Writer {
    async fn run(mut self, desk: Desk) -> anyhow::Result<()> {
        while !desk.stop.is_cancelled() {
            tokio::time::sleep(Duration::from_millis(self.random.random_range(THINK_MILLIS))).await;
            desk.write(&self.transaction()).await?;
        }
        Ok(())
    }

    fn transaction(&mut self) -> String {
        self.written += 1;
        let mut statements = vec!["BEGIN".to_owned()];
        let turn = self.written + self.index * LARGE_EVERY / WRITERS;
        if turn.is_multiple_of(LARGE_EVERY) {
            let (table, first) = (self.table(), self.random.random_range(0..KEYS.end - LARGE_ROWS));
            statements.push(upsert(table, first..first + LARGE_ROWS, self.stamp(), 32));
        }
        for _ in 0..self.random.random_range(1..=6) {
            statements.push(self.statement());
        }
        statements.push(if self.random.random_bool(0.1) { "ROLLBACK" } else { "COMMIT" }.into());
        statements.join("; ")
    }

    fn statement(&mut self) -> String {
        let (table, key, stamp) = (self.table(), self.random.random_range(KEYS), self.stamp());
        let end = key + self.random.random_range(1..=3);
        let rows = format!("id >= {key} AND id < {end}");
        match self.random.random_range(0..10) {
            0..3 => upsert(table, key..end, stamp, 1),
            3..5 => format!("UPDATE {table} SET stamp = {stamp} WHERE {rows}"),
            5..7 => format!("DELETE FROM {table} WHERE {rows}"),
            7..9 => {
                let new = self.random.random_range(KEYS);
                let is_free = format!("NOT EXISTS (SELECT FROM {table} WHERE id = {new})");
                format!("UPDATE {table} SET id = {new} WHERE id = {key} AND {is_free}")
            }
            _ => format!("SAVEPOINT s; DELETE FROM {table} WHERE {rows}; ROLLBACK TO s"),
        }
    }

    fn table(&mut self) -> &'static str {
        TABLES[self.random.random_range(0..TABLES.len())]
    }

    fn stamp(&mut self) -> u32 {
        self.random.random()
    }
}

async fn write_outbox(desk: Desk, mut random: StdRng) -> anyhow::Result<()> {
    while !desk.stop.is_cancelled() {
        tokio::time::sleep(Duration::from_millis(random.random_range(outbox::THINK_MILLIS))).await;
        desk.write(&outbox::transaction(&mut random)).await?;
    }
    Ok(())
}

/// Writes to the few keys that the caches read, and notes when each commit was acknowledged.
async fn write_hot_keys(
    desk: Desk,
    mut random: StdRng,
    stopwatch: Stopwatch,
) -> anyhow::Result<Vec<Acknowledged>> {
    let (keys, mut acknowledged) = (Vec::from_iter(hot_keys()), Vec::new());
    while !desk.stop.is_cancelled() {
        let (table, key) = (
            TABLES[random.random_range(0..TABLES.len())],
            keys[random.random_range(0..keys.len())],
        );
        let stamp = random.random_range(0..i64::MAX / 2);
        let upsert = format!(
            "INSERT INTO {table} VALUES ({key}, {stamp}, 'hot') ON CONFLICT (id) DO UPDATE SET stamp = {stamp}, pad = 'hot'"
        );
        if desk.write(&upsert).await? {
            acknowledged.push(Acknowledged { at: stopwatch.now(), value: Value::of(stamp, "hot") });
        }
        tokio::time::sleep(HOT_PACE).await;
    }
    Ok(acknowledged)
}
