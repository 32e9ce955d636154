//! The role of one node: it holds the cluster's slot, and turns the stream into the feed.
//!
//! It keeps nothing. Each connection starts a new feed at the slot's position, and each node then
//! proves that the replay agrees with what it holds.

mod acknowledge;
mod attach;
mod barriers;
mod budget;
mod conditions;
mod decode;
mod detach;
mod doubts;
mod pump;
mod registrar;
mod tables;
mod tracker;
mod unseen;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, oneshot, watch};
use tonic::Status;
use watchd_net::cluster::{CALL_TIMEOUT, Link};
use watchd_proto::pb::Reason;
use watchd_proto::pb::update_source_request::Update;
use watchd_proto::{Epoch, History, Lease, Lsn, TableId, Topology, pb};

use self::attach::Attached;
use self::barriers::Barriers;
pub use self::budget::Stall;
use self::pump::Pump;
use self::tracker::Tracker;
use super::Source;
use super::catalog::Catalog;
use super::wire::SourceError;
use crate::feed::Feed;
use crate::feed::subscription::RepairFence;
use crate::node::{CUT_OFF_AFTER, Node};

const RETRY_PAUSE_MIN: Duration = Duration::from_millis(50);
const RETRY_PAUSE_MAX: Duration = Duration::from_secs(1);
const SOURCE_POLL: Duration = Duration::from_secs(1);
/// How the problem of a reader starts that waits for an operator.
const HALTED: &str = "halted";
/// pgoutput's answer to WAL from a time when the publication did not exist.
const UNDEFINED_OBJECT: &str = "42704";

pub struct Reader {
    pub epoch: Epoch,
    source: Source,
    link: Arc<Link>,
    lease: Arc<Lease>,
    /// Or what keeps it from streaming.
    streaming: Mutex<Result<Streaming, (History, String)>>,
    /// Where the source's WAL ends, and how much of it is kept for the slot.
    retention: Mutex<(Lsn, u64)>,
    /// When that was measured.
    measured_at: Mutex<Instant>,
    conditions: Mutex<pb::SourceConditions>,
    /// When the stream last brought anything.
    streamed_at: Mutex<Instant>,
    /// When the barrier under way began.
    barrier_began_at: Mutex<Option<Instant>>,
    /// When PostgreSQL last answered.
    heard_at: Mutex<Instant>,
    /// Where a feed last ended because our disk failed.
    spill_failed_at: Mutex<Option<(History, Lsn)>>,
    /// What each held table's comparison is doing.
    pub comparisons: Mutex<BTreeMap<TableId, pb::Load>>,
    pub repairs: RepairFence,
}

#[derive(Clone)]
struct Streaming {
    feed: Arc<Feed>,
    checkpoint: pb::Checkpoint,
    barriers: mpsc::Sender<barriers::Request>,
}

/// Closes the feed however its connection ends.
struct Closing(Arc<Feed>);

impl Drop for Closing {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl Reader {
    pub fn new(epoch: Epoch, source: Source, link: Arc<Link>, lease: Arc<Lease>) -> Self {
        Self {
            epoch,
            source,
            link,
            lease,
            retention: Mutex::default(),
            measured_at: Mutex::new(Instant::now()),
            conditions: Mutex::default(),
            streamed_at: Mutex::new(Instant::now()),
            barrier_began_at: Mutex::default(),
            heard_at: Mutex::new(Instant::now()),
            spill_failed_at: Mutex::default(),
            comparisons: Mutex::default(),
            repairs: RepairFence::default(),
            streaming: Mutex::new(Err((History(0), "connecting to PostgreSQL".into()))),
        }
    }

    fn streaming(&self) -> Result<Streaming, Status> {
        self.streaming.lock().clone().map_err(|(_, problem)| Status::unavailable(problem))
    }

    /// The feed, and what an earlier one is known to have seen.
    pub fn feed(&self) -> Result<(Arc<Feed>, pb::Checkpoint), Status> {
        self.streaming().map(|streaming| (streaming.feed, streaming.checkpoint))
    }

