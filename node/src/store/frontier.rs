//! What goes into the store, and how far that has taken it.

use std::collections::BTreeMap;
use std::sync::Arc;

use watchd_proto::{Batch, History, Lsn, TableId, pb};

/// How far the ready replicas are complete. Published again on every word from the reader.
#[derive(Clone, Default)]
pub struct Frontier {
    pub history: History,
    /// Inclusive. Zero until the feed has been joined.
    pub through: Lsn,
    /// Rises while a large transaction is being applied.
    pub ordinal: u64,
    pub(super) held: Arc<BTreeMap<u64, u64>>,
    /// Wide enough for every row and event through here.
    pub schemas: Arc<BTreeMap<TableId, Arc<pb::Schema>>>,
    /// The reader's connection that this came from.
    pub feed: u64,
}

impl Frontier {
    /// Inclusive: the progress that a table may show.
    pub fn visible(&self, table: TableId) -> Lsn {
        self.held.get(&table.0).map_or(self.through, |held| Lsn(*held).min(self.through))
    }
}

/// One message of the feed.
#[derive(Default)]
pub struct Update {
    pub start: Option<pb::FeedStart>,
    pub tables: Option<pb::FeedTables>,
    pub events: Batch,
    pub through: Lsn,
    pub last_commit: Option<pb::Commit>,
}
