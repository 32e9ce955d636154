//! One table's typed rows, and how each signal changes them.

use std::ops::Bound;
use std::sync::Arc;

use imbl::OrdMap;
use watchd_proto::{KeyCodec, KeyRange, Row, RowError, pb};

use super::hash_index::{HashIndex, Keyed};
use super::indexes::{Indexes, RowKey, TablePlan, Values};
use super::row_type::RowType;
use super::shapes::{Effect, RowText, Shapes};
use crate::cache::Flow;
use crate::{Change, Signal, Table};

/// What a row takes beyond its text and its type's own size.
const ENTRY_BYTES: usize = 190;
/// The rows that are decoded again before other tasks get a turn.
const STEP_ROWS: usize = 256;

pub struct HeldRow<T> {
    /// `None` if it is undecodable.
    pub value: Option<T>,
    key: RowKey,
    text: RowText,
    values: Option<Arc<Values>>,
}

impl<T> HeldRow<T> {
    /// Its value in the shard column. Empty if there is none.
    pub fn shard(&self) -> &[u8] {
        self.values.as_ref().map_or(&[], |values| &values.shard)
    }

    /// Its place among the rows, which starts with its shard key in any case.
    fn place(&self) -> RowKey {
        let mut place = RowKey::from_slice(self.shard());
        place.extend_from_slice(&self.key);
        place
    }
}

impl<T> Keyed for HeldRow<T> {
    fn key(&self) -> &[u8] {
        &self.key
    }
}

pub struct TableData<T> {
    /// By their places.
    pub rows: OrdMap<RowKey, Arc<HeldRow<T>>>,
    /// The same rows.
    pub by_key: HashIndex<HeldRow<T>>,
    pub indexes: Indexes<HeldRow<T>>,
    /// Rows that do not fit `T`. They fail the reads that cover them, so none is ever skipped.
    pub undecodable: OrdMap<RowKey, RowError>,
    pub codec: Option<KeyCodec>,
    pub selected: KeyRange,
    shapes: Arc<Shapes>,
    /// Of the rows' keys and text.
    text_bytes: usize,
    /// Inclusive: the rows from this key on may have been decoded under other columns.
    outdated_from: Option<RowKey>,
}

impl<T> Clone for TableData<T> {
    fn clone(&self) -> Self {
        Self {
            rows: self.rows.clone(),
            by_key: self.by_key.clone(),
            indexes: self.indexes.clone(),
            undecodable: self.undecodable.clone(),
            codec: self.codec.clone(),
            selected: self.selected.clone(),
            shapes: self.shapes.clone(),
            text_bytes: self.text_bytes,
            outdated_from: self.outdated_from.clone(),
        }
    }
}

impl<T> Default for TableData<T> {
    fn default() -> Self {
        Self {
            rows: OrdMap::new(),
            by_key: HashIndex::default(),
            indexes: Indexes::new(Arc::default(), &Arc::default()),
            undecodable: OrdMap::new(),
            codec: None,
            selected: KeyRange::default(),
            shapes: Arc::new(Shapes::new(None, &Arc::default())),
            text_bytes: 0,
            outdated_from: None,
        }
    }
}

impl<T: RowType> TableData<T> {
    pub fn planned(plan: TablePlan) -> Self {
        Self { indexes: Indexes::new(plan.into(), &Arc::default()), ..Self::default() }
    }

    fn empty(&self, table: &Table) -> Self {
        Self {
            indexes: self.indexes.emptied(table.schema()),
            codec: KeyCodec::new(table.schema()).ok(),
            selected: table.keys().clone(),
            shapes: Arc::new(Shapes::new(T::fields(), table.schema())),
            ..Self::default()
        }
    }

