//! What the leader knows of the cache groups beyond the log: reports, sizes and deadlines.

mod operations;
mod plan;
mod sinks;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use watchd_proto::{Epoch, GroupMap, Key, KeyRange, Ownership, RangeId, SessionId, pb};

pub use self::operations::evict;
use self::plan::Plan;
use self::sinks::Sinks;
use super::Policy;
use crate::state::{Command, State};

// Deadlines, in leases.
/// A member that takes longer to release a range, or to go once it has none, loses its session.
const RELEASE_LEASES_MAX: u32 = 2;
/// A member whose loads get no further for this long is given no range, for twice as long.
const STALL_LEASES_MAX: u32 = 3;
/// Sooner than this, a range is not moved again for the sake of balance.
const MOVE_COOLDOWN_LEASES: u32 = 10;

const PROBLEM_BYTES_MAX: usize = 1024;

pub struct Caches {
    policy: Policy,
    reports: BTreeMap<SessionId, pb::MemberReport>,
    usage: BTreeMap<RangeId, Usage>,
    /// When this leader first saw each epoch. `None`: it is from before its term.
    began: BTreeMap<Epoch, Option<Instant>>,
    first_plan: Option<Instant>,
    /// Since when each member has had something to load, and made no headway.
    stalled_since: BTreeMap<SessionId, Instant>,
    excluded_until: BTreeMap<SessionId, Instant>,
    /// Since when each member's renewals have come, though it shows no sign of hearing the answers.
    unheard_since: BTreeMap<SessionId, Instant>,
    /// Since when the group has waited for a member to take each step.
    awaited_since: BTreeMap<(SessionId, AwaitedStep), Instant>,
    pub sinks: Sinks,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum AwaitedStep {
    Leave,
    Release(Epoch),
}

/// A range's size and load. It outlives the copy that was measured, so that what did not fit is not
/// loaded again and again.
#[derive(Clone)]
struct Usage {
    /// A lower bound, if no copy was loaded whole.
    bytes: u64,
    shared_bytes: u64,
    /// Its size on each member that has tried to load it, since members may cache different tables.
    by_member: BTreeMap<SessionId, (u64, Instant)>,
    load: Option<u64>,
    middle: Key,
    at: Instant,
}

impl Usage {
    fn new(at: Instant) -> Self {
        Self {
            bytes: 0,
            shared_bytes: 0,
            by_member: BTreeMap::new(),
            load: None,
            middle: Key::default(),
            at,
        }
    }

    /// A member can report any number, so each is capped low enough that no sum overflows.
    fn update(
        &mut self,
        member: SessionId,
        copy: &pb::CopyReport,
        keys: &KeyRange,
        range: &Ownership,
        now: Instant,
    ) {
        let bytes = copy.bytes.min(1 << 48);
        let is_whole = copy.version.is_some();
        if (is_whole && range.owner.is_none_or(|owner| owner == member)) || bytes > self.bytes {
            self.bytes = bytes;
            self.shared_bytes = copy.shared_bytes.min(bytes);
            let inside = |key: &Key| *key > keys.start && keys.contains(&key.0);
            self.middle = Some(Key(copy.middle.clone())).filter(inside).unwrap_or_default();
        }
        self.by_member
            .insert(member, (if is_whole { bytes } else { bytes.max(self.bytes_on(member)) }, now));
        self.load = copy.load.map(|load| load.min(1 << 40)).or(self.load);
        self.at = now;
    }

    fn bytes_on(&self, member: SessionId) -> u64 {
        self.by_member.get(&member).map_or(self.bytes, |(bytes, _)| *bytes)
    }
}

fn owners_copy<'a>(
    range: &Ownership,
    reports: &'a BTreeMap<SessionId, pb::MemberReport>,
) -> Option<&'a pb::CopyReport> {
    reports.get(&range.owner?)?.copies.get(&range.id.0)
}

fn is_loading(range: &Ownership) -> bool {
    range.next.is_some() && !range.prepared
}

