//! Checks that the instances of a sink all have one target.
//!
//! URLs cannot show that: one database has many, and one SQLite path is a different file on each
//! host. But an owner raises the fence in its target, so the others must find that epoch in theirs.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::{Instant, sleep};
use watchd_proto::{Epoch, GroupMap, KeyRange, Ownership};

use super::{Ledger, SinkError, SinkRecord, predecessor};
use crate::{Error, Router};

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// Lets an owner write its fence again in a target that has just been restored.
const JOINED_LATER_GRACE: Duration = Duration::from_secs(4);
/// Longer, so that of two instances that disagree the one that was there first goes on.
const JOINED_FIRST_GRACE: Duration = Duration::from_secs(15);

enum Fence {
    Found,
    MissingSince(Instant),
}

fn has_fence(ledger: &Ledger, keys: &KeyRange, epoch: Epoch) -> bool {
    let mut entries =
        ledger.entries().iter().filter(|entry| entry.keys().intersect(keys).is_some());
    entries.all(|entry| entry.epoch >= epoch)
}

fn grace(map: &GroupMap, range: &Ownership, me: &str) -> Duration {
    let mut earlier = map.members.iter().take_while(|(id, _)| Some(**id) != range.owner);
    if earlier.any(|(_, member)| member.address == me) {
        JOINED_FIRST_GRACE
    } else {
        JOINED_LATER_GRACE
    }
}

/// Returns once another instance is found to write to another target.
pub async fn mismatch<F: Future<Output = Result<Ledger, SinkError>>>(
    record: &SinkRecord,
    router: &Router,
    read_ledger: impl Fn() -> F,
) -> Error {
    let me = predecessor::own_address();
    let mut fences: BTreeMap<Epoch, Fence> = BTreeMap::new();
    loop {
        sleep(CHECK_INTERVAL).await;
        let Some(map) = router.maps.borrow().clone() else { continue };
        fences.retain(|epoch, _| map.ranges.values().any(|range| range.epoch == *epoch));
        let is_unchecked = |(_, range): &(KeyRange, &Ownership)| {
            map.address_of(range.owner).is_some_and(|owner| owner != me)
                && !matches!(fences.get(&range.epoch), Some(Fence::Found))
        };
        let unchecked = Vec::from_iter(map.ranges.iter().filter(is_unchecked));
        if unchecked.is_empty() {
            continue;
        }
        // In this order, so that the ledger is read after the fences were raised.
        let Ok(recalled) = record.recall().await else { continue };
        let Ok(ledger) = read_ledger().await else { continue };
        for (keys, range) in unchecked {
            if has_fence(&ledger, &keys, range.epoch) {
                fences.insert(range.epoch, Fence::Found);
            } else if recalled.claimed_epochs.contains(&range.epoch.0)
                && let Fence::MissingSince(since) =
                    fences.entry(range.epoch).or_insert(Fence::MissingSince(Instant::now()))
                && since.elapsed() > grace(&map, range, &me)
            {
                return Error::Invalid(format!(
                    "the sink named {:?} at {} keeps its cursor in another target than this one: \
                     give each target a name of its own (--name)",
                    map.name,
                    map.address_of(range.owner).unwrap_or_default(),
                ));
            }
        }
    }
}
