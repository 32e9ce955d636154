//! Why a member does not do what it is asked.

use openraft::async_runtime::WatchReceiver;

use super::state_machine::Raft;

/// This member does not lead, or could not reach a quorum in time.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("this coordinator is not the leader")]
pub struct NotLeader {
    /// The address of the member that is thought to lead, if that is another one.
    pub leader: Option<String>,
}

impl NotLeader {
    /// Names the leader that `raft` knows of.
    pub(super) fn at(raft: &Raft) -> Self {
        let metrics = raft.server_metrics();
        let metrics = metrics.borrow_watched();
        let leader = metrics.current_leader.filter(|leader| *leader != metrics.id);
        let node = leader.and_then(|id| metrics.membership_config.membership().get_node(&id));
        Self { leader: node.map(|node| node.address.clone()) }
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ChangeError {
    #[error(transparent)]
    NotLeader(#[from] NotLeader),
    /// The change asked for may be the one that is under way.
    #[error("a change of coordinators is under way")]
    Busy,
    #[error("{0}")]
    Refused(String),
}
