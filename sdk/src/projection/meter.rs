//! What a copy takes and how busy it is, for the member's capacity and the group's balance.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;
use watchd_proto::Key;
use xxhash_rust::xxh3::xxh3_64;

use crate::Record;
use crate::cache::tables::ShardedTables;

const SAMPLE_KEYS: usize = 64;
const LOAD_WINDOW: Duration = Duration::from_secs(2);

/// What all of a member's copies may take together.
pub struct Budget {
    capacity: u64,
    used: AtomicU64,
}

impl Budget {
    pub fn new(capacity: u64) -> Self {
        Self { capacity, used: AtomicU64::new(0) }
    }
}

/// The default one only counts, as for a view.
#[derive(Default)]
pub struct Meter {
    member: Option<(Arc<Budget>, Arc<ShardedTables>)>,
    bytes: AtomicU64,
    /// The part of `bytes` that every other copy has too.
    shared_bytes: AtomicU64,
    /// The size at which the copy last ran out of room, and so the least that it needs.
    needs: AtomicU64,
    work: AtomicU64,
    /// When the present window began, and the load before it.
    window: Mutex<Option<(Instant, Option<u64>)>>,
    /// The shard keys of the rows with the lowest hashes, which is a fair sample of them.
    sample: Mutex<BTreeMap<u64, Key>>,
}

impl Meter {
    pub fn of_member(budget: Arc<Budget>, tables: Arc<ShardedTables>) -> Self {
        let mut meter = Self::default();
        meter.member = Some((budget, tables));
        meter
    }

    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed).max(self.needs.load(Relaxed))
    }

    pub fn set_bytes(&self, bytes: u64) {
        let before = self.bytes.swap(bytes, Relaxed);
        if let Some((budget, _)) = &self.member {
            budget.used.fetch_add(bytes.wrapping_sub(before), Relaxed);
        }
    }

    pub fn has_room(&self, more: u64) -> bool {
        self.member
            .as_ref()
            .is_none_or(|(budget, _)| budget.used.load(Relaxed) + more <= budget.capacity)
    }

    pub fn note_overflow(&self) {
        self.needs.store(self.bytes(), Relaxed);
        self.set_bytes(0);
    }

    pub fn shared_bytes(&self) -> u64 {
        self.shared_bytes.load(Relaxed)
    }

    pub fn note_whole(&self, bytes: u64, shared_bytes: u64) {
        self.set_bytes(bytes);
        self.shared_bytes.store(shared_bytes, Relaxed);
        self.needs.store(0, Relaxed);
    }

    /// A read or a change.
    pub fn note_work(&self) {
        self.work.fetch_add(1, Relaxed);
    }

    pub fn note_row(&self, record: &Record) {
        if let Some((_, tables)) = &self.member {
            self.offer(record.encoded_key(), || tables.shard_key_of(record));
        }
    }

    /// For a copy that has no rows to sample.
    pub fn note_miss(&self, key: &Key) {
        self.offer(&key.0, || Some(key.clone()));
    }

    fn offer(&self, row_key: &[u8], shard_key: impl FnOnce() -> Option<Key>) {
        let hash = xxh3_64(row_key);
        let mut sample = self.sample.lock();
        if sample.len() < SAMPLE_KEYS
            || sample.last_key_value().is_some_and(|(highest, _)| hash < *highest)
        {
            sample.extend(shard_key().map(|key| (hash, key)));
            if sample.len() > SAMPLE_KEYS {
                sample.pop_last();
            }
        }
    }

    /// A shard key with some of the copy on each side, and about half where it can.
    pub fn middle(&self) -> Option<Key> {
        let mut keys: Vec<Key> = self.sample.lock().values().cloned().collect();
        keys.sort();
        keys[keys.len() / 2..].iter().find(|key| **key > keys[0]).cloned()
    }

    /// Work a second, smoothed. It is counted from the first call, and known one window later.
    pub fn load(&self) -> Option<u64> {
        let mut window = self.window.lock();
        let load = match *window {
            Some((began, load)) if began.elapsed() < LOAD_WINDOW => return load,
            Some((began, load)) => {
                let rate =
                    (self.work.swap(0, Relaxed) as f64 / began.elapsed().as_secs_f64()) as u64;
                Some((load.unwrap_or(rate) + rate) / 2)
            }
            None => {
                self.work.store(0, Relaxed);
                None
            }
        };
        *window = Some((Instant::now(), load));
        load
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        self.set_bytes(0);
    }
}
