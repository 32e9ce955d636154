//! The table that most benchmarks use, and the sum by which a consumer's rows are checked.

use std::fmt::Display;
use std::time::Instant;

use anyhow::{bail, ensure};
use serde::Deserialize;
use tokio_postgres::Client;
use watchd_sdk::{Change, Signal, Watch};

use super::rig::TIME_MAX;

/// A row's columns, given its `id`. Each row has 96 bytes of hex digits.
pub const VALUES: &str = "id, id % 1000, encode(sha384(int8send(id)), 'hex')";

#[derive(Deserialize)]
pub struct Item {
    pub id: u64,
    pub n: u64,
    pub pad: String,
}

pub fn create(table: &str) -> String {
    format!("CREATE TABLE {table} (id bigint PRIMARY KEY, n int, pad text)")
}

/// The arguments are those of `generate_series`.
pub fn insert(table: &str, series: impl Display) -> String {
    format!("INSERT INTO {table} SELECT {VALUES} FROM generate_series({series}) id")
}

/// Table `t` with the ids from 1 to `rows`, published.
pub fn published(rows: u64) -> String {
    let create = create("t");
    let fill = insert("t", format!("1, {rows}"));
    format!("{create}; {fill}; CREATE PUBLICATION watchd FOR TABLE t")
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tally {
    pub rows: u64,
    pub sum: u64,
}

impl Tally {
    pub fn add(&mut self, item: &Item) {
        let digits = item.pad.get(..7).and_then(|start| u64::from_str_radix(start, 16).ok());
        self.rows += 1;
        self.sum += item.id + item.n + digits.unwrap_or_default() + item.pad.len() as u64;
    }

    /// `from` is what follows that word in a query.
    pub async fn of(sql: &Client, from: &str) -> anyhow::Result<Self> {
        let sum = "id + n + ('x' || left(pad, 7))::bit(28)::int + length(pad)";
        let query = format!("SELECT count(*), coalesce(sum({sum}), 0)::int8 FROM {from}");
        let row = sql.query_one(&query, &[]).await?;
        Ok(Self { rows: row.get::<_, i64>(0) as u64, sum: row.get::<_, i64>(1) as u64 })
    }

    /// Decodes the next `count` inserts, and waits for the progress that covers them.
    pub async fn of_inserts(watch: &mut Watch, count: u64) -> anyhow::Result<Self> {
        let mut tally = Self::default();
        let began = Instant::now();
        loop {
            match watch.next().await? {
                Signal::Event(event) => match event.change {
                    Change::Insert(record) => tally.add(&record.row.decode()?),
                    other => bail!("an insert was due, not {other:?}"),
                },
                Signal::Progress(_) if tally.rows >= count => return Ok(tally),
                Signal::Progress(_) => {
                    ensure!(began.elapsed() < TIME_MAX, "only {} inserts came", tally.rows)
                }
                other => bail!("an insert was due, not {other:?}"),
            }
        }
    }

    pub fn check(self, expected: Self, consumer: &str) -> anyhow::Result<()> {
        ensure!(self == expected, "{consumer} has {self:?}, and the source {expected:?}");
        Ok(())
    }
}
