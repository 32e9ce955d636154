//! The tables whose changes the reader passes on.

use std::sync::Arc;

use foldhash::HashMap;
use watchd_proto::{KeyCodec, Layout, Lsn, Malformed, TableId, pb};
use watchd_source::{Disputes, TableDescription, TrackedTable, downcast};

use super::columns::Columns;
use crate::catalog::{Description, Fingerprint, Storage};
use crate::wire::pgoutput::{Relation, RelationColumn};

pub struct Tracked {
    pub id: TableId,
    pub fingerprint: Arc<Fingerprint>,
    pub codec: KeyCodec,
    pub storage: Arc<Storage>,
    /// The slots of its key, and those of them that an update changes to move a row to another partition.
    pub key: Vec<usize>,
    pub movable: Vec<usize>,
    /// As in [`TrackedTable`].
    pub layout: Layout,
    pub changed: Option<pb::Interval>,
    pub settled_through: Lsn,
    /// Its columns before and after the DDL in `changed`.
    pub verified: Columns,
    pub current: Columns,
    /// Every slot of `current` in the order in which the table has their columns, and by oid for
    /// the partitions that have another.
    order: Vec<usize>,
    other_orders: HashMap<u32, Vec<usize>>,
    /// It, or one of its partitions, has lately been a part of another table.
    was_elsewhere: bool,
    /// The DDL in `changed` has taken partitions from it, which earlier changes may have left rows in.
    pub has_lost_partitions: bool,
}

fn columns_of(slots: Vec<pb::Slot>, table: &Fingerprint) -> Columns {
    let type_oid = |slot: &pb::Slot| table.column(slot.number as i16).map_or(0, |it| it.type_oid);
    Columns { type_oids: slots.iter().map(type_oid).collect(), slots }
}

/// The slots of a relation's columns, in its order.
fn slots_in_order(columns: &Columns, table: &Fingerprint, relation: u32) -> Vec<usize> {
    let mut indexes = Vec::from_iter(0..table.columns.len());
    indexes.sort_by_key(|index| table.place(relation, *index));
    indexes.into_iter().filter_map(|index| slot_of(columns, table, index)).collect()
}

fn slot_of(columns: &Columns, table: &Fingerprint, index: usize) -> Option<usize> {
    columns.slots.iter().position(|slot| slot.number == i32::from(table.columns[index].number))
}

impl Tracked {
    fn new(table: &TrackedTable) -> Result<Self, Malformed> {
        let now: &Description = downcast(&*table.current);
        let before = &downcast::<Description>(&*table.verified).fingerprint;
        let fingerprint = &now.fingerprint;
        let verified = columns_of(table.layout.slots.clone(), before);
        let current = columns_of(now.slots(&*table.verified, &verified.slots), fingerprint);
        // Every relation gets a new column at its end.
        let extended = |relation| {
            let added = verified.slots.len()..current.slots.len();
            Vec::from_iter(slots_in_order(&verified, before, relation).into_iter().chain(added))
        };
        let attached = fingerprint.reordered.keys().filter(|oid| !before.storage.contains_key(oid));
        let attached = attached.map(|oid| (*oid, slots_in_order(&current, fingerprint, *oid)));
        let movable =
            now.movable.iter().filter_map(|it| slot_of(&current, fingerprint, *it as usize));
        Ok(Self {
            id: table.id,
            fingerprint: fingerprint.clone(),
            codec: KeyCodec::new(&fingerprint.schema())?,
            storage: now.storage.clone(),
            key: table.layout.key.iter().map(|slot| *slot as usize).collect(),
            movable: movable.collect(),
            layout: Layout::new((*table.layout).clone()),
            changed: table.changed,
            settled_through: table.settled_through,
            order: extended(before.oid),
            other_orders: before
                .reordered
                .keys()
                .map(|oid| (*oid, extended(*oid)))
                .chain(attached)
                .collect(),
            was_elsewhere: now.traces.was_elsewhere,
            has_lost_partitions: before
                .storage
                .keys()
                .any(|oid| !fingerprint.storage.contains_key(oid)),
            verified,
            current,
        })
    }

    pub fn order(&self, relation: u32) -> &[usize] {
        self.other_orders.get(&relation).unwrap_or(&self.order)
    }

    /// The table's oid, unless the relation has an order of its own.
    pub fn ordered_as(&self, relation: u32) -> u32 {
        if self.other_orders.contains_key(&relation) { relation } else { self.fingerprint.oid }
    }
}

pub fn dispute(disputes: &mut Disputes, table: TableId, new: pb::Break) {
    let all = disputes.remove(&table).map_or(new.clone(), |known| known.and(&new));
    disputes.insert(table, all);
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
        for table @ TrackedTable { current, verified, changed, .. } in tracked {
            let current: &Description = downcast(&**current);
            let verified: &Description = downcast(&**verified);
            let fingerprint = &current.fingerprint;
            let table = Arc::new(Tracked::new(table)?);
            tables.tracked.extend(fingerprint.storage.keys().map(|oid| (*oid, table.clone())));
            if let Some(after) = changed.filter(|_| fingerprint.partitioned).map(|it| Lsn(it.after))
            {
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

    pub fn all(&self) -> impl Iterator<Item = &Arc<Tracked>> {
        self.tracked
            .iter()
            .filter(|(oid, table)| table.fingerprint.oid == **oid)
            .map(|(_, table)| table)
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

    /// Adds the tables that may have got changes of this relation which were not theirs, or missed some that were.
    pub fn add_disputes(&self, relation: &Relation, writes: Writes, disputes: &mut Disputes) {
        let is_disputed = move |it: &&Repartitioned| {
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
        let why = "a partition was written and was attached or detached, in unknown order";
        for it in self.repartitioned.iter().filter(is_disputed) {
            let broken = pb::Break { after: it.after.0, ..pb::Break::of_ddl(why, pb::Missed::Any) };
            dispute(disputes, it.table.id, broken);
        }
    }

    /// For a commit that has just been read. In a backlog it can be from before its relation moved,
    /// and was still taken to be where it is now.
    pub fn add_early_disputes(&self, relation: u32, commit: Lsn, disputes: &mut Disputes) {
        let why =
            "a partition was written, and was attached or detached before watchd had read that";
        let is_early = |it: &&Repartitioned| commit <= it.after && it.moved.contains(&relation);
        for it in self.repartitioned.iter().filter(is_early) {
            dispute(disputes, it.table.id, pb::Break::of_ddl(why, pb::Missed::Any));
        }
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
