//! Turns changes into keyed frames, once it is known how each is to be read.
//!
//! A delete's flags say how it relates to the insert that follows, since a relay must not take an
//! update for a new row.

use std::collections::BTreeSet;
use std::sync::Arc;

use watchd_proto::{BatchBuilder, Cell, Cells as RowCells, Header, Op, TableId};

use super::routes::Route;
use super::tables::Tracked;
use crate::wire::pgoutput::{Change, Tuple};

/// How a relation's changes become frames.
#[derive(Clone)]
pub struct Target {
    pub table: Arc<Tracked>,
    pub route: Arc<Route>,
    /// False for the first change of a partition that is not known to be the table's.
    pub is_trusted: bool,
}

#[derive(Default)]
pub struct Framer {
    pub frames: BatchBuilder,
    /// The last change, if it was a delete that may be the first half of a move between partitions.
    pending: Option<PendingDelete>,
    /// In this transaction, with whether only updates and deletes have been lost.
    reseeded: BTreeSet<(TableId, bool)>,
    key: Vec<u8>,
    old_key: Vec<u8>,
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

impl Framer {
    /// `header` has the change's position and transaction.
    pub fn push_change(&mut self, header: Header, change: &Change<'_>, target: &Target) {
        let Target { table, route, is_trusted } = target;
        let header = Header { op: change.op, table: table.id, ..header };
        let is_insert = header.op == Op::Insert;
        let places = route.places.as_ref().filter(|_| *is_trusted && (route.is_keyed || is_insert));
        let expressed = places
            .ok_or(Inexpressible)
            .and_then(|places| self.express(header, change, table, places));
        if expressed.is_err() {
            // A partition that is not known may have any later change in this transaction too.
            self.push_bare(Header { op: Op::Reseed, partial: !is_insert && *is_trusted, ..header });
        }
    }

    /// A frame with no row.
    pub fn push_bare(&mut self, header: Header) {
        if header.op != Op::Reseed || self.reseeded.insert((header.table, header.partial)) {
            self.flush_delete();
            self.frames.push(header, &[], &[]);
        }
    }

    /// After a transaction's last change.
    pub fn finish(&mut self) {
        self.flush_delete();
        self.reseeded.clear();
    }

    /// Must come before any other frame is pushed.
    fn flush_delete(&mut self) {
        if let Some(PendingDelete { header, key, row, .. }) = self.pending.take() {
            self.frames.push(header, &key, &row);
        }
    }

    fn express(
        &mut self,
        mut header: Header,
        change: &Change<'_>,
        table: &Tracked,
        places: &[Option<usize>],
    ) -> Result<(), Inexpressible> {
        let relation = change.relation;
        let old = arrange(change.old.map(|old| old.tuple), places)?;
        let mut new = arrange(change.new, places)?;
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
            let cells = (0..).zip(&old);
            let cells = cells.map(|(slot, it)| if key.contains(&slot) { *it } else { Cell::Null });
            if header.op == Op::Delete && !table.movable.is_empty() {
                let mut row = Vec::new();
                cells.for_each(|cell| cell.write(&mut row));
                let key = self.old_key.clone();
                self.pending = Some(PendingDelete { header, relation, key, row });
                return Ok(());
            }
            let rekeyed = header.op == Op::Update;
            let delete = Header { op: Op::Delete, partial, rekeyed, ..header };
            self.frames.push_cells(delete, &self.old_key, cells);
            header.op = Op::Insert;
            header.position.ordinal += 1;
        }
        if !new.is_empty() {
            self.frames.push_cells(Header { partial, ..header }, &self.key, new);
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
