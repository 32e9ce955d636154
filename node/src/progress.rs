//! Waking the watches that a change does not concern, so that they send progress.
//!
//! They all wake together, so their cost does not grow with the changes, and their messages share
//! writes. The more of them there are, the less often that is. A watch wakes sooner only when somebody
//! is waiting for its progress: its client has asked for a barrier, or another node has events for it.

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::ops::RangeBounds;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use watchd_proto::{Lsn, pb};

use crate::feed::HEARTBEAT_INTERVAL;
use crate::store::Frontier;

const QUIET_INTERVAL_MIN: Duration = Duration::from_millis(40);
/// A progress takes a small part of these, so quiet watches take as small a part of a core.
const QUIET_INTERVAL_PER_NAMED_WATCH: Duration = Duration::from_micros(200);
const QUIET_INTERVAL_PER_WATCH: Duration = Duration::from_millis(1);
/// The same for the events of a crowd that watches the same keys: each message then has more of them.
const EVENT_INTERVAL_PER_WATCH: Duration = Duration::from_micros(100);
const EVENT_INTERVAL_MAX: Duration = Duration::from_millis(100);
/// Fewer watches of the same keys are no crowd.
pub const CROWD_MIN: usize = 32;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Topic {
    Caller(u64),
    Table(u64),
}

/// A watch, and the progress that its client has asked for.
type Requested = (Arc<Notify>, Arc<AtomicU64>);

#[derive(Default)]
pub struct ProgressNotifier {
    /// For watches that name a caller, as those of caches do. A crowd of others does not slow them.
    named_ticks: watch::Sender<()>,
    unnamed_ticks: watch::Sender<()>,
    /// By topic, and by address.
    watches: Mutex<BTreeMap<(Topic, usize), Arc<Notify>>>,
    /// The watches that have an id.
    by_id: Mutex<HashMap<u64, Requested>>,
}

/// One watch's place with the notifier.
pub struct Registration {
    notifier: Arc<ProgressNotifier>,
    topics: Vec<Topic>,
    requested: Option<(u64, Arc<AtomicU64>)>,
    /// A read may be waiting for it.
    is_urgent: bool,
    pub woken: Arc<Notify>,
    /// One comes after every word from the reader, within a second. `None`: it follows the frontier itself.
    pub ticks: Option<watch::Receiver<()>>,
}

impl ProgressNotifier {
    pub async fn run(
        self: Arc<Self>,
        frontiers: watch::Receiver<Arc<Frontier>>,
    ) -> anyhow::Result<Infallible> {
        tokio::select! {
            ended = tick(&self.named_ticks, QUIET_INTERVAL_PER_NAMED_WATCH, frontiers.clone()) => ended,
            ended = tick(&self.unnamed_ticks, QUIET_INTERVAL_PER_WATCH, frontiers) => ended,
        }
    }

    pub fn register(self: Arc<Self>, request: &pb::WatchRequest) -> Registration {
        let woken = Arc::new(Notify::new());
        let caller = Some(request.caller).filter(|caller| *caller != 0);
        let tables = request.merged_tables.iter().copied().map(Topic::Table);
        let topics = Vec::from_iter(tables.chain(caller.map(Topic::Caller)));
        let entry = |topic: &Topic| ((*topic, Arc::as_ptr(&woken).addr()), woken.clone());
        self.watches.lock().extend(topics.iter().map(entry));
        let ticks = caller.map_or(&self.unnamed_ticks, |_| &self.named_ticks);
        let is_ticked = !request.eager_progress || !request.merged_tables.is_empty();
        let ticks = is_ticked.then(|| ticks.subscribe());
        let requested = (request.id != 0).then(|| (request.id, Arc::<AtomicU64>::default()));
        if let Some((id, lsn)) = &requested {
            self.by_id.lock().insert(*id, (woken.clone(), lsn.clone()));
        }
        Registration {
            notifier: self,
            requested,
            topics,
            is_urgent: caller.is_some() || !is_ticked,
            woken,
            ticks,
        }
    }

