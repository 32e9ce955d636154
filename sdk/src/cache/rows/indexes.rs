//! A table's rows by other columns than its key.

use std::sync::Arc;

use imbl::OrdMap;
use smallvec::SmallVec;
use watchd_proto::{ColumnReader, Key, Row, Value, pb};

use crate::{Error, Selection};

/// What an index's entry takes beyond its value.
const ENTRY_BYTES: usize = 80;

/// Most keys fit in the map's own nodes, where a search finds them with no pointer to follow.
pub type RowKey = SmallVec<[u8; 16]>;

/// The columns by which one table's rows are found.
#[derive(Clone, Default)]
pub struct TablePlan {
    /// If rows are grouped by its value, and not by their keys' leading columns.
    pub shard_column: Option<String>,
    pub indexes: Vec<String>,
}

impl TablePlan {
    pub fn of(selection: &Selection) -> Self {
        Self { shard_column: None, indexes: selection.indexes.clone() }
    }
}

/// One row's encoded values in those columns. They outlast an alter, as the row's text may not.
#[derive(Default)]
pub struct Values {
    pub shard: RowKey,
    /// For each index. `None`: NULL.
    indexed: Box<[Option<RowKey>]>,
}

pub struct Indexes<R> {
    plan: Arc<TablePlan>,
    schema: Arc<pb::Schema>,
    /// Where `schema` has the shard column, and each index's.
    shard_column: Option<usize>,
    columns: Vec<Option<usize>>,
    /// For each index, the rows by their value and then their place among all rows.
    entries: Vec<OrdMap<RowKey, Arc<R>>>,
    pub bytes: usize,
}

impl<R> Clone for Indexes<R> {
    fn clone(&self) -> Self {
        Self {
            plan: self.plan.clone(),
            schema: self.schema.clone(),
            columns: self.columns.clone(),
            entries: self.entries.clone(),
            ..*self
        }
    }
}

impl<R> Indexes<R> {
    pub fn new(plan: Arc<TablePlan>, schema: &Arc<pb::Schema>) -> Self {
        Self {
            shard_column: plan.shard_column.as_ref().and_then(|name| schema.find(name).ok()),
            columns: plan.indexes.iter().map(|name| schema.find(name).ok()).collect(),
            entries: vec![OrdMap::new(); plan.indexes.len()],
            plan,
            schema: schema.clone(),
            bytes: 0,
        }
    }

    pub fn emptied(&self, schema: &Arc<pb::Schema>) -> Self {
        Self::new(self.plan.clone(), schema)
    }

    pub fn has_shard_column(&self) -> bool {
        self.plan.shard_column.is_some()
    }

    /// Gives the table new columns. False if an index's name then means other values.
    pub fn alter(&mut self, schema: &Arc<pb::Schema>, origins: &[pb::ColumnOrigin]) -> bool {
        let altered = self.emptied(schema);
        let is_same = |(old, new): (&Option<usize>, &Option<usize>)| match (*old, *new) {
            (Some(old), Some(new)) => {
                origins[new].index == Some(old as u32)
                    && self.schema.columns[old].is_read_as(&schema.columns[new])
            }
            (old, new) => old == new,
        };
        let are_kept = self.columns.iter().zip(&altered.columns).all(is_same);
        *self = Self { entries: std::mem::take(&mut self.entries), bytes: self.bytes, ..altered };
        are_kept
    }

    /// `None` if the plan names no column.
    pub fn values_of(&self, row: &Row) -> Option<Arc<Values>> {
        let read = |column: &Option<usize>| match ColumnReader::shown(&self.schema, (*column)?)
            .read(row.cells(), &mut Vec::new())
        {
            Value::Encoded(value) => Some(RowKey::from_slice(value)),
            Value::Null | Value::Unfit => None,
        };
        (self.has_shard_column() || !self.columns.is_empty()).then(|| {
            let shard = read(&self.shard_column).unwrap_or_default();
            Arc::new(Values { shard, indexed: self.columns.iter().map(read).collect() })
        })
    }

    /// Enters `row` at `place`, or with none takes that entry out.
    pub fn set(&mut self, values: Option<&Values>, place: &[u8], row: Option<&Arc<R>>) {
        let indexed = values.into_iter().flat_map(|values| &values.indexed);
        for (entries, value) in self.entries.iter_mut().zip(indexed) {
            let Some(value) = value else { continue };
            let key = RowKey::from_vec([value, place].concat());
            let bytes = ENTRY_BYTES + key.len() + value.len();
            match row {
                Some(row) => self.bytes += entries.insert(key, row.clone()).map_or(bytes, |_| 0),
                None => self.bytes -= entries.remove(&key).map_or(0, |_| bytes),
            }
        }
    }

    /// The index on `column`, and how its entries for `value` start.
    pub fn locate(
        &self,
        column: &str,
        value: &str,
    ) -> Result<(&OrdMap<RowKey, Arc<R>>, Key), Error> {
        let index = self.plan.indexes.iter().position(|name| name == column).ok_or_else(|| {
            Error::Invalid(format!(
                "there is no index on {column:?}: add it to the indexes of the view or the group"
            ))
        })?;
        let column = &self.schema.columns[self.schema.find(column)?];
        Ok((&self.entries[index], column.encode(value)?))
    }
}
