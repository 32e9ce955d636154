//! The coordinators' Raft group. Nothing outside this module knows of openraft.

mod disk;
mod format;
mod founding;
mod local;
mod log_store;
mod network;
mod rollback;
mod roster;
mod state_machine;
#[cfg(test)]
mod tests;
mod types;
mod upkeep;

use std::future::pending;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use disk::Disk;
use founding::Seat;
use local::{Local, SILENCE};
use log_store::LogStore;
pub use network::Service;
use network::{Caller, Network};
use openraft::async_runtime::WatchReceiver;
use openraft::{Config, ServerState, SnapshotPolicy};
use state_machine::StateMachine;
use tokio::sync::{Mutex, watch};
use tokio::time::{sleep, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};
use types::{Proposal, Raft};
use watchd_net::Dialer;
use watchd_proto::pb::handoff_request::Step;
use watchd_proto::pb::raft_service_server::RaftServiceServer;
use watchd_proto::{crash_point, pb, planted};

use crate::state::{Command, Outcome, State};

const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(200);
/// openraft has one setting for both the interval and the deadline of heartbeats. It is given the
/// deadline, which must outlast a busy follower's fsync, and [`beat`] keeps the interval.
const HEARTBEAT_DEADLINE_MS: u64 = 400;
/// A follower waits for the maximum, which is its leader's lease, and then for a draw from these.
/// The one best placed to win skips the draw: see [`upkeep`].
const ELECTION_TIMEOUT_MIN_MS: u64 = 500;
const ELECTION_TIMEOUT_MAX_MS: u64 = 750;
const REQUEST_DEADLINE: Duration = Duration::from_secs(2);
const HANDOVER_DEADLINE: Duration = Duration::from_secs(1);
/// Also how many entries are kept behind a snapshot, for followers that lag a little.
const ENTRIES_PER_SNAPSHOT: u64 = 1000;

