//! What a node's tasks share, and its standing with the coordinators.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant, UNIX_EPOCH};

use parking_lot::Mutex;
use rustix::fs::StatVfs;
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Code, Status};
use watchd_net::clock;
use watchd_net::cluster::{Link, Session, operate};
use watchd_net::server::Security;
use watchd_proto::faults::wall_clock;
use watchd_proto::pb::open_session_request::Role;
use watchd_proto::pb::operate_request::Operation;
use watchd_proto::{Epoch, Lease, SessionId, Topology, Version, pb};

use crate::load::{Activity, Loads};
use crate::serve::{Nudges, Places, Resyncs};
use crate::source::Source;
use crate::source::reader::{Reader, Stall};
use crate::store::Store;

const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// How many failures to join pass between two warnings.
const RETRIES_PER_WARNING: u32 = 50;

/// The reader and PostgreSQL are each heard from every second.
pub const CUT_OFF_AFTER: Duration = Duration::from_millis(2500);
const DRAIN_POLL: Duration = Duration::from_millis(20);
/// How long a drain waits for a leader at least, which is enough for an election.
const DRAIN_SILENCE_MIN: Duration = Duration::from_secs(3);

pub struct Node {
    pub name: String,
    pub link: Arc<Link>,
    pub security: Security,
    pub store: Store,
    pub source: Source,
    pub loads: Loads,
    pub spill_dir: PathBuf,
    pub session: watch::Sender<Option<(SessionId, Arc<Lease>)>>,
    pub reader: Mutex<Option<Arc<Reader>>>,
    pub stall: Stall,
    pub usage: Mutex<BTreeMap<u64, pb::RangeUsage>>,
    /// Since when it has expected a word from the reader.
    pub awaiting_feed: Mutex<Option<Instant>>,
    /// How long it waits for others to take over, when it is asked to stop.
    pub stop_timeout: Duration,
    pub places: Places,
    pub nudges: Nudges,
    pub resyncs: Resyncs,
}

impl Node {
    pub fn has_lease(&self) -> bool {
        self.session.borrow().as_ref().is_some_and(|(_, lease)| lease.is_valid(clock::now()))
    }

    /// Whether it has replicas, and has not heard from the reader for a while.
    pub fn is_cut_off(&self) -> bool {
        self.link.topology().is_attached()
            && self.awaiting_feed.lock().is_some_and(|since| since.elapsed() > CUT_OFF_AFTER)
    }

    /// Runs `work`, which has sessions on the source, unless or until the source is detached.
    pub async fn while_attached<T>(
        &self,
        work: impl Future<Output = anyhow::Result<T>>,
    ) -> anyhow::Result<T> {
        let mut topologies = self.link.topologies();
        tokio::select! {
            biased;
            () = async { _ = topologies.wait_for(|now| !now.is_attached()).await } => anyhow::bail!(Topology::DETACHED),
            done = work => done,
        }
    }

    pub fn reader(&self) -> Result<Arc<Reader>, Status> {
        self.reader.lock().clone().ok_or_else(|| Status::unavailable("it is not the reader"))
    }

    pub fn report(&self, ready: Vec<u64>) -> pb::NodeReport {
        let (frontier, topology) = (self.store.frontier(), self.link.topology());
        let load = |(name, table): (&watchd_proto::TableName, &watchd_proto::Table)| {
            let (Activity::Busy(activity) | Activity::Refused(activity, _)) =
                self.loads.activity(table.id)?;
            let is_loading = !self.store.replicas().loading.of_table(table.id).is_empty();
            is_loading.then(|| pb::Load { table: name.to_string(), activity })
        };
        let (reader, mut loads) =
            (self.reader().ok(), Vec::from_iter(topology.tables.iter().filter_map(load)));
        if let Some(reader) = &reader {
            loads.extend(reader.comparisons.lock().values().cloned());
        }
        let hold = |table: &watchd_proto::Table| {
            let visible = frontier.visible(table.id);
            (visible < frontier.through).then_some((table.id.0, visible.0))
        };
        let disk = rustix::fs::statvfs(&self.spill_dir).ok();
        let disk_bytes = |blocks: fn(&StatVfs) -> u64| {
            disk.as_ref().map_or(0, |disk| blocks(disk).saturating_mul(disk.f_frsize))
        };
        let seconds_until = |expiry: Duration| {
            (UNIX_EPOCH + expiry).duration_since(wall_clock()).unwrap_or_default().as_secs()
        };
        pb::NodeReport {
            frontier: Some(Version { history: frontier.history, lsn: frontier.through }.into()),
            ready,
            loads,
            reader: reader.map(|reader| reader.report()),
            usage: self.usage.lock().clone(),
            log_bytes: self.store.log_bytes(),
            horizons: self.store.horizons(),
            cut_off: self.is_cut_off(),
            resyncs: self.resyncs.recent(),
            disk_problem: self.store.disk_problem.lock().clone(),
            held: topology.tables.values().filter_map(hold).collect(),
            disk_free_bytes: disk_bytes(|disk| disk.f_bavail),
            disk_size_bytes: disk_bytes(|disk| disk.f_blocks),
            certificate_seconds: self.security.certificate_expiry().map(seconds_until),
            failing_files: self.security.failing_files().into_iter().map(str::to_owned).collect(),
        }
    }