    pub fn apply(&mut self, signal: &Signal) -> Flow {
        match signal {
            Signal::Resync(table, _) => *self = self.empty(table),
            Signal::Row(record) => self.put(record.encoded_key(), &record.row),
            Signal::Remove(record) => self.remove(record.encoded_key()),
            Signal::Event(event) => match &event.change {
                Change::Insert(record) | Change::Update(record) => {
                    self.put(record.encoded_key(), &record.row)
                }
                Change::Delete(record) => self.remove(record.encoded_key()),
                Change::Truncate(table) => *self = self.empty(table),
            },
            Signal::Alter(alter) => return self.alter(&alter.table, alter.origins().to_vec()),
            Signal::Schema(table) if table.schema() != self.shapes.schema() => {
                let known = self.shapes.schema().columns.len();
                let in_place = |index| pb::ColumnOrigin {
                    index: (index < known).then_some(index as u32),
                    fill: None,
                };
                return self
                    .alter(table, (0..table.schema().columns.len()).map(in_place).collect());
            }
            _ => {}
        }
        Flow::Continue
    }

    fn put(&mut self, key: &[u8], row: &Row) {
        let values = self.indexes.values_of(row);
        if values.is_some() {
            self.remove(key);
        }
        self.hold(key, row, values);
    }

    /// Any row with the same key must have the same `values`.
    fn hold(&mut self, key: &[u8], row: &Row, values: Option<Arc<Values>>) {
        let (value, error) = T::of(row).map_or_else(|it| (None, Some(it)), |it| (Some(it), None));
        let text = self.shapes.keep(row);
        let held = Arc::new(HeldRow { value, key: RowKey::from_slice(key), text, values });
        let place = held.place();
        match error {
            None => self.undecodable.remove(&place),
            Some(error) => self.undecodable.insert(place.clone(), error),
        };
        self.text_bytes += key.len() + held.text.cells.len();
        self.indexes.set(held.values.as_deref(), &place, Some(&held));
        self.by_key.insert(held.clone());
        if let Some(old) = self.rows.insert(place, held) {
            self.text_bytes -= key.len() + old.text.cells.len();
        }
    }

    fn remove(&mut self, key: &[u8]) {
        let Some(old) = self.by_key.get(key) else { return };
        let place = old.place();
        self.text_bytes -= key.len() + old.text.cells.len();
        self.indexes.set(old.values.as_deref(), &place, None);
        self.rows.remove(&place);
        self.undecodable.remove(&place);
        self.by_key.remove(key);
    }

    /// Rows are decoded again only before the next progress: a repair may replace them first.
    fn alter(&mut self, table: &Table, origins: Vec<pb::ColumnOrigin>) -> Flow {
        self.codec = KeyCodec::new(table.schema()).ok();
        if !self.indexes.alter(table.schema(), &origins) {
            return Flow::Rebuild;
        }
        let is_outdated = match Arc::make_mut(&mut self.shapes).push(table.schema(), origins) {
            Effect::MissingValues => return Flow::Rebuild,
            Effect::OtherValues => true,
            // A type may deny unknown fields, and then all rows fare as the first does.
            Effect::None => {
                let first = self.rows.get_min().and_then(|(_, it)| self.shapes.altered(&it.text));
                !self.undecodable.is_empty() || first.is_some_and(|row| T::of(&row).is_err())
            }
        };
        if is_outdated {
            self.outdated_from = Some(RowKey::new());
        }
        Flow::Continue
    }

    pub fn is_outdated(&self) -> bool {
        self.outdated_from.is_some()
    }

    /// Decodes some of the outdated rows again.
    pub fn decode_outdated(&mut self) {
        let Some(from) = self.outdated_from.take() else { return };
        let before = self.rows.clone();
        let mut rest = before.range::<_, [u8]>((Bound::Included(&*from), Bound::Unbounded));
        for (_, held) in rest.by_ref().take(STEP_ROWS) {
            if let Some(row) = self.shapes.altered(&held.text) {
                self.hold(&held.key, &row, held.values.clone());
            }
        }
        self.outdated_from = rest.next().map(|(key, _)| key.clone());
    }

    /// A type that owns memory is taken to hold the text once more, unless only `values` count.
    pub fn bytes(&self, values_only: bool) -> u64 {
        let copies = if std::mem::needs_drop::<T>() && !values_only { 2 } else { 1 };
        let entries = self.rows.len() * (ENTRY_BYTES + size_of::<T>()) + self.indexes.bytes;
        (entries + self.text_bytes * copies) as u64
    }
}