/// This member does not lead, or could not reach a quorum in time.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("this coordinator is not the leader")]
pub struct NotLeader {
    /// The address of the member that is thought to lead, if that is another one.
    pub leader: Option<String>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ChangeError {
    #[error(transparent)]
    NotLeader(#[from] NotLeader),
    /// The change asked for may be the one that is under way.
    #[error("a change of coordinators is under way")]
    Busy,
    #[error("{0}")]
    Refused(String),
}

/// One member of the group.
#[derive(Clone)]
pub struct Consensus {
    raft: Raft,
    local: Arc<Local>,
    leading: watch::Receiver<Option<u64>>,
    /// The last term in which this member moved the counter up to its clock.
    skipped_in: Arc<Mutex<Option<u64>>>,
    stopping: CancellationToken,
    _stop_with_last_clone: Arc<DropGuard>,
}

impl Consensus {
    /// Starts a member, without waiting for a leader.
    ///
    /// `peers` matter only while the directory is empty. None means a group of one.
    pub async fn start(
        data_dir: &Path,
        advertise: String,
        peers: Vec<String>,
        dialer: Dialer,
    ) -> anyhow::Result<Consensus> {
        let seat = Seat::new(advertise, peers)?;
        let disk = Disk::open(data_dir).await?;
        let started = Self::start_on(disk.clone(), seat, dialer).await;
        if started.is_err() {
            disk.close().await;
        }
        started.with_context(|| format!("cannot start a coordinator from {}", data_dir.display()))
    }

    async fn start_on(disk: Disk, seat: Seat, dialer: Dialer) -> anyhow::Result<Consensus> {
        let id = founding::member_id(&disk).await?;
        let machine = StateMachine::load(disk.clone()).await?;
        let state = machine.subscribe();
        let config = Arc::new(config().validate()?);
        let network = Network::new(dialer.clone());
        let raft = Raft::new(id, config, network, LogStore(disk.clone()), machine).await?;
        let local = Arc::new(Local::new(raft.clone(), disk, state, seat, dialer).await?);
        if let Err(error) = founding::check_address(&local.introduce().await?) {
            raft.shutdown().await?;
            return Err(error);
        }

        let stopping = CancellationToken::new();
        let (report, leading) = watch::channel(None);
        tokio::spawn(stopping.clone().run_until_cancelled_owned(upkeep::run(local.clone())));
        tokio::spawn(stopping.clone().run_until_cancelled_owned(beat(local.clone())));
        tokio::spawn(report_leadership(raft.clone(), report, stopping.clone()));
        let _stop_with_last_clone = Arc::new(stopping.clone().drop_guard());
        Ok(Self {
            raft,
            local,
            leading,
            skipped_in: Arc::default(),
            stopping,
            _stop_with_last_clone,
        })
    }

    /// What the other members call. It must be served at the advertised address.
    pub fn service(&self) -> RaftServiceServer<Service> {
        Service::server(self.local.clone())
    }

    /// The applied state. It holds a command's effect before the proposer is answered.
    pub fn state(&self) -> watch::Receiver<Arc<State>> {
        self.local.state.clone()
    }

    /// The term, while this member believes that it leads. Only [`Self::confirm`] proves it.
    pub fn leading(&self) -> watch::Receiver<Option<u64>> {
        self.leading.clone()
    }

    /// Commits and applies a command. After an error it may yet take effect.
    pub async fn propose(&self, command: Command) -> Result<Outcome, NotLeader> {
        if !planted!(IgnoredDamage) {
            let skipped = timeout(REQUEST_DEADLINE, self.skip_to_clock()).await;
            skipped.map_err(|_| self.local.not_leader())??;
        }
        // A release is logged as one entry with the grant that follows from it.
        let grants = matches!(
            command,
            Command::Handoff(pb::HandoffRequest { step: Some(Step::Released(_)), .. })
        );
        let splits = matches!(command, Command::Split { .. });
        if grants {
            crash_point!(Before, Grant);
        }
        if splits {
            crash_point!(Before, Split);
        }
        let written = timeout(REQUEST_DEADLINE, self.raft.client_write(Proposal(command))).await;
        let Ok(Ok(applied)) = written else { return Err(self.local.not_leader()) };
        if grants {
            crash_point!(After, Grant);
        }
        if splits {
            crash_point!(After, Split);
        }
        Ok(applied.data.expect("every command has an outcome"))
    }

    /// Once in each term, before its first command.
    async fn skip_to_clock(&self) -> Result<(), NotLeader> {
        let mut skipped_in = self.skipped_in.lock().await;
        let term = self.raft.server_metrics().borrow_watched().vote.leader_id.term;
        if *skipped_in != Some(term) {
            let written = self.raft.client_write(Proposal(rollback::skip_to_clock())).await;
            let entry = written.map_err(|_| self.local.not_leader())?.log_id;
            *skipped_in = Some(entry.committed_leader_id().term);
        }
        Ok(())
    }

    /// Has a quorum confirm, after this call began, that this member leads, and returns the term.
    /// [`Self::state`] then holds all that was committed before the call.
    pub async fn confirm(&self) -> Result<u64, NotLeader> {
        self.local.confirm().await
    }

    /// Whether it is a voter or a learner, as far as it knows.
    pub fn is_member(&self) -> bool {
        let latest = self.raft.server_metrics().borrow_watched().membership_config.clone();
        latest.get_node(&self.local.id()).is_some() && !self.local.is_removed()
    }

    /// The committed members, by address. Only the leader knows whom it hears from.
    pub fn coordinators(&self) -> Vec<pb::Coordinator> {
        let metrics = self.raft.server_metrics().borrow_watched().clone();
        let (members, heard) =
            (metrics.committed_membership_config, self.local.heard_within(SILENCE));
        // Midway through a change, the old voters: the group cannot yet do without their majority.
        let voters = members.get_joint_config().first();
        let describe = |(id, member): (&_, &types::Member)| {
            let role = if metrics.current_leader == Some(*id) {
                pb::CoordinatorRole::Leader
            } else if voters.is_some_and(|voters| voters.contains(id)) {
                pb::CoordinatorRole::Voter
            } else {
                pb::CoordinatorRole::Learner
            };
            let (address, heard) = (member.address.clone(), heard.contains(id));
            pb::Coordinator { address, role: role.into(), heard }
        };
        let mut coordinators: Vec<_> = members.nodes().map(describe).collect();
        coordinators.sort_by(|a, b| (&a.address, a.role).cmp(&(&b.address, b.role)));
        coordinators
    }

    /// Commits the first step of adding a member, removing one, or both. Any leader takes the rest.
    pub async fn change(&self, add: Option<&str>, remove: Option<&str>) -> Result<(), ChangeError> {
        self.confirm().await?;
        let own = self.local.introduce().await.map_err(|_| self.local.not_leader())?;
        if own.latest != own.committed || roster::is_joint(own.roster()) {
            return Err(ChangeError::Busy);
        }
        let addresses = roster::addresses(own.roster()).into_iter().chain(add.map(str::to_owned));
        let answers = network::ask(&self.local.dialer, addresses, Caller::Member).await;
        match roster::begin(own.roster(), add, remove, &answers).map_err(ChangeError::Refused)? {
            Some(next) => {
                upkeep::write(&self.local, &own.latest, next).await.map_err(|_| ChangeError::Busy)
            }
            None => Ok(()),
        }
    }

    /// Resolves if Raft stops for any reason but [`Self::shutdown`].
    pub async fn failed(&self) -> anyhow::Error {
        let mut metrics = self.raft.metrics();
        while metrics.borrow_watched().running_state.is_ok() && metrics.changed().await.is_ok() {}
        if self.stopping.is_cancelled() {
            return pending().await;
        }
        if let Some(refusal) = self.local.rolled_back.get() {
            return anyhow::anyhow!("{refusal}");
        }
        // Any call to a stopped Raft returns the cause.
        let cause = self.raft.is_initialized().await.err();
        anyhow::Error::new(cause.unwrap_or(openraft::errors::Fatal::Stopped))
            .context("Raft stopped")
    }

    /// Stops this member and releases its data directory. A leader first hands over if it can.
    pub async fn shutdown(&self) {
        // If the handover fails, the others hold an election.
        let _ = timeout(HANDOVER_DEADLINE, self.hand_over()).await;
        self.stop().await;
    }

    async fn hand_over(&self) -> Option<()> {
        let own = *self.raft.node_id();
        let metrics = self.raft.metrics().borrow_watched().clone();
        let (matched, acknowledged) = (metrics.replication?, metrics.heartbeat?);
        // Of a change that is under way, those who will still vote after it.
        let voters = metrics.membership_config.get_joint_config().last()?;
        let heard = self.local.heard_within(SILENCE);
        let others = matched
            .iter()
            .filter(|(id, _)| **id != own && voters.contains(id) && heard.contains(id));
        let (heir, _) = others.max_by_key(|(id, log_id)| (**log_id, acknowledged.get(id)))?;
        self.raft.trigger().transfer_leader(*heir).await.ok()?;
        self.leading().wait_for(Option::is_none).await.ok().map(drop)
    }

    async fn stop(&self) {
        self.stopping.cancel();
        if let Err(error) = self.raft.shutdown().await {
            tracing::warn!(%error, "Raft did not stop cleanly");
        }
        self.local.disk.close().await;
    }
}

fn config() -> Config {
    Config {
        cluster_name: "watchd".to_owned(),
        heartbeat_interval: HEARTBEAT_DEADLINE_MS,
        election_timeout_min: ELECTION_TIMEOUT_MIN_MS,
        election_timeout_max: ELECTION_TIMEOUT_MAX_MS,
        enable_heartbeat: false,
        enable_pre_vote: Some(true),
        // A term stands for one unbroken run of the leader's lease timers, which a restart ends.
        enable_leader_restore: Some(false),
        install_snapshot_timeout: network::SNAPSHOT_DEADLINE.as_millis() as u64,
        snapshot_policy: SnapshotPolicy::LogsSinceLast(ENTRIES_PER_SNAPSHOT),
        max_in_snapshot_log_to_keep: ENTRIES_PER_SNAPSHOT,
        backoff: "50ms 100ms ...500ms".to_owned(),
        ..Config::default()
    }
}

/// Fills the gaps between the heartbeats that renewals cause.
async fn beat(local: Arc<Local>) {
    let mut leadership = local.raft.server_metrics();
    loop {
        let quiet_for = local.beat_at.lock().elapsed();
        let leads = leadership.borrow_watched().state.is_leader();
        if !leads {
            if leadership.changed().await.is_err() {
                return;
            }
        } else if quiet_for < HEARTBEAT_INTERVAL {
            sleep(HEARTBEAT_INTERVAL - quiet_for).await;
        } else {
            *local.beat_at.lock() = Instant::now();
            if local.raft.trigger().heartbeat().await.is_err() {
                return;
            }
        }
    }
}

async fn report_leadership(
    raft: Raft,
    report: watch::Sender<Option<u64>>,
    stop: CancellationToken,
) {
    let mut metrics = raft.metrics();
    loop {
        let term = {
            let now = metrics.borrow_watched();
            let leads = now.state == ServerState::Leader && now.running_state.is_ok();
            (leads && now.vote.committed).then_some(now.vote.leader_id.term)
        };
        report.send_if_modified(|reported| std::mem::replace(reported, term) != term);
        if !matches!(stop.run_until_cancelled(metrics.changed()).await, Some(Ok(()))) {
            break;
        }
    }
    report.send_replace(None);
}
