//! A node's sessions with the coordinators: joining, renewing, and leaving in good order.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;
use tonic::Code;
use watchd_net::clock;
use watchd_net::cluster::{Link, Session, operate};
use watchd_proto::pb;
use watchd_proto::pb::open_session_request::Role;
use watchd_proto::pb::operate_request::Operation;

use crate::lease::CurrentSession;
use crate::report::Reporter;
use crate::store::Store;
use crate::witness;

const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// How many failures to join pass between two warnings.
const RETRIES_PER_WARNING: u32 = 50;

const DRAIN_POLL: Duration = Duration::from_millis(20);
/// How long a drain waits for a leader at least, which is enough for an election.
const DRAIN_SILENCE_MIN: Duration = Duration::from_secs(3);

pub struct Membership {
    pub link: Arc<Link>,
    pub store: Arc<Store>,
    pub reporter: Arc<Reporter>,
    pub sessions: watch::Sender<CurrentSession>,
    /// See [`crate::follower::Follower::followed`].
    pub followed: watch::Receiver<u64>,
    pub address: String,
    pub role: pb::NodeRole,
    /// How long it waits for others to take over, when it is asked to stop.
    pub stop_timeout: Duration,
}

impl Membership {
    /// Keeps one session after another, and closes the last when `stop` is cancelled.
    pub async fn run(self, stop: CancellationToken) -> anyhow::Result<()> {
        let hurry = Notify::new();
        let ready = Mutex::new((0, Vec::new()));
        let note_ready = async {
            let mut changes = self.store.replica_changes();
            let mut followed = self.followed.clone();
            loop {
                // First, so that the ranges are at least as new.
                let revision = *followed.borrow_and_update();
                let ranges =
                    changes.borrow_and_update().ready_ranges.iter().map(|range| range.0).collect();
                // Its predecessor may be dropped on our word, so a replica must be on disk first.
                self.store.sync().await?;
                *ready.lock() = (revision, ranges);
                hurry.notify_one();
                tokio::select! {
                    changed = changes.changed() => changed?,
                    changed = followed.changed() => changed?,
                }
            }
        };
        let mut current: Option<Session> = None;
        let renew = async {
            loop {
                let session = current.insert(self.open_session().await?);
                self.sessions.send_replace(Some((session.id, session.lease.clone())));
                let report = || {
                    let (revision, ready) = ready.lock().clone();
                    pb::renew_request::Report::Node(pb::NodeReport {
                        ready,
                        revision: Some(revision),
                        ..self.reporter.report()
                    })
                };
                session.keep_alive(&self.link, &hurry, report).await;
                current = None;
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
            failed = renew => return failed,
            () = drained => {}
        }
        if let Some(session) = current
            && let Err(status) = session.close(&self.link).await
        {
            tracing::debug!(%status, "the session was not closed, and will expire");
        }
        Ok(())
    }

    /// Keeps serving until others can do all that this node does, or until waiting is pointless.
    async fn drain(&self) {
        let silence_max = DRAIN_SILENCE_MIN.max(self.stop_timeout / 10);
        let began = Instant::now();
        let mut heard_at = Instant::now();
        let mut told = None;
        while began.elapsed() < self.stop_timeout && heard_at.elapsed() < silence_max {
            let Some((session, lease)) = self.sessions.borrow().clone() else { return };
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

    async fn open_session(&self) -> anyhow::Result<Session> {
        let mut failures = 0u32;
        loop {
            let witnessed = witness::exchange(&self.link, &self.store).await?;
            let highest_seen =
                witnessed.max(self.store.revision()).max(self.link.topology().revision);
            match Session::open(
                &self.link,
                &self.address,
                Role::Node(self.role.clone()),
                highest_seen,
            )
            .await
            {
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
}
