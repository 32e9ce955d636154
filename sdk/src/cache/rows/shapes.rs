//! The text that is kept beside each typed row, so that the row can be decoded again after an alter.
//!
//! Text stays in the columns that it came with, and is altered only when it is needed. So an alter
//! of columns that the row type does not read touches no row.

use std::sync::Arc;

use bytes::Bytes;
use watchd_proto::{Cell, Cells, Row, pb};

use super::fields::Fields;

/// A longer value is not kept, unless the row type reads its column.
const UNREAD_BYTES_MAX: usize = 128;

pub struct RowText {
    pub cells: Box<[u8]>,
    /// Its index among the [`Shapes`].
    shape: usize,
}

/// The columns that a table has had since its snapshot, oldest first.
#[derive(Clone)]
pub struct Shapes {
    fields: Fields,
    /// Never empty. Each has its columns' origins in the one before.
    shapes: Vec<(Arc<pb::Schema>, Vec<pb::ColumnOrigin>)>,
    /// For each present column: whether it is in the key, or the row type reads it.
    is_needed: Vec<bool>,
    /// For each present column: whether some row's text lacks its value.
    is_trimmed: Vec<bool>,
}

/// What new columns mean for the rows that are held.
pub enum Effect {
    /// The row type reads the same values.
    None,
    /// It reads others, which the text has.
    OtherValues,
    /// It reads a column whose long values were not kept.
    MissingValues,
}

impl Shapes {
    pub fn new(fields: Fields, schema: &Arc<pb::Schema>) -> Self {
        let mut shapes = Self {
            fields,
            shapes: vec![(schema.clone(), Vec::new())],
            is_needed: Vec::new(),
            is_trimmed: vec![false; schema.columns.len()],
        };
        shapes.find_needed();
        shapes
    }

    pub fn schema(&self) -> &Arc<pb::Schema> {
        &self.shapes[self.latest()].0
    }

    fn latest(&self) -> usize {
        self.shapes.len() - 1
    }

    fn is_read(&self, column: &pb::Column) -> bool {
        self.fields.is_none_or(|fields| fields.contains(&&*column.name))
    }

    fn find_needed(&mut self) {
        let schema = self.schema();
        let is_needed = |(index, column)| schema.key.contains(&index) || self.is_read(column);
        self.is_needed = (0..).zip(&schema.columns).map(is_needed).collect();
    }

    /// Gives the table the columns of `schema`.
    pub fn push(&mut self, schema: &Arc<pb::Schema>, origins: Vec<pb::ColumnOrigin>) -> Effect {
        let was_trimmed =
            |origin: &pb::ColumnOrigin| origin.index.is_some_and(|it| self.is_trimmed[it as usize]);
        let before = (0..).zip(&self.schema().columns).filter(|(_, column)| self.is_read(column));
        let after = origins.iter().zip(&schema.columns).filter(|(_, column)| self.is_read(column));
        let old = before.map(|(index, it)| (Some(index), &it.name, it.kind, it.array));
        let new = after.clone().map(|(origin, it)| (origin.index, &it.name, it.kind, it.array));
        let effect = if after.clone().any(|(origin, _)| was_trimmed(origin)) {
            Effect::MissingValues
        } else if old.eq(new) {
            Effect::None
        } else {
            Effect::OtherValues
        };
        self.is_trimmed = origins.iter().map(was_trimmed).collect();
        self.shapes.push((schema.clone(), origins));
        self.find_needed();
        effect
    }

    /// Copies the text of a row that has the present columns, since it shares its batch's buffer.
    pub fn keep(self: &mut Arc<Self>, row: &Row) -> RowText {
        let shape = self.latest();
        if row.cells().len() <= UNREAD_BYTES_MAX {
            return RowText { cells: row.cells()[..].into(), shape };
        }
        let mut cells = Vec::new();
        for (index, cell) in Cells(row.cells()).flatten().enumerate() {
            match cell {
                Cell::Text(text) if text.len() > UNREAD_BYTES_MAX && !self.is_needed[index] => {
                    if !self.is_trimmed[index] {
                        Arc::make_mut(self).is_trimmed[index] = true;
                    }
                    Cell::Null.write(&mut cells);
                }
                _ => cell.write(&mut cells),
            }
        }
        RowText { cells: cells.into(), shape }
    }

    /// The row in the present columns. `None` if its text has those.
    pub fn altered(&self, text: &RowText) -> Option<Row> {
        let (schema, _) = self.shapes.get(text.shape).filter(|_| text.shape < self.latest())?;
        let row = Row::new(schema.clone(), Bytes::copy_from_slice(&text.cells));
        let row = row.expect("the text is that of a checked row");
        let later = self.shapes[text.shape + 1..].iter();
        Some(later.fold(row, |row, (schema, origins)| row.altered(schema.clone(), origins)))
    }
}
