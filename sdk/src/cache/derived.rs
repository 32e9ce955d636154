//! State that the application's own handler keeps, one value for each shard key.

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use imbl::OrdMap;
use watchd_proto::{Key, Version};

use super::tables::ShardedTables;
use super::{CacheWriter, Contents, Flow, Found, Value};
use crate::{Alter, BoxError, Change, Error, Event, Record, Signal};

/// State that is computed from the rows under one shard key: see
/// [`GroupBuilder::derived`](crate::GroupBuilder::derived).
///
/// It starts as `default()`, which is also what a key with no rows reads as. Readers see it only
/// between transactions. After a resync, a truncate, an alter or a repair of its range, it is built
/// again from a snapshot, so a handler meets none of them. An error or a panic fails this key's reads.
/// After its rows change the range is built again, within seconds at first and less often if that
/// does not help.
///
/// It is cloned before a batch of changes is applied, so keep large collections in persistent
/// ones, such as `imbl`'s.
///
/// ```
/// # use std::collections::HashMap;
/// # use watchd_sdk::{BoxError, Change, Derive, Event, Record};
/// #[derive(serde::Deserialize)]
/// struct Order { cents: i64 }
///
/// #[derive(Clone, Default)]
/// struct Revenue { by_order: HashMap<Vec<u8>, i64>, total: i64 }
///
/// impl Derive for Revenue {
///     fn row(&mut self, record: &Record) -> Result<(), BoxError> {
///         let Order { cents } = record.row.decode()?;
///         self.total += cents - self.by_order.insert(record.encoded_key().into(), cents).unwrap_or(0);
///         Ok(())
///     }
///
///     fn event(&mut self, event: &Event) -> Result<(), BoxError> {
///         match &event.change {
///             Change::Insert(record) | Change::Update(record) => self.row(record)?,
///             Change::Delete(record) => self.total -= self.by_order.remove(record.encoded_key()).unwrap_or(0),
///             Change::Truncate(_) => *self = Self::default(),
///         }
///         Ok(())
///     }
/// }
/// ```
pub trait Derive: Clone + Default + Send + Sync + 'static {
    /// Whether each update and delete has the [old row](Event::old).
    const OLD_ROWS: bool = false;

    /// A row of a snapshot. The tables come one after another, in the order that they were named.
    fn row(&mut self, record: &Record) -> Result<(), BoxError>;

    /// A change to a row. A delete has only the key's columns. In a group that shards by a column,
    /// a row whose value there changes is a delete under one shard key, and an insert under the other.
    fn event(&mut self, event: &Event) -> Result<(), BoxError>;

    /// It has changed, now equals the source at `version`, and is about to be read.
    /// Check rules that span tables here: until now they may be at different versions.
    fn progress(&mut self, version: Version) -> Result<(), BoxError> {
        _ = version;
        Ok(())
    }

    /// Whether the state stays right through `alter`, and so need not be built again.
    /// By default it does if the alter only adds columns that are NULL.
    ///
    /// A handler that reads none of the columns that are dropped, renamed or added can say so here.
    fn survives(alter: &Alter) -> bool {
        alter.dropped.is_empty()
            && alter.renamed.is_empty()
            && alter.added.columns().all(|(_, text)| text.is_none())
    }
}

#[derive(Clone)]
struct Entry<D> {
    state: Result<Arc<D>, Error>,
    rows: u64,
    /// The size of its rows, since the handler's own memory cannot be seen.
    bytes: u64,
}

pub struct DerivedWriter<D> {
    tables: Arc<ShardedTables>,
    entries: OrdMap<Key, Entry<D>>,
    changed: BTreeSet<Key>,
    /// The tables whose snapshot has begun.
    begun: BTreeSet<usize>,
    /// The tables that are in a repair. Their rows and events may not follow from what is held.
    repairing: BTreeSet<usize>,
    bytes: u64,
    published: bool,
    rebuild_may_help: bool,
}

