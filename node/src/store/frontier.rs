//! What goes into the store, and how far that has taken it.

use std::collections::BTreeMap;
use std::sync::Arc;

use watchd_proto::{Batch, History, Layout, Lsn, TableId, pb};

use super::frozen::FrozenRows;

/// How far the ready replicas are complete. Published again on every word from the reader.
#[derive(Clone, Default)]
pub struct Frontier {
    pub history: History,
    /// Inclusive. Zero until the feed has been joined.
    pub through: Lsn,
    /// Rises while a large transaction is being applied.
    pub ordinal: u64,
    pub(super) held: Arc<BTreeMap<u64, u64>>,
    /// By table, for those that have any.
    pub unobserved: Arc<BTreeMap<u64, pb::Unobserved>>,
    /// Each is right for every version that its table may show.
    pub layouts: Arc<BTreeMap<TableId, Arc<Layout>>>,
    pub frozen: Arc<BTreeMap<TableId, Arc<FrozenRows>>>,
    /// The reader's connection that this came from.
    pub feed: u64,
    /// The start of the source's server that this came from. Zero: unknown.
    pub run: u64,
    pub(super) last_commit: pb::Commit,
    /// Of the topology that the replicas match.
    pub revision: u64,
}

impl Frontier {
    /// Inclusive: the progress that a table may show.
    pub fn visible(&self, table: TableId) -> Lsn {
        self.held.get(&table.0).map_or(self.through, |held| Lsn(*held).min(self.through))
    }

    /// The oldest version at or above `lsn` that the table may show.
    pub fn observed_from(&self, table: TableId, lsn: Lsn) -> Lsn {
        self.unobserved.get(&table.0).map_or(lsn, |unobserved| unobserved.ceiling(lsn))
    }

    /// It covers all that the node has through here.
    pub fn sighting(&self) -> Option<pb::Sighting> {
        let last_commit = Some(self.last_commit);
        (self.run != 0).then_some(pb::Sighting {
            run: self.run,
            through: self.through.0,
            last_commit,
        })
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

/// Changes that the feed has yet to bring.
pub struct Preview {
    /// Exclusive: it has every change above this, through its sighting.
    pub after: Lsn,
    pub events: Batch,
    pub sighting: pb::Sighting,
}
