//! One member of the group, as the rest of the coordinator uses it.

use std::future::pending;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use openraft::ServerState;
use openraft::async_runtime::WatchReceiver;
use tokio::sync::{Mutex, watch};
use tokio::time::timeout;
use tokio_util::sync::{CancellationToken, DropGuard};
use watchd_net::Dialer;
use watchd_proto::pb::handoff_request::Step;
use watchd_proto::pb::raft_service_server::RaftServiceServer;
use watchd_proto::{crash_point, pb, planted};

use super::config::{REQUEST_DEADLINE, raft_config};
use super::disk::Disk;
use super::error::{ChangeError, NotLeader};
use super::founding;
use super::heartbeats::Heartbeats;
use super::local::{LocalMember, SILENT_AFTER};
use super::log_store::LogStore;
use super::network::Network;
use super::reconciler::Reconciler;
use super::removal::Removal;
use super::rollback::{self, RollbackMarker};
use super::service::Service;
use super::state_machine::{Raft, StateMachine};
use super::status::PeerConfig;
use super::types::{Member, Proposal};
use crate::state::{Command, Outcome, State};

const TRANSFER_DEADLINE: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Consensus {
    pub(super) raft: Raft,
    pub(super) disk: Disk,
    pub(super) local: Arc<LocalMember>,
    pub(super) reconciler: Arc<Reconciler>,
    heartbeats: Heartbeats,
    removal: Arc<Removal>,
    rollback: Arc<RollbackMarker>,
    state: watch::Receiver<Arc<State>>,
    leading: watch::Receiver<Option<u64>>,
    /// The last term in which this member moved the counter up to its clock.
    skipped_in: Arc<Mutex<Option<u64>>>,
    pub(super) stopping: CancellationToken,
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
        let config = PeerConfig::new(advertise, peers)?;
        let disk = Disk::open(data_dir).await?;
        let started = Self::start_on(disk.clone(), config, dialer).await;
        if started.is_err() {
            disk.close().await;
        }
        started.with_context(|| format!("cannot start a coordinator from {}", data_dir.display()))
    }

    async fn start_on(disk: Disk, config: PeerConfig, dialer: Dialer) -> anyhow::Result<Consensus> {
        let id = founding::member_id(&disk).await?;
        let machine = StateMachine::load(disk.clone()).await?;
        let state = machine.subscribe();
        let settings = Arc::new(raft_config().validate()?);
        let network = Network::new(dialer.clone());
        let raft = Raft::new(id, settings, network, LogStore(disk.clone()), machine).await?;
        let removal = Arc::new(Removal::load(raft.clone(), disk.clone()).await?);
        let local = Arc::new(LocalMember::new(raft.clone(), config));
        if let Err(error) = founding::check_address(&local.status().await?) {
            raft.shutdown().await?;
            return Err(error);
        }

        let heartbeats = Heartbeats::new(raft.clone());
        let reconciler = Arc::new(Reconciler {
            raft: raft.clone(),
            local: local.clone(),
            removal: removal.clone(),
            dialer,
        });
        let stopping = CancellationToken::new();
        let (report, leading) = watch::channel(None);
        tokio::spawn(stopping.clone().run_until_cancelled_owned(reconciler.clone().run()));
        tokio::spawn(stopping.clone().run_until_cancelled_owned(heartbeats.clone().run()));
        tokio::spawn(report_leadership(raft.clone(), report, stopping.clone()));
        let _stop_with_last_clone = Arc::new(stopping.clone().drop_guard());
        Ok(Self {
            raft,
            rollback: Arc::new(RollbackMarker::new(disk.directory.clone())),
            disk,
            local,
            reconciler,
            heartbeats,
            removal,
            state,
            leading,
            skipped_in: Arc::default(),
            stopping,
            _stop_with_last_clone,
        })
    }

    /// What the other members call. It must be served at the advertised address.
    pub fn service(&self) -> RaftServiceServer<Service> {
        let service = Service {
            raft: self.raft.clone(),
            local: self.local.clone(),
            heartbeats: self.heartbeats.clone(),
            state: self.state(),
            rollback: self.rollback.clone(),
        };
        service.into_server()
    }

    /// The applied state. It has a command's effect before the proposer is answered.
    pub fn state(&self) -> watch::Receiver<Arc<State>> {
        self.state.clone()
    }

    /// The term, while this member believes that it leads. Only [`Self::confirm`] proves it.
    pub fn leading(&self) -> watch::Receiver<Option<u64>> {
        self.leading.clone()
    }

    /// Commits and applies a command. After an error it may yet take effect.
    pub async fn propose(&self, command: Command) -> Result<Outcome, NotLeader> {
        if !planted!(IgnoredDamage) {
            let skipped = timeout(REQUEST_DEADLINE, self.skip_to_clock()).await;
            skipped.map_err(|_| NotLeader::at(&self.raft))??;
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
        let Ok(Ok(applied)) = written else { return Err(NotLeader::at(&self.raft)) };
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
            let entry = written.map_err(|_| NotLeader::at(&self.raft))?.log_id;
            *skipped_in = Some(entry.committed_leader_id().term);
        }
        Ok(())
    }

    /// Has a quorum confirm, after this call began, that this member leads, and returns the term.
    /// [`Self::state`] then has all that was committed before the call.
    pub async fn confirm(&self) -> Result<u64, NotLeader> {
        self.heartbeats.confirm().await
    }

    /// Whether it is a voter or a learner, as far as it knows.
    pub fn is_member(&self) -> bool {
        let latest = self.raft.server_metrics().borrow_watched().membership_config.clone();
        latest.get_node(&self.local.id()).is_some() && !self.removal.is_removed()
    }

    /// The committed members, by address. Only the leader knows whom it hears from.
    pub fn coordinators(&self) -> Vec<pb::Coordinator> {
        let metrics = self.raft.server_metrics().borrow_watched().clone();
        let members = metrics.committed_membership_config;
        let heard = self.local.heard_within(SILENT_AFTER);
        // Midway through a change, the old voters: the group cannot yet do without their majority.
        let voters = members.get_joint_config().first();
        let describe = |(id, member): (&_, &Member)| {
            let role = if metrics.current_leader == Some(*id) {
                pb::CoordinatorRole::Leader
            } else if voters.is_some_and(|voters| voters.contains(id)) {
                pb::CoordinatorRole::Voter
            } else {
                pb::CoordinatorRole::Learner
            };
            let address = member.address.clone();
            let heard = heard.contains(id);
            pb::Coordinator { address, role: role.into(), heard }
        };
        let mut coordinators: Vec<_> = members.nodes().map(describe).collect();
        coordinators.sort_by(|a, b| (&a.address, a.role).cmp(&(&b.address, b.role)));
        coordinators
    }

    /// Commits the first step of adding a member, removing one, or both. Any leader takes the rest.
    pub async fn change(&self, add: Option<&str>, remove: Option<&str>) -> Result<(), ChangeError> {
        self.confirm().await?;
        self.reconciler.begin_change(add, remove).await
    }

    /// Resolves if Raft stops for any reason but [`Self::shutdown`].
    pub async fn failed(&self) -> anyhow::Error {
        let mut metrics = self.raft.metrics();
        while metrics.borrow_watched().running_state.is_ok() && metrics.changed().await.is_ok() {}
        if self.stopping.is_cancelled() {
            return pending().await;
        }
        if let Some(refusal) = self.rollback.refusal() {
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
        let _ = timeout(TRANSFER_DEADLINE, self.transfer_leadership()).await;
        self.stop().await;
    }

    async fn transfer_leadership(&self) -> Option<()> {
        let own = *self.raft.node_id();
        let metrics = self.raft.metrics().borrow_watched().clone();
        let matched = metrics.replication?;
        let acknowledged = metrics.heartbeat?;
        // Of a change that is under way, those who will still vote after it.
        let voters = metrics.membership_config.get_joint_config().last()?;
        let heard = self.local.heard_within(SILENT_AFTER);
        let others = matched
            .iter()
            .filter(|(id, _)| **id != own && voters.contains(id) && heard.contains(id));
        let (successor, _) = others.max_by_key(|(id, log_id)| (**log_id, acknowledged.get(id)))?;
        self.raft.trigger().transfer_leader(*successor).await.ok()?;
        self.leading().wait_for(Option::is_none).await.ok().map(drop)
    }

    pub(super) async fn stop(&self) {
        self.stopping.cancel();
        if let Err(error) = self.raft.shutdown().await {
            tracing::warn!(%error, "Raft did not stop cleanly");
        }
        self.disk.close().await;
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
