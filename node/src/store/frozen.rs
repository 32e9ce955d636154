//! A table's rows as they last were before a hold, a break or a large transaction, for readers that take any version.
//!
//! The rows on disk go on changing, so these are a snapshot of RocksDB, and a restart loses them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use watchd_proto::{Layout, Span, TableId, Version, pb};

use super::db::DbSnapshot;
use super::replica::Piece;

/// How long they outlast this node's repair, for scans that also need a node which is not done.
const GRACE: Duration = Duration::from_secs(300);

pub struct FrozenRows {
    pub(super) snapshot: Arc<DbSnapshot>,
    pub version: Version,
    pub sighting: Option<pb::Sighting>,
    pub layout: Arc<Layout>,
    /// In key order.
    pub(super) pieces: Vec<Piece>,
}

impl FrozenRows {
    /// The pieces that have `span`, if they cover all of it.
    pub fn cover(&self, span: &Span) -> Option<Vec<Piece>> {
        let within =
            |it: &Piece| Some(Piece { keys: it.keys.intersect(&span.keys)?, ..it.clone() });
        let pieces = Vec::from_iter(self.pieces.iter().filter_map(within));
        span.keys.without(pieces.iter().map(|piece| &piece.keys)).is_empty().then_some(pieces)
    }
}

#[derive(Default)]
pub struct Freezer {
    pub tables: Arc<BTreeMap<TableId, Arc<FrozenRows>>>,
    /// When each was last seen to need a repair.
    broken_at: BTreeMap<TableId, Instant>,
}

impl Freezer {
    pub fn put(&mut self, table: TableId, rows: FrozenRows) {
        Arc::make_mut(&mut self.tables).insert(table, Arc::new(rows));
    }

    pub fn retain(&mut self, keep: impl Fn(TableId, &FrozenRows) -> bool) {
        if !self.tables.iter().all(|(table, rows)| keep(*table, rows)) {
            Arc::make_mut(&mut self.tables).retain(|table, rows| keep(*table, rows));
        }
    }

    /// Drops those that are of no more use.
    pub fn thaw(&mut self, held: &BTreeSet<TableId>, broken: &BTreeSet<TableId>) {
        let mut broken_at = std::mem::take(&mut self.broken_at);
        broken_at.extend(broken.iter().map(|table| (*table, Instant::now())));
        broken_at.retain(|_, at| at.elapsed() < GRACE);
        self.retain(|table, _| held.contains(&table) || broken_at.contains_key(&table));
        self.broken_at = broken_at;
    }
}