impl<D: Derive> Entry<D> {
    fn call(
        &mut self,
        tables: &ShardedTables,
        key: &Key,
        handler: impl FnOnce(&mut D) -> Result<(), BoxError>,
    ) {
        let Ok(state) = &mut self.state else { return };
        let outcome = catch_unwind(AssertUnwindSafe(|| handler(Arc::make_mut(state))));
        if let Err(error) = outcome.unwrap_or_else(|_| Err("it panicked".into())) {
            let key = tables.describe(key).join(", ");
            self.state =
                Err(Error::Application(format!("the handler failed for key ({key}): {error}")));
        }
    }
}

impl<D: Derive> DerivedWriter<D> {
    pub fn new(tables: Arc<ShardedTables>) -> Self {
        Self {
            tables,
            entries: OrdMap::new(),
            changed: BTreeSet::new(),
            begun: BTreeSet::new(),
            repairing: BTreeSet::new(),
            bytes: 0,
            published: false,
            rebuild_may_help: false,
        }
    }

    fn apply_record(&mut self, key: Key, record: &Record, event: Option<&Event>) {
        let empty = || Entry { state: Ok(Arc::default()), rows: 0, bytes: 0 };
        let entry = self.entries.entry(key.clone()).or_insert_with(empty);
        self.rebuild_may_help |= entry.state.is_err() && event.is_some();
        entry.call(&self.tables, &key, |state| match event {
            Some(event) => state.event(event),
            None => state.row(record),
        });
        let mean = entry.bytes / entry.rows.max(1);
        let (rows, bytes) = match event.map(|event| &event.change) {
            Some(Change::Update(_)) => (entry.rows, entry.bytes - mean + record.bytes()),
            Some(Change::Delete(_)) => (entry.rows.saturating_sub(1), entry.bytes - mean),
            _ => (entry.rows + 1, entry.bytes + record.bytes()),
        };
        self.bytes = self.bytes - entry.bytes + bytes;
        entry.rows = rows;
        entry.bytes = bytes;
        self.changed.insert(key);
    }
}

impl<D: Derive> CacheWriter<D> for DerivedWriter<D> {
    fn apply(&mut self, signal: &Signal) -> Flow {
        let event = match signal {
            Signal::Resync(table, _) if self.published || !self.begun.insert(table.index()) => {
                return Flow::Rebuild;
            }
            Signal::Event(Event { change: Change::Truncate(_), .. }) => return Flow::Rebuild,
            Signal::Alter(alter)
                if !catch_unwind(AssertUnwindSafe(|| D::survives(alter))).unwrap_or(false) =>
            {
                return Flow::Rebuild;
            }
            Signal::Repair(repair) => {
                self.repairing.insert(repair.table.index());
                None
            }
            Signal::Event(event) => Some(event),
            _ => None,
        };
        let Some(record) = signal.record() else { return Flow::Continue };
        if self.repairing.contains(&record.table.index()) {
            return Flow::Rebuild;
        }
        let Some(event) = event else {
            let Some(key) = self.tables.shard_key_of(record) else { return Flow::Rebuild };
            self.apply_record(key, record, None);
            return Flow::Continue;
        };
        for (key, event) in self.tables.split(event, record) {
            let Some(key) = key else { return Flow::Rebuild };
            self.apply_record(key, record, Some(&event));
        }
        Flow::Continue
    }

    fn publish(&mut self, version: Version) -> Arc<dyn Contents<D>> {
        for key in std::mem::take(&mut self.changed) {
            match self.entries.get_mut(&key) {
                Some(entry) if entry.rows > 0 => {
                    entry.call(&self.tables, &key, |state| state.progress(version))
                }
                _ => _ = self.entries.remove(&key),
            }
        }
        self.published = true;
        self.repairing.clear();
        Arc::new(self.entries.clone())
    }

    fn bytes(&self) -> u64 {
        self.bytes
    }

    fn rebuild_may_help(&self) -> bool {
        self.rebuild_may_help
    }
}

impl<D: Derive> Contents<D> for OrdMap<Key, Entry<D>> {
    fn lookup(&self, key: &Key) -> Result<Option<Found<D>>, Error> {
        let value =
            self.get(key).map_or_else(|| Ok(Arc::default()), |entry| entry.state.clone())?;
        Ok(Some(Found { value: Value::Shared(value), since: None }))
    }
}
