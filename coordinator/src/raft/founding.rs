//! How a group comes to exist, once.
//!
//! A member draws a random id for its data directory, and every Raft message names the id that it
//! is for. So a member that loses its disk, and with it its votes, is a stranger to its group, until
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

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use anyhow::ensure;
use serde::{Deserialize, Serialize};
use watchd_proto::transport::endpoint;

use super::disk::{Disk, Record};
use super::local::Introduction;
use super::network::Answers;
use super::roster;
use super::types::{GroupId, Member, MemberId};
use super::upkeep::Notice;

/// A member's place in its group, as configured.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Seat {
    pub address: String,
    /// Whom it asks while it is empty. It takes part in founding only if it is among them.
    pub peers: BTreeSet<String>,
}

impl Seat {
    pub fn new(address: String, peers: Vec<String>) -> anyhow::Result<Self> {
        for peer in &peers {
            ensure!(endpoint(peer).is_some(), "the peer {peer:?} is not of the form HOST:PORT");
        }
        let listed = peers.len();
        let mut peers = BTreeSet::from_iter(peers);
        ensure!(peers.len() == listed, "an address is listed twice among the peers");
        if peers.is_empty() {
            peers.insert(address.clone());
        }
        Ok(Self { address, peers })
    }
}

/// Refuses the data directory of a member with another address.
pub(super) fn check_address(own: &Introduction) -> anyhow::Result<()> {
    // A group of one never dials itself, so it may move.
    if let Some(member) =
        own.roster().get_node(&own.id).filter(|_| own.roster().nodes().count() > 1)
    {
        ensure!(
            member.address == own.seat.address,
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

#[derive(Debug, PartialEq)]
pub(super) enum Step {
    Found(BTreeMap<MemberId, Member>),
    Wait(Notice),
}

/// What an empty member does, given its peers' answers. `group` names the one that it may found.
pub(super) fn decide(own: &Introduction, mut answers: Answers, group: GroupId) -> Step {
    let Seat { address, peers } = &own.seat;
    answers.insert(address.clone(), Ok(own.clone()));
    let members = answers.values().flatten().filter(|peer| peer.group().is_some());
    if let Some(member) = members.max_by_key(|peer| peer.latest.log_id()) {
        return Step::Wait(await_admission(address, member, &answers));
    }
    let waiting = |what: String| Step::Wait(Notice::Waiting(format!("waiting {what}")));
    if !peers.contains(address) {
        return waiting(format!("to be added to a group, as --peers does not name {address}"));
    }

    let unclaimed = answers.values().flatten().all(|peer| peer.unclaimed);
    let (mut members, mut awaited) = (BTreeMap::new(), Vec::new());
    for (address, answer) in answers {
        let reason = match answer {
            Err(why) => format!("does not answer ({why})"),
            Ok(peer) if peer.seat.peers != *peers => {
                format!("was given other peers, {:?}", peer.seat.peers)
            }
            Ok(peer) if peer.seat.address != address => {
                format!("calls itself {}", peer.seat.address)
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
        _ if !unclaimed => waiting("to hear whether a running group counts on these peers".into()),
        Some(founder) if founder != address => waiting(format!("for {founder} to found the group")),
        _ => Step::Found(members),
    }
}

fn await_admission(address: &str, member: &Introduction, answers: &Answers) -> Notice {
    let (roster, peer) = (member.roster(), &member.seat.address);
    if let Some(advice) = roster::majority_lost(roster, answers) {
        Notice::NeedsOperator(advice)
    } else if roster::addresses(roster).contains(address) {
        Notice::Waiting(format!("waiting for the leader of {peer}'s group to take this member in"))
    } else {
        Notice::Waiting(format!(
            "not a member of {peer}'s group: to join it, run `watchd membership add {address}`"
        ))
    }
}
