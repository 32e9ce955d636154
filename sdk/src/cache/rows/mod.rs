//! Typed tables in memory.

mod fields;
mod hash_index;
mod indexes;
mod row_type;
mod shapes;
mod table_data;

use std::fmt;
use std::ops::Bound;
use std::sync::Arc;

use imbl::OrdMap;
use serde::de::DeserializeOwned;
use watchd_proto::{Key, KeyCodec, KeyRange, Version};

use self::indexes::RowKey;
pub use self::indexes::TablePlan;
use self::row_type::RowType;
pub use self::row_type::Untyped;
use self::table_data::{HeldRow, TableData};
use super::{CacheWriter, Contents, Flow, Found, NewWriter, Value};
use crate::{Error, KeyValues, Signal};

/// A table's rows at one version, in key order. Cheap to clone, and never changes.
///
/// In a group's read, it holds only the rows under the shard key that was asked for.
///
/// ```
/// # use serde_json::json;
/// # use watchd_sdk::testing::Source;
/// # use watchd_sdk::{Error, Fresh};
/// # #[derive(serde::Deserialize)] struct Grant { resource: String }
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), Error> {
/// # let source = Source::new();
/// # source.create_table("grants", &[("tenant", "int"), ("resource", "text")], &[]);
/// # source.commit(|rows| rows.put("grants", json!({"tenant": 42, "resource": "report"})));
/// # let watchd = source.connect().await;
/// // The key is (tenant, resource).
/// let grants = watchd.view::<Grant>("grants").await?.read(Fresh::Linearizable).await?.value;
/// assert_eq!(grants.iter().count(), 1);
/// assert_eq!(grants.prefixed(42)?.count(), 1);
/// assert!(grants.get((42, "report"))?.is_some());
/// assert!(grants.get((42, "ledger"))?.is_none());
/// assert!(grants.get(42).is_err()); // half a key
/// # Ok(()) }
/// ```
pub struct Rows<T> {
    data: Arc<TableData<T>>,
    /// Only the rows whose places start with it are shown.
    shard_key: RowKey,
}

impl<T> Default for Rows<T> {
    fn default() -> Self {
        Self { data: Arc::default(), shard_key: RowKey::new() }
    }
}

impl<T> Clone for Rows<T> {
    fn clone(&self) -> Self {
        Self { data: self.data.clone(), shard_key: RowKey::from_slice(&self.shard_key) }
    }
}

impl<T: fmt::Debug> fmt::Debug for Rows<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}

impl<T> Rows<T> {
    /// The row with this key. [`Error::Invalid`] if the key does not fit the table, or is outside
    /// the keys that are being read. A row that fails a condition, or has another value in the column
    /// that a group shards by, is absent.
    pub fn get(&self, key: impl Into<KeyValues>) -> Result<Option<&T>, Error> {
        let Key(key) = self.codec()?.whole(&key.into().0)?;
        let (shard, leading) = self.scope();
        check_scope(key.starts_with(leading) && self.data.selected.contains(&key))?;
        let row = self.data.by_key.get(&key).filter(|row| shard.is_empty() || row.shard() == shard);
        Ok(row.and_then(|row| row.value.as_ref()))
    }

    /// Every row.
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        starting_with(&self.data.rows, RowKey::from_slice(&self.shard_key))
    }

    /// The rows whose leading key columns have these values. It fails as [`get`](Self::get) does.
    pub fn prefixed(
        &self,
        prefix: impl Into<KeyValues>,
    ) -> Result<impl Iterator<Item = &T>, Error> {
        let keys = KeyRange::prefixed(self.codec()?.prefix(&prefix.into().0)?);
        let (shard, leading) = self.scope();
        check_scope(keys.start.0.starts_with(leading) && self.data.selected.covers(&keys))?;
        Ok(starting_with(&self.data.rows, [shard, &keys.start.0].concat().into()))
    }

    /// The rows in which `column` has this value, in key order. [`Error::Invalid`] if the value does
    /// not fit the column, or the table's [`Selection`](crate::Selection::index) has no index on it.
    ///
    /// ```
    /// # use serde_json::json;
    /// # use watchd_sdk::testing::Source;
    /// # use watchd_sdk::{Error, Fresh, Selection};
    /// # #[derive(serde::Deserialize)] struct User { id: i64 }
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)]
    /// # async fn main() -> Result<(), Error> {
    /// # let source = Source::new();
    /// # source.create_table("users", &[("id", "int")], &[("email", "text")]);
    /// # source.commit(|rows| rows.put("users", json!({"id": 7, "email": "ann@example.com"})));
    /// # let watchd = source.connect().await;
    /// let users = watchd.view::<User>(Selection::table("users").index("email")).await?;
    /// let now = users.read(Fresh::Linearizable).await?.value;
    /// assert_eq!(now.find("email", "ann@example.com")?.next().map(|user| user.id), Some(7));
    /// # Ok(()) }
    /// ```
    pub fn find<V: fmt::Display>(
        &self,
        column: &str,
        value: V,
    ) -> Result<impl Iterator<Item = &T> + use<'_, T, V>, Error> {
        let (entries, Key(value)) = self.data.indexes.locate(column, &value.to_string())?;
        Ok(starting_with(entries, [&value[..], &self.shard_key].concat().into()))
    }

    /// The shard key as a value of the shard column, and as the leading columns of keys. One is empty.
    fn scope(&self) -> (&[u8], &[u8]) {
        match self.data.indexes.has_shard_column() {
            true => (&self.shard_key, &[]),
            false => (&[], &self.shard_key),
        }
    }

    fn codec(&self) -> Result<&KeyCodec, Error> {
        self.data.codec.as_ref().ok_or_else(|| Error::Invalid("the table is not loaded".into()))
    }
}

