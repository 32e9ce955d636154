//! The tables whose changes the reader passes on.

use std::collections::HashMap;
use std::sync::Arc;

use watchd_proto::{KeyCodec, Malformed, TableId};

use crate::source::catalog::Fingerprint;

pub struct Tracked {
    pub id: TableId,
    pub fingerprint: Arc<Fingerprint>,
    pub codec: KeyCodec,
    /// The key columns that an update changes to move a row to another partition.
    pub movable: Vec<u32>,
}

impl Tracked {
    pub fn new(
        id: TableId,
        fingerprint: Arc<Fingerprint>,
        movable: Vec<u32>,
    ) -> Result<Self, Malformed> {
        Ok(Self { id, codec: KeyCodec::new(&fingerprint.schema())?, fingerprint, movable })
    }
}

#[derive(Default)]
pub struct Tables {
    /// By the oid of the table, and of each of its partitions.
    tracked: HashMap<u32, Arc<Tracked>>,
    /// By oid: see [`Fingerprint::moved_partitions`].
    moved: HashMap<u32, Vec<(TableId, Option<u32>)>>,
}

impl Tables {
    /// `accepted` is the last fingerprint under which the table's copies were known to be right.
    pub fn add(&mut self, table: Tracked, accepted: &Fingerprint) {
        for (oid, before) in accepted.moved_partitions(&table.fingerprint) {
            self.moved.entry(oid).or_default().push((table.id, before));
        }
        let table = Arc::new(table);
        self.tracked.extend(table.fingerprint.storage.keys().map(|oid| (*oid, table.clone())));
    }

    pub fn of_relation(&self, oid: u32) -> Option<&Arc<Tracked>> {
        self.tracked.get(&oid)
    }

    /// The tables that a change to a relation, by transaction `xid`, may or may not belong to.
    pub fn disputing(&self, oid: u32, xid: u32) -> impl Iterator<Item = TableId> {
        let is_older = move |other: u32| (xid.wrapping_sub(other) as i32) < 0;
        let moved = self.moved.get(&oid).into_iter().flatten();
        moved.filter(move |(_, before)| before.is_none_or(is_older)).map(|(table, _)| *table)
    }
}
