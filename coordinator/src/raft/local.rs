//! This member as its tasks and its service share it, and what it says about itself.

use std::collections::BTreeSet;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use openraft::async_runtime::WatchReceiver;
use openraft::errors::Fatal;
use openraft::{Instant as _, LinearizerOption};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::timeout;
use watchd_net::Dialer;

use super::disk::{Disk, Record};
use super::founding::Seat;
use super::rollback::{self, Witness};
use super::types::{GroupId, MemberId, Membership, Raft, Roster, Types};
use super::{NotLeader, REQUEST_DEADLINE, roster};
use crate::state::State;

/// A member that has not answered its leader for this long is not heard from.
pub(super) const SILENCE: Duration = Duration::from_secs(1);
/// A missed heartbeat or two, after which a member asks who is at the silent address.
pub(super) const UNEASE: Duration = Duration::from_millis(450);
/// A running group calls the address of a silent member more often than this.
const LISTENING: Duration = Duration::from_secs(1);

pub(super) struct Local {
    pub raft: Raft,
    pub disk: Disk,
    pub state: watch::Receiver<Arc<State>>,
    pub seat: Seat,
    pub dialer: Dialer,
    /// Settled by the first entry in the log.
    group: OnceLock<GroupId>,
    /// Held by whatever may write that entry, so that two groups cannot both take this member.
    pub first_entry: tokio::sync::Mutex<()>,
    /// When a member of any group last called this address, or else when we began to listen.
    pub called_at: Mutex<Instant>,
    pub led_at: Mutex<Option<Instant>>,
    /// When this member last had heartbeats sent.
    pub beat_at: Mutex<Instant>,
    removed: AtomicBool,
    /// Why it has stopped, if its directory turned out to be from an older copy.
    pub rolled_back: OnceLock<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Introduction {
    pub id: MemberId,
    pub seat: Seat,
    pub log_len: u64,
    /// The last in its log, which may not be committed.
    pub latest: Membership,
    pub committed: Membership,
    /// It leads, and hears from a quorum.
    pub leads: bool,
    /// It has listened for long enough to say that no running group counts on its address.
    pub unclaimed: bool,
}

impl Introduction {
    pub fn roster(&self) -> &Roster {
        self.latest.membership()
    }

    /// `None` while it is empty, which is to have no entry.
    pub fn group(&self) -> Option<GroupId> {
        roster::group(self.roster())
    }
}

impl Local {
    pub async fn new(
        raft: Raft,
        disk: Disk,
        state: watch::Receiver<Arc<State>>,
        seat: Seat,
        dialer: Dialer,
    ) -> io::Result<Self> {
        let removed = disk.get(Record::Removed).await?.unwrap_or(false);
        raft.runtime_config().elect(!removed);
        Ok(Self {
            raft,
            disk,
            state,
            seat,
            dialer,
            group: OnceLock::new(),
            first_entry: tokio::sync::Mutex::default(),
            called_at: Mutex::new(Instant::now()),
            led_at: Mutex::default(),
            beat_at: Mutex::new(Instant::now()),
            removed: removed.into(),
            rolled_back: OnceLock::new(),
        })
    }

    pub fn id(&self) -> MemberId {
        *self.raft.node_id()
    }

    /// See [`Consensus::confirm`](super::Consensus::confirm).
    pub async fn confirm(&self) -> Result<u64, NotLeader> {
        *self.beat_at.lock() = Instant::now();
        // Accepting no earlier acknowledgement is what makes this ReadIndex, not a lease read.
        let read_index =
            LinearizerOption::new(Some(Duration::ZERO), true).with_wait_timeout(REQUEST_DEADLINE);
        match timeout(REQUEST_DEADLINE, self.raft.ensure_linearizable(read_index)).await {
            Ok(Ok(read)) => Ok(read.committed_leader_id().term),
            Ok(Err(_)) | Err(_) => Err(self.not_leader()),
        }
    }

    pub fn not_leader(&self) -> NotLeader {
        let metrics = self.raft.server_metrics();
        let metrics = metrics.borrow_watched();
        let leader = metrics.current_leader.filter(|leader| *leader != metrics.id);
        let node = leader.and_then(|id| metrics.membership_config.membership().get_node(&id));
        NotLeader { leader: node.map(|node| node.address.clone()) }
    }

    /// Takes no further part, now or after a restart.
    pub async fn stop_as_rolled_back(&self, witness: Witness) {
        self.rolled_back.get_or_init(|| rollback::mark(&self.disk.directory, witness));
        // An error means that Raft has stopped already.
        _ = self.raft.shutdown().await;
    }

    pub async fn introduce(&self) -> Result<Introduction, Fatal<Types>> {
        let read = self.raft.with_raft_state(|state| {
            let known = &state.membership_state;
            (Membership::clone(known.effective()), Membership::clone(known.committed()))
        });
        let (latest, committed) = read.await?;
        let log_len =
            self.raft.metrics().borrow_watched().last_log_index.map_or(0, |last| last + 1);
        let heard = self.heard_within(SILENCE);
        let leads = self.raft.is_leader() && roster::is_quorum(latest.membership(), &heard);
        let unclaimed = self.called_at.lock().elapsed() > LISTENING;
        Ok(Introduction {
            id: self.id(),
            seat: self.seat.clone(),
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
            None => Ok(self.introduce().await?.group().map(|id| *self.group.get_or_init(|| id))),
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
        !self.time_to_unease().is_zero()
    }

    /// If its leader says nothing more.
    pub fn time_to_unease(&self) -> Duration {
        self.led_at.lock().map_or(Duration::ZERO, |at| UNEASE.saturating_sub(at.elapsed()))
    }

    pub fn is_removed(&self) -> bool {
        self.removed.load(Ordering::Relaxed)
    }

    /// A leader stops sending to a member before it logs the removal, so the log cannot say this.
    pub async fn set_removed(&self, removed: bool) -> io::Result<()> {
        if self.is_removed() != removed {
            self.disk.put(Record::Removed, removed).await?;
            self.raft.runtime_config().elect(!removed);
            self.removed.store(removed, Ordering::Relaxed);
        }
        Ok(())
    }
}
