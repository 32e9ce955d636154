//! Runs the [`Leader`] on the real clock while this member leads, and logs what it decides.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use watchd_proto::faults::wall_clock;
use watchd_proto::{micros_of, pb};

use crate::Policy;
use crate::leader::Leader;
use crate::metrics::Metrics;
use crate::raft::{Consensus, NotLeader};
use crate::state::{Command, State};

const TICK: Duration = Duration::from_millis(100);
/// How often leadership is confirmed, and plans are made again when nothing has changed.
const REVIEW_INTERVAL: Duration = Duration::from_millis(500);

pub struct Driver {
    pub consensus: Consensus,
    pub policy: Policy,
    leader: Mutex<Leader>,
    /// True while a quorum has lately confirmed this member.
    pub confirmed: watch::Sender<bool>,
    /// The term that the last renewal confirmed, and when that began.
    renewed: Mutex<Option<(u64, Instant)>>,
    reported: Notify,
    pub metrics: Metrics,
}

impl Driver {
    pub fn new(consensus: Consensus, policy: Policy) -> Self {
        let leader = Mutex::new(Leader::new(0, policy.clone()));
        Self {
            consensus,
            policy,
            leader,
            confirmed: watch::Sender::new(false),
            renewed: Mutex::default(),
            reported: Notify::new(),
            metrics: Metrics::new(),
        }
    }

    pub fn state(&self) -> Arc<State> {
        self.consensus.state().borrow().clone()
    }

    /// Calls `act` on the leader of `term`, which a quorum must have confirmed.
    pub fn as_leader<T>(
        &self,
        term: u64,
        act: impl FnOnce(&mut Leader, &State, Instant) -> T,
    ) -> Result<T, NotLeader> {
        let mut leader = self.leader.lock();
        if leader.term > term {
            return Err(NotLeader { leader: None });
        }
        if leader.term < term {
            tracing::info!(term, "leading the coordinators");
            *leader = Leader::new(term, self.policy.clone());
        }
        let result = act(&mut leader, &self.state(), Instant::now());
        if std::mem::take(&mut leader.needs_replan) {
            self.reported.notify_one();
        }
        Ok(result)
    }

    pub async fn renew(&self, request: pb::RenewRequest) -> Result<bool, NotLeader> {
        let began = Instant::now();
        let term = self.consensus.confirm().await?;
        *self.renewed.lock() = Some((term, began));
        self.as_leader(term, |leader, state, now| leader.renew(state, request, now))
    }

    pub async fn run(&self) -> Infallible {
        let mut leading = self.consensus.leading();
        while leading.wait_for(Option::is_some).await.is_ok() {
            let Err(_) = self.lead().await;
            self.confirmed.send_replace(false);
            self.metrics.forget_handoffs();
            tokio::time::sleep(TICK).await;
        }
        // Raft has stopped, and `Consensus::failed` says why.
        std::future::pending().await
    }

    async fn lead(&self) -> Result<Infallible, NotLeader> {
        let mut changes = self.consensus.state();
        loop {
            let renewed = self.renewed.lock().take();
            let (term, confirmed_at) =
                match renewed.filter(|(_, at)| at.elapsed() < REVIEW_INTERVAL / 2) {
                    Some(lately) => lately,
                    None => (self.consensus.confirm().await?, Instant::now()),
                };
            if self.state().topology.cluster == 0 {
                let unix_micros = micros_of(wall_clock()) as u64;
                self.consensus.propose(Command::Found { unix_micros }).await?;
            }
            self.confirmed.send_if_modified(|confirmed| !std::mem::replace(confirmed, true));
            let review_at = confirmed_at + REVIEW_INTERVAL;
            let mut replan = true;
            while Instant::now() < review_at {
                changes.mark_unchanged();
                let commands = self.as_leader(term, |leader, state, now| {
                    self.metrics.time_handoffs(state, now);
                    let mut commands = leader.on_timer(state, now);
                    if replan && commands.is_empty() {
                        commands = leader.plan(state, now);
                    }
                    commands.extend(leader.caches.sinks.checkpoint(state, now, wall_clock()));
                    commands
                })?;
                for command in commands {
                    if let Command::Expire { session, .. } = command {
                        tracing::warn!(%session, "a lease has expired");
                        self.metrics.count_expiry(&self.state(), session);
                    }
                    self.consensus.propose(command).await?;
                }
                replan = tokio::select! {
                    _ = changes.changed() => true,
                    () = self.reported.notified() => true,
                    () = tokio::time::sleep(TICK) => false,
                };
            }
        }
    }
}