    /// `changed` are the tables that have changed on any node. `None`: perhaps all.
    pub fn wake(&self, callers: &[u64], changed: Option<&[u64]>) {
        let tables = changed.unwrap_or_default().iter().copied().map(Topic::Table);
        for topic in callers.iter().copied().map(Topic::Caller).chain(tables) {
            self.wake_within((topic, 0)..=(topic, usize::MAX));
        }
        if changed.is_none() {
            self.wake_within((Topic::Table(0), 0)..);
        }
        // Any watch that names no caller may be that of a barrier which names none.
        if callers.contains(&0) && self.unnamed_ticks.receiver_count() < CROWD_MIN {
            self.unnamed_ticks.send_replace(());
        }
    }

    pub fn request(&self, request: pb::RequestProgressRequest) {
        if let Some((woken, lsn)) = self.by_id.lock().get(&request.watch) {
            lsn.fetch_max(request.lsn, Ordering::SeqCst);
            woken.notify_one();
        }
    }

    fn wake_within(&self, entries: impl RangeBounds<(Topic, usize)>) {
        self.watches.lock().range(entries).for_each(|(_, watch)| watch.notify_one());
    }
}

async fn tick(
    ticks: &watch::Sender<()>,
    per_watch: Duration,
    mut frontiers: watch::Receiver<Arc<Frontier>>,
) -> anyhow::Result<Infallible> {
    loop {
        frontiers.changed().await?;
        ticks.send_replace(());
        let interval = per_watch * ticks.receiver_count() as u32;
        tokio::time::sleep(interval.clamp(QUIET_INTERVAL_MIN, HEARTBEAT_INTERVAL)).await;
    }
}

impl Registration {
    /// The progress that its client is waiting for.
    pub fn requested(&self) -> Lsn {
        Lsn(self.requested.as_ref().map_or(0, |(_, lsn)| lsn.load(Ordering::SeqCst)))
    }

    /// How long to wait after sending events, if this many watch the same keys.
    pub fn event_interval(&self, watchers: usize) -> Option<Duration> {
        let interval = (EVENT_INTERVAL_PER_WATCH * watchers as u32).min(EVENT_INTERVAL_MAX);
        (watchers >= CROWD_MIN && !self.is_urgent).then_some(interval)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if let Some((id, _)) = &self.requested {
            self.notifier.by_id.lock().remove(id);
        }
        let mut watches = self.notifier.watches.lock();
        for topic in &self.topics {
            watches.remove(&(*topic, Arc::as_ptr(&self.woken).addr()));
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use tokio::time::Instant;

    use super::*;

    fn register(notifier: &Arc<ProgressNotifier>, caller: u64, tables: &[u64]) -> Registration {
        let merged_tables = tables.to_vec();
        notifier.clone().register(&pb::WatchRequest { caller, merged_tables, ..Default::default() })
    }

    #[test]
    fn a_watch_is_woken_by_its_own_barriers_and_its_own_tables() {
        let notifier = Arc::default();
        let watches = [(7, &[][..]), (0, &[1, 2]), (0, &[3])];
        let watches = watches.map(|(caller, tables)| register(&notifier, caller, tables));
        let woken = || watches.each_ref().map(|it| it.woken.notified().now_or_never().is_some());
        notifier.wake(&[9], Some(&[2, 7]));
        assert_eq!(woken(), [false, true, false]);
        notifier.wake(&[7], Some(&[]));
        assert_eq!(woken(), [true, false, false]);
        notifier.wake(&[], None);
        assert_eq!(woken(), [false, true, true]);
        drop(watches);
        assert!(notifier.watches.lock().is_empty());
    }

    #[tokio::test(start_paused = true)]
    async fn a_crowd_is_ticked_less_often_and_does_not_slow_the_caches() {
        let notifier = Arc::default();
        let mut crowd = Vec::from_iter((0..10_000).map(|_| register(&notifier, 0, &[])));
        let mut cache = register(&notifier, 7, &[]);
        let frontier = watch::Sender::<Arc<Frontier>>::default();
        tokio::spawn(notifier.run(frontier.subscribe()));
        let interval = async |watch: &mut Registration| {
            let ticks = watch.ticks.as_mut().unwrap();
            ticks.mark_unchanged();
            let mut times = Vec::new();
            for _ in 0..2 {
                frontier.send_modify(|_| {});
                ticks.changed().await.unwrap();
                times.push(Instant::now());
            }
            times[1] - times[0]
        };
        assert_eq!(interval(&mut cache).await, QUIET_INTERVAL_MIN);
        assert_eq!(interval(&mut crowd[0]).await, HEARTBEAT_INTERVAL);
    }
}
