//! Splitting ranges that are large or busy, and merging those that are small and quiet.
//!
//! Neither moves a row: a node's replicas are not bound to ranges. So a range splits only when all
//! of its replicas are ready, and two merge only once the same nodes have both.

use std::time::Instant;

use watchd_proto::{Assignment, Key, KeyRange, Table, Topology, pb};

use super::replicas::{eligible, same};
use super::{Leader, PIN_MIN, Pin};
use crate::state::Command;

/// A table is kept in this many ranges, so that it is spread, unless it is tiny.
const RANGES_MIN: usize = 4;
const TINY_SHARE: u64 = 128;
/// Two ranges merge below this share of the limits, so that the result is far from splitting.
const MERGE_SHARE: u64 = 4;
/// Splits and merges in one plan. Each is an entry in the log.
const CHANGES_MAX: usize = 8;

impl Leader {
    pub(super) fn usage_of(
        &self,
        topology: &Topology,
        range: &Assignment,
    ) -> Option<&pb::RangeUsage> {
        self.report_of(topology, range.replicas.first()?)?.usage.get(&range.id.0)
    }

    pub(super) fn reshape(&mut self, topology: &Topology, now: Instant) -> Vec<Command> {
        let mut commands = Vec::new();
        let mut room = topology.room();
        for table in topology.tables.values() {
            let splits = table.ranges.iter().filter_map(|(keys, range)| {
                let at = self.split_point(topology, table, &keys, range, now)?;
                room.take(std::slice::from_ref(&at))
                    .then_some(Command::Split { table: table.id, at })
            });
            let before = commands.len();
            commands.extend(splits);
            if commands.len() == before
                && let Some(boundary) = self.mergeable_boundary(topology, table, now)
            {
                commands.extend(self.merge_at(topology, table, boundary, now));
            }
        }
        commands.truncate(CHANGES_MAX);
        commands
    }

    /// Until then, a range is split only for its size or load, so that nothing is undone at once.
    fn is_past_cooldown(&self, range: &Assignment, now: Instant) -> bool {
        self.first_seen_at.get(&range.id).is_some_and(|at| now - *at >= self.policy.range_rest)
    }

    fn split_point(
        &self,
        topology: &Topology,
        table: &Table,
        keys: &KeyRange,
        range: &Assignment,
        now: Instant,
    ) -> Option<Key> {
        let usage = self.usage_of(topology, range).filter(|_| self.is_stable(topology, range))?;
        let few = table.ranges.values().len() < RANGES_MIN && self.is_past_cooldown(range, now);
        let middle = if usage.bytes > self.policy.range_bytes / if few { TINY_SHARE } else { 1 } {
            &usage.middle
        } else if usage.changes_per_second > self.policy.range_rate {
            &usage.middle_of_changes
        } else {
            return None;
        };
        Some(Key(middle.clone())).filter(|key| *key > keys.start && keys.contains(&key.0))
    }

    fn mergeable_boundary(&self, topology: &Topology, table: &Table, now: Instant) -> Option<Key> {
        let settled = |range: &Assignment| {
            self.usage_of(topology, range).filter(|_| self.is_past_cooldown(range, now))
        };
        let boundaries = table.ranges.iter().map(|(keys, _)| keys.start);
        boundaries.filter(|_| table.ranges.values().len() > RANGES_MIN).find(|boundary| {
            let pair = table
                .ranges
                .around(boundary)
                .and_then(|(left, right)| settled(left).zip(settled(right)));
            pair.is_some_and(|(left, right)| {
                left.bytes + right.bytes < self.policy.range_bytes / MERGE_SHARE
                    && left.changes_per_second + right.changes_per_second
                        <= self.policy.range_rate / MERGE_SHARE
            })
        })
    }

    /// The merge, once the ranges around `boundary` are on the same nodes. Until then it brings them there.
    pub(super) fn merge_at(
        &mut self,
        topology: &Topology,
        table: &Table,
        boundary: Key,
        now: Instant,
    ) -> Option<Command> {
        let (left, right) = table.ranges.around(&boundary)?;
        let eligible = eligible(topology);
        if !self.is_stable(topology, left)
            || !left.replicas.iter().all(|node| eligible.contains_key(node))
        {
            return None;
        }
        let until = now + self.policy.range_rest.max(PIN_MIN);
        self.pins.extend(
            [left.id, right.id].map(|id| (id, Pin { assignees: left.replicas.clone(), until })),
        );
        (same(&left.replicas, &right.replicas) && self.is_stable(topology, right))
            .then_some(Command::Merge { table: table.id, at: boundary })
    }
}
