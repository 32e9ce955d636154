//! Reads a member with each kind of freshness, notes its answers, and writes them to the store.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::sleep;
use watchd_sdk::{Client, Fresh};

use super::store::Store;
use crate::history::caches::{CacheRead, JournalEntry, STALENESS};
use crate::history::{Digest, Stopwatch, Version};

pub const READ_TIMEOUT: Duration = Duration::from_secs(2);
pub const PLAIN_PACE: Duration = Duration::from_millis(25);
const PROVED_PACE: Duration = Duration::from_millis(80);
const STORE_PACE: Duration = Duration::from_millis(600);
/// A clock may run this slow, and staleness is counted on it.
const CLOCK_RATE_MIN: f64 = 0.95;
/// A slow owner sits on its write, while the world moves on.
const SLOW_WRITE_MILLIS: Range<u64> = 1000..3000;

#[derive(Clone)]
pub struct Journal(Arc<File>);

impl Journal {
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        Ok(Self(Arc::new(File::options().create(true).append(true).open(path)?)))
    }

    /// In one write, so that lines never mix and a kill cuts none short.
    pub fn note(&self, entry: &JournalEntry) -> anyhow::Result<()> {
        Ok((&*self.0).write_all((serde_json::to_string(entry)? + "\n").as_bytes())?)
    }
}

/// One process in one group.
pub trait Member {
    /// Mostly one that it seems to own.
    fn pick_key(&self) -> i64;

    fn read(&self, key: i64, fresh: Fresh) -> impl Future<Output = anyhow::Result<Outcome>> + Send;
}

pub enum Outcome {
    /// Its fields are those of a [`CacheRead`].
    Answered {
        process: u32,
        served: Duration,
        known_epoch: u64,
        epoch: Option<u64>,
        version: Version,
        digest: Digest,
    },
    NotOwner,
    Refused,
}

/// What the readers in one process share.
#[derive(Clone)]
pub struct Surroundings {
    /// For barriers.
    pub watchd: Client,
    pub store: Arc<Store>,
    pub stopwatch: Stopwatch,
}

pub struct Reader<M> {
    pub member: M,
    group: &'static str,
    journal: Journal,
    around: Surroundings,
    /// The latest answer for each key, until it has gone to the store.
    unwritten: Mutex<BTreeMap<i64, CacheRead>>,
}

impl<M: Member> Reader<M> {
    pub fn new(member: M, group: &'static str, journal: Journal, around: Surroundings) -> Self {
        Self { member, group, journal, around, unwritten: Mutex::default() }
    }

    /// With this many reads at a time that need no proof. It ends only if it fails.
    pub async fn run(&self, plain_reads: usize) -> anyhow::Result<()> {
        let plain = futures::future::try_join_all((0..plain_reads).map(|_| self.read_plainly()));
        tokio::try_join!(plain, self.read_with_proof(), self.write_to_store()).map(drop)
    }

    fn now(&self) -> Duration {
        self.around.stopwatch.now()
    }

    /// `as_of` is the time through which the read was promised every commit.
    async fn read(&self, fresh: Fresh, as_of: Option<Duration>) -> anyhow::Result<()> {
        let key = self.member.pick_key();
        let began = self.now();
        match self.member.read(key, fresh).await? {
            Outcome::Answered { process, served, known_epoch, epoch, version, digest } => {
                let ended = self.now();
                let read = CacheRead {
                    process,
                    key,
                    began,
                    served,
                    ended,
                    as_of,
                    known_epoch,
                    epoch,
                    version,
                    digest,
                };
                self.unwritten.lock().insert(key, read);
                self.journal.note(&JournalEntry::Read(read))
            }
            Outcome::NotOwner => Ok(()),
            Outcome::Refused => self.journal.note(&JournalEntry::Refused),
        }
    }

    async fn read_plainly(&self) -> anyhow::Result<()> {
        loop {
            self.read(Fresh::Any, None).await?;
            sleep(PLAIN_PACE).await;
        }
    }

    async fn read_with_proof(&self) -> anyhow::Result<()> {
        loop {
            let now = self.now();
            match rand::random_range(0..3) {
                0 => self.read(Fresh::Linearizable, Some(now)).await?,
                1 => {
                    let allowed = STALENESS.mul_f64(CLOCK_RATE_MIN);
                    self.read(Fresh::Within(allowed), Some(now.saturating_sub(STALENESS))).await?
                }
                _ => {
                    let token = tokio::time::timeout(READ_TIMEOUT, self.around.watchd.barrier());
                    if let Ok(Ok(token)) = token.await {
                        self.read(Fresh::AtLeast(token), Some(now)).await?
                    }
                }
            }
            sleep(PROVED_PACE).await;
        }
    }

    async fn write_to_store(&self) -> anyhow::Result<()> {
        let mut writes = tokio::task::JoinSet::new();
        loop {
            let unwritten = std::mem::take(&mut *self.unwritten.lock());
            for read in unwritten.into_values() {
                let late = Duration::from_millis(rand::random_range(SLOW_WRITE_MILLIS));
                for delay in [Duration::ZERO, late] {
                    let store = self.around.store.clone();
                    let group = self.group;
                    let stopwatch = self.around.stopwatch;
                    writes.spawn(async move {
                        sleep(delay).await;
                        store.write(group, read, stopwatch.now()).await
                    });
                }
            }
            while let Some(written) = writes.try_join_next() {
                written??;
            }
            sleep(STORE_PACE).await;
        }
    }
}
