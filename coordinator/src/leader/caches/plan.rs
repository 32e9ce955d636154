//! Where a group's ranges should go: balanced by load, and never past a member's capacity.
//!
//! A range that fits nowhere stays without an owner, and is read through the nodes. So the members
//! that survive a failure are not overloaded in turn.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Instant;

use watchd_proto::pb::handoff::Cause;
use watchd_proto::{GroupMap, Key, KeyRange, Ownership, RangeId, SessionId, pb};

use super::{Caches, MOVE_COOLDOWN_LEASES, Usage, is_loading};
use crate::state::GroupCommand;

pub const RANGES_MAX: usize = 256;
/// A group is not merged below this many ranges.
const RANGES_MIN: usize = 16;
/// A member loads this many ranges at once, since their sizes may not be known yet.
const LOADS_MAX: usize = 4;
/// Every range weighs this many reads a second more, so that idle ones are spread evenly.
const WEIGHT_MIN: u64 = 20;
/// A range is split above this share of the largest capacity, so that it can be packed.
const CAPACITY_SHARE: u64 = 4;
/// Two ranges merge below this share of the limits, so that the result is far from splitting.
const MERGE_SHARE: u64 = 4;

pub struct Plan<'a> {
    caches: &'a Caches,
    group: &'a GroupMap,
    now: Instant,
    /// The members that may be given ranges.
    candidates: BTreeMap<SessionId, Candidate>,
    ranges: Vec<PlannedRange<'a>>,
}

struct Candidate {
    capacity: u64,
    /// Of the ranges that are headed for it.
    bytes: u64,
    weight: u64,
    /// Of the copies that it has for now: ranges on their way out, and parts of a reshape.
    transient_bytes: u64,
    loads: usize,
}

struct PlannedRange<'a> {
    keys: KeyRange,
    range: &'a Ownership,
    usage: Option<&'a Usage>,
    load: u64,
    /// Its load, and what any range weighs.
    weight: u64,
    /// It is in a reshape, or in the last step of a handoff.
    fixed: bool,
    /// Where it will be once the plan is carried out.
    target: Option<SessionId>,
}

impl PlannedRange<'_> {
    fn bytes_on(&self, member: SessionId) -> u64 {
        self.usage.map_or(0, |usage| usage.bytes_on(member))
    }

    /// What a split shares out.
    fn own_bytes(&self) -> u64 {
        self.usage.map_or(0, |usage| usage.bytes - usage.shared_bytes)
    }
}

impl Candidate {
    /// A tenth stays free, so that a little growth does not move a range straight back.
    fn has_room(&self, bytes: u64) -> bool {
        self.bytes.saturating_add(bytes) <= self.capacity - self.capacity / 10
    }

    fn has_room_now(&self, bytes: u64) -> bool {
        self.loads < LOADS_MAX && self.has_room(self.transient_bytes.saturating_add(bytes))
    }
}

fn destination_of(range: &Ownership) -> Option<SessionId> {
    range.next.or(range.owner.filter(|_| !range.releasing))
}

