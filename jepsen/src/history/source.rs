//! What PostgreSQL committed, and what it had after each commit.

use std::collections::HashMap;
use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::sinks::OutboxInsert;

/// The source's commits as they stood when it went back to an earlier copy of itself, or a standby took over.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Branch {
    /// Inclusive: the last of watchd's histories that may show them.
    pub last_history: u64,
    pub commits: Vec<Commit>,
    /// The inserts into the outbox that the next lineage lacks.
    #[serde(default)]
    pub lost_inserts: Vec<OutboxInsert>,
    /// Set if watchd's next history must branch from this one. Otherwise it shares nothing.
    #[serde(default)]
    pub switch: Option<Switch>,
}

/// The promotion of a standby.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Switch {
    /// No later than the promotion.
    pub at: Duration,
    /// Inclusive: the switch point, through which both servers have the same commits.
    pub lsn: u64,
}

/// PostgreSQL had acknowledged the commit that wrote `value`, which no other commit writes.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Acknowledged {
    pub at: Duration,
    pub value: Value,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Commit {
    /// Where its commit record ends.
    pub lsn: u64,
    pub changes: Vec<Change>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Change {
    pub table: usize,
    pub key: i64,
    pub op: Op,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Op {
    Insert(Value),
    Update(Value),
    /// By DDL, for which PostgreSQL publishes no event.
    Rewrite(Value),
    Delete,
    /// Its key is 0.
    Truncate,
}

impl Change {
    pub fn concerns(&self, key: i64) -> bool {
        self.key == key || self.op == Op::Truncate
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { table, key, op } = self;
        match op {
            Op::Insert(value) => write!(f, "insert t{table}[{key}] = {value}"),
            Op::Update(value) => write!(f, "update t{table}[{key}] = {value}"),
            Op::Rewrite(value) => write!(f, "rewrite t{table}[{key}] = {value}"),
            Op::Delete => write!(f, "delete t{table}[{key}]"),
            Op::Truncate => write!(f, "truncate t{table}"),
        }
    }
}

/// A hash of a row's columns other than its key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Value(pub u64);

impl Value {
    pub fn of(stamp: i64, pad: &str) -> Self {
        Self(xxh3_64_with_seed(pad.as_bytes(), stamp as u64))
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "#{:06x}", self.0 & 0xff_ffff)
    }
}

/// Stands for a set of rows, in whatever order they were added and removed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Digest {
    pub rows: u64,
    sum: u64,
}

impl Digest {
    pub fn add(&mut self, table: usize, key: i64, value: Value) {
        self.rows += 1;
        self.sum = self.sum.wrapping_add(Self::term(table, key, value));
    }

    pub fn remove(&mut self, table: usize, key: i64, value: Value) {
        self.rows -= 1;
        self.sum = self.sum.wrapping_sub(Self::term(table, key, value));
    }

    fn term(table: usize, key: i64, value: Value) -> u64 {
        let mix = |x: u64| (x ^ x >> 31).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29);
        mix(mix(mix(value.0) ^ key as u64) ^ table as u64)
    }
}

/// Rows by table and key, with their digest.
#[derive(Clone, Default, PartialEq)]
pub struct Tables {
    rows: HashMap<(usize, i64), Value>,
    pub digest: Digest,
}

impl Tables {
    pub fn get(&self, table: usize, key: i64) -> Option<Value> {
        self.rows.get(&(table, key)).copied()
    }

    pub fn keys(&self) -> impl Iterator<Item = (usize, i64)> {
        self.rows.keys().copied()
    }

    pub fn apply(&mut self, change: &Change) {
        match change.op {
            Op::Insert(value) | Op::Update(value) | Op::Rewrite(value) => {
                self.set(change.table, change.key, Some(value))
            }
            Op::Delete => self.set(change.table, change.key, None),
            Op::Truncate => self.clear(change.table),
        }
    }

    pub fn set(&mut self, table: usize, key: i64, value: Option<Value>) {
        if let Some(old) = self.rows.remove(&(table, key)) {
            self.digest.remove(table, key, old);
        }
        if let Some(new) = value {
            self.rows.insert((table, key), new);
            self.digest.add(table, key, new);
        }
    }

    pub fn clear(&mut self, table: usize) {
        for ((_, key), old) in self.rows.extract_if(|(of, _), _| *of == table) {
            self.digest.remove(table, key, old);
        }
    }
}

/// What the changes that are `wanted` leave, after the commits through `lsn`.
pub fn rows_at(commits: &[Commit], lsn: u64, wanted: impl Fn(&Change) -> bool) -> Tables {
    let mut tables = Tables::default();
    let changes =
        commits.iter().take_while(|commit| commit.lsn <= lsn).flat_map(|commit| &commit.changes);
    changes.filter(|change| wanted(change)).for_each(|change| tables.apply(change));
    tables
}

/// The digest of some of the rows after each commit that changed them, from LSN 0 on.
pub struct States(pub Vec<(u64, Digest)>);

impl States {
    pub fn new(commits: &[Commit], wanted: impl Fn(&Change) -> bool) -> Self {
        let mut tables = Tables::default();
        let mut states = vec![(0, Digest::default())];
        for commit in commits.iter().filter(|commit| commit.changes.iter().any(&wanted)) {
            commit
                .changes
                .iter()
                .filter(|change| wanted(change))
                .for_each(|change| tables.apply(change));
            states.push((commit.lsn, tables.digest));
        }
        Self(states)
    }

    /// The state at `lsn`, and the commit that left it.
    pub fn at(&self, lsn: u64) -> (u64, Digest) {
        self.0[self.0.partition_point(|(since, _)| *since <= lsn) - 1]
    }

    /// The commit that last ended this state. `None` if it still holds, or never did.
    pub fn end_of(&self, digest: Digest) -> Option<u64> {
        let last = self.0.iter().rposition(|(_, state)| *state == digest)?;
        self.0.get(last + 1).map(|(lsn, _)| *lsn)
    }
}

/// The commit that wrote each value. A later change of key carries a value along, so only the first counts.
pub fn first_written(commits: &[Commit]) -> HashMap<Value, u64> {
    let mut lsns = HashMap::new();
    for commit in commits {
        for change in &commit.changes {
            if let Op::Insert(value) | Op::Update(value) | Op::Rewrite(value) = change.op {
                lsns.entry(value).or_insert(commit.lsn);
            }
        }
    }
    lsns
}
