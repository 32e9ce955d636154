//! A table's columns through time, and where its stored rows keep them.
//!
//! Nodes store a row as one cell for each *slot*. A new column takes the next slot, and the rows that
//! end before it have its fill. A dropped column's slot is hidden. So an alter touches no row, and
//! every replay of the log stores a change in the same way. Consumers get rows in the [`Shape`] of
//! their position.

use std::sync::Arc;

use bytes::Bytes;
use smallvec::SmallVec;

use crate::{Cell, Cells, Position, pb};

/// Past these, the oldest alteration is forgotten, and the oldest two breaks become one.
const ALTERATIONS_MAX: usize = 64;
const BREAKS_MAX: usize = 8;
const SLOTS_MAX: usize = 3200;

impl pb::Layout {
    /// Of a table that nothing has happened to.
    pub fn of(schema: &pb::Schema) -> Self {
        let slot = |(index, column): (usize, &pb::Column)| pb::Slot {
            column: Some(column.clone()),
            number: schema.column_numbers.get(index).copied().unwrap_or(0),
            fill: None,
        };
        let slots = schema.columns.iter().enumerate().map(slot).collect();
        Self { slots, key: schema.key.clone(), ..Self::default() }
    }

    /// Gives the table `slots` from `at` on. They must continue the present ones, and may leave out
    /// hidden ones at the end.
    pub fn alter(&mut self, at: Position, xid: u32, slots: &[pb::Slot]) {
        self.slots.resize(self.slots.len().max(slots.len()), pb::Slot::default());
        let mut alteration = pb::Alteration { at: Some(at.into()), xid, ..Default::default() };
        for (index, slot) in (0..).zip(&mut self.slots) {
            let mut new = slots.get(index as usize).cloned().unwrap_or_default();
            // Consumers have been given it.
            if slot.column.is_some() && new.column.is_some() {
                new.fill = slot.fill.clone();
            }
            if *slot != new {
                alteration.before.insert(index, std::mem::replace(slot, new));
            }
        }
        if !alteration.before.is_empty() {
            self.alterations.push(alteration);
        }
        if self.alterations.len() > ALTERATIONS_MAX {
            self.floor = self.alterations.remove(0).at;
        }
    }

    /// The slots for a table whose columns are known by their names alone. `None` if its key is
    /// another, or if it would have too many.
    pub fn slots_by_name(&self, schema: &pb::Schema) -> Option<Vec<pb::Slot>> {
        let mut slots = vec![pb::Slot::default(); self.slots.len()];
        let mut places = Vec::new();
        for new in Self::of(schema).slots {
            let name = |slot: &pb::Slot| slot.column.as_ref().map(|it| it.name.clone());
            let place =
                self.slots.iter().position(|old| name(old) == name(&new)).unwrap_or(slots.len());
            slots.resize(slots.len().max(place + 1), pb::Slot::default());
            slots[place] =
                pb::Slot { fill: self.slots.get(place).and_then(|it| it.fill.clone()), ..new };
            places.push(place as u32);
        }
        let is_same = |slot: &u32| {
            let columns = self.slots[*slot as usize]
                .column
                .as_ref()
                .zip(slots[*slot as usize].column.as_ref());
            columns.is_some_and(|(old, new)| old.is_read_as(new))
        };
        let key = schema.key.iter().map(|column| places[*column as usize]);
        (key.eq(self.key.iter().copied())
            && self.key.iter().all(is_same)
            && slots.len() <= SLOTS_MAX)
            .then_some(slots)
    }

    /// Call it once the revision has risen.
    pub fn add_break(&mut self, new: pb::Break) {
        self.breaks.push(pb::Break { revision: self.revision, ..new });
        if self.breaks.len() > BREAKS_MAX {
            let oldest = self.breaks.remove(0);
            self.breaks[0] = oldest.and(&self.breaks[0]);
        }
    }

    /// All that has broken a replica which was loaded under `revision`.
    pub fn break_since(&self, revision: u64) -> Option<pb::Break> {
        let mut later = self.breaks.iter().filter(|it| it.revision > revision);
        let first = later.next()?.clone();
        Some(later.fold(first, pb::Break::and))
    }
}

impl pb::Break {
    /// For DDL that may have changed rows.
    pub fn of_ddl(why: impl Into<String>, missed: pb::Missed) -> Self {
        let cause = Some(pb::Reason::SchemaChanged.because(why));
        Self { cause, missed: missed.into(), ..Self::default() }
    }