impl<'a> Plan<'a> {
    pub fn new(caches: &'a Caches, group: &'a GroupMap, now: Instant) -> Self {
        let staying = || group.members.iter().filter(|(_, member)| !member.leaving);
        let candidate =
            |capacity| Candidate { capacity, bytes: 0, weight: 0, transient_bytes: 0, loads: 0 };
        let limit = |declared| if declared == 0 { u64::MAX } else { declared };
        let candidates =
            staying().map(|(id, member)| (*id, candidate(limit(member.capacity_bytes))));
        let mut plan =
            Self { caches, group, now, candidates: candidates.collect(), ranges: Vec::new() };

        let usage = |range: &Ownership| caches.usage.get(&range.id);
        let load = |range| usage(range)?.load;
        let loads: Vec<u64> = group.ranges.values().filter_map(load).collect();
        let mean = loads.iter().sum::<u64>() / loads.len().max(1) as u64;
        for (keys, range) in group.ranges_and_parts() {
            if let Some(successor) =
                range.next.and_then(|successor| plan.candidates.get_mut(&successor))
            {
                successor.loads += usize::from(is_loading(range));
            }
            let is_part = group.ranges.get(&keys.start.0).id != range.id;
            let transient_on = if is_part {
                range.next
            } else {
                range.owner.filter(|owner| destination_of(range) != Some(*owner))
            };
            if let Some((member, usage)) = transient_on.zip(usage(range))
                && let Some(candidate) = plan.candidates.get_mut(&member)
            {
                candidate.transient_bytes += usage.bytes_on(member);
            }
            if !is_part {
                let load = load(range).unwrap_or(mean);
                let weight = load + WEIGHT_MIN.max(mean / 4);
                let fixed = range.prepared || group.is_reshaping(&keys);
                plan.ranges.push(PlannedRange {
                    keys,
                    range,
                    usage: usage(range),
                    load,
                    weight,
                    fixed,
                    target: None,
                });
                plan.assign(plan.ranges.len() - 1, destination_of(range));
            }
        }
        plan
    }

    /// A member that cannot load is given nothing, unless nobody does better.
    fn is_excluded(&self, member: SessionId) -> bool {
        let excluded = |member| self.caches.excluded_until.contains_key(member);
        excluded(&member) && !self.candidates.keys().all(excluded)
    }

    fn assign(&mut self, index: usize, to: Option<SessionId>) {
        let planned = &mut self.ranges[index];
        if let Some(id) = planned.target
            && let Some(from) = self.candidates.get_mut(&id)
        {
            from.bytes -= planned.bytes_on(id);
            from.weight -= planned.weight;
        }
        planned.target = to.filter(|to| planned.fixed || self.candidates.contains_key(to));
        if let Some(id) = to
            && let Some(to) = self.candidates.get_mut(&id)
        {
            to.bytes += planned.bytes_on(id);
            to.weight += planned.weight;
        }
    }

    fn eligible(&self) -> impl Iterator<Item = (SessionId, &Candidate)> {
        self.candidates
            .iter()
            .map(|(id, candidate)| (*id, candidate))
            .filter(|(id, _)| !self.is_excluded(*id))
    }

    pub fn group_commands(mut self) -> Vec<GroupCommand> {
        if self.reshape_is_stuck() {
            return vec![GroupCommand::AbandonReshape];
        }
        self.unassign_excess();
        self.assign_unassigned();
        while let Some((index, to)) = self.balancing_move() {
            self.assign(index, Some(to));
        }
        let moves = self.moves();
        let step = match moves.is_empty() {
            true => self.split().or_else(|| self.merge()),
            false => Some(GroupCommand::Move(moves)),
        };
        let settle = self.settle(step.is_none() && self.group.reshape.is_none());
        step.into_iter().chain(settle).collect()
    }

    fn reshape_is_stuck(&self) -> bool {
        let parts = self.group.reshape.iter().flat_map(|reshape| &reshape.parts);
        parts.filter(|(_, part)| is_loading(part)).filter_map(|(_, part)| part.next).any(
            |successor| {
                let is_full = |successor: &Candidate| {
                    successor.bytes + successor.transient_bytes > successor.capacity
                };
                self.is_excluded(successor) || self.candidates.get(&successor).is_none_or(is_full)
            },
        )
    }

