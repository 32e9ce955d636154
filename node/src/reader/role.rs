//! What the rest of the node sees of its reader.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{mpsc, oneshot};
use tonic::Status;
use watchd_net::clock;
use watchd_net::cluster::Link;
use watchd_proto::transport::OTHER_CALLERS_MAX;
use watchd_proto::{Epoch, History, Lease, Lsn, TableId, pb};
use watchd_source::{Claimant, Session, SourceError, SourceStatus};

use super::contact::SourceContact;
use super::events::{Event, Problem};
use crate::feed::{Feed, RepairFence};

/// A barrier that fails ends the stream, so one is tried only this often for the report's sake.
const BARRIER_RETRY: Duration = Duration::from_secs(10);
const CONFIRMATION_TIMEOUT: Duration = Duration::from_secs(1);
pub const BARRIERS_WAITING_MAX: usize = 16_384;

pub type BarrierRequest = (pb::BarrierRequest, oneshot::Sender<pb::BarrierResponse>);

/// This node's role, while it has one.
#[derive(Default)]
pub struct CurrentRole(Mutex<Option<Arc<Role>>>);

impl CurrentRole {
    pub fn get(&self) -> Result<Arc<Role>, Status> {
        self.0.lock().clone().ok_or_else(|| Status::unavailable("it is not the reader"))
    }

    /// For the driver, whose reader has taken the role.
    pub(super) fn expect(&self) -> Arc<Role> {
        self.get().expect("the reader has taken its role")
    }

    pub(super) fn set(&self, role: Option<Arc<Role>>) {
        *self.0.lock() = role;
    }
}

/// A node's time as the reader, under one epoch.
pub struct Role {
    pub epoch: Epoch,
    pub repairs: RepairFence,
    link: Arc<Link>,
    lease: Arc<Lease>,
    budget_bytes: u64,
    feed: Mutex<Result<OpenFeed, (History, Problem)>>,
    health: Mutex<Health>,
}

#[derive(Clone)]
pub(super) struct OpenFeed {
    pub feed: Arc<Feed>,
    /// What an earlier feed is known to have seen.
    pub checkpoint: pb::Checkpoint,
    /// The nodes that have been compared with the feed.
    pub compared: Arc<Mutex<BTreeSet<String>>>,
    /// To the reader.
    pub events: mpsc::Sender<Event>,
    pub barriers: mpsc::Sender<BarrierRequest>,
    /// It must not keep the source's connection open.
    pub session: Weak<dyn Session>,
}

/// For reports alone. The reader decides nothing by it.
pub(super) struct Health {
    pub source: SourceStatus,
    pub measured_at: Instant,
    pub contact: SourceContact,
    /// When the stream last brought anything.
    pub streamed_at: Instant,
    /// When the barrier under way was asked for.
    pub barrier_began_at: Option<Instant>,
    /// How many barriers have failed in a row, and why the last one did.
    pub barrier_failures: Option<(u32, String)>,
    /// Where a feed last ended because our disk failed.
    pub spill_failed_at: Option<(History, Lsn)>,
    /// What each held table's comparison is doing.
    pub comparisons: BTreeMap<TableId, pb::Load>,
}

impl Role {
    pub(super) fn new(epoch: Epoch, lease: Arc<Lease>, link: Arc<Link>, budget_bytes: u64) -> Self {
        let now = Instant::now();
        let health = Health {
            source: SourceStatus::default(),
            measured_at: now,
            contact: SourceContact::new(now),
            streamed_at: now,
            barrier_began_at: None,
            barrier_failures: None,
            spill_failed_at: None,
            comparisons: BTreeMap::new(),
        };
        let connecting = Problem::Failed("connecting to the source".into());
        Self {
            epoch,
            repairs: RepairFence::default(),
            link,
            lease,
            budget_bytes,
            feed: Mutex::new(Err((History(0), connecting))),
            health: Mutex::new(health),
        }
    }