    /// Both as one, under the cause of the worse.
    pub fn and(self, later: &Self) -> Self {
        let is_worse = (later.missed, later.is_certain) > (self.missed, self.is_certain);
        Self {
            revision: self.revision.max(later.revision),
            after: self.after.min(later.after),
            cause: if is_worse { later.cause.clone() } else { self.cause },
            missed: self.missed.max(later.missed),
            is_certain: self.is_certain || later.is_certain,
            is_guess: self.is_guess || later.is_guess,
            is_rerouted: self.is_rerouted || later.is_rerouted,
        }
    }
}

impl pb::Alter {
    /// Whether a consumer that knows only `schema` lines stays right: columns are only added, as NULL.
    pub fn is_widening(&self, before: &pb::Schema) -> bool {
        let columns = self.schema.iter().flat_map(|schema| &schema.columns);
        let is_kept =
            |(index, (new, origin)): (usize, (&pb::Column, &pb::ColumnOrigin))| match before
                .columns
                .get(index)
            {
                Some(old) => {
                    origin.index == Some(index as u32)
                        && old.name == new.name
                        && old.is_read_as(new)
                }
                None => origin.index.is_none() && origin.fill.is_none(),
            };
        self.origins.len() >= before.columns.len()
            && columns.zip(&self.origins).enumerate().all(is_kept)
    }
}

impl pb::Column {
    /// Whether one text is the same typed value, and the same key, in both.
    pub fn is_read_as(&self, other: &Self) -> bool {
        (self.kind, self.array) == (other.kind, other.array)
    }
}

/// A [`pb::Layout`] with its shapes worked out.
#[derive(Debug)]
pub struct Layout {
    pub stored: pb::Layout,
    /// The first is from before every alteration, and one follows for each.
    shapes: Vec<Shape>,
}

/// A table's columns for a time.
#[derive(Debug)]
pub struct Shape {
    pub schema: Arc<pb::Schema>,
    /// For each column, its slot and its fill.
    pub columns: Vec<(usize, Option<Bytes>)>,
    /// Stored rows can be shown as they are.
    pub is_plain: bool,
}

impl Layout {
    pub fn new(stored: pb::Layout) -> Self {
        let mut slots = stored.slots.clone();
        let mut shapes = vec![Shape::new(&slots, &stored.key)];
        for alteration in stored.alterations.iter().rev() {
            for (index, slot) in (0..).zip(&mut slots) {
                alteration.before.get(&index).inspect(|before| slot.clone_from(before));
            }
            shapes.push(Shape::new(&slots, &stored.key));
        }
        shapes.reverse();
        Self { stored, shapes }
    }

    fn count_through(&self, position: Position) -> usize {
        let at = |it: &pb::Alteration| Position::from(it.at.unwrap_or_default());
        self.stored.alterations.partition_point(|it| at(it) <= position)
    }

    pub fn at(&self, position: Position) -> &Shape {
        &self.shapes[self.count_through(position)]
    }

    pub fn latest(&self) -> &Shape {
        &self.shapes[self.shapes.len() - 1]
    }

    /// One more than there are alterations.
    pub fn shapes(&self) -> &[Shape] {
        &self.shapes
    }

    /// The shapes from the one at `first` to the one at `last`.
    pub fn between(&self, first: Position, last: Position) -> &[Shape] {
        &self.shapes[self.count_through(first.min(last))..=self.count_through(last)]
    }

    /// Inclusive: the oldest position whose shape is known.
    pub fn floor(&self) -> Position {
        self.stored.floor.unwrap_or_default().into()
    }

    /// Those above `after`, each with the shape that it ends. They name no table.
    pub fn alters_after(&self, after: Position) -> impl Iterator<Item = (&Shape, pb::Alter)> {
        let steps = self.stored.alterations.iter().zip(self.shapes.array_windows());
        steps.skip(self.count_through(after)).map(|(alteration, [old, new])| {
            let origin = |(slot, fill): &(usize, Option<Bytes>)| {
                let index = old.index_of(*slot).map(|index| index as u32);
                pb::ColumnOrigin { index, fill: fill.clone().filter(|_| index.is_none()) }
            };
            let origins = new.columns.iter().map(origin).collect();
            let schema = Some((*new.schema).clone());
            (old, pb::Alter { table: 0, at: alteration.at, schema, origins })
        })
    }
}

impl Shape {
    fn new(slots: &[pb::Slot], key: &[u32]) -> Self {
        let mut shown =
            Vec::from_iter(slots.iter().enumerate().filter(|(_, it)| it.column.is_some()));
        shown.sort_by_key(|(_, slot)| slot.number);
        let index_of = |slot: &u32| shown.iter().position(|(index, _)| *index == *slot as usize);
        let schema = pb::Schema {
            columns: shown.iter().flat_map(|(_, slot)| slot.column.clone()).collect(),
            key: key.iter().filter_map(index_of).map(|index| index as u32).collect(),
            column_numbers: shown.iter().map(|(_, it)| it.number).filter(|it| *it != 0).collect(),
        };
        let columns = Vec::from_iter(shown.iter().map(|(index, slot)| (*index, slot.fill.clone())));
        let is_plain = columns.iter().cloned().eq((0..slots.len()).map(|index| (index, None)));
        Self { schema: Arc::new(schema), columns, is_plain }
    }

