//! What members send one another. Members of two releases talk during an upgrade, so no name in
//! the JSON may change.

use openraft::raft::{
    self, AppendEntriesRequest, AppendError, AppendResult, TransferLeaderRequest,
};
use serde::{Deserialize, Serialize};

use super::types::{GroupId, LogId, MemberId, StoredSnapshot, Types, Vote};

/// A snapshot travels as one message, so this also bounds the state.
pub(super) const MESSAGE_BYTES_MAX: usize = 64 << 20;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum Caller {
    Empty,
    /// Its group counts on the address, so whoever is there must not found another.
    Member,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    #[serde(rename = "Introduce")]
    Status(Caller),
    /// Refused by any other member, such as one at the same address with a new disk.
    To(GroupId, MemberId, Box<Message>),
}

#[derive(Serialize, Deserialize)]
pub(super) enum Message {
    Append(AppendEntriesRequest<Types>),
    PreVote(VoteRequest),
    Vote(VoteRequest),
    Snapshot(Vote, StoredSnapshot),
    TransferLeader(TransferLeaderRequest<Types>),
    /// From the leader: the receiver lacks entries that it had acknowledged.
    RolledBack,
}

#[derive(Serialize, Deserialize)]
pub(super) struct VoteRequest {
    vote: Vote,
    last_log_id: Option<LogId>,
    /// The leader of the term before has asked for this election, so its lease is no obstacle.
    leadership_transfer: bool,
}

impl From<raft::VoteRequest<Types>> for VoteRequest {
    fn from(request: raft::VoteRequest<Types>) -> Self {
        let raft::VoteRequest { vote, last_log_id, leadership_transfer_from } = request;
        Self { vote, last_log_id, leadership_transfer: leadership_transfer_from.is_some() }
    }
}

impl VoteRequest {
    /// openraft wants the vote of the leader that asked for the election. A term has one leader,
    /// so that is the receiver's `own_vote` if it is of the term before.
    pub fn received(self, own_vote: Vote) -> raft::VoteRequest<Types> {
        let Self { vote, last_log_id, leadership_transfer } = self;
        let is_next_term = vote.leader_id.term.checked_sub(1) == Some(own_vote.leader_id.term);
        let leadership_transfer_from = (leadership_transfer && is_next_term).then_some(own_vote);
        raft::VoteRequest { vote, last_log_id, leadership_transfer_from }
    }
}

/// The answer to [`Message::Append`].
#[derive(Serialize, Deserialize)]
pub(super) enum AppendResponse {
    Success,
    /// The follower lacks the entry before those that were sent.
    Conflict,
    HigherVote(Vote),
}

impl From<AppendResult<Types>> for AppendResponse {
    fn from(result: AppendResult<Types>) -> Self {
        match result {
            Ok(_) => Self::Success,
            Err(AppendError::Conflict { .. }) => Self::Conflict,
            Err(AppendError::HigherVote(vote)) => Self::HigherVote(vote),
        }
    }
}