impl Caches {
    pub fn new(policy: Policy) -> Self {
        Self {
            policy,
            reports: BTreeMap::new(),
            usage: BTreeMap::new(),
            began: BTreeMap::new(),
            first_plan: None,
            stalled_since: BTreeMap::new(),
            excluded_until: BTreeMap::new(),
            awaited_since: BTreeMap::new(),
            unheard_since: BTreeMap::new(),
            sinks: Sinks::default(),
        }
    }

    pub fn record_report(
        &mut self,
        group: &GroupMap,
        member: SessionId,
        mut report: pb::MemberReport,
        now: Instant,
    ) {
        let before = self.reports.remove(&member).unwrap_or_default();
        let mut copies = BTreeMap::new();
        for (keys, range) in group.ranges_and_parts() {
            let has_copy = [range.owner, range.next].contains(&Some(member));
            let Some(mut copy) = report.copies.remove(&range.id.0).filter(|_| has_copy) else {
                continue;
            };
            copy.problem.truncate(copy.problem.floor_char_boundary(PROBLEM_BYTES_MAX));
            let had = before.copies.get(&range.id.0).map_or(0, |copy| copy.bytes);
            if is_loading(range) && range.next == Some(member) && copy.bytes > had {
                self.stalled_since.remove(&member);
            }
            let usage = self.usage.entry(range.id).or_insert_with(|| Usage::new(now));
            usage.update(member, &copy, &keys, range, now);
            copies.insert(range.id.0, copy);
        }
        self.reports.insert(member, pb::MemberReport { copies, ..report });
        if report.sink {
            self.sinks.record_report(group, member, &self.reports);
        }
    }

    /// The epochs of a sink's ranges whose owners have raised the fence in their target.
    pub fn claimed_epochs(&self, group: &GroupMap) -> Vec<u64> {
        let is_claimed = |range: &&Ownership| {
            owners_copy(range, &self.reports)
                .is_some_and(|copy| copy.claimed_epoch == range.epoch.0)
        };
        group.ranges.values().filter(is_claimed).map(|range| range.epoch.0).collect()
    }

    /// Whether the member's lease has lapsed though its renewals were granted, as behind a one-way
    /// partition. It serves nothing, and would keep its ranges from everyone else.
    pub fn misses_renewal_replies(
        &mut self,
        member: SessionId,
        report: &pb::MemberReport,
        now: Instant,
    ) -> bool {
        if report.lease_used_percent < 50 {
            self.unheard_since.remove(&member);
            return false;
        }
        let since = *self.unheard_since.entry(member).or_insert(now);
        report.lease_used_percent >= 100 && now - since > self.policy.lease / 2
    }

    /// The members that keep the others waiting, and whose leases should be left to run out.
    pub fn overdue(&mut self, state: &State, now: Instant) -> Vec<SessionId> {
        let mut awaited = Vec::new();
        for group in state.groups.values() {
            let releasing = group.ranges.values().filter(|range| range.releasing);
            awaited.extend(
                releasing
                    .filter_map(|range| Some((range.owner?, AwaitedStep::Release(range.epoch)))),
            );
            let is_idle = |id| group.ranges.values().all(|range| range.owner != Some(id));
            let lingering =
                group.members.iter().filter(|(id, member)| member.leaving && is_idle(**id));
            awaited.extend(lingering.map(|(id, _)| (*id, AwaitedStep::Leave)));
        }
        let since = |step| (step, self.awaited_since.get(&step).copied().unwrap_or(now));
        self.awaited_since = awaited.into_iter().map(since).collect();
        let limit = self.policy.lease * RELEASE_LEASES_MAX;
        let late = self.awaited_since.iter().filter(|(_, since)| now - **since > limit);
        late.map(|((member, _), _)| *member).collect()
    }

