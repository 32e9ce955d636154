//! The steps by which the members change. Nothing here does I/O.
//!
//! A newcomer is first logged as a learner, with the address that it is to replace. That entry has
//! the whole intent, so whoever leads can finish it:
//!
//! ```text
//! voters {A B C}  ->  the same, learner D  ->  both {A B C} and {A B D}  ->  voters {A B D}
//! ```
//!
//! A coordinator that lost its disk is such a newcomer, at the address of the member that it was.

use std::collections::{BTreeMap, BTreeSet};

use super::status::{MemberStatus, Statuses};
use super::types::{Member, MemberId, Membership, group_of};

const COORDINATORS_MAX: usize = 5;

type Ids = BTreeSet<MemberId>;

pub(super) fn addresses(membership: &Membership) -> BTreeSet<String> {
    membership.nodes().map(|(_, member)| member.address.clone()).collect()
}

pub(super) fn is_joint(membership: &Membership) -> bool {
    membership.get_joint_config().len() > 1
}

pub(super) fn is_quorum(membership: &Membership, ids: &Ids) -> bool {
    membership
        .get_joint_config()
        .iter()
        .all(|voters| voters.intersection(ids).count() * 2 > voters.len())
}

/// As in "a:1, b:1, c:1 (learner)".
pub(super) fn describe(membership: &Membership) -> String {
    let learners: Ids = membership.non_write_voter_ids().collect();
    let entry = |(id, member): (&MemberId, &Member)| {
        format!("{}{}", member.address, if learners.contains(id) { " (learner)" } else { "" })
    };
    let mut entries: Vec<_> = membership.nodes().map(entry).collect();
    entries.sort();
    entries.join(", ")
}

fn at(membership: &Membership, address: &str) -> Ids {
    membership.nodes().filter(|(_, member)| member.address == address).map(|(id, _)| *id).collect()
}

fn learners(membership: &Membership) -> impl Iterator<Item = (MemberId, &Member)> {
    membership.non_write_voter_ids().filter_map(|id| Some((id, membership.get_node(&id)?)))
}

/// `membership` with these sets of voters, and without those of `leaving` that are in none of them.
fn with_voters(membership: &Membership, sets: Vec<Ids>, leaving: &Ids) -> Membership {
    let stays = |id: &MemberId| !leaving.contains(id) || sets.iter().any(|set| set.contains(id));
    let members = membership.nodes().filter(|(id, _)| stays(id));
    let members: BTreeMap<_, _> = members.map(|(id, member)| (*id, member.clone())).collect();
    Membership::new(sets, members).expect("every voter is a member")
}

/// The first step to a membership in which `promoted` votes and `leaving` are gone.
fn exchange(membership: &Membership, promoted: Option<MemberId>, leaving: &Ids) -> Membership {
    let before: Ids = membership.voter_ids().collect();
    let after: Ids = before.difference(leaving).copied().chain(promoted).collect();
    let sets = if before == after { vec![before] } else { vec![before, after] };
    with_voters(membership, sets, leaving)
}

/// `membership` with a new learner, instead of any other learner at that address.
fn with_learner(
    membership: &Membership,
    id: MemberId,
    address: &str,
    replaces: Option<String>,
) -> Membership {
    let group = group_of(membership).expect("a leader's membership has members");
    let sets = membership.get_joint_config().clone();
    let others = with_voters(membership, sets.clone(), &at(membership, address));
    let mut members: BTreeMap<_, _> = others.nodes().map(|(id, m)| (*id, m.clone())).collect();
    members.insert(id, Member { address: address.to_owned(), group, replaces });
    Membership::new(sets, members).expect("every voter is a member")
}

/// The next step of a change that is under way, if it can be taken now.
pub(super) fn advance(membership: &Membership, heard: &Ids, caught_up: &Ids) -> Option<Membership> {
    if let [before, after] = membership.get_joint_config().as_slice() {
        return Some(with_voters(membership, vec![after.clone()], before));
    }
    let promote = |(id, learner): (MemberId, &Member)| {
        let replaced = learner.replaces.iter().chain([&learner.address]);
        let leaving = replaced.flat_map(|address| at(membership, address)).filter(|old| *old != id);
        exchange(membership, Some(id), &leaving.collect())
    };
    let ready = learners(membership).filter(|(id, _)| heard.contains(id) && caught_up.contains(id));
    ready.map(promote).find(|next| is_quorum(next, heard))
}

/// Adds `newcomer` as a learner if it is empty and has a member's address: that member lost its disk.
pub(super) fn readmit(
    membership: &Membership,
    address: &str,
    newcomer: &MemberStatus,
) -> Option<Membership> {
    let is_new = newcomer.group().is_none() && membership.get_node(&newcomer.id).is_none();
    let earlier = learners(membership).find(|(_, learner)| learner.address == address);
    let replaces = earlier.and_then(|(_, learner)| learner.replaces.clone());
    (is_new && newcomer.config.address == address && !at(membership, address).is_empty())
        .then(|| with_learner(membership, newcomer.id, address, replaces))
}

