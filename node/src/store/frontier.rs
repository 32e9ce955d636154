//! What goes into the store, and how far that has taken it.

use std::collections::BTreeMap;
use std::sync::Arc;

use watchd_proto::{Batch, History, Layout, Lsn, TableId, pb};

use super::db::Reach;
use super::frozen::FrozenRows;

/// How far the ready replicas are complete. Published again on every word from the reader.
#[derive(Clone, Default)]
pub struct Frontier {
    pub history: History,
    /// Inclusive, for the tables that do not lag. Zero until the feed has been joined.
    pub through: Lsn,
    pub(super) applied: pb::Position,
    pub(super) lagging: Arc<BTreeMap<u64, Reach>>,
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
    fn reach(&self, table: TableId) -> Reach {
        let main = Reach { through: self.through.0, applied: self.applied, ..Reach::default() };
        self.lagging.get(&table.0).copied().unwrap_or(main)
    }

    /// Inclusive: how far a table's replicas are complete.
    pub fn reached(&self, table: TableId) -> Lsn {
        Lsn(self.reach(table).through)
    }

    /// Inclusive: how far every table is complete.
    pub fn least(&self) -> Lsn {
        self.lagging.values().map(|it| Lsn(it.through)).fold(self.through, Lsn::min)
    }

    /// The tables that a large transaction has left behind.
    pub fn lagging(&self) -> impl Iterator<Item = TableId> {
        self.lagging.keys().copied().map(TableId)
    }

    /// While a table is taking in a large transaction: how many of its changes have come.
    pub fn partly_applied(&self, table: TableId) -> Option<u64> {
        Some(self.reach(table)).filter(|it| !it.is_whole()).map(|it| it.applied.ordinal)
    }

    /// Inclusive: the progress that a table may show.
    pub fn visible(&self, table: TableId) -> Lsn {
        let reached = self.reached(table);
        self.held.get(&table.0).map_or(reached, |held| Lsn(*held).min(reached))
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
    /// In place of `through`, by table.
    pub lagging: BTreeMap<u64, u64>,
    pub last_commit: Option<pb::Commit>,
}

/// What a message of the feed says of how far the tables are, with its events.
#[derive(Clone, Copy)]
pub(super) struct Claims<'a> {
    pub through: Lsn,
    pub lagging: &'a BTreeMap<u64, u64>,
}

impl Claims<'_> {
    pub fn of(self, table: u64) -> Lsn {
        self.lagging.get(&table).copied().map_or(self.through, Lsn)
    }
}

/// Changes that the feed has yet to bring.
pub struct Preview {
    /// Exclusive: it has every change above this, through its sighting.
    pub after: Lsn,
    pub events: Batch,
    pub sighting: pb::Sighting,
}
