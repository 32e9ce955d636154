//! Naming tables, rows and columns as an application does.

use std::fmt::Display;

use compact_str::{CompactString, ToCompactString};
use smallvec::{SmallVec, smallvec};
use watchd_proto::{KeyCodec, KeyRange, TableName, Topology, pb};

use crate::Error;

/// A key, or its leading columns, by value: `7`, `"alice"`, `(tenant, id)` or a list of texts.
///
/// For a type that is not covered, such as a uuid or a date, pass its text.
///
/// ```
/// # use watchd_sdk::KeyValues;
/// assert_eq!(KeyValues::from(7), KeyValues::from("7"));
/// assert_eq!(KeyValues::from((42, "report")), KeyValues::from(vec!["42", "report"]));
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeyValues(pub(crate) SmallVec<[CompactString; 2]>);

impl KeyValues {
    /// The span that has only the row with this key.
    #[doc(hidden)]
    pub fn span(&self, codec: &KeyCodec) -> Result<KeyRange, Error> {
        Ok(KeyRange::prefixed(codec.whole(&self.0)?))
    }
}

macro_rules! one_column {
    ($($type:ty),*) => {$(
        impl From<$type> for KeyValues {
            #[inline]
            fn from(value: $type) -> Self {
                Self(smallvec![value.to_compact_string()])
            }
        }
    )*};
}
one_column!(i16, i32, i64, u16, u32, u64, bool, &str, String, &String);

macro_rules! columns {
    ($(($($type:ident $index:tt),*)),*) => {$(
        impl<$($type: Display),*> From<($($type,)*)> for KeyValues {
            fn from(values: ($($type,)*)) -> Self {
                Self(smallvec![$(values.$index.to_compact_string()),*])
            }
        }
    )*};
}
columns!((A 0), (A 0, B 1), (A 0, B 1, C 2), (A 0, B 1, C 2, D 3));

impl<T: Display> From<Vec<T>> for KeyValues {
    fn from(values: Vec<T>) -> Self {
        Self(values.iter().map(T::to_compact_string).collect())
    }
}

/// A table, or some of its rows and columns. A plain name converts into one.
///
/// Conditions on different columns must all hold, and those on one column are alternatives. Values
/// compare as keys do. In a watch, a row that comes to meet the conditions is an insert, and one that
/// ceases to is a delete. A column is named exactly as the table has it, with no quotes.
///
/// ```
/// # use watchd_sdk::Selection;
/// let one_tenant = Selection::table("users").where_eq("tenant_id", 42).where_null("deleted_at");
/// let by_email = Selection::table("users").columns(["email", "name"]).index("email");
/// let first_hundred = Selection::table("billing.plans").start(1).end(101);
/// ```
#[derive(Clone, Debug)]
pub struct Selection {
    table: String,
    limits: Vec<Limit>,
    pub(crate) filter: pb::Filter,
    pub(crate) indexes: Vec<String>,
    /// Its snapshots have no rows, and only say where the events begin.
    pub(crate) changes_only: bool,
    /// Reads wait for its watch to pass this client's barriers.
    pub(crate) proves_reads: bool,
    /// Its consumer acts on each event, and takes no version as complete but a progress.
    pub(crate) wants_previews: bool,
    pub(crate) mode: pb::WatchMode,
    pub(crate) wants_old: bool,
    /// When its table's id ends, it gets the events that are left before its resync.
    pub(crate) keeps_history: bool,
}

#[derive(Clone, Debug)]
enum Limit {
    Start(KeyValues),
    End(KeyValues),
    Prefix(KeyValues),
    /// A cache group's range, which means something only while the key starts with these kinds.
    Shard(KeyRange, Vec<pb::Kind>),
}

impl<T: AsRef<str>> From<T> for Selection {
    fn from(table: T) -> Self {
        Self::table(table.as_ref())
    }
}

impl Selection {
    /// A whole table, spelled as in SQL. The schema defaults to `public`.
    pub fn table(name: &str) -> Self {
        Self {
            table: name.to_owned(),
            limits: Vec::new(),
            filter: pb::Filter::default(),
            indexes: Vec::new(),
            changes_only: false,
            proves_reads: false,
            wants_previews: true,
            mode: pb::WatchMode::Rows,
            wants_old: false,
            keeps_history: false,
        }
    }

    /// Only keys from this one on, inclusive.
    pub fn start(self, key: impl Into<KeyValues>) -> Self {
        self.limit(Limit::Start(key.into()))
    }

    /// Only keys below this one.
    pub fn end(self, key: impl Into<KeyValues>) -> Self {
        self.limit(Limit::End(key.into()))
    }

    /// Only keys whose leading columns have these values.
    pub fn prefix(self, key: impl Into<KeyValues>) -> Self {
        self.limit(Limit::Prefix(key.into()))
    }

    /// Only rows in which `column` has this value, which is given as its text.
    pub fn where_eq(self, column: &str, value: impl Display) -> Self {
        self.where_in(column, [value])
    }

    /// Only rows in which `column` has one of these values. A table's conditions take 1,000 in all.
    pub fn where_in(mut self, column: &str, values: impl IntoIterator<Item: Display>) -> Self {
        self.filter.allow(column, values.into_iter().map(|value| Some(value.to_string())));
        self
    }

