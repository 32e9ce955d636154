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
    BatchBuilder, Cell, Cells as RowCells, Header, Lsn, Malformed, Op, Position, TableId, pb,
};
use watchd_source::{Disputes, Reshape};

use super::routes::{Place, Route, Router, Stage, stage_of};
use super::tables::{Tables, Tracked, Writes, dispute};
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

/// A relation as the stream last described it.
struct Described {
    relation: Relation,
    /// The start of the commit record of the transaction that did.
    at: Lsn,
    /// That of its last change, and for as long as these stay the same.
    route: Option<(Arc<Route>, u64, Stage)>,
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
    router: Router,
    disputed: Disputes,
    /// Of the transactions that have ended.
    reshapes: Vec<Reshape>,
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
    commit_lsn: Lsn,
    barrier: Option<Vec<u8>>,
    /// With whether an insert has been lost.
    reseeded: BTreeSet<(TableId, bool)>,
    written: Vec<u32>,
    /// The relation that the last message described.
    described: Option<u32>,
    /// Tables whose changes were published as another's, while they were its partitions.
    strayed: BTreeSet<TableId>,
}

impl Open {
    /// Of the next change.
    fn place(&self) -> Place {
        Place {
            commit_lsn: self.commit_lsn,
            xid: self.header.xid,
            ordinal: self.header.position.ordinal,
        }
    }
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
        let mut changed =
            table.key.iter().filter(|slot| old.get(**slot) != new.get(**slot)).peekable();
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
    pub fn use_tables(&mut self, tables: Tables) -> Disputes {
        let mut disputed = Disputes::new();
        for described in self.relations.values() {
            tables.add_disputes(&described.relation, described.writes, &mut disputed);
        }
        self.router.use_tables(&tables, &mut disputed);
        self.tables = tables;
        disputed
    }

    /// Of the changes since the last call, and those of the open transaction.
    pub fn take_may_follow_ddl(&mut self) -> bool {
        let may = self.may_follow_ddl;
        self.may_follow_ddl &= self.in_transaction();
        may
    }

    pub fn take_disputed(&mut self) -> Disputes {
        std::mem::take(&mut self.disputed)
    }

    pub fn take_reshapes(&mut self) -> Vec<Reshape> {
        std::mem::take(&mut self.reshapes)
    }

    /// Whether the relation's changes become events, given the tables that we have.
    pub fn fits(&self, oid: u32) -> bool {
        let place = self.open.as_ref().map(Open::place).unwrap_or_default();
        let known = self.tables.of_relation(oid).zip(self.relations.get(&oid));
        known.is_some_and(|(table, it)| {
            self.router.fits(table, &it.relation, stage_of(table, place))
        })
    }

