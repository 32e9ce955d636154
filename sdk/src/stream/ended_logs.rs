//! Which replica to ask for the last events of a table's id that has ended.
//!
//! Each replica's log stops where its node heard of the end, or where it was waiting for a repair.
//! So one that has no more says nothing of the others.

use watchd_net::cluster::Retry;
use watchd_proto::{KeyRange, Table, Topology};

use super::{Route, ranges_of};

#[derive(Clone, Default)]
pub struct EndedLogs {
    /// The node that the present attempt reads, for each range.
    asked: Vec<Route>,
    exhausted: Vec<Route>,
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
        let routes = ranges_of(table, keys).into_iter().map(|(keys, range)| {
            let route = |node: &str| Route::new(node, table, (keys.clone(), range));
            let is_exhausted = |node: &String| self.exhausted.contains(&route(node));
            // A node that is down is waited for only if no other has answered.
            let has_answer = range.replicas.iter().any(is_exhausted);
            let may_have_more =
                |node: &&String| !has_answer || (!is_exhausted(node) && topology.is_live(node));
            retry.choose_replica(topology, range.replicas.iter().filter(may_have_more)).map(route)
        });
        self.asked = routes.collect::<Option<_>>().unwrap_or_default();
        !self.asked.is_empty()
    }

    pub fn asked(&self) -> &[Route] {
        &self.asked
    }

    /// The nodes that were asked for these keys have no more of them.
    pub fn exhaust(&mut self, keys: &KeyRange) {
        let is_among = |it: &mut Route| it.keys.is_empty() || it.keys.intersect(keys).is_some();
        self.exhausted.extend(self.asked.extract_if(.., is_among));
    }
}