    /// Only rows in which `column` is NULL.
    pub fn where_null(mut self, column: &str) -> Self {
        self.filter.allow(column, [None]);
        self
    }

    /// Only these columns, with the key's and those of any [`index`](Self::index), in the table's order.
    pub fn columns(mut self, columns: impl IntoIterator<Item: Into<String>>) -> Self {
        self.filter.show(columns.into_iter().map(Into::into));
        let indexes = self.indexes.clone();
        indexes.iter().fold(self, |selection, column| selection.needing(column))
    }

    /// A view or a cache group keeps an index on `column` in its memory, for [`Rows::find`](crate::Rows::find).
    pub fn index(mut self, column: &str) -> Self {
        if !self.indexes.iter().any(|known| known == column) {
            self.indexes.push(column.to_owned());
        }
        self.needing(column)
    }

    fn needing(mut self, column: &str) -> Self {
        if !self.filter.columns.is_empty() {
            self.filter.show([column.to_owned()]);
        }
        self
    }

    #[doc(hidden)]
    pub fn filter(&self) -> &pb::Filter {
        &self.filter
    }

    /// Where a watch would get a resync, it gets an [`Alter`](crate::Alter) or a
    /// [`Repair`](crate::Repair) if it can. This holds for all tables of the watch.
    pub fn patch(self) -> Self {
        Self { mode: pb::WatchMode::Patches, ..self }
    }

    /// A watch's updates and deletes have the [old row](crate::Event::old). This holds for all of its tables.
    pub fn old(self) -> Self {
        Self { wants_old: true, ..self }
    }

    /// For a consumer that keeps no copy: it gets alters and no repairs, and a resync only at a gap.
    #[doc(hidden)]
    pub fn events_only(self) -> Self {
        Self { mode: pb::WatchMode::Events, keeps_history: true, ..self }
    }

    pub(crate) fn shard(self, keys: KeyRange, kinds: Vec<pb::Kind>) -> Self {
        self.limit(Limit::Shard(keys, kinds))
    }

    /// One of a group's ranges: of a column's values, or with none of the keys.
    #[doc(hidden)]
    pub fn of_group(self, column: Option<String>, keys: KeyRange, kinds: Vec<pb::Kind>) -> Self {
        let Some(column) = column else { return self.shard(keys, kinds) };
        let kind = kinds.first().copied().unwrap_or_default().into();
        let range = pb::ValueRange { kind, start: keys.start.0, end: keys.end.map(|end| end.0) };
        self.and(pb::Condition { column, range: Some(range), ..Default::default() })
    }

    /// Adds a condition that must hold besides any other on its column.
    pub(crate) fn and(self, condition: pb::Condition) -> Self {
        let mut selection = self.needing(&condition.column);
        selection.filter.conditions.push(condition);
        selection
    }

    /// For a group or a sink, whose ranges say which keys it has.
    pub(crate) fn require_all_keys(&self) -> Result<(), Error> {
        self.limits.is_empty().then_some(()).ok_or_else(|| {
            Error::Invalid(format!(
                "a group or a sink takes no start, end or prefix: limit {} with where_eq",
                self.table
            ))
        })
    }

    /// Whether the table has the columns that it names, and they can have its values.
    pub(crate) fn check_columns(&self, topology: &Topology) -> Result<(), Error> {
        if self.filter.or_none().is_none() && self.indexes.is_empty() {
            return Ok(());
        }
        let name = self.name()?;
        let Some(table) = topology.tables.get(&name) else { return Ok(()) };
        let indexed = self.indexes.iter().try_for_each(|it| table.schema.find(it).map(drop));
        let checked = indexed.and_then(|()| self.filter.check(&table.schema));
        checked.map_err(|misfit| Error::Invalid(format!("in {name}, {misfit}")))
    }

    fn limit(mut self, limit: Limit) -> Self {
        self.limits.push(limit);
        self
    }

    #[doc(hidden)]
    pub fn name(&self) -> Result<TableName, Error> {
        Ok(self.table.parse::<TableName>()?)
    }

    #[doc(hidden)]
    pub fn keys(&self, codec: &KeyCodec) -> Result<KeyRange, Error> {
        let mut selected = KeyRange::default();
        for limit in &self.limits {
            let keys = match limit {
                Limit::Start(key) => KeyRange { start: codec.prefix(&key.0)?, end: None },
                Limit::End(key) => {
                    KeyRange { end: Some(codec.prefix(&key.0)?), ..KeyRange::default() }
                }
                Limit::Prefix(key) => KeyRange::prefixed(codec.prefix(&key.0)?),
                Limit::Shard(keys, kinds) if key_kinds(codec).starts_with(kinds) => keys.clone(),
                Limit::Shard(_, kinds) => {
                    let table = &self.table;
                    return Err(Error::Invalid(format!(
                        "the key of {table} does not start with the group's shard key {kinds:?}: \
                         a group's tables must share the types of their leading key columns"
                    )));
                }
            };
            let nothing = || KeyRange { start: keys.start.clone(), end: Some(keys.start.clone()) };
            selected = selected.intersect(&keys).unwrap_or_else(nothing);
        }
        Ok(selected)
    }
}

/// How each key column is encoded.
pub(crate) fn key_kinds(codec: &KeyCodec) -> Vec<pb::Kind> {
    codec.columns().iter().map(pb::Column::key_kind).collect()
}
