//! Asking the reader for barriers, one at a time on behalf of every caller.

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
use watchd_proto::{Malformed, Moment, Topology, Version, pb};

use super::gathering::Gathering;
use super::patience::Setback;

/// The reader may have a backlog to read first. Asking again would only go to the back of it.
const BARRIER_TIMEOUT: Duration = Duration::from_secs(30);
/// Each barrier is a commit on the source, so those that nobody waits for yet are rationed.
const REFRESH_INTERVAL_MIN: Duration = Duration::from_millis(100);

/// `version` covers every commit that was visible at `asked`.
#[derive(Clone, Debug)]
pub struct Barrier {
    pub asked: Moment,
    pub version: Version,
    /// The topology may still lack tables that the barrier covers.
    pub listing: bool,
    /// A later query sees all that it covers, if it sees these transactions.
    pub unseen: Arc<[u32]>,
}

type Outcome = Shared<BoxFuture<'static, Result<Barrier, Setback>>>;

pub struct Barriers {
    /// Names this client's barriers and watches to the nodes. Never zero.
    pub caller: u64,
    link: Arc<Link>,
    timer: Histogram,
    latest: Arc<Mutex<Option<Barrier>>>,
    /// A task, so that callers who give up do not cancel it for those behind them.
    request: Mutex<Option<(Outcome, AbortHandle)>>,
    /// When one was last asked for ahead of need.
    refreshed: AtomicU64,
    gathering: Arc<Gathering>,
}

impl Barriers {
    pub fn new(link: Arc<Link>, timer: Histogram) -> Self {
        let (latest, request, refreshed, gathering) = Default::default();
        Self {
            caller: RandomState::new().hash_one(()) | 1,
            link,
            timer,
            latest,
            request,
            refreshed,
            gathering,
        }
    }

    pub fn latest(&self) -> Option<Barrier> {
        self.latest.lock().clone()
    }

    /// A barrier asked for after `since`. The link's topology is as new as it is.
    pub async fn since(&self, since: Moment) -> Result<Barrier, Setback> {
        let usable = |barrier: &Barrier| {
            barrier.asked > since && barrier.version.history == self.link.topology().history()
        };
        loop {
            if let Some(barrier) = self.latest().filter(usable) {
                return Ok(barrier);
            }
            let _present = self.gathering.enter();
            let barrier = self.join_or_ask().await?;
            if barrier.asked > since {
                return Ok(barrier);
            }
        }
    }

    /// Asks for one in the background, unless that was done a moment ago.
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
            let (link, latest, timer) =
                (self.link.clone(), self.latest.clone(), self.timer.clone());
            let (caller, gathering) = (self.caller, self.gathering.clone());
            let task = tokio::spawn(async move {
                gathering.wait().await;
                let asked = clock::now();
                let barrier = ask(&link, caller, asked).await?;
                timer.observe(clock::now().since(asked).as_secs_f64());
                gathering.note_barrier();
                Ok(latest.lock().insert(barrier).clone())
            });
            let (handle, stopped) =
                (task.abort_handle(), |_| Err(Setback::Wait("a runtime has stopped".into())));
            (task.map(move |joined| joined.unwrap_or_else(stopped)).boxed().shared(), handle)
        });
        outcome.clone()
    }
}

async fn ask(link: &Link, caller: u64, asked: Moment) -> Result<Barrier, Setback> {
    let (mut topologies, topology) = (link.topologies(), link.topology());
    if !topology.is_attached() {
        return Err(Setback::Wait(Topology::DETACHED.into()));
    }
    let reader =
        topology.reader.as_ref().ok_or_else(|| Setback::Wait("no node is running".into()))?;
    let call = async {
        let answer = link
            .data(&topology, &reader.node)?
            .barrier(pb::BarrierRequest { caller })
            .await?
            .into_inner();
        link.topology_from(answer.revision).await;
        Ok(Barrier {
            asked,
            version: answer.version.ok_or(Malformed("barrier"))?.into(),
            listing: answer.listing,
            unseen: answer.unseen.into(),
        })
    };
    tokio::select! {
        answer = within(BARRIER_TIMEOUT, call) => answer.map_err(|status| Setback::node(&reader.node, status)),
        _ = topologies.wait_for(|newer| newer.reader != topology.reader) => {
            Err(Setback::Wait("the reader is moving to another node".into()))
        }
    }
}
