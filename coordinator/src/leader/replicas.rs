//! Where each range's replicas should be, and which of them owns it.

use std::collections::{BTreeMap, BTreeSet};

use watchd_proto::{Assignment, RangeId, Topology};

use super::Leader;
use crate::placement::{Allocation, place};
use crate::state::Placement;

/// The churn budget: ranges that may be on their way between nodes at once, for the sake of balance.
const MOVES_MAX: usize = 16;
/// A range that is busy enough to be split weighs this many quiet ones more.
const BUSY_WEIGHT: u64 = 4;

/// The nodes that may be given ranges, with their zones.
pub fn eligible(topology: &Topology) -> BTreeMap<String, &str> {
    let nodes = topology
        .nodes
        .values()
        .filter(|node| node.session != 0 && !node.draining && !node.stopping);
    nodes.map(|node| (node.name.clone(), node.zone.as_str())).collect()
}

/// Whether they are the same nodes, in any order.
pub fn same(left: &[String], right: &[String]) -> bool {
    left.len() == right.len() && left.iter().all(|node| right.contains(node))
}

impl Leader {
    pub(crate) fn is_ready(&self, topology: &Topology, range: &Assignment, node: &str) -> bool {
        self.report_of(topology, node)
            .is_some_and(|report| report.ready.binary_search(&range.id.0).is_ok())
    }

    /// Whether another copy may go on this node's word. A report from an earlier topology is not
    /// enough: the range may have left the node and come back, and the node be about to drop it.
    pub(super) fn can_take_over(
        &self,
        topology: &Topology,
        range: &Assignment,
        node: &str,
    ) -> bool {
        let revision = self.report_of(topology, node).and_then(|report| report.revision);
        self.is_ready(topology, range, node) && revision.is_none_or(|at| at >= topology.revision)
    }

    /// Whether every replica of the range is where it should be, and can serve.
    pub(super) fn is_stable(&self, topology: &Topology, range: &Assignment) -> bool {
        range.retiring.is_empty()
            && !range.replicas.is_empty()
            && range.replicas.iter().all(|node| self.is_ready(topology, range, node))
    }

    pub(super) fn place_replicas(
        &self,
        topology: &Topology,
        gone: &BTreeSet<String>,
    ) -> Vec<Placement> {
        let eligible = eligible(topology);
        let mut wanted: BTreeMap<RangeId, Allocation<String>> = topology
            .assignments()
            .map(|range| (range.id, self.allocation_of(topology, range, &eligible, gone)))
            .collect();
        let moving = topology.assignments().filter(|range| !range.retiring.is_empty()).count();
        place(&mut wanted, &eligible, self.policy.copies, MOVES_MAX.saturating_sub(moving));

        let mut owned: BTreeMap<String, usize> = BTreeMap::new();
        for owner in topology.assignments().filter_map(|range| range.replicas.first()) {
            *owned.entry(owner.clone()).or_default() += 1;
        }
        let mut placements = Vec::new();
        for range in topology.assignments() {
            let wanted =
                wanted.remove(&range.id).map_or(Vec::new(), |allocation| allocation.assignees);
            // A copy goes only when its successors can serve, so that a move costs no cursor.
            let replaced = !wanted.is_empty()
                && wanted.iter().all(|node| self.can_take_over(topology, range, node));
            let retires =
                |node: &&String| !replaced && !wanted.contains(node) && !gone.contains(*node);
            let retiring: Vec<String> = range.replicas.iter().filter(retires).cloned().collect();
            let mut replicas = [wanted, retiring.clone()].concat();
            self.put_owner_first(topology, range, &mut replicas, &eligible, &mut owned);
            let unchanged = same(&replicas, &range.replicas) && same(&retiring, &range.retiring);
            if !unchanged || replicas.first() != range.replicas.first() {
                placements.push(Placement { range: range.id, replicas, retiring });
            }
        }
        placements
    }

    /// The range's replicas that should stay, for placement to complete.
    fn allocation_of(
        &self,
        topology: &Topology,
        range: &Assignment,
        eligible: &BTreeMap<String, &str>,
        gone: &BTreeSet<String>,
    ) -> Allocation<String> {
        let has_other_replica = range
            .replicas
            .iter()
            .any(|node| eligible.contains_key(node) && !range.retiring.contains(node));
        let stays = |name: &&String| {
            // A node that is stopping will be back, so it keeps what another can serve meanwhile.
            let leaves = topology
                .nodes
                .get(*name)
                .is_some_and(|node| node.draining || (node.stopping && !has_other_replica));
            !gone.contains(*name) && (eligible.is_empty() || !leaves)
        };
        let pin = self.pins.get(&range.id);
        let assignees = match pin
            .map(|pin| &pin.assignees)
            .filter(|assignees| assignees.iter().all(|node| eligible.contains_key(node)))
        {
            Some(assignees) => assignees.clone(),
            None => range
                .replicas
                .iter()
                .filter(|node| !range.retiring.contains(node))
                .filter(stays)
                .cloned()
                .collect(),
        };
        let rate = self.usage_of(topology, range).map_or(0, |usage| usage.changes_per_second);
        let weight = 1
            + (rate.min(2 * self.policy.range_rate) * BUSY_WEIGHT / self.policy.range_rate)
                as usize;
        Allocation { assignees, weight, pinned: pin.is_some() }
    }

    fn put_owner_first(
        &self,
        topology: &Topology,
        range: &Assignment,
        replicas: &mut [String],
        eligible: &BTreeMap<String, &str>,
        owned: &mut BTreeMap<String, usize>,
    ) {
        let current = range.replicas.first();
        if let Some(count) = current.and_then(|owner| owned.get_mut(owner)) {
            *count -= 1;
        }
        let pinned = self.pins.get(&range.id).and_then(|pin| pin.assignees.first());
        let rank = |node: &String| {
            let is_owner = Some(node) == current;
            let is_live = topology.is_live(node);
            // The leader cannot tell what a node has until its first report.
            let unheard = is_live && self.report_of(topology, node).is_none();
            let serves = self.is_ready(topology, range, node) || (is_owner && unheard);
            let may_be_seeding = is_owner && !serves;
            let chosen = (!eligible.contains_key(node), !may_be_seeding, Some(node) != pinned);
            // The owner seeds, and only one with the old rows and log can spare consumers a resync.
            let can_repair =
                self.report_of(topology, node).is_some_and(|it| it.broken.contains(&range.id.0));
            (
                !serves,
                !is_live,
                serves || !can_repair,
                chosen,
                owned.get(node).copied().unwrap_or(0),
                !is_owner,
            )
        };
        if let Some(owner) = (0..replicas.len()).min_by_key(|index| rank(&replicas[*index])) {
            replicas[..=owner].rotate_right(1);
            *owned.entry(replicas[0].clone()).or_default() += 1;
        }
    }
}
