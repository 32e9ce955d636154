//! The cache groups. How their ranges change hands is in [`GroupMap`].

use serde::{Deserialize, Serialize};
use watchd_proto::{GroupMap, Key, RangeId, SessionId, pb};

use super::{Holder, Outcome, State};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum GroupCommand {
    /// Each range's next owner, or none.
    Move(Vec<(RangeId, Option<SessionId>)>),
    /// Each new range's start and next owner.
    Reshape {
        parts: Vec<(Key, Option<SessionId>)>,
        end: Option<Key>,
    },
    AbandonReshape,
    /// These members have their first share.
    Settle(Vec<SessionId>),
}

impl State {
    pub(super) fn join_group(
        &mut self,
        session: SessionId,
        address: String,
        role: pb::MemberRole,
    ) -> Result<Holder, Outcome> {
        let name = role.group.clone();
        let ids = &mut self.counter;
        let group = self.groups.entry(name.clone()).or_insert_with(|| GroupMap::new(&role, ids));
        group.join(session, address, role, ids).map_err(Outcome::Refused)?;
        Ok(Holder::Member { group: name })
    }

    pub(super) fn remove_member(&mut self, name: &str, session: SessionId) {
        let Some(group) = self.groups.get_mut(name) else { return };
        group.remove(session, &mut self.counter);
        // A group is made again with barriers for floors, so nothing is lost with it.
        if group.members.is_empty() {
            self.group_ended = group.revision;
            self.groups.remove(name);
        }
    }

    pub(super) fn void_floors(&mut self) {
        self.groups.values_mut().for_each(|group| group.void_floors(&mut self.counter));
    }

    pub(super) fn direct(&mut self, name: &str, command: GroupCommand) {
        let Some(group) = self.groups.get_mut(name).filter(|_| self.settled) else { return };
        let ids = &mut self.counter;
        match command {
            GroupCommand::Move(moves) => group.direct(&moves, ids),
            GroupCommand::Reshape { parts, end } => group.begin_reshape(parts, end, ids),
            GroupCommand::AbandonReshape => group.abandon_reshape(ids),
            GroupCommand::Settle(members) => group.settle(&members, ids),
        }
    }

    pub(super) fn handoff(&mut self, request: pb::HandoffRequest) -> Outcome {
        let session = SessionId(request.session);
        let history = self.topology.history();
        let group = match self.sessions.get(&session).map(|session| &session.holder) {
            Some(Holder::Member { group }) => self.groups.get_mut(group),
            _ => None,
        };
        let Some(group) = group else { return Outcome::SessionEnded };
        if let Some(step) = request.step {
            group.step(session, step, history, &mut self.counter);
        }
        Outcome::Done
    }
}
