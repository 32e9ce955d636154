//! What cache processes record.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Digest, Operation, Version};

/// What their reads with a bounded age allow, and what the contrast is measured against.
pub const STALENESS: Duration = Duration::from_millis(300);

/// All that the members of one group answered and wrote.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct GroupLog {
    pub name: String,
    /// Those that they read.
    pub keys: Vec<i64>,
    /// Each key is a tenant, and stands for all the rows that have it.
    #[serde(default)]
    pub is_by_tenant: bool,
    pub reads: Vec<CacheRead>,
    pub writes: Vec<StoreWrite>,
    pub slow_fills: usize,
    /// Reads that could not be proved.
    pub refusals: usize,
    /// The answers of the caches that notifications invalidate, which share its processes.
    pub notified: Vec<NotifiedRead>,
}

impl GroupLog {
    /// The answers that were given as the owner of `key`, each with its epoch.
    pub fn owned(&self, key: i64) -> Vec<(u64, &CacheRead)> {
        self.reads
            .iter()
            .filter(|read| read.key == key)
            .filter_map(|read| Some((read.epoch?, read)))
            .collect()
    }

    /// The keys that no owner has served at or above `goal`.
    pub fn keys_behind(&self, goal: Version) -> impl Iterator<Item = i64> {
        let is_current = move |read: &CacheRead, key| {
            read.key == key && read.epoch.is_some() && read.version.has(goal)
        };
        self.keys
            .iter()
            .copied()
            .filter(move |key| !self.reads.iter().rev().any(|read| is_current(read, *key)))
    }
}

/// One line of a group's journal.
#[derive(Serialize, Deserialize)]
pub enum JournalEntry {
    Read(CacheRead),
    SlowFill,
    Refused,
    Notified(NotifiedRead),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct CacheRead {
    pub process: u32,
    pub key: i64,
    pub began: Duration,
    /// Between the two checks of ownership.
    pub served: Duration,
    pub ended: Duration,
    /// It was promised every commit that was acknowledged before this.
    pub as_of: Option<Duration>,
    /// The key's epoch in the member's map, at `served`.
    pub known_epoch: u64,
    /// `None` if it was read through the nodes.
    pub epoch: Option<u64>,
    pub version: Version,
    /// Of the key's rows in all the tables.
    pub digest: Digest,
}

impl CacheRead {
    pub fn shown(&self) -> Operation {
        let how =
            self.epoch.map_or("through the nodes".into(), |epoch| format!("under epoch {epoch}"));
        let what = format!("answers for key {} at {}, {how}", self.key, self.version);
        Operation::new(self.served, format!("process {}", self.process), what)
    }
}

/// It names no version, so only its rows can show how old it is.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct NotifiedRead {
    pub process: u32,
    pub key: i64,
    pub began: Duration,
    pub digest: Digest,
}

/// An owner's write to the outside store, of what it had read at `version`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct StoreWrite {
    pub key: i64,
    pub epoch: u64,
    pub process: u32,
    pub version: Version,
    pub sent: Duration,
    pub taken: bool,
}

impl StoreWrite {
    pub fn shown(&self) -> Operation {
        let Self { key, epoch, version, .. } = self;
        let fate = if self.taken { "takes" } else { "refuses" };
        let what = format!(
            "writes key {key} as of {version} under epoch {epoch}, and the store {fate} it"
        );
        Operation::new(self.sent, format!("process {}", self.process), what)
    }
}
