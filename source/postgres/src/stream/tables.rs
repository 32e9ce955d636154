//! The tables whose changes the reader passes on.

use std::collections::HashMap;
use std::sync::Arc;

use watchd_proto::{KeyCodec, Malformed, TableId};
use watchd_source::{TrackedTable, downcast};

use crate::catalog::{Description, Fingerprint, fingerprint_of};

pub struct Tracked {
    pub id: TableId,
    pub fingerprint: Arc<Fingerprint>,
    pub codec: KeyCodec,
    /// The key columns that an update changes to move a row to another partition.
    pub movable: Vec<u32>,
}

#[derive(Default)]
pub struct Tables {
    /// By the oid of the table, and of each of its partitions.
    tracked: HashMap<u32, Arc<Tracked>>,
    /// By oid: see [`Fingerprint::moved_partitions`].
    moved: HashMap<u32, Vec<(TableId, Option<u32>)>>,
}

impl Tables {
    pub fn new(tracked: &[TrackedTable]) -> Result<Self, Malformed> {
        let mut tables = Self::default();
        for TrackedTable { id, current, verified } in tracked {
            let Description { fingerprint, movable } = downcast(&**current);
            for (oid, before) in fingerprint_of(&**verified).moved_partitions(fingerprint) {
                tables.moved.entry(oid).or_default().push((*id, before));
            }
            let table = Arc::new(Tracked {
                id: *id,
                fingerprint: fingerprint.clone(),
                codec: KeyCodec::new(&fingerprint.schema())?,
                movable: movable.clone(),
            });
            tables.tracked.extend(fingerprint.storage.keys().map(|oid| (*oid, table.clone())));
        }
        Ok(tables)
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