    /// Cancels loads that are stuck, and relieves members that are over their capacity:
    /// first of what they are loading, and then of what is least used.
    fn unassign_excess(&mut self) {
        let mut order: Vec<usize> =
            (0..self.ranges.len()).filter(|i| !self.ranges[*i].fixed).collect();
        order.sort_by_key(|i| {
            (
                self.ranges[*i].range.next.is_none(),
                self.ranges[*i].weight,
                Reverse(self.ranges[*i].own_bytes()),
            )
        });
        let is_over = |plan: &Self, member| {
            plan.candidates
                .get(&member)
                .is_some_and(|candidate| candidate.bytes > candidate.capacity)
        };
        for index in order {
            let PlannedRange { range, target: Some(target), .. } = self.ranges[index] else {
                continue;
            };
            if (is_over(self, target) && self.ranges[index].bytes_on(target) > 0)
                || (self.caches.awaited_by(range) == Some(target) && self.is_excluded(target))
            {
                let owner = range.owner.filter(|owner| *owner != target && !range.releasing);
                self.assign(index, owner);
            }
        }
    }

    /// Gives the ranges that have no target to the lightest member with room, the busiest first.
    fn assign_unassigned(&mut self) {
        let is_unassigned =
            |index: &usize| self.ranges[*index].target.is_none() && !self.ranges[*index].fixed;
        let mut unassigned: Vec<usize> = (0..self.ranges.len()).filter(is_unassigned).collect();
        unassigned.sort_by_key(|index| Reverse(self.ranges[*index].weight));
        for index in unassigned {
            let with_room = self
                .eligible()
                .filter(|(id, candidate)| candidate.has_room(self.ranges[index].bytes_on(*id)));
            self.assign(
                index,
                with_room.min_by_key(|(_, candidate)| candidate.weight).map(|(id, _)| id),
            );
        }
    }

    fn has_just_moved(&self, range: &Ownership) -> bool {
        let is_move =
            |past: &pb::Handoff| past.epoch == range.epoch.0 && past.cause() == Cause::Released;
        self.caches.age_of(range, self.now) < self.caches.policy.lease * MOVE_COOLDOWN_LEASES
            && self.group.handoffs.iter().any(is_move)
    }

    /// A move that brings two members' loads clearly closer, so that noise moves nothing.
    fn balancing_move(&self) -> Option<(usize, SessionId)> {
        let slack = self.ranges.iter().map(|planned| planned.weight).sum::<u64>()
            / 5
            / self.candidates.len().max(1) as u64;
        let mut light: Vec<_> = self.eligible().collect();
        light.sort_by_key(|(_, candidate)| candidate.weight);
        light.into_iter().find_map(|(to, candidate)| {
            let gap = |planned: &PlannedRange| {
                let gap =
                    self.candidates.get(&planned.target?)?.weight.checked_sub(candidate.weight)?;
                let untouched = !planned.fixed
                    && planned.range.next.is_none()
                    && planned.target == planned.range.owner;
                let due = !self.group.members[&to].settled || !self.has_just_moved(planned.range);
                let worthwhile = gap > slack && gap > planned.weight + planned.weight / 2;
                (untouched && due && worthwhile && candidate.has_room(planned.bytes_on(to)))
                    .then_some((gap, planned.weight))
            };
            let gaps = self
                .ranges
                .iter()
                .enumerate()
                .filter_map(|(index, planned)| Some((gap(planned)?, index)));
            gaps.max().map(|(_, index)| (index, to))
        })
    }

    /// The moves that can begin now. The others wait for a load to end.
    fn moves(&mut self) -> Vec<(RangeId, Option<SessionId>)> {
        let mut moves = Vec::new();
        for PlannedRange { range, target, .. } in
            self.ranges.iter().filter(|planned| planned.target != destination_of(planned.range))
        {
            let is_load = *target != range.owner;
            if let Some(to) = target.filter(|_| is_load).and_then(|to| self.candidates.get_mut(&to))
            {
                if to.loads >= LOADS_MAX {
                    continue;
                }
                to.loads += 1;
            }
            moves.push((range.id, *target));
        }
        moves
    }

    fn is_stable(planned: &PlannedRange) -> bool {
        planned.range.next.is_none()
            && !planned.range.releasing
            && planned.target == planned.range.owner
    }