    pub(super) fn health(&self) -> MutexGuard<'_, Health> {
        self.health.lock()
    }

    pub(super) fn feed(&self) -> Result<OpenFeed, Status> {
        self.feed.lock().clone().map_err(|(_, problem)| Status::unavailable(problem.to_string()))
    }

    /// The source was left alone while it was detached, which must not count as its silence.
    pub(super) fn note_reattachment(&self) {
        if matches!(*self.feed.lock(), Err((_, Problem::Detached))) {
            self.health().contact = SourceContact::new(Instant::now());
        }
    }

    /// Whether some node with a replica has yet to be compared with the feed.
    pub(super) fn lacks_a_node(&self, open: &OpenFeed) -> bool {
        let compared = open.compared.lock();
        let topology = self.link.topology();
        topology
            .assignments()
            .flat_map(|range| &range.replicas)
            .any(|node| !compared.contains(node))
    }

    pub(super) fn open_feed(&self, feed: OpenFeed) {
        *self.feed.lock() = Ok(feed);
    }

    pub(super) fn set_problem(&self, problem: Problem) {
        if problem == Problem::Detached {
            self.health().source.retained_bytes = 0;
        }
        let mut feed = self.feed.lock();
        if feed.as_ref().err().is_none_or(|(_, known)| *known != problem) {
            tracing::warn!("the reader is not streaming: {problem}");
        }
        *feed = Err((self.link.topology().history(), problem));
    }

    pub(super) fn note_log(&self, end: Lsn, retained_bytes: u64) {
        let mut health = self.health();
        health.source.end = end;
        health.source.retained_bytes = retained_bytes;
        health.measured_at = Instant::now();
    }

    pub async fn barrier(
        &self,
        request: pb::BarrierRequest,
    ) -> Result<pb::BarrierResponse, Status> {
        if request.other_callers.len() > OTHER_CALLERS_MAX {
            let advice = format!("name at most {OTHER_CALLERS_MAX} other callers");
            return Err(Status::invalid_argument(advice));
        }
        let (reply, answer) = oneshot::channel();
        let OpenFeed { barriers, session, .. } = self.feed()?;
        if let Some(session) = session.upgrade().filter(|_| !self.has_lease()) {
            tokio::time::timeout(CONFIRMATION_TIMEOUT, session.confirm_primary()).await.map_err(|_| {
                Status::unavailable(
                    "the reader reaches neither the coordinators nor all of the source's standbys, \
                     so it cannot rule out a failover",
                )
            })?;
        }
        if let Err(mpsc::error::TrySendError::Full(_)) = barriers.try_send((request, reply)) {
            let full = format!("{BARRIERS_WAITING_MAX} barriers are waiting already");
            return Err(Status::resource_exhausted(full));
        }
        answer.await.map_err(|_| Status::unavailable("the connection to the source ended"))
    }

    pub(super) fn note_barrier(&self, failure: Option<&SourceError>) {
        let failures = &mut self.health().barrier_failures;
        let earlier = failures.as_ref().map_or(0, |(count, _)| *count);
        *failures = failure.map(|error| (earlier.saturating_add(1), error.to_string()));
    }

    /// After a barrier has failed, asks for another, so that the report is true while no client reads.
    pub(super) async fn retry_barrier(&self) {
        let Some((failures, _)) = self.health().barrier_failures.clone() else { return };
        if failures > 1 {
            tokio::time::sleep(BARRIER_RETRY).await;
        }
        _ = self.barrier(pb::BarrierRequest::default()).await;
    }

    pub fn comparisons(&self) -> Vec<pb::Load> {
        self.health().comparisons.values().cloned().collect()
    }

    pub fn report(&self) -> pb::ReaderReport {
        let feed = self.feed.lock().clone();
        let health = self.health();
        let reached = feed.as_ref().ok().map(|open| (open.feed.history, open.feed.head()));
        let cannot_spill = health.spill_failed_at.is_some_and(|at| reached <= Some(at));
        let millis_since = |at: Instant| at.elapsed().as_millis() as u64;
        let report = pb::ReaderReport {
            source_lsn: health.source.end.0,
            retained_bytes: health.source.retained_bytes,
            // Either way another node may do better.
            cut_off: cannot_spill || health.contact.is_cut_off(Instant::now()),
            source_age_millis: millis_since(health.measured_at),
            wal_budget_bytes: self.budget_bytes,
            ..Default::default()
        };
        match feed {
            Ok(OpenFeed { feed, .. }) => {
                let positions = feed.positions();
                pb::ReaderReport {
                    received_lsn: positions.received.0,
                    acknowledged_lsn: positions.acknowledged.0,
                    history: feed.history.0,
                    silent_millis: millis_since(health.streamed_at),
                    barrier_millis: health.barrier_began_at.map_or(0, millis_since),
                    // One failure is most often the end of the connection.
                    barrier_error: match &health.barrier_failures {
                        Some((2.., why)) => why.clone(),
                        _ => String::new(),
                    },
                    conditions: Some(health.source.conditions.clone()),
                    ..report
                }
            }
            Err((history, problem)) => pb::ReaderReport {
                history: history.0,
                problem: problem.to_string(),
                halted: matches!(problem, Problem::Halted(_) | Problem::OldPrimary),
                ..report
            },
        }
    }
}

impl Claimant for Role {
    fn has_lease(&self) -> bool {
        self.lease.is_valid(clock::now())
    }

    fn note_answer(&self) {
        self.health().contact.note_answer(Instant::now());
    }

    fn note_wait(&self, why: String) {
        self.note_answer();
        self.set_problem(Problem::Failed(why));
    }
}
