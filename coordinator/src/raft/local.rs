//! This member's status, and the times of the calls that it is derived from.

use std::collections::BTreeSet;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use openraft::Instant as _;
use openraft::async_runtime::WatchReceiver;
use openraft::errors::Fatal;
use parking_lot::Mutex;

use super::membership;
use super::state_machine::Raft;
use super::status::{MemberStatus, PeerConfig};
use super::types::{GroupId, MemberId, StoredMembership, Types};

/// A member that has not answered its leader for this long is not heard from.
pub(super) const SILENT_AFTER: Duration = Duration::from_secs(1);
/// A missed heartbeat or two, after which a member asks who is at the silent address.
pub(super) const SUSPECT_AFTER: Duration = Duration::from_millis(450);
/// A running group calls the address of a silent member more often than this.
const UNCLAIMED_AFTER: Duration = Duration::from_secs(1);

pub(super) struct LocalMember {
    raft: Raft,
    pub config: PeerConfig,
    /// Settled by the first entry in the log.
    group: OnceLock<GroupId>,
    /// Locked by whatever may write that entry, so that two groups cannot both take this member.
    pub first_entry: tokio::sync::Mutex<()>,
    /// When a member of any group last called this address, or else when we began to listen.
    pub called_at: Mutex<Instant>,
    /// When a leader last sent entries, a heartbeat or a snapshot.
    pub led_at: Mutex<Option<Instant>>,
}

impl LocalMember {
    pub fn new(raft: Raft, config: PeerConfig) -> Self {
        Self {
            raft,
            config,
            group: OnceLock::new(),
            first_entry: tokio::sync::Mutex::default(),
            called_at: Mutex::new(Instant::now()),
            led_at: Mutex::default(),
        }
    }

    pub fn id(&self) -> MemberId {
        *self.raft.node_id()
    }

    pub async fn status(&self) -> Result<MemberStatus, Fatal<Types>> {
        let read = self.raft.with_raft_state(|state| {
            let known = &state.membership_state;
            (StoredMembership::clone(known.effective()), StoredMembership::clone(known.committed()))
        });
        let (latest, committed) = read.await?;
        let log_len =
            self.raft.metrics().borrow_watched().last_log_index.map_or(0, |last| last + 1);
        let heard = self.heard_within(SILENT_AFTER);
        let leads = self.raft.is_leader() && membership::is_quorum(latest.membership(), &heard);
        let unclaimed = self.called_at.lock().elapsed() > UNCLAIMED_AFTER;
        Ok(MemberStatus {
            id: self.id(),
            config: self.config.clone(),
            log_len,
            latest,
            committed,
            leads,
            unclaimed,
        })
    }

    pub async fn group(&self) -> Result<Option<GroupId>, Fatal<Types>> {
        match self.group.get() {
            Some(group) => Ok(Some(*group)),
            None => Ok(self.status().await?.group().map(|id| *self.group.get_or_init(|| id))),
        }
    }

    /// This member and, if it leads, those that have lately answered it.
    pub fn heard_within(&self, limit: Duration) -> BTreeSet<MemberId> {
        let answered = self.raft.metrics().borrow_watched().heartbeat.clone().unwrap_or_default();
        let lately =
            answered.into_iter().filter(|(_, at)| at.is_some_and(|at| at.elapsed() < limit));
        lately.map(|(id, _)| id).chain([self.id()]).collect()
    }

    pub fn hears_a_leader(&self) -> bool {
        !self.time_to_suspicion().is_zero()
    }

    /// How long until this member suspects its leader, if the leader sends nothing more.
    pub fn time_to_suspicion(&self) -> Duration {
        self.led_at.lock().map_or(Duration::ZERO, |at| SUSPECT_AFTER.saturating_sub(at.elapsed()))
    }
}
