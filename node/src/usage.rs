//! How large and how busy the ranges are that this node owns, for the coordinator to cut them by.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::task::block_in_place;
use tokio::time::Instant;
use watchd_net::cluster::Link;
use watchd_proto::{Key, RangeId, Span, pb};

use crate::store::{Piece, ReplicaIndex, Store};

const TICK: Duration = Duration::from_secs(1);
/// The weight of the last tick in a rate.
const SMOOTHING: f64 = 0.3;
/// Measuring reads a whole range, and may take this share of the time.
const MEASURING_SHARE: u32 = 20;
/// A range that has changed only a little is measured again after this long.
const MEASUREMENT_AGE_MAX: Duration = Duration::from_secs(60);
const SAMPLE_KEYS: usize = 16;
/// A renewal that is too large for a message would cost the node its lease.
const REPORTED_KEY_BYTES_MAX: usize = 1 << 20;

/// By range, as last measured.
pub type Usage = Mutex<BTreeMap<u64, pb::RangeUsage>>;

#[derive(Default)]
struct Meter {
    changes_per_second: f64,
    /// Both since it was last measured. A delete has few bytes, however many it frees.
    changes: u64,
    changed_bytes: u64,
    measured: Option<Measured>,
}

struct Measured {
    rows: u64,
    bytes: u64,
    middle: Key,
    at: Instant,
}

impl Meter {
    fn is_due(&self) -> bool {
        self.measured.as_ref().is_none_or(|measured| {
            let is_old = measured.at.elapsed() >= MEASUREMENT_AGE_MAX;
            self.changes > if is_old { 0 } else { measured.rows / 4 }
                || self.changed_bytes > measured.bytes / 4
        })
    }

    fn count(&mut self, replicas: &ReplicaIndex, span: &Span, elapsed: Duration) {
        let mut changes = 0;
        for (_, part) in replicas.parts_of(span) {
            changes += part.counter.changes.swap(0, Ordering::Relaxed);
            self.changed_bytes = self
                .changed_bytes
                .saturating_add(part.counter.changed_bytes.swap(0, Ordering::Relaxed));
        }
        self.changes += changes;
        self.changes_per_second +=
            SMOOTHING * (changes as f64 / elapsed.as_secs_f64() - self.changes_per_second);
    }

    fn usage(&self, pieces: &[Piece]) -> Option<pb::RangeUsage> {
        let measured = self.measured.as_ref()?;
        let changes_per_second = self.changes_per_second.round() as u64;
        let busy = pieces.iter().filter(|_| changes_per_second > 0);
        let middle_of_changes = busy
            .filter_map(|piece| piece.replica.middle_of_changes(&piece.keys))
            .next()
            .unwrap_or_default()
            .0;
        Some(pb::RangeUsage {
            bytes: measured.bytes,
            changes_per_second,
            middle: measured.middle.0.clone(),
            middle_of_changes,
        })
    }
}

/// The busiest and the largest ranges keep the keys at which to split them.
fn limit_keys(usage: &mut BTreeMap<u64, pb::RangeUsage>) {
    let mut ranges = Vec::from_iter(usage.values_mut());
    ranges.sort_by_key(|range| Reverse(range.bytes.max(range.changes_per_second << 14)));
    let mut bytes = 0;
    for range in ranges {
        bytes += range.middle.len() + range.middle_of_changes.len();
        if bytes > REPORTED_KEY_BYTES_MAX {
            range.middle.clear();
            range.middle_of_changes.clear();
        }
    }
}

pub async fn run(
    node: String,
    link: Arc<Link>,
    store: Arc<Store>,
    measured: Arc<Usage>,
) -> anyhow::Result<Infallible> {
    let mut meters = BTreeMap::<RangeId, Meter>::new();
    let mut counted_at = Instant::now();
    let mut rest_until = Instant::now();
    loop {
        tokio::time::sleep(TICK).await;
        let topology = link.topology();
        let replicas = store.replicas();
        let elapsed = counted_at.elapsed();
        counted_at = Instant::now();
        let mut known = std::mem::take(&mut meters);
        let mut owned = Vec::new();
        for table in topology.tables.values() {
            for (keys, range) in
                table.ranges.iter().filter(|(_, range)| range.replicas.contains(&node))
            {
                let span = Span { table: table.id, keys };
                let mut meter = known.remove(&range.id).unwrap_or_default();
                meter.count(&replicas, &span, elapsed);
                meters.insert(range.id, meter);
                owned.extend(
                    replicas
                        .cover(&span)
                        .filter(|_| range.replicas[0] == node)
                        .map(|pieces| (range.id, pieces)),
                );
            }
        }

        owned.sort_by_key(|(id, _)| meters[id].measured.as_ref().map(|measured| measured.at));
        let mut usage = BTreeMap::new();
        let may_measure = counted_at >= rest_until;
        for (id, pieces) in owned {
            let meter = meters.entry(id).or_default();
            if may_measure && meter.is_due() && counted_at.elapsed() < TICK / MEASURING_SHARE {
                // The store has dealt with any damage, and a range that is not measured stays as it is.
                let Ok(sample) = block_in_place(|| store.sample(&pieces, SAMPLE_KEYS)) else {
                    continue;
                };
                let middle =
                    sample.keys.get((sample.keys.len() / 2).max(1)).cloned().unwrap_or_default();
                let rows = sample.rows;
                let bytes = sample.bytes;
                meter.measured = Some(Measured { rows, bytes, middle, at: Instant::now() });
                meter.changes = 0;
                meter.changed_bytes = 0;
                rest_until = counted_at + counted_at.elapsed() * MEASURING_SHARE;
            }
            usage.extend(meter.usage(&pieces).map(|usage| (id.0, usage)));
        }
        limit_keys(&mut usage);
        *measured.lock() = usage;
    }
}
