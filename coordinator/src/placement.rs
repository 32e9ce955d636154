//! Which members should have which ranges: a pure function.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{Hash, Hasher};

use consistent_hash::{Node, RingHash, StaticHashRing};
use watchd_proto::RangeId;
use xxhash_rust::xxh3::Xxh3;

const POINTS_PER_MEMBER: usize = 32;

/// The library's default hash may change between Rust releases.
struct StableHash;

impl RingHash for StableHash {
    fn hash_item<T: Hash>(&self, item: &T) -> u64 {
        let mut hasher = Xxh3::new();
        item.hash(&mut hasher);
        hasher.finish()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Allocation<M> {
    pub assignees: Vec<M>,
    /// What it adds to each assignee's load. At least one.
    pub weight: usize,
    /// It is not moved for the sake of balance or zones.
    pub pinned: bool,
}

/// Changes `ranges` as little as it can, until each has `copies` assignees, in as many zones as there
/// are, and no move of one copy would even out two members' loads.
///
/// `members` have their zones: an empty one is shared with nobody. Only they are given ranges. Any
/// other assignee keeps its copy, so the caller removes those that are gone for good. At most `moves`
/// copies are taken from a member.
pub fn place<M: Clone + Ord + Hash>(
    ranges: &mut BTreeMap<RangeId, Allocation<M>>,
    members: &BTreeMap<M, &str>,
    copies: usize,
    moves: usize,
) {
    if members.is_empty() {
        return;
    }
    let points = members.keys().map(|member| Node::new(member).quantity(POINTS_PER_MEMBER));
    let ring = StaticHashRing::new(StableHash, points);
    let mut plan = Plan {
        ranges,
        members,
        ring,
        loads: members.keys().map(|member| (member, MemberLoad::default())).collect(),
    };
    plan.fill(copies);
    let spread = plan.spread_over_zones(moves);
    for _ in spread..moves {
        let Some((range, from, to)) = plan.balancing_move() else { return };
        plan.transfer(range, from, to);
    }
}

struct Plan<'a, M> {
    ranges: &'a mut BTreeMap<RangeId, Allocation<M>>,
    members: &'a BTreeMap<M, &'a str>,
    ring: StaticHashRing<'a, &'a M, (), StableHash>,
    loads: BTreeMap<&'a M, MemberLoad>,
}

#[derive(Default)]
struct MemberLoad {
    load: usize,
    ranges: BTreeSet<RangeId>,
}

impl<'a, M: Clone + Ord + Hash> Plan<'a, M> {
    fn preference(&self, range: RangeId) -> impl Iterator<Item = &'a M> {
        self.ring.calc_candidates(&range).map(|node| node.key)
    }

    /// Whether an assignee of `range` other than `member` and `leaving` is in `member`'s zone.
    fn shares_zone(&self, range: RangeId, member: &M, leaving: Option<&M>) -> bool {
        let zone = self.members.get(member).filter(|zone| !zone.is_empty());
        let mut others = self.ranges[&range]
            .assignees
            .iter()
            .filter(|other| *other != member && Some(*other) != leaving);
        zone.is_some() && others.any(|other| self.members.get(other) == zone)
    }

    fn count(&mut self, range: RangeId, member: &M) {
        if let Some(loads) = self.loads.get_mut(member) {
            loads.load += self.ranges[&range].weight;
            loads.ranges.insert(range);
        }
    }

    fn assign(&mut self, range: RangeId, member: &M) {
        self.ranges.entry(range).and_modify(|allocation| allocation.assignees.push(member.clone()));
        self.count(range, member);
    }

    fn transfer(&mut self, range: RangeId, from: &M, to: &M) {
        self.ranges
            .entry(range)
            .and_modify(|allocation| allocation.assignees.retain(|assignee| assignee != from));
        if let Some(loads) = self.loads.get_mut(from) {
            loads.load -= self.ranges[&range].weight;
            loads.ranges.remove(&range);
        }
        self.assign(range, to);
    }

    fn fill(&mut self, copies: usize) {
        let ids: Vec<RangeId> = self.ranges.keys().copied().collect();
        self.ranges.values_mut().for_each(|allocation| allocation.assignees.truncate(copies));
        for range in &ids {
            self.ranges[range]
                .assignees
                .clone()
                .iter()
                .for_each(|assignee| self.count(*range, assignee));
        }
        let total: usize = self.ranges.values().map(|allocation| allocation.weight * copies).sum();
        let cap = total.div_ceil(self.members.len());
        for range in ids {
            while self.ranges[&range].assignees.len() < copies {
                let free = || {
                    self.preference(range)
                        .filter(|member| !self.ranges[&range].assignees.contains(member))
                };
                let rank = |member: &&M| {
                    (
                        self.shares_zone(range, member, None),
                        self.loads[member].load.saturating_sub(cap - 1),
                    )
                };
                let Some(member) = free()
                    .find(|member| rank(member) == (false, 0))
                    .or_else(|| free().min_by_key(rank))
                else {
                    break;
                };
                self.assign(range, member);
            }
        }
    }

    /// Separates copies that share a zone, and returns how many it moved.
    fn spread_over_zones(&mut self, moves: usize) -> usize {
        let mut moved = 0;
        for range in self.ranges.keys().copied().collect::<Vec<_>>() {
            while moved < moves && !self.ranges[&range].pinned {
                let assignees = &self.ranges[&range].assignees;
                let Some(from) = assignees
                    .iter()
                    .rfind(|assignee| self.shares_zone(range, assignee, None))
                    .cloned()
                else {
                    break;
                };
                let elsewhere = self.members.keys().filter(|member| {
                    !assignees.contains(member) && !self.shares_zone(range, member, None)
                });
                let Some(to) = elsewhere.min_by_key(|member| self.loads[member].load) else {
                    break;
                };
                self.transfer(range, &from, to);
                moved += 1;
            }
        }
        moved
    }

