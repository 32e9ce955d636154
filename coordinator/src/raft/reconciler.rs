//! What a member does about its group besides Raft: it founds or awaits one, finishes changes of
//! members while it leads, and asks who is at an address that has gone silent.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use openraft::async_runtime::WatchReceiver;
use openraft::raft::Precondition;
use openraft::{ChangeMembers, EntryPayload};
use tokio::time::{Instant, sleep, timeout};
use watchd_net::Dialer;

use super::config::REQUEST_DEADLINE;
use super::error::{ChangeError, NotLeader};
use super::founding::{self, Notice, Step};
use super::local::{LocalMember, SUSPECT_AFTER};
use super::membership;
use super::messages::Caller;
use super::network::fetch_statuses;
use super::removal::Removal;
use super::state_machine::Raft;
use super::status::{MemberStatus, Statuses};
use super::types::{Member, MemberId, Membership, StoredMembership};

const INTERVAL: Duration = Duration::from_millis(100);
const REMINDER_INTERVAL: Duration = Duration::from_secs(30);
/// A learner that is further behind would delay commits as a voter.
const LAG_ENTRIES_MAX: u64 = 100;

pub(super) struct Reconciler {
    pub raft: Raft,
    pub local: Arc<LocalMember>,
    pub removal: Arc<Removal>,
    pub dialer: Dialer,
}

impl Reconciler {
    /// Runs until Raft or its disk stops, which [`Consensus::failed`](super::Consensus::failed) reports.
    pub async fn run(self: Arc<Self>) {
        let mut reported = None::<(Notice, Instant)>;
        let mut announced = None;
        while let Ok(own) = self.local.status().await {
            let committed = own.committed.membership();
            // A newcomer replays memberships from before its time.
            let is_current =
                !membership::is_joint(committed) && committed.get_node(&own.id).is_some();
            if is_current && announced != *own.committed.log_id() {
                announced = *own.committed.log_id();
                log_membership(&own, committed);
            }
            let is_news = |notice: &Notice| {
                reported
                    .as_ref()
                    .is_none_or(|(last, at)| last != notice || at.elapsed() > REMINDER_INTERVAL)
            };
            match self.step(&own).await {
                Ok(Some(notice)) if is_news(&notice) => {
                    match &notice {
                        Notice::Waiting(text) => tracing::info!("{text}"),
                        Notice::NeedsOperator(text) => tracing::error!("{text}"),
                    }
                    reported = Some((notice, Instant::now()));
                }
                Ok(_) => {}
                Err(error) => tracing::debug!("the coordinators did not change: {error:#}"),
            }
            let pause =
                if self.is_stable(&own) { SUSPECT_AFTER } else { self.local.time_to_suspicion() };
            sleep(pause.max(INTERVAL)).await;
        }
    }

    /// See [`Consensus::change`](super::Consensus::change).
    pub async fn begin_change(
        &self,
        add: Option<&str>,
        remove: Option<&str>,
    ) -> Result<(), ChangeError> {
        let own = self.local.status().await.map_err(|_| NotLeader::at(&self.raft))?;
        if own.latest != own.committed || membership::is_joint(own.membership()) {
            return Err(ChangeError::Busy);
        }
        let addresses =
            membership::addresses(own.membership()).into_iter().chain(add.map(str::to_owned));
        let statuses = fetch_statuses(&self.dialer, addresses, Caller::Member).await;
        match membership::begin(own.membership(), add, remove, &statuses)
            .map_err(ChangeError::Refused)?
        {
            Some(next) => self.write(&own.latest, next).await.map_err(|_| ChangeError::Busy),
            None => Ok(()),
        }
    }

    /// It leads only voters, and hears them all.
    fn is_stable(&self, own: &MemberStatus) -> bool {
        let membership = own.membership();
        let heard = self.local.heard_within(SUSPECT_AFTER);
        let is_settled = own.leads
            && !membership::is_joint(membership)
            && membership.non_write_voter_ids().next().is_none();
        is_settled && membership.nodes().all(|(id, _)| heard.contains(id))
    }

    pub async fn step(&self, own: &MemberStatus) -> anyhow::Result<Option<Notice>> {
        if self.local.hears_a_leader() {
            self.removal.set(false).await?;
            Ok(None)
        } else if own.group().is_none() {
            self.found(own).await
        } else if self.raft.is_leader() {
            self.lead(own).await
        } else {
            self.seek_leader(own).await
        }
    }

    async fn found(&self, own: &MemberStatus) -> anyhow::Result<Option<Notice>> {
        let others = own.config.peers.iter().filter(|peer| **peer != own.config.address);
        let statuses = fetch_statuses(&self.dialer, others.cloned(), Caller::Empty).await;
        match founding::decide(own, statuses, rand::random()) {
            Step::Wait(notice) => Ok(Some(notice)),
            Step::Found(members) => {
                let _first_entry = self.local.first_entry.lock().await;
                if self.local.status().await?.unclaimed {
                    self.raft.initialize(members).await?;
                    tracing::info!("founded the coordinator group");
                }
                Ok(None)
            }
        }
    }

