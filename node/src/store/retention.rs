//! Trimming the logs, oldest first across all replicas.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rocksdb::WriteBatch;
use watchd_proto::pb::Reason;
use watchd_proto::{Lsn, Position, crash_point, micros_of, planted};

use super::db::{Family, ReplicaId, StoreError};
use super::handle::Store;
use super::replica::{Replica, Segment};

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

/// Pins count only while the log is within this many times its limit.
const PINNED_BYTES_FACTOR: u64 = 2;

/// The last segment that each replica loses, as it was when that was chosen.
type Cuts = BTreeMap<ReplicaId, (Arc<Replica>, Segment)>;

impl Store {
    pub fn log_bytes(&self) -> u64 {
        let of = |replica: &Arc<Replica>| {
            replica.log.lock().segments.iter().map(|segment| segment.bytes).sum::<u64>()
        };
        self.replicas().loaded.iter().map(of).sum()
    }

    pub fn trim(&self, retention: Retention, now: SystemTime) -> Result<(), StoreError> {
        self.cut(self.choose_cuts(retention, now))?;
        let oldest_kept =
            micros_of(now) - retention.age_max.max(retention.age_min).as_micros() as i64;
        let is_spent = |replica: &&Arc<Replica>| {
            let continuity = replica.continuity();
            let emptied = continuity.past.as_ref().and_then(|past| past.emptied_micros);
            let base = continuity.repairs.last().map(|last| Position::end_of(Lsn(last.after)));
            let is_trimmed = base.is_some_and(|base| base < replica.floor());
            emptied.is_some_and(|emptied| emptied < oldest_kept || is_trimmed)
        };
        self.replicas().past.iter().filter(is_spent).try_for_each(|it| self.discard(it, None))
    }

    pub(super) fn choose_cuts(&self, retention: Retention, now: SystemTime) -> Cuts {
        let oldest_kept = now
            .duration_since(SystemTime::UNIX_EPOCH)
            .unwrap_or_default()
            .saturating_sub(retention.age_max);
        let replicas = self.replicas();
        let mut segments = Vec::new();
        for replica in &replicas.loaded {
            segments.extend(replica.log.lock().segments.iter().map(|segment| (*segment, replica)));
        }
        segments.sort_by_key(|(segment, _)| segment.through);
        let mut bytes: u64 = segments.iter().map(|(segment, _)| segment.bytes).sum();
        let mut cuts = BTreeMap::new();
        let pins = self.log_pins.oldest();
        let mut spared = BTreeSet::new();
        let mut only_pinned = Vec::new();
        // First as if nothing were pinned, so that a pin costs other tables nothing.
        for (segment, replica) in segments {
            let expired = segment.latest_commit_micros < oldest_kept.as_micros() as i64;
            // A later segment must not take an earlier one with it that has been spared.
            if !(expired || bytes > retention.bytes_max) || segment.age() < retention.age_min {
                spared.insert(replica.id);
            } else if !spared.contains(&replica.id) {
                bytes -= segment.bytes;
                if pins.get(&replica.span.table).is_some_and(|pin| segment.through.lsn > *pin) {
                    only_pinned.push((segment, replica));
                } else {
                    cuts.insert(replica.id, (replica.clone(), segment));
                }
            }
        }
        bytes += only_pinned.iter().map(|(segment, _)| segment.bytes).sum::<u64>();
        for (segment, replica) in only_pinned {
            if bytes > retention.bytes_max.saturating_mul(PINNED_BYTES_FACTOR) {
                bytes -= segment.bytes;
                cuts.insert(replica.id, (replica.clone(), segment));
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
                    log.floor = floor;
                    log.cause = cause.clone();
                    if planted!(TrimmedDelete) {
                        log.floor = log.hide_trimmed_delete();
                    }
                    let trimmed = log.segments.iter().filter(|segment| segment.through <= floor);
                    // The last may have grown past the floor since it was chosen.
                    let after =
                        trimmed.chain([&last]).map(|segment| segment.latest_commit_micros + 1);
                    log.horizon_micros = after.fold(log.horizon_micros, i64::max);
                    log.segments.retain(|segment| segment.through > floor);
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
