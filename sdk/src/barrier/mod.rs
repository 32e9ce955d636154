//! Asking the reader for barriers, one at a time on behalf of every caller.

mod batcher;

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use tokio::task::AbortHandle;
use watchd_net::clock;
use watchd_net::cluster::{Link, within};
use watchd_net::metrics::Histogram;
use watchd_proto::transport::OTHER_CALLERS_MAX;
use watchd_proto::{Malformed, Moment, Topology, Version, pb};

use self::batcher::BarrierBatcher;
use crate::error::AttemptError;
use crate::stream::lineage::Runs;

/// The reader may have a backlog to read first. Asking again would only go to the back of it.
const BARRIER_TIMEOUT: Duration = Duration::from_secs(30);
/// Each barrier is a query on the source, so those that nobody waits for yet are rate-limited.
const REFRESH_INTERVAL_MIN: Duration = Duration::from_millis(100);

/// `version` covers every commit that was visible at `asked`.
#[derive(Clone, Debug)]
pub struct Barrier {
    pub asked: Moment,
    pub version: Version,
    /// The topology may still lack tables that the barrier covers.
    pub listing: bool,
    /// Commits that may not be visible yet. If the barrier is [committed](Barriers::committed), a query
    /// that sees these sees all that it covers.
    pub invisible_xids: Arc<[u32]>,
}

type Outcome = Shared<BoxFuture<'static, Result<Barrier, AttemptError>>>;

pub struct Barriers {
    /// Names this client's barriers and watches to the nodes. Never zero.
    pub caller: u64,
    pub runs: Arc<Runs>,
    may_sample: bool,
    /// The numbers of a gateway's clients, for the next barrier.
    other_callers: Arc<Mutex<BTreeSet<u64>>>,
    link: Arc<Link>,
    timer: Histogram,
    latest: Arc<Mutex<Option<Barrier>>>,
    /// A task, so that callers who give up do not cancel it for those behind them.
    request: Mutex<Option<(Outcome, AbortHandle)>>,
    /// When a barrier was last asked for ahead of need.
    refreshed: AtomicU64,
    batcher: Arc<BarrierBatcher>,
}

impl Barriers {
    pub fn new(link: Arc<Link>, timer: Histogram) -> Self {
        Self {
            caller: RandomState::new().hash_one(()) | 1,
            runs: Arc::default(),
            may_sample: true,
            other_callers: Arc::default(),
            link,
            timer,
            latest: Arc::default(),
            request: Mutex::default(),
            refreshed: AtomicU64::new(0),
            batcher: Arc::default(),
        }
    }

    /// Barriers for the same client, each of which is a commit on the source, and has the reader look for new tables.
    pub fn committed(&self) -> Self {
        let other = Self::new(self.link.clone(), self.timer.clone());
        Self { caller: self.caller, runs: self.runs.clone(), may_sample: false, ..other }
    }

    pub fn latest(&self) -> Option<Barrier> {
        self.latest.lock().clone()
    }

    /// A barrier asked for after `since`. The link's topology is as new as it is.
    /// The watches of `other_caller` hear of it at once, as this client's do.
    pub async fn since(
        &self,
        since: Moment,
        other_caller: Option<u64>,
    ) -> Result<Barrier, AttemptError> {
        let usable = |barrier: &Barrier| {
            barrier.asked > since && barrier.version.history == self.link.topology().history()
        };
        loop {
            if let Some(barrier) = self.latest().filter(usable) {
                return Ok(barrier);
            }
            if let Some(caller) = other_caller {
                self.other_callers.lock().insert(caller);
            }
            let _waiter = self.batcher.join();
            let barrier = self.join_or_ask().await?;
            if barrier.asked > since {
                return Ok(barrier);
            }
        }
    }

    /// Asks for a barrier in the background, unless that was done a moment ago.
    pub fn refresh(&self, now: Moment) {
        let is_due = |last| (now.since(Moment(last)) >= REFRESH_INTERVAL_MIN).then_some(now.0);
        if self.refreshed.fetch_update(Ordering::Relaxed, Ordering::Relaxed, is_due).is_ok() {
            drop(self.join_or_ask());
        }
    }

    fn join_or_ask(&self) -> Outcome {
        let mut request = self.request.lock();
        request.take_if(|(outcome, task)| task.is_finished() || outcome.peek().is_some());
        let (outcome, _) = request.get_or_insert_with(|| {
            let link = self.link.clone();
            let latest = self.latest.clone();
            let timer = self.timer.clone();
            let caller = self.caller;
            let may_sample = self.may_sample;
            let other_callers = self.other_callers.clone();
            let runs = self.runs.clone();
            let batcher = self.batcher.clone();
            let task = tokio::spawn(async move {
                batcher.wait().await;
                let asked = clock::now();
                let other_callers = std::mem::take(&mut *other_callers.lock());
                let other_callers = other_callers.into_iter().take(OTHER_CALLERS_MAX).collect();
                let request = pb::BarrierRequest { caller, may_sample, other_callers };
                let barrier = ask(&link, &runs, request, asked).await?;
                timer.observe(clock::now().since(asked).as_secs_f64());
                batcher.note_barrier();
                Ok(latest.lock().insert(barrier).clone())
            });
            let handle = task.abort_handle();
            let stopped = |_| Err(AttemptError::Wait("a runtime has stopped".into()));
            (task.map(move |joined| joined.unwrap_or_else(stopped)).boxed().shared(), handle)
        });
        outcome.clone()
    }
}

async fn ask(
    link: &Link,
    runs: &Runs,
    request: pb::BarrierRequest,
    asked: Moment,
) -> Result<Barrier, AttemptError> {
    let mut topologies = link.topologies();
    let topology = link.topology();
    if !topology.is_attached() {
        return Err(AttemptError::Wait(Topology::DETACHED.into()));
    }
    let reader =
        topology.reader.as_ref().ok_or_else(|| AttemptError::Wait("no node is running".into()))?;
    let call = async {
        let answer = match link.local().filter(|local| local.name() == reader.node) {
            Some(local) => local.barrier(request).await?,
            None => link.data(&topology, &reader.node)?.barrier(request).await?.into_inner(),
        };
        link.topology_from(answer.revision).await;
        Ok(Barrier {
            asked,
            version: runs
                .note_barrier(answer.version.ok_or(Malformed("barrier"))?.into(), answer.run),
            listing: answer.listing,
            invisible_xids: answer.unseen.into(),
        })
    };
    tokio::select! {
        answer = within(BARRIER_TIMEOUT, call) => answer.map_err(|status| AttemptError::node(&reader.node, status)),
        _ = topologies.wait_for(|newer| newer.reader != topology.reader) => {
            Err(AttemptError::Wait("the reader is moving to another node".into()))
        }
    }
}
