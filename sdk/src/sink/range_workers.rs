//! What a sink runs as a member: a worker for each range, which writes while the range is its own.
//!
//! A sink has nothing to load and no floor to reach, since the cursor is in the target. Nor does it
//! stop when its lease lapses: the target's fence decides, so it flows while the coordinators are away.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;
use watchd_net::clock;
use watchd_net::cluster::Session;
use watchd_proto::pb::handoff_request::Step;
use watchd_proto::{GroupMap, KeyRange, Lease, Ownership, RangeId, SessionId, pb};

use super::Claim;
use super::worker::Ending;
use crate::group::membership::{Inactive, RangeHandler, report};
use crate::{Client, Epoch, Error};

const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// Long enough for the group's map to show that a range has moved.
const MAP_DELAY_MAX: Duration = Duration::from_secs(5);

pub type Report = Arc<Mutex<pb::CopyReport>>;
/// Writes the keys of one claim, until it cannot go on.
pub type Work = dyn Fn(Claim, Report) -> BoxFuture<'static, Ending> + Send + Sync;

/// What the range workers of one instance share.
pub struct InstanceContext {
    pub client: Client,
    pub kind: pb::Kind,
    pub work: Box<Work>,
    /// The first error that is sent here ends the instance.
    pub failures: mpsc::Sender<Error>,
}

pub struct RangeWorkers {
    pub context: Arc<InstanceContext>,
    pub reports: Mutex<BTreeMap<RangeId, Report>>,
}

#[derive(Default)]
pub struct Running {
    workers: BTreeMap<RangeId, (watch::Sender<Ownership>, AbortOnDropHandle<()>)>,
    /// As last logged.
    standing_by: bool,
}

impl RangeHandler for RangeWorkers {
    type SessionState = Running;
    const WAITS_FOR_HANDOFF: bool = false;

    fn apply_map(
        &self,
        session: &Session,
        map: &Arc<GroupMap>,
        running: &mut Running,
    ) -> Result<(), Error> {
        let mut before = std::mem::take(&mut running.workers);
        let mut reports = self.reports.lock();
        for (keys, range) in map.assigned_to(session.id) {
            let worker = before.remove(&range.id).unwrap_or_else(|| {
                let (sender, ownership) = watch::channel(range.clone());
                let worker = RangeWorker {
                    context: self.context.clone(),
                    me: session.id,
                    lease: session.lease.clone(),
                    keys,
                    report: reports.entry(range.id).or_default().clone(),
                };
                (sender, AbortOnDropHandle::new(tokio::spawn(worker.run(ownership))))
            });
            worker.0.send_if_modified(|known| std::mem::replace(known, range.clone()) != *range);
            running.workers.insert(range.id, worker);
        }
        reports.retain(|id, _| running.workers.contains_key(id));
        let active = map.ranges.values().find_map(|range| map.address_of(range.owner));
        let active = active.filter(|_| running.workers.is_empty());
        if let Some(active) = active.filter(|_| !running.standing_by) {
            tracing::info!("standing by: {active} is active in group {}", map.name);
        }
        running.standing_by = active.is_some();
        Ok(())
    }

    /// A range that is not being served is offered to a standby, which may reach the target.
    fn report(&self) -> pb::MemberReport {
        let copy = |(id, report): (&RangeId, &Report)| {
            let report = report.lock().clone();
            (id.0, pb::CopyReport { serving: report.problem.is_empty(), ..report })
        };
        let copies = self.reports.lock().iter().map(copy).collect();
        pb::MemberReport { copies, sink: true, ..Default::default() }
    }

    fn deactivate(&self, _: Inactive) {
        self.reports.lock().clear();
    }
}

struct RangeWorker {
    context: Arc<InstanceContext>,
    me: SessionId,
    lease: Arc<Lease>,
    keys: KeyRange,
    report: Report,
}

impl RangeWorker {
    async fn run(self, mut ownership: watch::Receiver<Ownership>) {
        loop {
            let range = ownership.borrow_and_update().clone();
            let id = range.id.0;
            let epoch = range.epoch;
            let is_working = range.is_granted_to(self.me, epoch);
            let action = async {
                let step = if is_working {
                    _ = self.context.failures.try_send(self.work(epoch).await);
                    None
                } else if range.owner == Some(self.me) {
                    Some(Step::Released(pb::Released { range: id, epoch: epoch.0, served: None }))
                } else {
                    (!range.prepared).then_some(Step::Prepared(id))
                };
                let Some(step) = step else { return std::future::pending().await };
                loop {
                    _ = report(&self.context.client, self.me, step).await;
                    sleep(RETRY_PAUSE).await;
                }
            };
            let has_changed = |now: &Ownership| {
                if is_working { !now.is_granted_to(self.me, epoch) } else { *now != range }
            };
            tokio::select! {
                () = action => {}
                changed = ownership.wait_for(has_changed) => if changed.is_err() { return },
            }
        }
    }

    async fn work(&self, epoch: Epoch) -> Error {
        let claim = Claim { keys: self.keys.clone(), epoch, kind: self.context.kind };
        tracing::debug!("active under epoch {epoch}");
        match (self.context.work)(claim, self.report.clone()).await {
            Ending::Failed(error) => return error,
            Ending::Drained => return Error::Unavailable("the watch has stopped".into()),
            Ending::Fenced => tracing::warn!("{}", super::SinkError::Fenced),
        }
        self.report.lock().problem = super::SinkError::Fenced.to_string();
        loop {
            let was_leased = self.lease.is_valid(clock::now());
            sleep(MAP_DELAY_MAX).await;
            if was_leased && self.lease.is_valid(clock::now()) {
                return Error::Application(
                    "a sink of another group, or a replay, has taken over this one's cursor in the \
                     target: run all of its instances under one name"
                        .into(),
                );
            }
        }
    }
}