    pub async fn barrier(&self, caller: u64) -> Result<pb::BarrierResponse, Status> {
        let (request, answer) = oneshot::channel();
        if let Err(mpsc::error::TrySendError::Full(_)) =
            self.streaming()?.barriers.try_send((caller, request))
        {
            return Err(Status::resource_exhausted(format!(
                "{} barriers are waiting already",
                barriers::WAITING_MAX
            )));
        }
        answer.await.map_err(|_| Status::unavailable("the connection to PostgreSQL ended"))
    }

    fn note_answer(&self) {
        *self.heard_at.lock() = Instant::now();
    }

    fn note_retention(&self, retention: (Lsn, u64)) {
        *self.retention.lock() = retention;
        *self.measured_at.lock() = Instant::now();
    }

    pub fn report(&self) -> pb::ReaderReport {
        let streaming = self.streaming.lock();
        let reached = streaming.as_ref().ok().map(|now| (now.feed.history, now.feed.head()));
        let cannot_spill = self.spill_failed_at.lock().is_some_and(|at| reached <= Some(at));
        // Either way another node may do better.
        let cut_off = cannot_spill || self.heard_at.lock().elapsed() > CUT_OFF_AFTER;
        let (Lsn(source_lsn), retained_bytes) = *self.retention.lock();
        let millis_since = |at: Instant| at.elapsed().as_millis() as u64;
        let report = pb::ReaderReport {
            source_lsn,
            retained_bytes,
            cut_off,
            source_age_millis: millis_since(*self.measured_at.lock()),
            wal_budget_bytes: self.source.wal_budget_bytes,
            ..Default::default()
        };
        match &*streaming {
            Ok(Streaming { feed, .. }) => {
                let positions = feed.positions();
                let (received_lsn, acknowledged_lsn) =
                    (positions.received.0, positions.acknowledged.0);
                pb::ReaderReport {
                    received_lsn,
                    acknowledged_lsn,
                    history: feed.history.0,
                    silent_millis: millis_since(*self.streamed_at.lock()),
                    barrier_millis: self.barrier_began_at.lock().map_or(0, millis_since),
                    conditions: Some(self.conditions.lock().clone()),
                    ..report
                }
            }
            Err((history, problem)) => pb::ReaderReport {
                history: history.0,
                problem: problem.clone(),
                halted: problem.starts_with(HALTED),
                ..report
            },
        }
    }

    fn set_problem(&self, problem: String) {
        let mut streaming = self.streaming.lock();
        if streaming.as_ref().err().is_none_or(|(_, known)| *known != problem) {
            tracing::warn!("the reader is not streaming: {problem}");
        }
        *streaming = Err((self.link.topology().history(), problem));
    }

    /// Changes the topology, and returns one that shows it.
    async fn update(&self, history: History, update: Update) -> Result<Arc<Topology>, SourceError> {
        let request = &pb::UpdateSourceRequest {
            reader_epoch: self.epoch.0,
            history: history.0,
            update: Some(update),
        };
        let call = self.link.call_leader(CALL_TIMEOUT, |mut leader| async move {
            leader.update_source(request.clone()).await
        });
        let revision =
            call.await.map_err(|status| SourceError::transient(status.message()))?.revision;
        Ok(self.link.topology_from(revision).await)
    }

    /// Reads the source whenever it is attached, until it is dropped.
    pub async fn run(self: Arc<Self>, node: Arc<Node>) {
        let mut topologies = self.link.topologies();
        loop {
            tokio::select! {
                biased;
                _ = topologies.wait_for(|topology| !topology.is_attached()) => {}
                never = self.keep_streaming(&node) => match never {},
            }
            self.comparisons.lock().clear();
            if self.streaming().is_ok() {
                self.set_problem("letting go of the source".into());
            }
            if let Err(error) = self.stay_detached().await {
                self.set_problem(error.to_string());
                tokio::time::sleep(RETRY_PAUSE_MAX).await;
            }
        }
    }

