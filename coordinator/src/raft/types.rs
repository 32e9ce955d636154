//! The types that openraft is instantiated with.

use std::fmt;
use std::sync::Arc;

use openraft::type_config::alias;
use serde::{Deserialize, Serialize};

use crate::state::{Command, Outcome, State};

openraft::declare_raft_types!(
    pub(super) Types:
        D = Proposal,
        // Raft's own entries have no outcome.
        R = Option<Outcome>,
        NodeId = MemberId,
        Node = Member,
        LeaderId = openraft::impls::leader_id_std::LeaderId<u64, MemberId>,
);

/// Names a data directory, not an address: see [`founding`](super::founding).
pub(super) type MemberId = u64;

/// Drawn by the founder.
pub(super) type GroupId = u64;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Member {
    pub address: String,
    pub group: GroupId,
    /// The address that leaves when this member, as a learner, gets its vote.
    pub replaces: Option<String>,
}

/// The members, and which of them vote.
pub(super) type Membership = openraft::Membership<MemberId, Member>;
pub(super) type Entry = alias::EntryOf<Types>;
pub(super) type LogId = alias::LogIdOf<Types>;
pub(super) type StoredMembership = alias::StoredMembershipOf<Types>;
pub(super) type Snapshot = alias::SnapshotOf<Types, Arc<State>>;
pub(super) type SnapshotMeta = alias::SnapshotMetaOf<Types>;
pub(super) type Vote = alias::VoteOf<Types>;

/// A command, with the `Display` that openraft asks for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Proposal(pub Command);

impl fmt::Display for Proposal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.0, f)
    }
}

/// The state after some entry of the log, inclusive.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct StoredSnapshot {
    pub meta: SnapshotMeta,
    pub state: Arc<State>,
}

impl From<StoredSnapshot> for Snapshot {
    fn from(image: StoredSnapshot) -> Self {
        Self { meta: image.meta, snapshot: image.state }
    }
}

pub(super) fn group_of(membership: &Membership) -> Option<GroupId> {
    membership.nodes().next().map(|(_, member)| member.group)
}
