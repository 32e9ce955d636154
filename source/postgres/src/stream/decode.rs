//! Turns pgoutput's messages into keyed frames. No I/O.
//!
//! Ordinals must come out the same in every replay, whichever tables are tracked at the time. So
//! they count PostgreSQL's messages: one for each row or truncated table, and two for an update
//! with an old tuple, which may turn out to be a delete and an insert.
//!
//! A delete's flags say how it relates to the insert that follows, since a relay must not take an
//! update for a new row.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use watchd_proto::{
    BatchBuilder, Cell, Cells as RowCells, Header, Lsn, Malformed, Op, TableId, pb,
};

use super::tables::{Tables, Tracked, Writes};
use crate::wire::pgoutput::{Message, Old, Relation, Tuple};

/// The prefix of the logical messages that are our barriers.
pub const BARRIER_PREFIX: &str = "watchd";

pub enum Decoded {
    Nothing,
    /// A relation was described. Check the catalog, and pass on the tables, before the next message.
    Relation {
        oid: u32,
    },
    /// The transaction's frames are complete, but for their LSN. `commit` is `None` if it was empty.
    Commit {
        end: Lsn,
        commit: Option<pb::Commit>,
        barrier: Option<Vec<u8>>,
    },
}

/// How a relation's tuples become rows.
enum Route {
    Ignore,
    /// They do not fit the table as we know it. Harmless if they are older than its seed.
    Misfit(TableId),
    /// For each of the table's columns that the relation has, its place in a tuple.
    Map(Arc<Tracked>, Vec<usize>),
}

/// A relation as the stream last described it.
struct Described {
    relation: Relation,
    route: Arc<Route>,
    writes: Writes,
}

/// Stands for the open transaction's commit.
const OPEN: Lsn = Lsn(u64::MAX);

#[derive(Default)]
pub struct Decoder {
    tables: Tables,
    relations: HashMap<u32, Described>,
    /// The frames of the open transaction that have not been taken yet.
    pub frames: BatchBuilder,
    /// Tables that must end before the feed advances, since a change may or may not be theirs.
    disputed: BTreeSet<TableId>,
    /// A relation is described again after any DDL on it, but a partition not after all on its table.
    may_follow_ddl: bool,
    open: Option<Open>,
    /// The last change, if it was a delete that may be the first half of a move between partitions.
    pending: Option<PendingDelete>,
    key: Vec<u8>,
    old_key: Vec<u8>,
    row: Vec<u8>,
}

#[derive(Default)]
struct Open {
    /// Its position holds the next ordinal.
    header: Header,
    barrier: Option<Vec<u8>>,
    reseeded: BTreeSet<TableId>,
    written: Vec<u32>,
    /// The relation that the last message described.
    described: Option<u32>,
    /// Tables whose changes were published as another's, while they were its partitions.
    strayed: BTreeSet<TableId>,
}

struct PendingDelete {
    header: Header,
    relation: u32,
    key: Vec<u8>,
    row: Vec<u8>,
}

impl PendingDelete {
    /// Whether moving the deleted row would give the insert of `new` into `relation`.
    fn may_move_to(&self, table: &Tracked, relation: u32, new: &[Cell<'_>]) -> bool {
        let old: Cells<'_> = RowCells(&self.row).flatten().collect();
        let mut changed = (table.fingerprint.key.iter())
            .filter(|column| old.get(**column as usize) != new.get(**column as usize))
            .peekable();
        // Published by its root, a change does not name its partition.
        let is_same_partition = relation == self.relation && relation != table.fingerprint.oid;
        self.header.table == table.id
            && !is_same_partition
            && changed.peek().is_some()
            && changed.all(|column| table.movable.contains(column))
    }
}

/// Why a change cannot be expressed as an event.
struct Inexpressible;

impl Decoder {
    pub fn in_transaction(&self) -> bool {
        self.open.is_some()
    }

    /// Returns the tables that earlier changes dispute.
    pub fn use_tables(&mut self, tables: Tables) -> BTreeSet<TableId> {
        let mut disputed = BTreeSet::new();
        for described in self.relations.values_mut() {
            described.route = Arc::new(route(&tables, &described.relation));
            disputed.extend(tables.disputed_by(&described.relation, described.writes));
        }
        self.tables = tables;
        disputed
    }

    /// Of the changes since the last call, and those of the open transaction.
    pub fn take_may_follow_ddl(&mut self) -> bool {
        let may = self.may_follow_ddl;
        self.may_follow_ddl &= self.in_transaction();
        may
    }

    pub fn take_disputed(&mut self) -> BTreeSet<TableId> {
        std::mem::take(&mut self.disputed)
    }

    /// Whether the relation's changes become events, given the tables that we have.
    pub fn fits(&self, oid: u32) -> bool {
        self.relations.get(&oid).is_some_and(|it| matches!(*it.route, Route::Map(..)))
    }

