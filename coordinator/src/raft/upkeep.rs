//! What a member does about its group besides Raft: it founds or awaits one, finishes changes of
//! members while it leads, and asks who is at an address that has gone silent.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use openraft::async_runtime::WatchReceiver;
use openraft::raft::Precondition;
use openraft::{ChangeMembers, EntryPayload};
use tokio::time::{Instant, sleep, timeout};

use super::founding::{self, Step};
use super::local::{Introduction, Local, UNEASE};
use super::network::{Answers, Caller, ask};
use super::types::{Member, MemberId, Membership, Roster};
use super::{REQUEST_DEADLINE, roster};

const INTERVAL: Duration = Duration::from_millis(100);
const REMINDER_INTERVAL: Duration = Duration::from_secs(30);
/// A learner that is further behind would hold up commits as a voter.
const LAG_ENTRIES_MAX: u64 = 100;

/// A lasting condition. It is logged when it begins, and now and then after that.
#[derive(Debug, PartialEq)]
pub(super) enum Notice {
    Waiting(String),
    NeedsOperator(String),
}

/// Runs until Raft or its disk stops, which [`Consensus::failed`](super::Consensus::failed) reports.
pub(super) async fn run(local: Arc<Local>) {
    let (mut reported, mut announced) = (None::<(Notice, Instant)>, None);
    while let Ok(own) = local.introduce().await {
        let committed = own.committed.membership();
        // A newcomer replays rosters from before its time.
        let is_current = !roster::is_joint(committed) && committed.get_node(&own.id).is_some();
        if is_current && announced != *own.committed.log_id() {
            announced = *own.committed.log_id();
            announce(&own, committed);
        }
        let is_news = |notice: &Notice| {
            reported
                .as_ref()
                .is_none_or(|(last, at)| last != notice || at.elapsed() > REMINDER_INTERVAL)
        };
        match step(&local, &own).await {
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
        let pause = if is_at_rest(&local, &own) { UNEASE } else { local.time_to_unease() };
        sleep(pause.max(INTERVAL)).await;
    }
}

/// It leads only voters, and hears them all.
fn is_at_rest(local: &Local, own: &Introduction) -> bool {
    let (roster, heard) = (own.roster(), local.heard_within(UNEASE));
    let is_settled =
        own.leads && !roster::is_joint(roster) && roster.learner_ids().next().is_none();
    is_settled && roster.nodes().all(|(id, _)| heard.contains(id))
}

fn announce(own: &Introduction, roster: &Roster) {
    tracing::info!("the coordinators are {}", roster::describe(roster));
    let (mut others, seat) = (roster::addresses(roster), &own.seat);
    let may_found = others.remove(&seat.address) && seat.peers.contains(&seat.address);
    if may_found && !others.is_empty() && others.is_disjoint(&seat.peers) {
        tracing::warn!(
            "--peers names no other member of the group. Mend that before the next start: on an \
             empty directory, with the others out of reach, this one could found a second cluster"
        );
    }
}

pub(super) async fn step(local: &Local, own: &Introduction) -> anyhow::Result<Option<Notice>> {
    if local.hears_a_leader() {
        local.set_removed(false).await?;
        Ok(None)
    } else if own.group().is_none() {
        found(local, own).await
    } else if local.raft.is_leader() {
        lead(local, own).await
    } else {
        look_around(local, own).await
    }
}

async fn found(local: &Local, own: &Introduction) -> anyhow::Result<Option<Notice>> {
    let others = own.seat.peers.iter().filter(|peer| **peer != own.seat.address);
    let answers = ask(&local.dialer, others.cloned(), Caller::Empty).await;
    match founding::decide(own, answers, rand::random()) {
        Step::Wait(notice) => Ok(Some(notice)),
        Step::Found(members) => {
            let _first_entry = local.first_entry.lock().await;
            if local.introduce().await?.unclaimed {
                local.raft.initialize(members).await?;
                tracing::info!("founded the coordinator group");
            }
            Ok(None)
        }
    }
}

async fn lead(local: &Local, own: &Introduction) -> anyhow::Result<Option<Notice>> {
    let (roster, heard) = (own.roster(), local.heard_within(UNEASE));
    if let Some(member) = roster.get_node(&own.id).filter(|m| m.address != own.seat.address) {
        // Only a group of one is allowed to start at another address.
        let moved = Member { address: own.seat.address.clone(), ..member.clone() };
        let change = ChangeMembers::SetNodes(BTreeMap::from([(own.id, moved)]));
        timeout(REQUEST_DEADLINE, local.raft.change_membership(change, false)).await??;
        return Ok(None);
    }
    if own.leads
        && let Some(next) = roster::advance(roster, &heard, &caught_up(local, &own.latest))
    {
        return write(local, &own.latest, next).await.map(|()| None);
    }

    let silent = roster.nodes().filter(|(id, _)| !heard.contains(id));
    let answers =
        ask(&local.dialer, silent.map(|(_, member)| member.address.clone()), Caller::Member).await;
    if let Some(advice) = roster::majority_lost(roster, &answers) {
        return Ok(Some(Notice::NeedsOperator(advice)));
    }
    for (address, peer) in &answers {
        if let Some(next) = peer.as_ref().ok().and_then(|p| roster::readmit(roster, address, p)) {
            write(local, &own.latest, next).await?;
            tracing::warn!("{address} has lost its data directory, and rejoins as a new member");
            return Ok(None);
        }
    }
    Ok(intruder(own, &answers))
}

fn caught_up(local: &Local, latest: &Membership) -> BTreeSet<MemberId> {
    let metrics = local.raft.metrics().borrow_watched().clone();
    let recent = metrics.last_log_index.unwrap_or(0).saturating_sub(LAG_ENTRIES_MAX);
    let needed = latest.log_id().map_or(0, |id| id.index).max(recent);
    let matched = metrics.replication.into_iter().flatten();
    matched.filter(|(_, at)| at.is_some_and(|at| at.index >= needed)).map(|(id, _)| id).collect()
}

fn intruder(own: &Introduction, answers: &Answers) -> Option<Notice> {
    answers.iter().find_map(|(address, peer)| {
        let peer = peer.as_ref().ok()?;
        let whose = match peer.group()? {
            group if Some(group) != own.group() => "another cluster",
            _ if own.roster().get_node(&peer.id).is_none() => "a member that was removed",
            _ => return None,
        };
        Some(Notice::NeedsOperator(format!(
            "the coordinator at {address} is refused, as its data directory is that of {whose}: \
             start it on an empty directory, or replace it"
        )))
    })
}

/// With no leader to hear from, stands for election, or finds out that waiting cannot help.
async fn look_around(local: &Local, own: &Introduction) -> anyhow::Result<Option<Notice>> {
    if !local.is_removed() {
        let others = roster::addresses(own.roster()).into_iter();
        let answers =
            ask(&local.dialer, others.filter(|other| *other != own.seat.address), Caller::Member)
                .await;
        if !answers.values().flatten().any(|peer| shows_removal(peer, own)) {
            // Once it has voted again, an election is under way, and another would spoil it.
            let awaits_leader = local.raft.metrics().borrow_watched().vote.committed;
            if awaits_leader && is_best_placed(own, &answers) {
                // A pre-vote, which comes to nothing until the old leader's lease has run out.
                local.raft.trigger().elect(true).await?;
            }
            let advice = roster::majority_lost(own.roster(), &answers);
            return Ok(advice.map(Notice::NeedsOperator));
        }
        local.set_removed(true).await?;
    }
    Ok(Some(Notice::NeedsOperator(
        "this coordinator has been removed from its group: stop it. To bring it back, start it on \
         an empty directory and run `watchd membership add`"
            .into(),
    )))
}

/// Whether `own` has the longest log in a quorum with no leader. Those who answer one another agree
/// on it, so it can stand before Raft's random timeouts, with nobody to split the vote.
fn is_best_placed(own: &Introduction, answers: &Answers) -> bool {
    let votes = |peer: &&Introduction| own.roster().voter_ids().any(|id| id == peer.id);
    let voters: Vec<_> = answers.values().flatten().chain([own]).filter(votes).collect();
    let best = voters.iter().max_by_key(|peer| (peer.log_len, peer.id));
    best.is_some_and(|best| best.id == own.id)
        && !voters.iter().any(|peer| peer.leads)
        && roster::is_quorum(own.roster(), &voters.iter().map(|peer| peer.id).collect())
}

fn shows_removal(peer: &Introduction, own: &Introduction) -> bool {
    // A learner that is catching up is also missing from rosters: those from before it came.
    let is_since_joining = peer.leads || own.roster().get_node(&own.id).is_some();
    peer.group() == own.group()
        && is_since_joining
        && peer.committed.log_id() >= own.latest.log_id()
        && peer.committed.get_node(&own.id).is_none()
}

/// Commits `next`, unless the members have changed since `from`.
pub(super) async fn write(local: &Local, from: &Membership, next: Roster) -> anyhow::Result<()> {
    let unchanged = Precondition::LastMembershipLogId { last_membership_log_id: *from.log_id() };
    let append = local.raft.append_membership(next, EntryPayload::Blank, [unchanged]);
    timeout(REQUEST_DEADLINE, append).await??;
    Ok(())
}
