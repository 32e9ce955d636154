//! How a cache group's ranges change hands. The coordinators log these steps, and the SDK's
//! in-memory source takes the same ones. A member's side of them is in `member.rs`.
//!
//! Exclusive: keys are granted only while they have no owner, and they lose their owner only when
//! that member says that it has stopped serving, or when its lease is over on its own clock.
//!
//! Monotonic: an owner serves only from the floor on. A release sets the floor to the highest
//! version served. Every other ending leaves that unknown, so the floor becomes a barrier.
//!
//! A split or a merge is a handoff to ranges with other bounds, so the same two arguments cover it.

mod member;
#[cfg(test)]
mod model;
#[cfg(test)]
mod scripts;

pub use self::member::{HandoffAction, HandoffState};
use crate::pb::handoff::Cause;
use crate::pb::handoff_request::Step;
use crate::{
    Counter, Epoch, Floor, GroupMap, History, Key, KeyRange, Ownership, RangeId, RangeMap, Reshape,
    SessionId, Version, pb, planted,
};

const HANDOFFS_KEPT: usize = 128;

impl Floor {
    fn max(self, other: Floor) -> Floor {
        match (self, other) {
            (Floor::Version(left), Floor::Version(right)) if left >= right => self,
            (Floor::Version(left), Floor::Version(right)) if left < right => other,
            _ => Floor::NeedsBarrier,
        }
    }
}

fn unowned(ids: &mut Counter) -> Ownership {
    Ownership { id: RangeId(ids.draw()), epoch: Epoch(ids.draw()), ..Ownership::default() }
}

impl GroupMap {
    /// The group that `role` asks for, with no member yet.
    pub fn new(role: &pb::MemberRole, ids: &mut Counter) -> Self {
        Self {
            name: role.group.clone(),
            revision: 0,
            shard_key: role.shard_key().collect(),
            members: Default::default(),
            ranges: RangeMap::cut(role.cuts.iter().cloned().map(Key), || unowned(ids)),
            reshape: None,
            handoffs: Default::default(),
        }
    }

    pub fn join(
        &mut self,
        session: SessionId,
        address: String,
        role: pb::MemberRole,
        ids: &mut Counter,
    ) -> Result<(), String> {
        let shard_key: Vec<pb::Kind> = role.shard_key().collect();
        if self.shard_key != shard_key {
            return Err(format!(
                "group {:?} is sharded by {:?}, not by {shard_key:?}: \
                 use the same shard key, or another group name",
                self.name, self.shard_key
            ));
        }
        let capacity_bytes = role.capacity_bytes;
        let tables = role.tables;
        let member = pb::Member {
            has_shard_column: role.has_shard_column,
            session: session.0,
            address,
            capacity_bytes,
            tables,
            ..Default::default()
        };
        self.members.insert(session, member);
        self.advance(ids);
        Ok(())
    }

    /// Call only once the member has stopped serving, or its lease is over.
    pub fn remove(&mut self, session: SessionId, ids: &mut Counter) {
        self.cancel_moves_to(session);
        for (keys, _) in self.ranges_where(|range| range.owner == Some(session)) {
            self.transfer(&keys, Floor::NeedsBarrier, Cause::Expired, ids);
        }
        self.members.remove(&session);
        self.advance(ids);
    }

    pub fn void_floors(&mut self, ids: &mut Counter) {
        self.ranges.values_mut().for_each(|range| range.floor = Floor::NeedsBarrier);
        self.advance(ids);
    }

    /// Names next owners. With none, a range is released and left without an owner.
    pub fn direct(&mut self, moves: &[(RangeId, Option<SessionId>)], ids: &mut Counter) {
        for &(id, to) in moves {
            let target = self.ranges.iter().find(|(_, range)| range.id == id);
            let Some((keys, _)) = target.filter(|(keys, _)| !self.is_reshaping(keys)) else {
                continue;
            };
            if to.is_some_and(|to| !self.is_staying(to)) {
                continue;
            }
            let range = self.ranges.get_mut(&keys.start.0);
            let next = to.filter(|_| range.owner != to || range.releasing);
            range.prepared &= range.next == next;
            range.next = next;
            range.releasing |= to.is_none() && range.owner.is_some();
        }
        self.advance(ids);
    }

    /// Begins to replace whole ranges by `parts`, each with its start and its next owner.
    /// Nothing happens while those ranges are moving, or another reshape is under way.
    pub fn begin_reshape(
        &mut self,
        parts: Vec<(Key, Option<SessionId>)>,
        end: Option<Key>,
        ids: &mut Counter,
    ) {
        let ends: Vec<_> = parts.iter().skip(1).map(|(start, _)| Some(start.clone())).collect();
        let part =
            |((start, next), end)| (KeyRange { start, end }, Ownership { next, ..unowned(ids) });
        let bounded = parts.into_iter().zip(ends.into_iter().chain([end]));
        let reshape = Reshape { parts: bounded.map(part).collect() };
        let keys = reshape.keys();
        let is_bound = |key: &Key| self.ranges.locate(&key.0).0.start == *key;
        let is_valid = |(keys, part): &(KeyRange, Ownership)| {
            !keys.is_empty() && part.next.is_none_or(|next| self.is_staying(next))
        };
        if self.reshape.is_none()
            && !reshape.parts.is_empty()
            && reshape.parts.iter().all(is_valid)
            && keys.end.iter().chain([&keys.start]).all(is_bound)
            && self.ranges.overlapping(&keys).all(|(_, old)| old.next.is_none() && !old.releasing)
        {
            self.reshape = Some(reshape);
        }
        self.advance(ids);
    }