    pub fn decode(&mut self, message: Message<'_>) -> Result<Decoded, Malformed> {
        match message {
            Message::Begin { xid, time_micros } => {
                self.open = Some(Open {
                    header: Header { xid, time_micros, ..Header::default() },
                    ..Open::default()
                });
            }
            Message::Commit { end_lsn } => return self.commit(end_lsn),
            Message::Relation(relation) => {
                let oid = relation.oid;
                self.may_follow_ddl = true;
                let route = Arc::new(route(&self.tables, &relation));
                let writes = self.relations.get(&oid).map(|it| it.writes).unwrap_or_default();
                self.relations.insert(oid, Described { relation, route, writes });
                self.open.iter_mut().for_each(|open| open.described = Some(oid));
                return Ok(Decoded::Relation { oid });
            }
            Message::Insert { relation, new } => {
                self.change(relation, Op::Insert, None, Some(new))?
            }
            Message::Update { relation, old, new } => {
                self.change(relation, Op::Update, old, Some(new))?
            }
            Message::Delete { relation, old } => {
                self.change(relation, Op::Delete, Some(old), None)?
            }
            Message::Truncate { relations } => {
                relations
                    .into_iter()
                    .try_for_each(|relation| self.change(relation, Op::Truncate, None, None))?;
            }
            Message::Logical { transactional: true, prefix, content }
                if prefix == BARRIER_PREFIX.as_bytes() =>
            {
                self.open.as_mut().ok_or(Malformed("stream"))?.barrier = Some(content.to_vec());
            }
            Message::Logical { .. } | Message::Ignored => {}
        }
        Ok(Decoded::Nothing)
    }

    fn commit(&mut self, end: Lsn) -> Result<Decoded, Malformed> {
        self.flush_delete();
        let Open { mut header, barrier, strayed, written, .. } =
            self.open.take().ok_or(Malformed("stream"))?;
        for oid in written {
            let Described { relation, writes, .. } =
                self.relations.get_mut(&oid).expect("it was described before its change");
            *writes = Writes { any: end, ignored: writes.ignored.min(end) };
            self.disputed.extend(self.tables.disputed_by(relation, *writes));
        }
        for table in strayed {
            self.frames.push(Header { op: Op::Reseed, table, ..header }, &[], &[]);
            header.position.ordinal += 1;
        }
        // Whether an empty transaction is sent at all depends on the server's version.
        let commit = (header.position.ordinal > 0 || barrier.is_some()).then(|| {
            self.frames.push(Header { op: Op::Commit, ..header }, &[], &[]);
            pb::Commit { lsn: end.0, xid: header.xid, time_micros: header.time_micros }
        });
        Ok(Decoded::Commit { end, commit, barrier })
    }

    /// Must come before any other frame is pushed.
    fn flush_delete(&mut self) {
        if let Some(PendingDelete { header, key, row, .. }) = self.pending.take() {
            self.frames.push(header, &key, &row);
        }
    }

    fn change(
        &mut self,
        oid: u32,
        op: Op,
        old: Option<Old<'_>>,
        new: Option<Tuple<'_>>,
    ) -> Result<(), Malformed> {
        let open = self.open.as_mut().ok_or(Malformed("stream"))?;
        let header = Header { op, ..open.header };
        open.header.position.ordinal += if op == Op::Update && old.is_some() { 2 } else { 1 };
        let Described { route, writes, .. } = match self.relations.entry(oid) {
            Entry::Occupied(described) => described.into_mut(),
            // Version 14 describes no relation anew when publish_via_partition_root changes. That
            // change ends every table, and later DDL is described, so the catalog is right for the rest.
            Entry::Vacant(vacant) => {
                let Some(relation) = self.tables.describe(oid) else { return Ok(()) };
                self.may_follow_ddl = true;
                let route = Arc::new(route(&self.tables, &relation));
                vacant.insert(Described { relation, route, writes: Writes::default() })
            }
        };
        let route = route.clone();
        if std::mem::replace(&mut writes.any, OPEN) != OPEN {
            open.written.push(oid);
        }
        if matches!(*route, Route::Ignore) {
            writes.ignored = OPEN;
        }
        // Published by its root, a partition shows only in being described before its first change.
        let partition = open.described.take().filter(|last| *last != oid && op != Op::Truncate);
        let partition = partition.and_then(|oid| Some(&self.relations.get(&oid)?.relation));
        let trusted = partition.is_none_or(|partition| {
            let id = |oid| self.tables.of_relation(oid).map(|table| table.id);
            open.strayed.extend(id(partition.oid).filter(|own| Some(*own) != id(oid)));
            self.tables.of_relation(oid).is_some_and(|root| is_sound_partition(root, partition))
        });
        let table = match &*route {
            Route::Ignore => return Ok(()),
            Route::Misfit(table) => *table,
            Route::Map(table, _) if !trusted => table.id,
            Route::Map(table, places) => {
                self.may_follow_ddl |= table.fingerprint.partitioned;
                let header = Header { table: table.id, ..header };
                let expressed = match op {
                    Op::Truncate if oid != table.fingerprint.oid => Err(Inexpressible),
                    _ => self.express(header, oid, table, places, old.map(|old| old.tuple), new),
                };
                if expressed.is_ok() {
                    return Ok(());
                }
                table.id
            }
        };
        if self.open.as_mut().is_some_and(|open| open.reseeded.insert(table)) {
            self.flush_delete();
            self.frames.push(Header { op: Op::Reseed, table, ..header }, &[], &[]);
        }
        Ok(())
    }