    /// A move that brings two loads closer, from as heavy a member to as light a one as there is.
    fn balancing_move(&self) -> Option<(RangeId, &'a M, &'a M)> {
        let mut by_load: Vec<(usize, &'a M)> =
            self.loads.iter().map(|(member, loads)| (loads.load, *member)).collect();
        by_load.sort();
        for (least, light) in by_load.iter().copied() {
            for (most, heavy) in
                by_load.iter().copied().rev().take_while(|(most, _)| *most > least + 1)
            {
                let movable = self.loads[heavy].ranges.iter().copied().filter(|range| {
                    let allocation = &self.ranges[range];
                    let keeps_zones = !self.shares_zone(*range, light, Some(heavy))
                        || self.shares_zone(*range, heavy, None);
                    !allocation.pinned
                        && allocation.weight < most - least
                        && !allocation.assignees.contains(light)
                        && keeps_zones
                });
                // The busiest first, so that the halves of a hot range go to different members.
                let rank = |range: &RangeId| {
                    (
                        std::cmp::Reverse(self.ranges[range].weight),
                        self.preference(*range).position(|member| member == light),
                    )
                };
                if let Some(range) = movable.min_by_key(rank) {
                    return Some((range, heavy, light));
                }
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type Ranges = BTreeMap<RangeId, Allocation<u32>>;

    fn members(
        numbers: impl IntoIterator<Item = u32>,
        zones: &[&'static str],
    ) -> BTreeMap<u32, &'static str> {
        numbers.into_iter().map(|number| (number, zones[number as usize % zones.len()])).collect()
    }

    fn placed(ranges: u64, members: &BTreeMap<u32, &str>, copies: usize) -> Ranges {
        let unassigned = Allocation { assignees: Vec::new(), weight: 1, pinned: false };
        let mut ranges = (0..ranges).map(|id| (RangeId(id), unassigned.clone())).collect();
        place(&mut ranges, members, copies, usize::MAX);
        ranges
    }

    fn loads(ranges: &Ranges) -> BTreeMap<u32, usize> {
        let mut loads = BTreeMap::new();
        for allocation in ranges.values() {
            allocation
                .assignees
                .iter()
                .for_each(|assignee| *loads.entry(*assignee).or_default() += allocation.weight);
        }
        loads
    }

    fn spread(ranges: &Ranges) -> usize {
        loads(ranges).values().max().unwrap() - loads(ranges).values().min().unwrap()
    }

    fn moved(before: &Ranges, after: &Ranges) -> usize {
        after
            .iter()
            .flat_map(|(id, now)| {
                now.assignees.iter().filter(|assignee| !before[id].assignees.contains(assignee))
            })
            .count()
    }

    #[test]
    fn copies_are_distinct_balanced_and_stable() {
        for (ranges, count, copies) in [(4, 3, 1), (4, 3, 2), (1, 1, 2), (37, 5, 3)] {
            let members = members(0..count, &[""]);
            let ranges = placed(ranges, &members, copies);
            for allocation in ranges.values() {
                assert_eq!(
                    BTreeSet::from_iter(&allocation.assignees).len(),
                    copies.min(count as usize)
                );
            }
            assert!(spread(&ranges) <= 1 && loads(&ranges).len() == members.len());
            let mut again = ranges.clone();
            place(&mut again, &members, copies, usize::MAX);
            assert_eq!(again, ranges);
        }
    }

    #[test]
    fn at_100_nodes_and_10_000_ranges_a_joiner_takes_its_share_and_nothing_else_moves() {
        let zones = ["a", "b", "c"];
        let before = placed(10_000, &members(0..100, &zones), 2);
        let mut after = before.clone();
        place(&mut after, &members(0..101, &zones), 2, usize::MAX);
        assert!(spread(&before) <= 1 && spread(&after) <= 1);
        assert_eq!((loads(&after)[&100], moved(&before, &after)), (198, 198));
        assert!(
            after
                .values()
                .all(|allocation| allocation.assignees[0] % 3 != allocation.assignees[1] % 3)
        );
    }

    #[test]
    fn a_new_zone_gets_a_copy_of_everything_even_at_the_cost_of_balance() {
        let mut ranges = placed(12, &members(0..3, &["a"]), 2);
        place(&mut ranges, &members(0..4, &["a", "a", "a", "b"]), 2, usize::MAX);
        assert_eq!(loads(&ranges).into_values().collect::<Vec<_>>(), [4, 4, 4, 12]);
    }

    #[test]
    fn busy_ranges_are_separated_and_pinned_ones_stay() {
        let allocation =
            |assignee, weight, pinned| Allocation { assignees: vec![assignee], weight, pinned };
        let start = [
            allocation(0, 9, true),
            allocation(0, 9, false),
            allocation(1, 1, false),
            allocation(1, 1, false),
        ];
        let mut ranges: Ranges = (0..).map(RangeId).zip(start).collect();
        place(&mut ranges, &members(0..2, &[""]), 1, usize::MAX);
        assert_eq!((spread(&ranges), &ranges[&RangeId(0)].assignees[..]), (0, &[0][..]));
    }

    #[test]
    fn the_budget_bounds_moves_and_an_absent_member_keeps_its_copies() {
        let before = placed(30, &members(0..3, &[""]), 2);
        let mut after = before.clone();
        place(&mut after, &members(1..4, &[""]), 2, 4);
        assert_eq!((moved(&before, &after), loads(&after)[&0]), (4, loads(&before)[&0]));
    }
}
