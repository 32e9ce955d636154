//! Trimming the logs, oldest first across all replicas.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use rocksdb::WriteBatch;
use watchd_proto::pb::Reason;
use watchd_proto::{Lsn, TableId, crash_point, planted};

use super::db::{Family, ReplicaId, StoreError};
use super::replica::Stretch;
use super::{Replica, Store};

/// How much of the recent past a node keeps, for cursors to resume from.
#[derive(Clone, Copy, Debug)]
pub struct Retention {
    /// For all of the node's replicas together.
    pub bytes_max: u64,
    /// By the time of the commit.
    pub age_max: Duration,
    /// By the time of arrival. It outranks both limits, so that a burst costs no live watch a resync.
    pub age_min: Duration,
}

/// A consumer needs the log from its snapshot on, and asks for it only once it has the rows.
const PIN_GRACE: Duration = Duration::from_secs(10);
/// Pins hold only while the log is within this many times its limit.
const PINNED_BYTES_FACTOR: u64 = 2;

/// The last stretch that each replica loses, as it was when that was chosen.
type Cuts = BTreeMap<ReplicaId, (Arc<Replica>, Stretch)>;

/// For each table and version under which a snapshot is served: by how many, and when one last ended.
pub(super) type LogPins = BTreeMap<(TableId, Lsn), (usize, Instant)>;

/// Keeps a table's log above a version until shortly after it is dropped.
pub struct LogPin<'a>(&'a Store, (TableId, Lsn));

impl Drop for LogPin<'_> {
    fn drop(&mut self) {
        if let Some((users, ended)) = self.0.log_pins.lock().get_mut(&self.1) {
            (*users, *ended) = (*users - 1, Instant::now());
        }
    }
}

impl Store {
    pub fn pin_log(&self, table: TableId, after: Lsn) -> LogPin<'_> {
        self.log_pins.lock().entry((table, after)).or_insert((0, Instant::now())).0 += 1;
        LogPin(self, (table, after))
    }

    fn oldest_pins(&self) -> BTreeMap<TableId, Lsn> {
        let mut pins = self.log_pins.lock();
        pins.retain(|_, (users, ended)| *users > 0 || ended.elapsed() < PIN_GRACE);
        let mut oldest = BTreeMap::new();
        for (table, lsn) in pins.keys() {
            oldest.entry(*table).or_insert(*lsn);
        }
        oldest
    }

    pub fn log_bytes(&self) -> u64 {
        let of = |replica: &Arc<Replica>| {
            replica.log.lock().stretches.iter().map(|stretch| stretch.bytes).sum::<u64>()
        };
        self.replicas().all_ready.iter().map(of).sum()
    }

    pub fn trim(&self, retention: Retention, now: SystemTime) -> Result<(), StoreError> {
        self.cut(self.choose_cuts(retention, now))
    }

    pub(super) fn choose_cuts(&self, retention: Retention, now: SystemTime) -> Cuts {
        let oldest_kept = now
            .duration_since(SystemTime::UNIX_EPOCH)
            .unwrap_or_default()
            .saturating_sub(retention.age_max);
        let replicas = self.replicas();
        let mut stretches = Vec::new();
        for replica in &replicas.all_ready {
            stretches
                .extend(replica.log.lock().stretches.iter().map(|stretch| (*stretch, replica)));
        }
        stretches.sort_by_key(|(stretch, _)| stretch.through);
        let mut bytes: u64 = stretches.iter().map(|(stretch, _)| stretch.bytes).sum();
        let (mut cuts, pins) = (BTreeMap::new(), self.oldest_pins());
        let (mut spared, mut only_pinned) = (BTreeSet::new(), Vec::new());
        // First as if nothing were pinned, so that a pin costs other tables nothing.
        for (stretch, replica) in stretches {
            let expired = stretch.latest_commit_micros < oldest_kept.as_micros() as i64;
            // A later stretch must not take an earlier one with it that has been spared.
            if !(expired || bytes > retention.bytes_max) || stretch.age() < retention.age_min {
                spared.insert(replica.id);
            } else if !spared.contains(&replica.id) {
                bytes -= stretch.bytes;
                if pins.get(&replica.span.table).is_some_and(|pin| stretch.through.lsn > *pin) {
                    only_pinned.push((stretch, replica));
                } else {
                    cuts.insert(replica.id, (replica.clone(), stretch));
                }
            }
        }
        bytes += only_pinned.iter().map(|(stretch, _)| stretch.bytes).sum::<u64>();
        for (stretch, replica) in only_pinned {
            if bytes > retention.bytes_max.saturating_mul(PINNED_BYTES_FACTOR) {
                bytes -= stretch.bytes;
                cuts.insert(replica.id, (replica.clone(), stretch));
            }
        }
        cuts
    }

    pub(super) fn cut(&self, cuts: Cuts) -> Result<(), StoreError> {
        if cuts.is_empty() {
            return Ok(());
        }
        let cause = Reason::BehindRetention
            .because("the changes after the cursor have been trimmed from the log");
        // Under the writer's lock, so that a retired replica's record is not written again.
        self.write(|_| {
            let mut write = WriteBatch::default();
            for (replica, last) in cuts.into_values().filter(|(replica, _)| !replica.is_retired()) {
                let floor = last.through;
                {
                    let mut log = replica.log.lock();
                    (log.floor, log.cause) = (floor, cause.clone());
                    if planted!(TrimmedDelete) {
                        log.floor = log.hide_trimmed_delete();
                    }
                    let trimmed = log.stretches.iter().filter(|stretch| stretch.through <= floor);
                    // The last may have grown past the floor since it was chosen.
                    let after =
                        trimmed.chain([&last]).map(|stretch| stretch.latest_commit_micros + 1);
                    log.horizon_micros = after.fold(log.horizon_micros, i64::max);
                    log.stretches.retain(|stretch| stretch.through > floor);
                }
                replica.record(&mut write);
                write.delete_range_cf(
                    self.db.family(Family::Log),
                    replica.id.key(&[]),
                    replica.id.log_key_after(floor),
                );
            }
            crash_point!(Before, Trim);
            self.db.0.write(write)?;
            crash_point!(After, Trim);
            Ok(())
        })
    }
}