    /// Streams, and connects again whenever that ends.
    async fn keep_streaming(&self, node: &Node) -> Infallible {
        let mut broken: Option<(History, pb::Cause)> = None;
        let mut pause = RETRY_PAUSE_MIN;
        loop {
            broken.take_if(|(history, _)| *history != self.link.topology().history());
            let error = match self.attach(broken.as_ref().map(|(_, cause)| cause.clone())).await {
                Ok(attached) => {
                    let feed = Arc::new(Feed::new(
                        attached.history,
                        attached.floor,
                        attached.source_lsn,
                        &node.spill_dir,
                    ));
                    let _closing = Closing(feed.clone());
                    let Err(error) = self.stream(node, attached, &feed).await;
                    self.comparisons.lock().clear();
                    *self.spill_failed_at.lock() =
                        feed.spill_failed().then(|| (feed.history, feed.head()));
                    let unpublished = || {
                        Reason::SlotLost.because(
                            "the slot holds WAL from a time when the publication did not exist",
                        )
                    };
                    let cause = feed
                        .fork()
                        .or_else(|| (error.code() == Some(UNDEFINED_OBJECT)).then(unpublished));
                    broken = cause.map(|cause| (feed.history, cause));
                    pause = RETRY_PAUSE_MIN;
                    error
                }
                Err(error) => error,
            };
            self.set_problem(error.to_string());
            tokio::time::sleep(pause).await;
            self.keep_budget(&node.stall).await;
            pause = (pause * 2).min(RETRY_PAUSE_MAX);
        }
    }

    async fn watch_source(
        &self,
        sql: &tokio_postgres::Client,
        slot: &str,
    ) -> Result<Infallible, SourceError> {
        loop {
            self.note_retention(super::slot::retention(sql, slot).await?);
            let conditions = conditions::read(sql, &self.source.publication, slot).await?;
            *self.conditions.lock() = conditions;
            self.note_answer();
            tokio::time::sleep(SOURCE_POLL).await;
        }
    }

    async fn stream(
        &self,
        node: &Node,
        attached: Attached,
        feed: &Arc<Feed>,
    ) -> Result<Infallible, SourceError> {
        let Attached { sql, receiver, sender, history, floor, slot, .. } = attached;
        let sql = Arc::new(sql);
        let (planner, plans) = watch::channel(Default::default());
        let catalog = Catalog::prepare(&sql, &self.source).await?;
        let checkpoint = self
            .link
            .topology()
            .source
            .as_ref()
            .and_then(|source| source.checkpoint)
            .unwrap_or_default();
        let judged = Lsn(checkpoint.judged_through);
        let mut tracker = Tracker::new(sql.clone(), catalog, feed.clone(), planner, judged);
        tracker.check(&self.link.topology()).await?;
        tracker.unseen.note_writers(&sql, &tracker.tables).await?;
        let doubts = tracker.doubts.subscribe();

        let (tracker, reply_asked, awaited) =
            (&tokio::sync::Mutex::new(tracker), &Notify::new(), &watch::Sender::default());
        let (barriers, requests) = mpsc::channel(barriers::WAITING_MAX);
        *self.streamed_at.lock() = Instant::now();
        *self.barrier_began_at.lock() = None;
        *self.streaming.lock() = Ok(Streaming { feed: feed.clone(), checkpoint, barriers });
        tracing::info!(%floor, "the reader is streaming");
        let mut topologies = self.link.topologies();
        let barriers =
            Barriers { reader: self, feed, tracker, plans: plans.clone(), requests, awaited };
        let vouch = async {
            let compared = feed.compare_checkpoint(checkpoint).await;
            compared.map_err(|status| SourceError::transient(status.message()))?;
            tokio::select! {
                ended = barriers.run() => ended,
                ended = registrar::keep_checkpoints(self, feed, tracker) => ended,
            }
        };
        tokio::select! {
            ended = Pump::new(self, feed, tracker, reply_asked, awaited).run(receiver) => ended,
            ended = acknowledge::run(self, feed, sender, reply_asked) => ended,
            ended = vouch => ended,
            ended = registrar::run(self, history, plans) => ended,
            ended = doubts::run(self, node, tracker, doubts) => ended,
            ended = self.watch_source(&sql, &slot) => ended,
            cause = feed.forked() => Err(SourceError::transient(cause.detail)),
            _ = topologies.wait_for(|topology| topology.history() != history) => {
                Err(SourceError::transient("a new history has begun"))
            }
        }
    }
}