    pub fn abandon_reshape(&mut self, ids: &mut Counter) {
        self.reshape = None;
        self.advance(ids);
    }

    pub fn settle(&mut self, members: &[SessionId], ids: &mut Counter) {
        self.members.iter_mut().for_each(|(id, member)| member.settled |= members.contains(id));
        self.advance(ids);
    }

    /// Applies a member's report, unless it is out of date. `history` is the source's present one.
    pub fn step(&mut self, session: SessionId, step: Step, history: History, ids: &mut Counter) {
        match step {
            Step::Prepared(id) => {
                let parts = self.reshape.iter_mut().flat_map(|reshape| &mut reshape.parts);
                for range in self.ranges.values_mut().chain(parts.map(|(_, part)| part)) {
                    range.prepared |= range.id.0 == id && range.next == Some(session);
                }
            }
            Step::Released(pb::Released { range: id, epoch, served }) => {
                let released = (id, epoch, Some(session));
                for (keys, range) in self.ranges_where(|r| (r.id.0, r.epoch.0, r.owner) == released)
                {
                    let floor = match (served.map(Version::from), range.floor) {
                        (Some(served), _) if served.history != history => Floor::NeedsBarrier,
                        // The owner served only after a barrier, which is above all that came before.
                        (Some(served), Floor::NeedsBarrier) => Floor::Version(served),
                        (Some(served), floor) => floor.max(Floor::Version(served)),
                        (None, floor) => floor,
                    };
                    self.transfer(&keys, floor, Cause::Released, ids);
                }
            }
            Step::Leave(_) => {
                self.members.entry(session).and_modify(|member| member.leaving = true);
                self.cancel_moves_to(session);
            }
        }
        self.advance(ids);
    }

    fn is_staying(&self, member: SessionId) -> bool {
        self.members.get(&member).is_some_and(|member| !member.leaving)
    }

    fn ranges_where(&self, wanted: impl Fn(&Ownership) -> bool) -> Vec<(KeyRange, Ownership)> {
        let found = self.ranges.iter().filter(|(_, range)| wanted(range));
        found.map(|(keys, range)| (keys, range.clone())).collect()
    }

    fn cancel_moves_to(&mut self, member: SessionId) {
        for range in self.ranges.values_mut().filter(|range| range.next == Some(member)) {
            range.next = None;
            range.prepared = false;
        }
        self.reshape
            .take_if(|reshape| reshape.parts.iter().any(|(_, part)| part.next == Some(member)));
    }

    /// Takes every step that waits for nobody. Every change to the map ends with this.
    fn advance(&mut self, ids: &mut Counter) {
        for (keys, range) in self.ranges_where(|range| range.prepared) {
            match range.owner {
                Some(_) => self.ranges.get_mut(&keys.start.0).releasing = true,
                None => self.transfer(&keys, range.floor, Cause::Granted, ids),
            }
        }
        self.advance_reshape(ids);
        // Ranges with no owner are read through the nodes, at versions that nobody reports.
        for (keys, _) in self.ranges_where(|range| range.owner.is_none()) {
            if self.server_of(&keys.start.0).is_none() {
                self.ranges.get_mut(&keys.start.0).floor = Floor::NeedsBarrier;
            }
        }
        self.revision = ids.draw();
    }

    fn advance_reshape(&mut self, ids: &mut Counter) {
        let is_loaded = |(_, part): &(KeyRange, Ownership)| part.prepared || part.next.is_none();
        let loaded = self.reshape.as_ref().filter(|reshape| reshape.parts.iter().all(is_loaded));
        let Some(keys) = loaded.map(Reshape::keys) else { return };
        for (_, old) in self.ranges.iter_mut().filter(|(old, _)| keys.covers(old)) {
            old.releasing = old.owner.is_some();
        }
        let old = || self.ranges.overlapping(&keys).map(|(_, old)| old);
        let floor = old().map(|old| old.floor).reduce(Floor::max).unwrap_or_default();
        let released = old().all(|old| old.owner.is_none());
        let Some(Reshape { parts }) = self.reshape.take_if(|_| released) else { return };
        let cause = if parts.len() == 1 { Cause::Merged } else { Cause::Split };
        self.ranges
            .replace(&keys, parts.iter().map(|(keys, part)| (keys.start.clone(), part.clone())));
        for (keys, _) in parts {
            self.transfer(&keys, floor, cause, ids);
        }
    }

    /// Ends the current ownership, and grants the range if its next owner is prepared.
    fn transfer(&mut self, keys: &KeyRange, floor: Floor, cause: Cause, ids: &mut Counter) {
        let range = self.ranges.get_mut(&keys.start.0);
        let from = range.owner;
        let to = range.next.take_if(|_| range.prepared);
        let epoch = if planted!(NoFencing) { range.epoch } else { Epoch(ids.draw()) };
        *range = Ownership { epoch, owner: to, prepared: false, releasing: false, floor, ..*range };

        let address = |member| self.address_of(member).unwrap_or_default().to_owned();
        let handoff = pb::Handoff {
            start: keys.start.0.clone(),
            end: keys.end.clone().map(|end| end.0),
            epoch: epoch.0,
            from: address(from),
            to: address(to),
            cause: cause.into(),
            age_millis: None,
        };
        if self.handoffs.len() == HANDOFFS_KEPT {
            self.handoffs.pop_front();
        }
        self.handoffs.push_back(handoff);
    }
}