fn starting_with<T>(
    rows: &OrdMap<RowKey, Arc<HeldRow<T>>>,
    prefix: RowKey,
) -> impl Iterator<Item = &T> {
    let onwards = rows.range::<_, [u8]>((Bound::Included(&*prefix), Bound::Unbounded));
    onwards.take_while(move |(key, _)| key.starts_with(&prefix)).flat_map(|(_, row)| &row.value)
}

/// "No such row" would be a guess for a key that is not held.
fn check_scope(is_selected: bool) -> Result<(), Error> {
    let outside =
        || Error::Invalid("the key is outside the selection or shard that is being read".into());
    is_selected.then_some(()).ok_or_else(outside)
}

/// One or more [`Rows`] that a watch keeps. Other crates cannot name it.
pub trait Tables: Clone + Default + Send + Sync + 'static {
    /// `None`: any number.
    const COUNT: Option<usize>;

    /// Empty tables, with a plan for each.
    fn planned(plans: &[TablePlan]) -> Self;

    /// Applies a signal to the table at `index`.
    fn apply(&mut self, index: usize, signal: &Signal) -> Flow;

    /// Decodes some rows again whose columns have changed. False if there were none.
    fn decode_outdated(&mut self) -> bool;

    /// The rows under `shard_key`, and all of each `shared` table, unless one does not fit its type.
    fn narrow(&self, shard_key: &[u8], shared: &[bool]) -> Result<Self, Error>;

    /// With `values_only`, it leaves out the text that is kept for alters.
    fn bytes(&self, index: usize, values_only: bool) -> u64;
}

impl<T: RowType> Tables for Rows<T> {
    const COUNT: Option<usize> = Some(1);

    fn planned(plans: &[TablePlan]) -> Self {
        Self { data: TableData::planned(plans[0].clone()).into(), shard_key: RowKey::new() }
    }

    fn apply(&mut self, _: usize, signal: &Signal) -> Flow {
        Arc::make_mut(&mut self.data).apply(signal)
    }

    fn decode_outdated(&mut self) -> bool {
        let is_outdated = self.data.is_outdated();
        if is_outdated {
            Arc::make_mut(&mut self.data).decode_outdated();
        }
        is_outdated
    }

    fn bytes(&self, _: usize, values_only: bool) -> u64 {
        self.data.bytes(values_only)
    }

    fn narrow(&self, shard_key: &[u8], shared: &[bool]) -> Result<Self, Error> {
        let shard_key = if shared[0] { &[] } else { shard_key };
        let undecodable = &self.data.undecodable;
        let next = (!undecodable.is_empty()).then(|| undecodable.get_next(shard_key)).flatten();
        match next.filter(|(key, _)| key.starts_with(shard_key)) {
            Some((_, error)) => Err(Error::Row(error.clone())),
            None => Ok(Self { data: self.data.clone(), shard_key: RowKey::from_slice(shard_key) }),
        }
    }
}

/// As many tables as were named at run time.
pub type UntypedTables = Vec<Rows<Untyped>>;

impl Tables for UntypedTables {
    const COUNT: Option<usize> = None;

    fn planned(plans: &[TablePlan]) -> Self {
        plans.chunks(1).map(Rows::planned).collect()
    }

    fn apply(&mut self, index: usize, signal: &Signal) -> Flow {
        self[index].apply(0, signal)
    }

    fn decode_outdated(&mut self) -> bool {
        self.iter_mut().any(Rows::decode_outdated)
    }

    fn narrow(&self, shard_key: &[u8], shared: &[bool]) -> Result<Self, Error> {
        let tables = self.iter().zip(shared.chunks(1));
        tables.map(|(rows, shared)| rows.narrow(shard_key, shared)).collect()
    }

    fn bytes(&self, index: usize, values_only: bool) -> u64 {
        self[index].bytes(0, values_only)
    }
}

