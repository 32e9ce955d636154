//! Telling the application of the ranges that it gains and loses.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::sync::watch;
use watchd_net::clock;
use watchd_proto::{Epoch, KeyCodec};

use super::GroupRange;
use super::member_view::Phase;

/// How soon a lease that has lapsed is looked at again: a renewal wakes nobody.
const LAPSED_POLL: Duration = Duration::from_millis(50);

/// A range that this member begins or ceases to serve. [`RangeChanges`] has an example.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RangeChange {
    /// Reads of it are answered here, under its epoch.
    Gained(GroupRange),
    /// It was handed off, split or merged, or the lease has lapsed. Given as it was when gained.
    Lost(GroupRange),
}

/// A member's gains and losses, from [`Group::changes`](super::Group::changes).
///
/// A loss comes before the gain that replaces it. Nothing queues up: a range that comes and goes
/// between two calls is passed over. It is a notification, not a lock, so guard effects with the epoch.
///
/// ```no_run
/// # use watchd_sdk::{Error, Group, RangeChange, Rows};
/// # #[derive(serde::Deserialize)] struct Grant { resource: String }
/// # async fn example(authz: Group<Rows<Grant>>) -> Result<(), Error> {
/// let mut changes = authz.changes();
/// while let Some(change) = changes.next().await {
///     match change {
///         RangeChange::Gained(range) => println!("start the jobs of epoch {}", range.epoch),
///         RangeChange::Lost(range) => println!("stop the jobs of epoch {}", range.epoch),
///         _ => {}
///     }
/// }
/// # Ok(()) }
/// ```
pub struct RangeChanges<V> {
    phases: watch::Receiver<Phase<V>>,
    shard_key: KeyCodec,
    reported: BTreeMap<Epoch, GroupRange>,
}

impl<V: Send + Sync + 'static> RangeChanges<V> {
    pub(super) fn new(phases: watch::Receiver<Phase<V>>, shard_key: KeyCodec) -> Self {
        Self { phases, shard_key, reported: BTreeMap::new() }
    }

    /// Waits for the next change. `None` once the member has left. Safe to cancel.
    pub async fn next(&mut self) -> Option<RangeChange> {
        loop {
            let is_dropped = self.phases.has_changed().is_err();
            let (served, lease, has_left) = {
                let phase = self.phases.borrow_and_update();
                let view = phase.view().filter(|_| !is_dropped);
                let ranges = view.into_iter().flat_map(|view| view.ranges(&self.shard_key));
                let served: BTreeMap<_, _> = ranges
                    .filter(|range| range.version.is_some())
                    .map(|range| (range.epoch, range))
                    .collect();
                (
                    served,
                    view.map(|view| view.lease.remaining(clock::now())),
                    matches!(*phase, Phase::Left),
                )
            };
            if let Some(epoch) =
                self.reported.keys().find(|epoch| !served.contains_key(epoch)).copied()
            {
                return self.reported.remove(&epoch).map(RangeChange::Lost);
            }
            if let Some((epoch, range)) =
                served.into_iter().find(|(epoch, _)| !self.reported.contains_key(epoch))
            {
                self.reported.insert(epoch, range.clone());
                return Some(RangeChange::Gained(range));
            }
            if has_left || is_dropped {
                return None;
            }
            let wait = lease.filter(|left| !left.is_zero()).unwrap_or(LAPSED_POLL);
            _ = tokio::time::timeout(wait, self.phases.changed()).await;
        }
    }
}