    pub fn plan(&mut self, state: &State, now: Instant) -> Vec<Command> {
        self.refresh(state, now);
        self.exclude_stalled(state, now);
        let mut commands = Vec::new();
        for group in state.groups.values().filter(|_| state.settled) {
            let group_commands = Plan::new(self, group, now).group_commands().into_iter();
            commands.extend(group_commands.map(|step| Command::Direct(group.name.clone(), step)));
        }
        commands
    }

    /// Forgets what has ended or is too old, and notes when each epoch was first seen.
    fn refresh(&mut self, state: &State, now: Instant) {
        let ranges =
            || state.groups.values().flat_map(GroupMap::ranges_and_parts).map(|(_, range)| range);
        let ids: BTreeSet<RangeId> = ranges().map(|range| range.id).collect();
        self.reports.retain(|member, _| state.sessions.contains_key(member));
        self.unheard_since.retain(|member, _| state.sessions.contains_key(member));
        // A range that nobody has may have shrunk, so in time it is tried again.
        let memory = self.policy.range_rest.max(self.policy.lease * MOVE_COOLDOWN_LEASES);
        self.usage.retain(|id, usage| ids.contains(id) && now - usage.at < memory);
        for usage in self.usage.values_mut() {
            usage.by_member.retain(|_, (_, at)| now - *at < memory);
        }

        let seen_at = self.first_plan.map(|_| now);
        self.first_plan.get_or_insert(now);
        let past = state.groups.values().flat_map(|group| &group.handoffs);
        let epochs = ranges().map(|range| range.epoch).chain(past.map(|past| Epoch(past.epoch)));
        self.began = epochs
            .map(|epoch| (epoch, self.began.get(&epoch).copied().unwrap_or(seen_at)))
            .collect();
    }

    /// The member that is loading the range, or that was granted it and does not serve it yet.
    fn awaited_by(&self, range: &Ownership) -> Option<SessionId> {
        let is_behind = |owner: &SessionId| {
            let copy = self.reports.get(owner).and_then(|report| report.copies.get(&range.id.0));
            !range.releasing && copy.is_some_and(|copy| !copy.serving)
        };
        range.next.filter(|_| is_loading(range)).or(range.owner.filter(is_behind))
    }

    fn exclude_stalled(&mut self, state: &State, now: Instant) {
        let ranges = state.groups.values().flat_map(GroupMap::ranges_and_parts);
        let loading = ranges.filter_map(|(_, range)| self.awaited_by(range));
        let since = |member| (member, self.stalled_since.get(&member).copied().unwrap_or(now));
        self.stalled_since = loading.map(since).collect();
        let limit = self.policy.lease * STALL_LEASES_MAX;
        self.excluded_until.retain(|_, until| *until > now);
        for (member, since) in &self.stalled_since {
            if now - *since > limit {
                self.excluded_until.entry(*member).or_insert(now + limit * 2);
            }
        }
    }

    /// How long the range has been as it is, as far as this leader knows.
    fn age_of(&self, range: &Ownership, now: Instant) -> Duration {
        let began = self.began.get(&range.epoch).and_then(|began| began.or(self.first_plan));
        began.map_or(Duration::ZERO, |began| now - began)
    }

    pub fn status(&self, group: &GroupMap, now: Instant) -> pb::GroupStatus {
        let report = |id: &SessionId| Some((id.0, self.reports.get(id)?.clone()));
        let bytes = |range: &Ownership| Some((range.id.0, self.usage.get(&range.id)?.bytes));
        let dated = |handoff: &pb::Handoff| {
            let began = self.began.get(&Epoch(handoff.epoch)).copied().unwrap_or(Some(now));
            pb::Handoff {
                age_millis: began.map(|at| (now - at).as_millis() as u64),
                ..handoff.clone()
            }
        };
        pb::GroupStatus {
            group: Some(group.into()),
            reports: group.members.keys().filter_map(report).collect(),
            bytes: group.ranges.values().filter_map(bytes).collect(),
            handoffs: group.handoffs.iter().map(dated).collect(),
        }
    }
}