    async fn lead(&self, own: &MemberStatus) -> anyhow::Result<Option<Notice>> {
        let membership = own.membership();
        let heard = self.local.heard_within(SUSPECT_AFTER);
        if let Some(member) =
            membership.get_node(&own.id).filter(|m| m.address != own.config.address)
        {
            // Only a group of one is allowed to start at another address.
            let moved = Member { address: own.config.address.clone(), ..member.clone() };
            let change = ChangeMembers::SetNodes(BTreeMap::from([(own.id, moved)]));
            timeout(REQUEST_DEADLINE, self.raft.change_membership(change, false)).await??;
            return Ok(None);
        }
        if own.leads
            && let Some(next) =
                membership::advance(membership, &heard, &self.caught_up(&own.latest))
        {
            return self.write(&own.latest, next).await.map(|()| None);
        }

        let silent = membership.nodes().filter(|(id, _)| !heard.contains(id));
        let statuses = fetch_statuses(
            &self.dialer,
            silent.map(|(_, member)| member.address.clone()),
            Caller::Member,
        )
        .await;
        if let Some(advice) = membership::majority_lost(membership, &statuses) {
            return Ok(Some(Notice::NeedsOperator(advice)));
        }
        for (address, peer) in &statuses {
            if let Some(next) =
                peer.as_ref().ok().and_then(|p| membership::readmit(membership, address, p))
            {
                self.write(&own.latest, next).await?;
                tracing::warn!(
                    "{address} has lost its data directory, and rejoins as a new member"
                );
                return Ok(None);
            }
        }
        Ok(foreign_directory(own, &statuses))
    }

    fn caught_up(&self, latest: &StoredMembership) -> BTreeSet<MemberId> {
        let metrics = self.raft.metrics().borrow_watched().clone();
        let recent = metrics.last_log_index.unwrap_or(0).saturating_sub(LAG_ENTRIES_MAX);
        let needed = latest.log_id().map_or(0, |id| id.index).max(recent);
        let matched = metrics.replication.into_iter().flatten();
        matched
            .filter(|(_, at)| at.is_some_and(|at| at.index >= needed))
            .map(|(id, _)| id)
            .collect()
    }

    /// With no leader to hear from, stands for election, or finds out that waiting cannot help.
    async fn seek_leader(&self, own: &MemberStatus) -> anyhow::Result<Option<Notice>> {
        if !self.removal.is_removed() {
            let others = membership::addresses(own.membership()).into_iter();
            let statuses = fetch_statuses(
                &self.dialer,
                others.filter(|other| *other != own.config.address),
                Caller::Member,
            )
            .await;
            if !statuses.values().flatten().any(|peer| shows_removal(peer, own)) {
                // Once it has voted again, an election is under way, and another would disrupt it.
                let awaits_leader = self.raft.metrics().borrow_watched().vote.committed;
                if awaits_leader && has_longest_log(own, &statuses) {
                    // A pre-vote, which comes to nothing until the old leader's lease has run out.
                    self.raft.trigger().elect(true).await?;
                }
                let advice = membership::majority_lost(own.membership(), &statuses);
                return Ok(advice.map(Notice::NeedsOperator));
            }
            self.removal.set(true).await?;
        }
        Ok(Some(Notice::NeedsOperator(
        "this coordinator has been removed from its group: stop it. To bring it back, start it on \
         an empty directory and run `watchd membership add`"
            .into(),
    )))
    }

    /// Commits `next`, unless the members have changed since `from`.
    async fn write(&self, from: &StoredMembership, next: Membership) -> anyhow::Result<()> {
        let unchanged =
            Precondition::LastMembershipLogId { last_membership_log_id: *from.log_id() };
        let append = self.raft.append_membership(next, EntryPayload::Blank, [unchanged]);
        timeout(REQUEST_DEADLINE, append).await??;
        Ok(())
    }
}

fn log_membership(own: &MemberStatus, membership: &Membership) {
    tracing::info!("the coordinators are {}", membership::describe(membership));
    let mut others = membership::addresses(membership);
    let config = &own.config;
    let may_found = others.remove(&config.address) && config.peers.contains(&config.address);
    if may_found && !others.is_empty() && others.is_disjoint(&config.peers) {
        tracing::warn!(
            "--peers names no other member of the group. Mend that before the next start: on an \
             empty directory, with the others out of reach, this one could found a second cluster"
        );
    }
}

fn foreign_directory(own: &MemberStatus, statuses: &Statuses) -> Option<Notice> {
    statuses.iter().find_map(|(address, peer)| {
        let peer = peer.as_ref().ok()?;
        let whose = match peer.group()? {
            group if Some(group) != own.group() => "another cluster",
            _ if own.membership().get_node(&peer.id).is_none() => "a member that was removed",
            _ => return None,
        };
        Some(Notice::NeedsOperator(format!(
            "the coordinator at {address} is refused, as its data directory is that of {whose}: \
             start it on an empty directory, or replace it"
        )))
    })
}

/// Whether `own` has the longest log in a quorum with no leader. Those who answer one another agree
/// on it, so it can stand before Raft's random timeouts, with nobody to split the vote.
fn has_longest_log(own: &MemberStatus, statuses: &Statuses) -> bool {
    let votes = |peer: &&MemberStatus| own.membership().voter_ids().any(|id| id == peer.id);
    let voters: Vec<_> = statuses.values().flatten().chain([own]).filter(votes).collect();
    let best = voters.iter().max_by_key(|peer| (peer.log_len, peer.id));
    best.is_some_and(|best| best.id == own.id)
        && !voters.iter().any(|peer| peer.leads)
        && membership::is_quorum(own.membership(), &voters.iter().map(|peer| peer.id).collect())
}

fn shows_removal(peer: &MemberStatus, own: &MemberStatus) -> bool {
    // A learner that is catching up is also missing from memberships: those from before it came.
    let is_since_joining = peer.leads || own.membership().get_node(&own.id).is_some();
    peer.group() == own.group()
        && is_since_joining
        && peer.committed.log_id() >= own.latest.log_id()
        && peer.committed.get_node(&own.id).is_none()
}
