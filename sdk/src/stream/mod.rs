//! From many nodes' streams to one: snapshots at one version, and events in one order.

mod copy;
mod ended_logs;
mod follow;
pub mod lineage;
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
use watchd_proto::{Assignment, KeyRange, Table, Topology, pb};

use crate::error::AttemptError;

/// Cuts `keys` at the table's ranges, and names the node to ask for each piece.
pub fn route(
    topology: &Topology,
    table: &Table,
    keys: &KeyRange,
    retry: &Retry,
) -> Result<Vec<(String, KeyRange)>, AttemptError> {
    ranges_of(table, keys)
        .map(|(piece, range)| {
            Some((retry.choose_replica(topology, &range.replicas)?.to_owned(), piece))
        })
        .collect::<Option<_>>()
        .ok_or_else(|| AttemptError::Wait("a range has no node yet".into()))
}

fn ranges_of<'a>(
    table: &'a Table,
    keys: &'a KeyRange,
) -> impl Iterator<Item = (KeyRange, &'a Assignment)> {
    // An empty selection still needs a node, to learn of versions from.
    let empty = keys.is_empty().then(|| (keys.clone(), table.ranges.get(&keys.start.0)));
    table.ranges.overlapping(keys).chain(empty)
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
