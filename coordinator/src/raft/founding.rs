//! How a group comes to exist, once.
//!
//! A member draws a random id for its data directory, and every Raft message names the id that it
//! is for. So a member that loses its disk, and with it its votes, is unknown to its group, until
//! the leader takes it in under the new id.
//!
//! Only the peer with the lowest address founds, and only when every peer says that it has no
//! entry. Founding is one local write, of the first entry with all the ids; Raft does the rest, and
//! the others need only answer. If the founder crashes before that write it asks again, and after
//! it, it resumes its election. If it loses its disk it cannot found a rival group: the first can
//! have committed something only if some peer stored it, and that peer says so.
//!
//! A group may have outgrown the list of peers. So each of them also listens for a while first, and
//! none founds while a member of some group is calling one of their addresses.

use std::collections::BTreeMap;
use std::io;

use anyhow::ensure;

use super::disk::{Disk, Record};
use super::membership;
use super::status::{MemberStatus, PeerConfig, Statuses};
use super::types::{GroupId, Member, MemberId};

/// Refuses the data directory of a member with another address.
pub(super) fn check_address(own: &MemberStatus) -> anyhow::Result<()> {
    // A group of one never dials itself, so it may move.
    if let Some(member) =
        own.membership().get_node(&own.id).filter(|_| own.membership().nodes().count() > 1)
    {
        ensure!(
            member.address == own.config.address,
            "this is the data directory of {}: to move a coordinator, start an empty one and run \
             `watchd membership replace`",
            member.address
        );
    }
    Ok(())
}

/// The data directory's id, which is durable before anyone hears of it.
pub(super) async fn member_id(disk: &Disk) -> io::Result<MemberId> {
    let id = disk.get(Record::MemberId).await?.unwrap_or_else(rand::random);
    disk.put(Record::MemberId, id).await?;
    disk.sync().await?;
    Ok(id)
}

/// A lasting condition. It is logged when it begins, and now and then after that.
#[derive(Debug, PartialEq)]
pub(super) enum Notice {
    Waiting(String),
    NeedsOperator(String),
}

#[derive(Debug, PartialEq)]
pub(super) enum Step {
    Found(BTreeMap<MemberId, Member>),
    Wait(Notice),
}

/// What an empty member does, given its peers' answers. `group` names the one that it may found.
pub(super) fn decide(own: &MemberStatus, mut statuses: Statuses, group: GroupId) -> Step {
    let PeerConfig { address, peers } = &own.config;
    statuses.insert(address.clone(), Ok(own.clone()));
    let members = statuses.values().flatten().filter(|peer| peer.group().is_some());
    if let Some(member) = members.max_by_key(|peer| peer.latest.log_id()) {
        return Step::Wait(await_admission(address, member, &statuses));
    }
    let waiting = |what: String| Step::Wait(Notice::Waiting(format!("waiting {what}")));
    if !peers.contains(address) {
        return waiting(format!("to be added to a group, as --peers does not name {address}"));
    }

    let unclaimed = statuses.values().flatten().all(|peer| peer.unclaimed);
    let mut members = BTreeMap::new();
    let mut awaited = Vec::new();
    for (address, answer) in statuses {
        let reason = match answer {
            Err(why) => format!("does not answer ({why})"),
            Ok(peer) if peer.config.peers != *peers => {
                format!("was given other peers, {:?}", peer.config.peers)
            }
            Ok(peer) if peer.config.address != address => {
                format!("calls itself {}", peer.config.address)
            }
            Ok(peer) if members.contains_key(&peer.id) => {
                "has a copy of another member's data directory".to_owned()
            }
            Ok(peer) => {
                members.insert(peer.id, Member { address, group, replaces: None });
                continue;
            }
        };
        awaited.push(format!("{address}, which {reason}"));
    }
    match peers.first() {
        _ if !awaited.is_empty() => {
            waiting(format!("to found a group, for {}", awaited.join("; ")))
        }
        _ if !unclaimed => waiting(
            "to found a group, in case these coordinators already belong to one that is running"
                .into(),
        ),
        Some(founder) if founder != address => waiting(format!("for {founder} to found the group")),
        _ => Step::Found(members),
    }
}

fn await_admission(address: &str, member: &MemberStatus, statuses: &Statuses) -> Notice {
    let membership = member.membership();
    let peer = &member.config.address;
    if let Some(advice) = membership::majority_lost(membership, statuses) {
        Notice::NeedsOperator(advice)
    } else if membership::addresses(membership).contains(address) {
        Notice::Waiting(format!("waiting for the leader of {peer}'s group to take this member in"))
    } else {
        Notice::Waiting(format!(
            "not a member of {peer}'s group: to join it, run `watchd membership add {address}`"
        ))
    }
}