/// Keeps [`Tables`], and is what it publishes: a clone shares all rows that have not changed.
#[derive(Clone)]
pub struct RowWriter<S> {
    tables: S,
    shared: Arc<[bool]>,
    is_transient: bool,
}

impl<S: Tables> RowWriter<S> {
    /// Both have an entry for each table that was named.
    pub fn new(plans: &[TablePlan], shared: Arc<[bool]>) -> Result<Self, Error> {
        let named = shared.len();
        if let Some(types) = S::COUNT.filter(|types| *types != named) {
            return Err(Error::Invalid(format!("{named} tables are named for {types} row types")));
        }
        Ok(Self { tables: S::planned(plans), shared, is_transient: false })
    }

    /// For a copy that lasts for one read. Its size stands for that of a value made from its rows.
    pub fn transient(self) -> Self {
        Self { is_transient: true, ..self }
    }

    /// Each new writer is a clone of this one.
    pub fn into_template(self) -> NewWriter<S> {
        Arc::new(move || Box::new(self.clone()))
    }
}

impl<S: Tables> CacheWriter<S> for RowWriter<S> {
    fn apply(&mut self, signal: &Signal) -> Flow {
        self.tables.apply(signal.table().map_or(0, |table| table.index()), signal)
    }

    fn prepare(&mut self) -> bool {
        self.tables.decode_outdated()
    }

    fn publish(&mut self, _: Version) -> Arc<dyn Contents<S>> {
        Arc::new(self.clone())
    }

    fn bytes(&self) -> u64 {
        (0..self.shared.len()).map(|index| self.tables.bytes(index, self.is_transient)).sum()
    }

    fn shared_bytes(&self) -> u64 {
        (0..self.shared.len())
            .filter(|index| self.shared[*index])
            .map(|index| self.tables.bytes(index, self.is_transient))
            .sum()
    }
}

impl<S: Tables> Contents<S> for RowWriter<S> {
    fn lookup(&self, key: &Key) -> Result<Option<Found<S>>, Error> {
        let tables = self.tables.narrow(&key.0, &self.shared)?;
        Ok(Some(Found { value: Value::Owned(tables), since: None }))
    }
}

/// A tuple of row types, one for each table, such as `(Grant, Member)`. Up to eight. It is sealed.
///
/// ```no_run
/// # use watchd_sdk::{Client, Error, Rows, View};
/// # #[derive(serde::Deserialize)] struct Grant { resource: String }
/// # #[derive(serde::Deserialize)] struct Lockdown { resource: String }
/// # async fn example(watchd: Client) -> Result<(), Error> {
/// let access: View<(Rows<Grant>, Rows<Lockdown>)> =
///     watchd.view_of::<(Grant, Lockdown)>(["grants", "lockdowns"]).await?;
/// # Ok(()) }
/// ```
pub trait RowTypes: Sealed {
    /// The tuple of [`Rows`] that holds them.
    type Tables: Tables;
}

/// Other crates cannot name it, so [`RowTypes`] is free to grow.
pub trait Sealed {}

macro_rules! tuples {
    ($(($($row:ident $index:tt),*))*) => {$(
        impl<$($row),*> Sealed for ($($row,)*) {}

        impl<$($row: DeserializeOwned + Send + Sync + 'static),*> RowTypes for ($($row,)*) {
            type Tables = ($(Rows<$row>,)*);
        }

        impl<$($row: DeserializeOwned + Send + Sync + 'static),*> Tables for ($(Rows<$row>,)*) {
            const COUNT: Option<usize> = Some([$($index),*].len());

            fn planned(plans: &[TablePlan]) -> Self {
                ($(Rows::<$row>::planned(&plans[$index..]),)*)
            }

            fn apply(&mut self, index: usize, signal: &Signal) -> Flow {
                match index {
                    $($index => self.$index.apply(0, signal),)*
                    _ => Flow::Continue,
                }
            }

            fn decode_outdated(&mut self) -> bool {
                $(self.$index.decode_outdated())||*
            }

            fn narrow(&self, shard_key: &[u8], shared: &[bool]) -> Result<Self, Error> {
                Ok(($(self.$index.narrow(shard_key, &shared[$index..])?,)*))
            }

            fn bytes(&self, index: usize, values_only: bool) -> u64 {
                [$(self.$index.bytes(0, values_only)),*][index]
            }
        }
    )*};
}

tuples! {
    (A 0)
    (A 0, B 1)
    (A 0, B 1, C 2)
    (A 0, B 1, C 2, D 3)
    (A 0, B 1, C 2, D 3, E 4)
    (A 0, B 1, C 2, D 3, E 4, F 5)
    (A 0, B 1, C 2, D 3, E 4, F 5, G 6)
    (A 0, B 1, C 2, D 3, E 4, F 5, G 6, H 7)
}