    fn express(
        &mut self,
        mut header: Header,
        relation: u32,
        table: &Tracked,
        places: &[usize],
        old: Option<Tuple<'_>>,
        new: Option<Tuple<'_>>,
    ) -> Result<(), Inexpressible> {
        let old = arrange(old, places)?;
        let mut new = arrange(new, places)?;
        let key = &table.fingerprint.key;
        // An unchanged value is never NULL, so a NULL in the old tuple only means "not logged".
        for (cell, old) in new.iter_mut().zip(&old) {
            if *cell == Cell::Unchanged && matches!(old, Cell::Text(_)) {
                *cell = *old;
            }
        }
        let partial = new.contains(&Cell::Unchanged);
        let same_key = |column: &u32| old.get(*column as usize) == new.get(*column as usize);
        let deletes = !old.is_empty() && !key.iter().all(same_key);
        if !new.is_empty() {
            encode_key(table, &new, &mut self.key)?;
        }
        if let Some(pending) = self.pending.as_mut().filter(|_| header.op == Op::Insert) {
            pending.header.maybe_moved = pending.header.position.ordinal + 1
                == header.position.ordinal
                && pending.may_move_to(table, relation, &new);
        }
        self.flush_delete();

        if deletes {
            encode_key(table, &old, &mut self.old_key)?;
            self.row.clear();
            for (column, cell) in (0..).zip(&old) {
                if key.contains(&column) { *cell } else { Cell::Null }.write(&mut self.row);
            }
            if header.op == Op::Delete && !table.movable.is_empty() {
                let key = self.old_key.clone();
                self.pending = Some(PendingDelete { header, relation, key, row: self.row.clone() });
                return Ok(());
            }
            let rekeyed = header.op == Op::Update;
            let delete = Header { op: Op::Delete, partial, rekeyed, ..header };
            self.frames.push(delete, &self.old_key, &self.row);
            header.op = Op::Insert;
            header.position.ordinal += 1;
        }
        if !new.is_empty() {
            self.row.clear();
            new.iter().for_each(|cell| cell.write(&mut self.row));
            self.frames.push(Header { partial, ..header }, &self.key, &self.row);
        } else if header.op == Op::Truncate {
            self.frames.push(header, &[], &[]);
        }
        Ok(())
    }
}

type Cells<'a> = smallvec::SmallVec<[Cell<'a>; 16]>;

/// A tuple's cells in the table's order. Empty if there is no tuple.
fn arrange<'a>(tuple: Option<Tuple<'a>>, places: &[usize]) -> Result<Cells<'a>, Inexpressible> {
    let Some(tuple) = tuple else { return Ok(Cells::new()) };
    let cells: Cells<'a> = tuple.cells().collect();
    let cell = |place: &usize| match cells.get(*place) {
        // It could not be converted from the database's encoding.
        Some(Cell::Text(text)) if std::str::from_utf8(text).is_err() => Err(Inexpressible),
        cell => cell.copied().ok_or(Inexpressible),
    };
    places.iter().map(cell).collect()
}

fn encode_key(table: &Tracked, cells: &[Cell<'_>], key: &mut Vec<u8>) -> Result<(), Inexpressible> {
    key.clear();
    for (position, column) in table.fingerprint.key.iter().enumerate() {
        let Some(Cell::Text(text)) = cells.get(*column as usize) else { return Err(Inexpressible) };
        table.codec.push(position, text, key).map_err(|_| Inexpressible)?;
    }
    Ok(())
}

/// Whether we know it as one of the table's partitions, and it logs the table's key.
fn is_sound_partition(table: &Tracked, partition: &Relation) -> bool {
    let known = &table.fingerprint;
    let in_key = |name: &str| {
        known.key.iter().any(|column| known.columns[*column as usize].described.name == name)
    };
    known.storage.contains_key(&partition.oid)
        && partition.columns.iter().all(|column| column.identity || !in_key(&column.name))
}

fn route(tables: &Tables, relation: &Relation) -> Route {
    let Some(table) = tables.of_relation(relation.oid) else { return Route::Ignore };
    let known = &table.fingerprint;
    // By place as well as by name, since columns can trade names. A relation from before a column
    // was added has only the first ones.
    let places: Vec<usize> = (known.columns.iter().enumerate())
        .map_while(|(index, column)| {
            let place = known.place(relation.oid, index);
            let sent = relation.columns.get(place)?;
            (sent.name == column.described.name && sent.type_oid == column.type_oid)
                .then_some(place)
        })
        .collect();
    // A partitioned table's own replica identity is not the one that is logged.
    let logged = |place: &usize| {
        relation.columns[*place].identity || (known.partitioned && relation.oid == known.oid)
    };
    let keyed = known.key.iter().all(|column| places.get(*column as usize).is_some_and(logged));
    if keyed && places.len() == relation.columns.len() {
        Route::Map(table.clone(), places)
    } else {
        Route::Misfit(table.id)
    }
}