    /// The column that a slot has.
    pub fn index_of(&self, slot: usize) -> Option<usize> {
        self.columns.iter().position(|(own, _)| *own == slot)
    }

    /// Each column's cell of a stored row.
    pub fn cells<'a>(&'a self, stored: &'a [u8]) -> impl Iterator<Item = Cell<'a>> {
        let stored: SmallVec<[Cell<'a>; 32]> = Cells(stored).flatten().collect();
        (self.columns.iter()).map(move |(slot, fill)| {
            stored.get(*slot).copied().unwrap_or(Cell::of(fill.as_deref()))
        })
    }

    /// A stored row as consumers get it. `buffer` is used unless that is the same.
    pub fn show<'a>(&self, stored: &'a [u8], buffer: &'a mut Vec<u8>) -> &'a [u8] {
        if self.is_plain {
            return stored;
        }
        buffer.clear();
        self.cells(stored).for_each(|cell| cell.write(buffer));
        buffer
    }

    /// A stored row with only the key's columns set, as a delete has it.
    pub fn key_cells(&self, stored: &[u8]) -> Vec<u8> {
        let mut shown = Vec::new();
        for (column, cell) in (0..).zip(self.cells(stored)) {
            if self.schema.key.contains(&column) { cell } else { Cell::Null }.write(&mut shown);
        }
        self.store(&shown, &mut Vec::new()).to_vec()
    }

    /// The inverse of [`Self::show`], for a row that has every column.
    pub fn store<'a>(&self, shown: &'a [u8], buffer: &'a mut Vec<u8>) -> &'a [u8] {
        if self.is_plain {
            return shown;
        }
        let width = self.columns.iter().map(|(slot, _)| slot + 1).max().unwrap_or(0);
        let mut stored = SmallVec::<[Cell<'a>; 32]>::from_elem(Cell::Null, width);
        for ((slot, _), cell) in self.columns.iter().zip(Cells(shown).flatten()) {
            stored[*slot] = cell;
        }
        buffer.clear();
        stored.iter().for_each(|cell| cell.write(buffer));
        buffer
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::{Lsn, Row};

    fn slot(number: i32, name: String, fill: Option<u8>) -> pb::Slot {
        let column = Some(pb::Column { name, ..Default::default() });
        pb::Slot { column, number, fill: fill.map(|fill| fill.to_string().into()) }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        /// Each step adds, drops or renames a column, and then writes a row.
        #[test]
        fn applying_the_alters_gives_what_a_stored_row_shows(
            steps in vec((0..3u8, 0..9usize, any::<Option<u8>>()), 0..12),
        ) {
            let mut slots = vec![slot(1, "id".into(), None)];
            let mut stored = pb::Layout { slots: slots.clone(), key: vec![0], ..Default::default() };
            let mut rows = Vec::new();
            for (lsn, (kind, index, fill)) in (1..).zip(steps) {
                let next = slots.len() as i32 + 1;
                match (kind, slots.iter_mut().skip(1).filter(|it| it.column.is_some()).nth(index % 3)) {
                    (0, Some(dropped)) => *dropped = pb::Slot::default(),
                    (1, Some(renamed)) => renamed.column.as_mut().unwrap().name = format!("r{lsn}"),
                    _ => slots.push(slot(next, format!("c{lsn}"), fill)),
                }
                let position = Position::of_alter(Lsn(lsn));
                stored.alter(position, 0, &slots);
                let shape = Shape::new(&slots, &[0]);
                let mut cells = Vec::new();
                shape.columns.iter().for_each(|(slot, _)| Cell::Text(format!("{lsn}.{slot}").as_bytes()).write(&mut cells));
                rows.push((position, shape.store(&cells, &mut Vec::new()).to_vec(), cells));
            }
            let layout = Layout::new(stored);
            for (position, row, written) in rows {
                let shape = layout.at(position);
                prop_assert_eq!(shape.show(&row, &mut Vec::new()).to_vec(), written.clone());
                let mut patched = Row::new(shape.schema.clone(), written.into()).unwrap();
                for (_, alter) in layout.alters_after(position) {
                    patched = patched.altered(Arc::new(alter.schema.unwrap()), &alter.origins);
                }
                let shown = layout.latest().cells(&row);
                prop_assert!(patched.columns().map(|(_, text)| Cell::of(text.map(str::as_bytes))).eq(shown));
            }
        }
    }
}
