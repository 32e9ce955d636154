//! Typed tables in memory.

mod fields;
mod hash_index;
mod shapes;
mod table_data;

use std::fmt;
use std::ops::Bound;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use watchd_proto::{Key, KeyCodec, KeyRange, Version};

use self::table_data::{RowKey, TableData};
use super::{CacheWriter, Contents, Flow, Found, NewWriter};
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
    /// Only the keys that start with it are shown.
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
    /// the selection or shard key that is being read.
    pub fn get(&self, key: impl Into<KeyValues>) -> Result<Option<&T>, Error> {
        let Key(key) = self.codec()?.whole(&key.into().0)?;
        check_scope(key.starts_with(&self.shard_key) && self.data.selected.contains(&key))?;
        Ok(self.data.by_key.get(&key).and_then(|row| row.value.as_ref()))
    }

    /// Every row.
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.starting_with(RowKey::from_slice(&self.shard_key))
    }

    /// The rows whose leading key columns have these values. It fails as [`get`](Self::get) does.
    pub fn prefixed(
        &self,
        prefix: impl Into<KeyValues>,
    ) -> Result<impl Iterator<Item = &T>, Error> {
        let keys = KeyRange::prefixed(self.codec()?.prefix(&prefix.into().0)?);
        check_scope(keys.start.0.starts_with(&self.shard_key) && self.data.selected.covers(&keys))?;
        Ok(self.starting_with(RowKey::from_slice(&keys.start.0)))
    }

    fn starting_with(&self, prefix: RowKey) -> impl Iterator<Item = &T> {
        let onwards =
            self.data.rows.range::<_, [u8]>((Bound::Included(&*prefix), Bound::Unbounded));
        onwards.take_while(move |(key, _)| key.starts_with(&prefix)).flat_map(|(_, row)| &row.value)
    }

    fn codec(&self) -> Result<&KeyCodec, Error> {
        self.data.codec.as_ref().ok_or_else(|| Error::Invalid("the table is not loaded".into()))
    }
}

/// "No such row" would be a guess for a key that is not held.
fn check_scope(is_selected: bool) -> Result<(), Error> {
    let outside =
        || Error::Invalid("the key is outside the selection or shard that is being read".into());
    is_selected.then_some(()).ok_or_else(outside)
}

/// One or more [`Rows`] that a watch keeps. Other crates cannot name it.
pub trait Tables: Clone + Default + Send + Sync + 'static {
    const COUNT: usize;

    /// Applies a signal to the table at `index`.
    fn apply(&mut self, index: usize, signal: &Signal) -> Flow;

    /// Decodes some rows again whose columns have changed. False if there were none.
    fn decode_outdated(&mut self) -> bool;

    /// The rows under `shard_key`, and all of each `shared` table, unless one does not fit its type.
    fn narrow(&self, shard_key: &[u8], shared: &[bool]) -> Result<Self, Error>;

    /// With `values_only`, it leaves out the text that is kept for alters.
    fn bytes(&self, index: usize, values_only: bool) -> u64;
}

impl<T: DeserializeOwned + Send + Sync + 'static> Tables for Rows<T> {
    const COUNT: usize = 1;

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

/// Keeps [`Tables`], and is what it publishes: a clone shares all rows that have not changed.
#[derive(Clone)]
pub struct RowWriter<S> {
    tables: S,
    shared: Arc<[bool]>,
    is_transient: bool,
}

impl<S: Tables> RowWriter<S> {
    /// `shared` has an entry for each table that was named.
    pub fn new(shared: Arc<[bool]>) -> Result<Self, Error> {
        match shared.len() {
            named if named == S::COUNT => {
                Ok(Self { tables: S::default(), shared, is_transient: false })
            }
            named => {
                Err(Error::Invalid(format!("{named} tables are named for {} row types", S::COUNT)))
            }
        }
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
        (0..S::COUNT).map(|index| self.tables.bytes(index, self.is_transient)).sum()
    }

    fn shared_bytes(&self) -> u64 {
        (0..S::COUNT)
            .filter(|index| self.shared[*index])
            .map(|index| self.tables.bytes(index, self.is_transient))
            .sum()
    }
}

impl<S: Tables> Contents<S> for RowWriter<S> {
    fn lookup(&self, key: &Key) -> Result<Option<Found<S>>, Error> {
        let tables = self.tables.narrow(&key.0, &self.shared)?;
        Ok(Some(Found { value: Arc::new(tables), since: None }))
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
            const COUNT: usize = [$($index),*].len();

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
