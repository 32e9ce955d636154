//! From many nodes' streams to one: snapshots at one version, and events in one order.

mod follow;
#[allow(missing_docs, reason = "public only through `internal`")]
pub mod refusal;
mod run;
pub mod seek;
pub mod selection;
pub mod signal;
pub mod snapshot;
pub mod watch;

use std::collections::BTreeMap;
use std::sync::Arc;

use watchd_proto::{KeyRange, Table, Topology, pb};

use crate::cluster::patience::{Patience, Setback};

/// Cuts `keys` at the table's ranges, and names the node to ask for each piece.
pub fn route(
    topology: &Topology,
    table: &Table,
    keys: &KeyRange,
    patience: &Patience,
) -> Result<Vec<(String, KeyRange)>, Setback> {
    // An empty selection still needs a node, to learn of versions from.
    let empty = keys.is_empty().then(|| (keys.clone(), table.ranges.get(&keys.start.0)));
    let pieces = table.ranges.overlapping(keys).chain(empty);
    pieces
        .map(|(piece, range)| Some((patience.choose(topology, range)?.to_owned(), piece)))
        .collect::<Option<_>>()
        .ok_or_else(|| Setback::Wait("a range has no node yet".into()))
}

fn by_node<T>(pieces: impl IntoIterator<Item = (String, T)>) -> BTreeMap<String, Vec<T>> {
    let mut grouped: BTreeMap<String, Vec<T>> = BTreeMap::new();
    for (node, piece) in pieces {
        grouped.entry(node).or_default().push(piece);
    }
    grouped
}

/// A table's schema only grows, so the widest one reads all of its rows.
fn widen(schema: &mut Arc<pb::Schema>, other: pb::Schema) -> bool {
    let wider = other.columns.len() > schema.columns.len();
    if wider {
        *schema = Arc::new(other);
    }
    wider
}