    pub fn decode(&mut self, message: Message<'_>) -> Result<Decoded, Malformed> {
        match message {
            Message::Begin { commit_lsn, xid, time_micros } => {
                self.open = Some(Open {
                    commit_lsn,
                    header: Header { xid, time_micros, ..Header::default() },
                    ..Open::default()
                });
            }
            Message::Commit { end_lsn } => return self.commit(end_lsn),
            Message::Relation(relation) => {
                let oid = relation.oid;
                self.may_follow_ddl = true;
                let at = self.open.as_ref().map_or(OPEN, |open| open.commit_lsn);
                let writes = self.relations.get(&oid).map(|it| it.writes).unwrap_or_default();
                self.relations.insert(oid, Described { relation, at, route: None, writes });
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
            Message::Truncate { relations } => self.truncate(&relations)?,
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
            self.tables.add_disputes(relation, *writes, &mut self.disputed);
        }
        let stamped = |it: Reshape| Reshape { at: Position { lsn: end, ..it.at }, ..it };
        self.reshapes.extend(self.router.reshapes.drain(..).map(stamped));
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

    /// A table is truncated if it is named, or all of its partitions are. Its first one stands for it.
    fn truncate(&mut self, relations: &[u32]) -> Result<(), Malformed> {
        let mut emptied = BTreeSet::new();
        for &oid in relations {
            let open = self.open.as_mut().ok_or(Malformed("stream"))?;
            let header = Header { op: Op::Truncate, ..open.header };
            open.header.position.ordinal += 1;
            open.described = None;
            self.note_write(oid);
            let Some(table) = self.tables.of_relation(oid).cloned() else { continue };
            self.may_follow_ddl = true;
            if oid != table.fingerprint.oid
                && !table.storage.leaves.iter().all(|it| relations.contains(it))
            {
                self.reseed(header, table.id, false);
            } else if emptied.insert(table.id) {
                self.flush_delete();
                self.frames.push(Header { table: table.id, ..header }, &[], &[]);
            }
        }
        Ok(())
    }

    fn note_write(&mut self, oid: u32) {
        let (Some(open), Some(Described { writes, .. })) =
            (&mut self.open, self.relations.get_mut(&oid))
        else {
            return;
        };
        if std::mem::replace(&mut writes.any, OPEN) != OPEN {
            open.written.push(oid);
        }
        if self.tables.of_relation(oid).is_none() {
            writes.ignored = OPEN;
        }
    }

    fn reseed(&mut self, header: Header, table: TableId, loses_insert: bool) {
        if self.open.as_mut().is_some_and(|open| open.reseeded.insert((table, loses_insert))) {
            self.flush_delete();
            self.frames.push(
                Header { op: Op::Reseed, table, partial: !loses_insert, ..header },
                &[],
                &[],
            );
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
        let place = open.place();
        open.header.position.ordinal += if op == Op::Update && old.is_some() { 2 } else { 1 };
        // Published by its root, a partition shows only in being described before its first change.
        let partition = open.described.take().filter(|last| *last != oid);
        // Version 14 describes no relation anew when publish_via_partition_root changes. That
        // change is a gap for every table, and later DDL is described, so the catalog is right for the rest.
        if let Entry::Vacant(vacant) = self.relations.entry(oid) {
            let Some(relation) = self.tables.describe(oid) else { return Ok(()) };
            self.may_follow_ddl = true;
            vacant.insert(Described {
                relation,
                at: place.commit_lsn,
                route: None,
                writes: Writes::default(),
            });
        }
        self.note_write(oid);
        let is_trusted = partition.is_none_or(|partition| self.check_partition(oid, partition));
        let Some(table) = self.tables.of_relation(oid).cloned() else { return Ok(()) };
        let route = self.route(&table, oid, place);
        self.may_follow_ddl |= table.fingerprint.partitioned;
        let header = Header { table: table.id, ..header };
        let places =
            route.places.as_ref().filter(|_| is_trusted && (route.is_keyed || op == Op::Insert));
        let expressed = places.ok_or(Inexpressible).and_then(|places| {
            self.express(header, oid, &table, places, old.map(|old| old.tuple), new)
        });
        if expressed.is_err() {
            // A partition that is not known may have any later change in this transaction too.
            self.reseed(header, table.id, op == Op::Insert || !is_trusted);
        }
        Ok(())
    }

    fn route(&mut self, table: &Tracked, oid: u32, place: Place) -> Arc<Route> {
        let described = self.relations.get_mut(&oid).expect("it was described before its change");
        let stage = stage_of(table, place);
        if let Some((route, ..)) = described
            .route
            .as_ref()
            .filter(|(_, generation, at)| (*generation, *at) == (self.router.generation, stage))
        {
            return route.clone();
        }
        let route = Arc::new(self.router.route(
            table,
            (&described.relation, described.at),
            place,
            &mut self.disputed,
        ));
        described.route = Some((route.clone(), self.router.generation, stage));
        route
    }

    /// For the first change of a partition that is published as `root`. Whether that is an event of the root's table.
    fn check_partition(&mut self, root: u32, partition: u32) -> bool {
        let (Some(open), Some(described)) = (&mut self.open, self.relations.get(&partition)) else {
            return true;
        };
        let id = |oid| self.tables.of_relation(oid).map(|table| table.id);
        open.strayed.extend(id(partition).filter(|own| Some(*own) != id(root)));
        let Some(table) = self.tables.of_relation(root) else { return false };
        // The transaction that makes a partition can truncate it and leave no sign. A parent's xid is below its children's.
        let may_have_made = |by: &u32| by.wrapping_sub(open.header.xid).cast_signed() >= 0;
        if table.changed.is_some() && table.storage.born.get(&partition).is_some_and(may_have_made)
        {
            let why = "a partition was written by the transaction that made it";
            dispute(&mut self.disputed, table.id, pb::Break::of_ddl(why, pb::Missed::Unspecified));
        }
        is_sound_partition(table, &described.relation)
    }

    fn express(
        &mut self,
        mut header: Header,
        relation: u32,
        table: &Tracked,
        places: &[Option<usize>],
        old: Option<Tuple<'_>>,
        new: Option<Tuple<'_>>,
    ) -> Result<(), Inexpressible> {
        let old = arrange(old, places)?;
        let mut new = arrange(new, places)?;
        let key = &table.key;
        // An unchanged value is never NULL, so a NULL in the old tuple only means "not logged".
        for (cell, old) in new.iter_mut().zip(&old) {
            if *cell == Cell::Unchanged && matches!(old, Cell::Text(_)) {
                *cell = *old;
            }
        }
        let partial = new.contains(&Cell::Unchanged);
        let same_key = |slot: &usize| old.get(*slot) == new.get(*slot);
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
        }
        Ok(())
    }
}

type Cells<'a> = smallvec::SmallVec<[Cell<'a>; 16]>;

/// A tuple's cells by slot. Empty if there is no tuple.
fn arrange<'a>(
    tuple: Option<Tuple<'a>>,
    places: &[Option<usize>],
) -> Result<Cells<'a>, Inexpressible> {
    let Some(tuple) = tuple else { return Ok(Cells::new()) };
    let cells: Cells<'a> = tuple.cells().collect();
    let cell = |place: &Option<usize>| match place.map_or(Some(&Cell::Null), |it| cells.get(it)) {
        // It could not be converted from the database's encoding.
        Some(Cell::Text(text)) if std::str::from_utf8(text).is_err() => Err(Inexpressible),
        cell => cell.copied().ok_or(Inexpressible),
    };
    places.iter().map(cell).collect()
}

fn encode_key(table: &Tracked, cells: &[Cell<'_>], key: &mut Vec<u8>) -> Result<(), Inexpressible> {
    key.clear();
    for (position, slot) in table.key.iter().enumerate() {
        let Some(Cell::Text(text)) = cells.get(*slot) else { return Err(Inexpressible) };
        table.codec.push(position, text, key).map_err(|_| Inexpressible)?;
    }
    Ok(())
}

/// Whether we know it as one of the table's partitions, and it logs the table's key.
fn is_sound_partition(table: &Tracked, partition: &Relation) -> bool {
    let known = &table.fingerprint;
    let in_key = |name: &str| known.key_columns().any(|column| column.name() == name);
    known.storage.contains_key(&partition.oid)
        && partition.columns.iter().all(|column| column.identity || !in_key(&column.name))
}