/// The first step of an operator's change, or why it is refused. `None`: that step has been taken.
///
/// `statuses` are from every member's address, and from `add`.
pub(super) fn begin(
    membership: &Membership,
    add: Option<&str>,
    remove: Option<&str>,
    statuses: &Statuses,
) -> Result<Option<Membership>, String> {
    if let Some(unknown) = remove.filter(|address| at(membership, address).is_empty()) {
        return Err(format!("{unknown} is not a coordinator: they are {}", describe(membership)));
    }
    match (add, remove) {
        (Some(add), replaces) => begin_adding(membership, add, replaces, statuses),
        (None, Some(remove)) => begin_removing(membership, remove, statuses).map(Some),
        (None, None) => Err("name a coordinator to add, or one to remove".into()),
    }
}

fn begin_adding(
    membership: &Membership,
    address: &str,
    replaces: Option<&str>,
    statuses: &Statuses,
) -> Result<Option<Membership>, String> {
    if replaces == Some(address) {
        return Err(format!(
            "{address} cannot replace itself: start it on an empty directory, and it rejoins"
        ));
    }
    for (_, learner) in learners(membership) {
        let same_place = learner.replaces.as_deref() == replaces;
        if same_place && learner.address == address {
            return Ok(None);
        }
        if let Some(old) = replaces.filter(|_| same_place) {
            let new = &learner.address;
            return Err(format!("{new} is already replacing {old}: wait, or remove {new} first"));
        }
    }
    if !at(membership, address).is_empty() {
        return Err(format!("{address} is already a coordinator"));
    }
    let mut staying = addresses(membership);
    for replaced in learners(membership).filter_map(|(_, learner)| learner.replaces.as_ref()) {
        staying.remove(replaced);
    }
    if replaces.is_none() && staying.len() >= COORDINATORS_MAX {
        return Err(format!("a group has at most {COORDINATORS_MAX} coordinators: replace one"));
    }
    let start = "start it on an empty directory, with --peers naming the group";
    match &statuses[address] {
        Err(why) => Err(format!("{address} is not reachable from the leader ({why}): {start}")),
        Ok(peer) if peer.config.address != address => {
            Err(format!("{address} advertises itself as {}: use that address", peer.config.address))
        }
        Ok(peer) if peer.group() == group_of(membership) => {
            Err(format!("{address} is not empty, as it was a member before: {start}"))
        }
        Ok(peer) if peer.group().is_some() => {
            Err(format!("{address} is not empty, as it belongs to another cluster: {start}"))
        }
        Ok(peer) if membership.get_node(&peer.id).is_some() => {
            Err(format!("{address} has a copy of a member's directory: {start}"))
        }
        Ok(peer) => {
            Ok(Some(with_learner(membership, peer.id, address, replaces.map(str::to_owned))))
        }
    }
}

fn begin_removing(
    membership: &Membership,
    address: &str,
    statuses: &Statuses,
) -> Result<Membership, String> {
    let leaving = at(membership, address);
    if membership.voter_ids().all(|id| leaving.contains(&id)) {
        return Err(format!("{address} is the only coordinator that votes: add another first"));
    }
    let next = exchange(membership, None, &leaving);
    let answering: Ids = statuses.values().flatten().map(|peer| peer.id).collect();
    if is_quorum(&next, &answering) {
        return Ok(next);
    }
    let silent = membership.voter_ids().filter(|id| !answering.contains(id));
    let silent: Vec<_> =
        silent.filter_map(|id| Some(&*membership.get_node(&id)?.address)).collect();
    Err(format!(
        "without {address} the group would lose its quorum, as it does not hear from {}: \
         start, replace or remove what is down first",
        silent.join(", ")
    ))
}

/// What an operator must do, if `statuses` show that too few voters still have their disks.
pub(super) fn majority_lost(membership: &Membership, statuses: &Statuses) -> Option<String> {
    let is_replaced = |id: &MemberId, member: &Member| match statuses.get(&member.address) {
        Some(Ok(peer)) => peer.id != *id && peer.group() != Some(member.group),
        Some(Err(_)) | None => false,
    };
    let (lost, kept): (Vec<_>, Vec<_>) = membership.nodes().partition(|(id, m)| is_replaced(id, m));
    let kept = kept.into_iter().map(|(id, _)| *id).collect();
    if is_quorum(membership, &kept) || statuses.values().flatten().any(|peer| peer.leads) {
        return None;
    }
    let lost: BTreeSet<_> = lost.into_iter().map(|(_, member)| &*member.address).collect();
    Some(format!(
        "the coordinators have lost their quorum for good: the data directories of {} are gone, \
         and the rest may lack committed changes. Put those directories back. Or stop every \
         coordinator, empty all their directories, and start them with --peers {}: they found a \
         new cluster, and every consumer gets a resync",
        Vec::from_iter(lost).join(", "),
        Vec::from_iter(addresses(membership)).join(",")
    ))
}