    /// The size and the weight above which a range is too coarse.
    fn limits(&self) -> (u64, u64) {
        let capacity =
            self.candidates.values().map(|candidate| candidate.capacity).max().unwrap_or(u64::MAX);
        let total: u64 = self.ranges.iter().map(|planned| planned.weight).sum();
        let weight = if self.candidates.len() > 1 {
            total / 2 / self.candidates.len() as u64
        } else {
            u64::MAX
        };
        (self.caches.policy.range_bytes.min(capacity / CAPACITY_SHARE), weight)
    }

    fn split(&self) -> Option<GroupCommand> {
        let (bytes_max, weight_max) = self.limits();
        let is_too_large = |planned: &&PlannedRange| {
            planned.own_bytes() > bytes_max || planned.weight > weight_max
        };
        let mut too_large: Vec<_> = self.ranges.iter().filter(is_too_large).collect();
        too_large.sort_by_key(|planned| Reverse((planned.weight, planned.own_bytes())));
        too_large.into_iter().filter(|_| self.ranges.len() < RANGES_MAX).find_map(|planned| {
            let usage = planned.usage.filter(|usage| !usage.middle.0.is_empty())?;
            self.reshape(&planned.keys, Some(&usage.middle))
        })
    }

    fn merge(&self) -> Option<GroupCommand> {
        let (bytes_max, _) = self.limits();
        let total: u64 = self.ranges.iter().map(|planned| planned.weight).sum();
        let weight_max = total / 2 / self.candidates.len().max(1) as u64;
        let is_past_cooldown = |planned: &PlannedRange| {
            planned.range.owner.is_some()
                && planned.usage.is_some()
                && self.caches.age_of(planned.range, self.now) >= self.caches.policy.range_rest
        };
        let mergeable = self.ranges.array_windows().filter(|[left, right]| {
            is_past_cooldown(left)
                && is_past_cooldown(right)
                && left.own_bytes() + right.own_bytes() < bytes_max / MERGE_SHARE
                && left.weight + right.load < weight_max / 2
        });
        mergeable.filter(|_| self.ranges.len() > RANGES_MIN).find_map(|[left, right]| {
            self.reshape(
                &KeyRange { start: left.keys.start.clone(), end: right.keys.end.clone() },
                None,
            )
        })
    }

    /// Makes one range of `keys`, or two with a `cut`, if they are stable and somebody has room.
    pub fn reshape(&self, keys: &KeyRange, cut: Option<&Key>) -> Option<GroupCommand> {
        let old: Vec<_> = self.ranges.iter().filter(|planned| keys.covers(&planned.keys)).collect();
        if self.group.reshape.is_some() || !old.iter().all(|planned| Self::is_stable(planned)) {
            return None;
        }
        let owner = old.iter().find_map(|planned| planned.range.owner);
        let bytes_on = |member| old.iter().map(|planned| planned.bytes_on(member)).sum();
        let with_room =
            self.eligible().filter(|(id, candidate)| candidate.has_room_now(bytes_on(*id)));
        let successor = match owner {
            None => None,
            Some(owner) => {
                Some(with_room.min_by_key(|(id, candidate)| (*id != owner, candidate.weight))?.0)
            }
        };
        let parts = [&keys.start].into_iter().chain(cut).map(|start| (start.clone(), successor));
        Some(GroupCommand::Reshape { parts: parts.collect(), end: keys.end.clone() })
    }

    /// A member with no range yet may be waiting for a split, unless the group `is_quiet`.
    fn settle(&self, is_quiet: bool) -> Option<GroupCommand> {
        let awaits = |member| {
            self.ranges.iter().any(|planned| {
                planned.target == Some(member) && planned.range.owner != Some(member)
            })
        };
        let new = self.eligible().map(|(id, _)| id).filter(|id| !self.group.members[id].settled);
        let settled: Vec<_> = new
            .filter(|member| !awaits(*member) && (is_quiet || self.candidates[member].weight > 0))
            .collect();
        (!settled.is_empty()).then_some(GroupCommand::Settle(settled))
    }
}
