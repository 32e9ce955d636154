//! The tables whose changes the reader passes on.

use std::collections::HashMap;
use std::sync::Arc;

use watchd_proto::{KeyCodec, Lsn, Malformed, TableId};
use watchd_source::{TrackedTable, downcast};

use crate::catalog::{Description, Fingerprint};
use crate::wire::pgoutput::{Relation, RelationColumn};

pub struct Tracked {
    pub id: TableId,
    pub fingerprint: Arc<Fingerprint>,
    pub codec: KeyCodec,
    /// The key columns that an update changes to move a row to another partition.
    pub movable: Vec<u32>,
    /// It, or one of its partitions, has lately been a part of another table.
    was_elsewhere: bool,
}

/// Inclusive: the last commits that changed a relation. Zero: none.
#[derive(Clone, Copy, Default)]
pub struct Writes {
    pub any: Lsn,
    /// While it was no tracked table's.
    pub ignored: Lsn,
}

/// A table whose partitions have changed, at a place in the stream that nothing shows.
struct Repartitioned {
    table: Arc<Tracked>,
    /// Exclusive: where that may begin.
    after: Lsn,
    before: Arc<Fingerprint>,
    /// Those that it has now or had before, whose changes may be from a time outside it.
    moved: Vec<u32>,
    /// It may also have had partitions that neither description shows.
    has_had_others: bool,
}

#[derive(Default)]
pub struct Tables {
    /// By the oid of the table, and of each of its partitions.
    tracked: HashMap<u32, Arc<Tracked>>,
    repartitioned: Vec<Repartitioned>,
}

impl Tables {
    pub fn new(tracked: &[TrackedTable]) -> Result<Self, Malformed> {
        let mut tables = Self::default();
        for TrackedTable { id, current, verified, changed_after } in tracked {
            let current: &Description = downcast(&**current);
            let verified: &Description = downcast(&**verified);
            let fingerprint = &current.fingerprint;
            let table = Arc::new(Tracked {
                id: *id,
                fingerprint: fingerprint.clone(),
                codec: KeyCodec::new(&fingerprint.schema())?,
                movable: current.movable.clone(),
                was_elsewhere: current.traces.was_elsewhere,
            });
            tables.tracked.extend(fingerprint.storage.keys().map(|oid| (*oid, table.clone())));
            if let Some(after) = changed_after.filter(|_| fingerprint.partitioned) {
                let traces = current.traces_since(verified);
                let before = verified.fingerprint.storage.keys();
                let known_gone =
                    before.filter(|oid| !fingerprint.storage.contains_key(oid)).count();
                tables.repartitioned.push(Repartitioned {
                    table,
                    after,
                    before: verified.fingerprint.clone(),
                    moved: verified.fingerprint.moved_partitions(fingerprint, traces.was_elsewhere),
                    has_had_others: ![0, known_gone].contains(&traces.lost_partitions),
                });
            }
        }
        Ok(tables)
    }

    pub fn of_relation(&self, oid: u32) -> Option<&Arc<Tracked>> {
        self.tracked.get(&oid)
    }

    /// The relation as the stream would describe it now, if it is tracked.
    pub fn describe(&self, oid: u32) -> Option<Relation> {
        let table = &self.of_relation(oid)?.fingerprint;
        let mut columns = Vec::from_iter(table.columns.iter().enumerate());
        columns.sort_by_key(|(index, _)| table.place(oid, *index));
        let columns = columns.into_iter().map(|(_, column)| RelationColumn {
            name: column.described.name.clone(),
            type_oid: column.type_oid,
            identity: true,
        });
        Some(Relation { oid, columns: columns.collect() })
    }

    /// The tables that may have got changes of this relation which were not theirs, or missed some that were.
    pub fn disputed_by(
        &self,
        relation: &Relation,
        writes: Writes,
    ) -> impl Iterator<Item = TableId> {
        let disputes = move |it: &&Repartitioned| {
            let known = &it.table.fingerprint;
            let is_new = !it.before.storage.contains_key(&relation.oid);
            if writes.any <= it.after {
                false
            } else if it.moved.contains(&relation.oid) {
                true
            } else if known.storage.contains_key(&relation.oid) {
                is_new && writes.ignored > it.after
            } else {
                let owner = self.of_relation(relation.oid);
                it.has_had_others
                    && owner.is_none_or(|owner| owner.was_elsewhere)
                    && could_be_partition(relation, known)
            }
        };
        self.repartitioned.iter().filter(disputes).map(|it| it.table.id)
    }
}

/// Whether it has the table's key and no column that the table lacks, or its columns under other names.
fn could_be_partition(relation: &Relation, table: &Fingerprint) -> bool {
    let place = |name: &str| table.columns.iter().position(|it| it.described.name == name);
    let places: Option<Vec<usize>> = relation.columns.iter().map(|it| place(&it.name)).collect();
    let mut types = [
        Vec::from_iter(relation.columns.iter().map(|column| column.type_oid)),
        Vec::from_iter(table.columns.iter().map(|column| column.type_oid)),
    ];
    types.iter_mut().for_each(|types| types.sort_unstable());
    places.is_some_and(|places| table.key.iter().all(|key| places.contains(&(*key as usize))))
        || types[0] == types[1]
}
