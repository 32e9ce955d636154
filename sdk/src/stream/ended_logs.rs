//! Which replica to ask for the last events of a table's id that has ended.
//!
//! Each replica's log stops where its node heard of the end, or where it was waiting for a repair.
//! So one that has no more says nothing of the others.

use watchd_net::cluster::Retry;
use watchd_proto::{KeyRange, Table, Topology};

use super::ranges_of;

#[derive(Clone, Default)]
pub struct EndedLogs {
    /// The node that the present attempt reads, for each range.
    asked: Vec<(String, KeyRange)>,
    exhausted: Vec<(String, KeyRange)>,
}

impl EndedLogs {
    /// Picks a node for each range. False if some range has none left to ask.
    pub fn choose(
        &mut self,
        topology: &Topology,
        table: &Table,
        keys: &KeyRange,
        retry: &Retry,
    ) -> bool {
        let routes = ranges_of(table, keys).map(|(keys, range)| {
            let exhausted = self.exhausted.iter().filter(|(_, it)| *it == keys);
            let exhausted = Vec::from_iter(exhausted.map(|(node, _)| node));
            // A node that is down is waited for only if no other has answered.
            let may_have_more = |node: &&String| {
                exhausted.is_empty() || (!exhausted.contains(node) && topology.is_live(node))
            };
            let node =
                retry.choose_replica(topology, range.replicas.iter().filter(may_have_more))?;
            Some((node.to_owned(), keys))
        });
        self.asked = routes.collect::<Option<_>>().unwrap_or_default();
        !self.asked.is_empty()
    }

    pub fn asked(&self) -> &[(String, KeyRange)] {
        &self.asked
    }

    /// The nodes that were asked for these keys have no more of them.
    pub fn exhaust(&mut self, keys: &KeyRange) {
        let is_among = |(_, asked): &mut (String, KeyRange)| {
            asked.is_empty() || asked.intersect(keys).is_some()
        };
        self.exhausted.extend(self.asked.extract_if(.., is_among));
    }
}
