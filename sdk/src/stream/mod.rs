//! From many nodes' streams to one: snapshots at one version, and events in one order.

mod copy;
mod ended_logs;
mod follow;
pub mod lineage;
pub mod node_snapshot;
mod open_commit;
pub mod patch;
pub mod refusal;
pub mod seek;
pub mod selection;
pub mod signal;
pub mod snapshot;
mod task;
pub mod watch;

use std::collections::BTreeMap;
use std::sync::Arc;

use watchd_net::cluster::Retry;
use watchd_proto::{Assignment, KeyRange, Span, Table, TableId, Topology, pb};

use crate::error::AttemptError;

/// Some keys of one range, and the node to ask for them.
#[derive(Clone, PartialEq)]
pub struct Route {
    pub node: String,
    pub keys: KeyRange,
    /// If not zero: the id of the range, to which the node must cut `keys` down.
    range: u64,
    /// The revision of the range's last repair, which the node must have heard of.
    pub repaired: u64,
}

impl Route {
    fn new(node: &str, table: &Table, (keys, range): (KeyRange, &Assignment)) -> Self {
        let id = if table.hides_keys { range.id.0 } else { 0 };
        Self { node: node.to_owned(), keys, range: id, repaired: range.last_repair }
    }

    pub fn span(&self, table: TableId) -> pb::Span {
        pb::Span { range: self.range, ..Span { table, keys: self.keys.clone() }.into() }
    }
}

/// Cuts `keys` at the table's ranges, and names the node to ask for each piece.
pub fn route(
    topology: &Topology,
    table: &Table,
    keys: &KeyRange,
    retry: &Retry,
) -> Result<Vec<Route>, AttemptError> {
    route_by(table, keys, |replicas| retry.choose_replica(topology, replicas))
}

fn route_by<'a>(
    table: &'a Table,
    keys: &'a KeyRange,
    mut choose: impl FnMut(&'a [String]) -> Option<&'a str>,
) -> Result<Vec<Route>, AttemptError> {
    let routes = ranges_of(table, keys).into_iter();
    routes
        .map(|(keys, range)| Some(Route::new(choose(&range.replicas)?, table, (keys, range))))
        .collect::<Option<_>>()
        .ok_or_else(|| AttemptError::Wait("a range has no node yet".into()))
}

fn ranges_of<'a>(table: &'a Table, keys: &'a KeyRange) -> Vec<(KeyRange, &'a Assignment)> {
    if keys.is_empty() {
        // An empty selection still needs a node, to learn of versions from.
        vec![(keys.clone(), table.ranges.get(&keys.start.0))]
    } else if table.hides_keys {
        table.ranges.values().map(|range| (keys.clone(), range)).collect()
    } else {
        table.ranges.overlapping(keys).collect()
    }
}

fn by_node<T>(pieces: impl IntoIterator<Item = (String, T)>) -> BTreeMap<String, Vec<T>> {
    let mut grouped: BTreeMap<String, Vec<T>> = BTreeMap::new();
    for (node, piece) in pieces {
        grouped.entry(node).or_default().push(piece);
    }
    grouped
}

/// Between two alters a table's schema can only grow, so the widest one reads all of its rows.
fn widen(schema: &mut Arc<pb::Schema>, other: pb::Schema) -> bool {
    let wider = other.columns.len() > schema.columns.len();
    if wider {
        *schema = Arc::new(other);
    }
    wider
}