    /// Holds one session after another, and closes the last when `stop` is cancelled.
    pub async fn keep_session(
        self: Arc<Self>,
        address: String,
        role: pb::NodeRole,
        stop: CancellationToken,
    ) -> anyhow::Result<()> {
        let (hurry, ready) = (Notify::new(), Mutex::new(Vec::new()));
        let note_ready = async {
            let mut changes = self.store.replica_changes();
            loop {
                let ranges =
                    changes.borrow_and_update().ready_ranges.iter().map(|range| range.0).collect();
                // Its predecessor may be dropped on our word, so a replica must be on disk first.
                self.store.sync().await?;
                *ready.lock() = ranges;
                hurry.notify_one();
                changes.changed().await?;
            }
        };
        let mut held: Option<Session> = None;
        let hold = async {
            loop {
                let session = held.insert(self.open_session(&address, &role).await?);
                self.session.send_replace(Some((session.id, session.lease.clone())));
                let report = || pb::renew_request::Report::Node(self.report(ready.lock().clone()));
                session.keep_alive(&self.link, &hurry, report).await;
                held = None;
                tracing::warn!("the session has ended: joining again");
            }
        };
        let drained = async {
            stop.cancelled().await;
            self.drain().await;
        };
        tokio::select! {
            biased;
            failed = note_ready => return failed,
            failed = hold => return failed,
            () = drained => {}
        }
        if let Some(session) = held
            && let Err(status) = session.close(&self.link).await
        {
            tracing::debug!(%status, "the session was not closed, and will expire");
        }
        Ok(())
    }

    /// Keeps serving until others can do all that this node does, or until waiting is pointless.
    async fn drain(&self) {
        let silence_max = DRAIN_SILENCE_MIN.max(self.stop_timeout / 10);
        let (began, mut heard_at, mut told) = (Instant::now(), Instant::now(), None);
        while began.elapsed() < self.stop_timeout && heard_at.elapsed() < silence_max {
            let Some((session, lease)) = self.session.borrow().clone() else { return };
            match operate(&self.link, Operation::Stop(session.0)).await {
                // Nothing is asked of a session that has ended, though the node may still be needed.
                Ok(None) if lease.is_valid(clock::now()) => return,
                Ok(Some(awaited)) => {
                    heard_at = Instant::now();
                    if told.replace(awaited.clone()).as_ref() != Some(&awaited) {
                        tracing::info!("stopping, and waiting for {awaited}");
                    }
                }
                Ok(None) | Err(_) => {}
            }
            tokio::time::sleep(DRAIN_POLL).await;
        }
        if !self.stop_timeout.is_zero() {
            tracing::warn!("stopping before others have taken over");
        }
    }

    async fn open_session(&self, address: &str, role: &pb::NodeRole) -> anyhow::Result<Session> {
        let mut failures = 0u32;
        loop {
            let witnessed = crate::witness::exchange(self).await?;
            let highest_seen =
                witnessed.max(self.store.revision()).max(self.link.topology().revision);
            match Session::open(&self.link, address, Role::Node(role.clone()), highest_seen).await {
                Ok(session) => return Ok(session),
                Err(status)
                    if matches!(
                        status.code(),
                        Code::InvalidArgument | Code::FailedPrecondition
                    ) =>
                {
                    anyhow::bail!("the coordinator refuses this node: {}", status.message());
                }
                Err(status) => {
                    failures += 1;
                    if failures.is_multiple_of(RETRIES_PER_WARNING) {
                        tracing::warn!("cannot join the cluster yet: {}", status.message());
                    }
                }
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }

    /// Runs a reader whenever our session is given that role, until we learn of a newer epoch.
    pub async fn keep_reader(self: Arc<Self>) -> anyhow::Result<Infallible> {
        let (mut topologies, mut sessions) = (self.link.topologies(), self.session.subscribe());
        let mut running: Option<(Epoch, AbortOnDropHandle<()>)> = None;
        loop {
            let role = topologies.borrow_and_update().reader.clone().unwrap_or_default();
            let session =
                sessions.borrow_and_update().clone().filter(|(id, _)| id.0 == role.session);
            let epoch = Epoch(role.epoch);
            if running.take_if(|(running, _)| *running != epoch).is_some() {
                *self.reader.lock() = None;
            }
            if let Some((_, lease)) = session.filter(|_| running.is_none()) {
                let reader =
                    Arc::new(Reader::new(epoch, self.source.clone(), self.link.clone(), lease));
                *self.reader.lock() = Some(reader.clone());
                running =
                    Some((epoch, AbortOnDropHandle::new(tokio::spawn(reader.run(self.clone())))));
            }
            tokio::select! {
                changed = topologies.changed() => changed?,
                changed = sessions.changed() => changed?,
                Some(failed) = async { Some((&mut running.as_mut()?.1).await) } => anyhow::bail!("the reader failed: {failed:?}"),
            }
        }
    }
}
