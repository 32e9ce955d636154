//! The tables of one member, and the copies that it makes of them.

use std::borrow::Cow;
use std::sync::Arc;

use tokio::sync::Semaphore;
use tokio::time::Instant;
use watchd_proto::pb::Kind;
use watchd_proto::{Key, KeyCodec, KeyRange, Row, TableName, pb};

use super::NewWriter;
use super::rows::TablePlan;
use crate::projection::{Meter, Projection};
use crate::stream::selection::key_kinds;
use crate::{Answer, Change, Client, Error, Event, Fresh, Record, Selection};

const READS_THROUGH_MAX: usize = 1024;

/// Which of a table's rows a range has.
#[derive(Clone, PartialEq)]
pub enum Sharding {
    /// All of them.
    Shared,
    /// Those whose keys start with one of its shard keys.
    Key,
    /// Those that have one of its shard keys in this column.
    Column(String),
}

pub struct ShardedTables {
    pub client: Client,
    tables: Vec<(Selection, Sharding)>,
    pub shard_key: KeyCodec,
    reads_through: Semaphore,
}

impl ShardedTables {
    pub fn new(client: Client, tables: Vec<(Selection, Sharding)>, shard_key: KeyCodec) -> Self {
        Self { client, tables, shard_key, reads_through: Semaphore::new(READS_THROUGH_MAX) }
    }

    /// For each table, whether every copy holds all of it.
    pub fn shared(&self) -> Arc<[bool]> {
        self.tables.iter().map(|(_, sharding)| *sharding == Sharding::Shared).collect()
    }

    pub fn plans(&self) -> Vec<TablePlan> {
        let plan = |table| TablePlan {
            shard_column: self.shard_column(table).map(str::to_owned),
            ..TablePlan::of(&self.tables[table].0)
        };
        (0..self.tables.len()).map(plan).collect()
    }

    fn shard_column(&self, table: usize) -> Option<&str> {
        match &self.tables[table].1 {
            Sharding::Column(column) => Some(column),
            Sharding::Shared | Sharding::Key => None,
        }
    }

    /// Whether only its old row can say under which shard key an event was.
    pub fn has_shard_column(&self) -> bool {
        (0..self.tables.len()).any(|table| self.shard_column(table).is_some())
    }

    pub fn selections(&self, keys: &KeyRange) -> Vec<Selection> {
        let kinds = key_kinds(&self.shard_key);
        let values = self.describe(&keys.start);
        let is_one_key = !values.is_empty() && *keys == KeyRange::prefixed(keys.start.clone());
        let select = |(selection, sharding): (Selection, Sharding)| match sharding {
            Sharding::Shared => selection,
            Sharding::Key => selection.of_group(None, keys.clone(), kinds.clone()),
            // A single shard key goes by its value, which the nodes' indexes can find.
            Sharding::Column(column) if is_one_key => selection.and(pb::Condition {
                column,
                values: values.clone(),
                ..Default::default()
            }),
            Sharding::Column(column) => {
                selection.of_group(Some(column), keys.clone(), kinds.clone())
            }
        };
        self.tables.iter().cloned().map(select).collect()
    }

    /// `None` for a row of a shared table, and for one that lacks its shard column, as a delete's does.
    pub fn shard_key_of(&self, record: &Record) -> Option<Key> {
        self.shard_key_in(record, &record.row)
    }

    /// `row` has the key of `record`.
    fn shard_key_in(&self, record: &Record, row: &Row) -> Option<Key> {
        match &self.tables[record.table.index()].1 {
            Sharding::Shared => None,
            Sharding::Key => {
                self.shard_key.truncate(record.encoded_key(), self.shard_key.columns().len()).ok()
            }
            Sharding::Column(column) => self.shard_key.whole(&[row.text(column)?]).ok(),
        }
    }

    /// An event about `record`, as each shard key that it concerns sees it. A row that moves from one
    /// to another is a delete and an insert. With no key, it may concern any.
    pub fn split<'a>(
        &self,
        event: &'a Event,
        record: &Record,
    ) -> impl Iterator<Item = (Option<Key>, Cow<'a, Event>)> + use<'a> {
        let old = event.old.as_ref().map(|old| self.shard_key_in(record, old));
        let new = self.shard_key_of(record);
        let parts = match (&event.change, old) {
            (Change::Delete(_), Some(old)) => [Some((old, Cow::Borrowed(event))), None],
            (Change::Update(_), Some(old)) if old != new => {
                let deleted = Event { change: Change::Delete(record.key_only()), ..event.clone() };
                let change = Change::Insert(record.clone());
                let inserted = Event { change, old: None, ..event.clone() };
                [Some((old, Cow::Owned(deleted))), Some((new, Cow::Owned(inserted)))]
            }
            _ => [Some((new, Cow::Borrowed(event))), None],
        };
        parts.into_iter().flatten()
    }

    /// A shard key column that SQL matches by more than one spelling, such as a `citext`.
    pub fn loose_column(&self) -> Option<(TableName, pb::Column)> {
        let is_exact = |column: &pb::Column| match column.kind() {
            _ if column.loose || column.array => false,
            Kind::Unspecified => {
                column.type_name == "text" || column.type_name.starts_with("character varying")
            }
            kind => ![Kind::Float, Kind::Json].contains(&kind),
        };
        let topology = self.client.link().topology();
        self.tables.iter().find_map(|(selection, sharding)| {
            let name = selection.name().ok()?;
            let schema = &topology.tables.get(&name)?.schema;
            let leading = schema.key.iter().take(self.shard_key.columns().len());
            let mut sharded = Vec::from_iter(leading.map(|index| *index as usize));
            match sharding {
                Sharding::Shared => sharded.clear(),
                Sharding::Key => {}
                Sharding::Column(column) => sharded = vec![schema.find(column).ok()?],
            }
            let mut columns = sharded.into_iter().filter_map(|index| schema.columns.get(index));
            Some((name, columns.find(|column| !is_exact(column))?.clone()))
        })
    }

    pub fn describe(&self, key: &Key) -> Vec<String> {
        self.shard_key.describe(&key.0).unwrap_or_default()
    }
}

/// Starts a [`Projection`] of any of a group's keys.
pub struct ProjectionFactory<V> {
    pub tables: Arc<ShardedTables>,
    pub new_writer: NewWriter<V>,
    /// For a read through the nodes, which must leave nothing behind.
    pub new_transient_writer: NewWriter<V>,
    pub changes_only: bool,
    pub wants_old: bool,
}

impl<V: Send + Sync + 'static> ProjectionFactory<V> {
    /// For a kind that holds all of its rows.
    pub fn whole(tables: Arc<ShardedTables>, new_writer: NewWriter<V>) -> Self {
        Self {
            tables,
            new_transient_writer: new_writer.clone(),
            new_writer,
            changes_only: false,
            wants_old: false,
        }
    }

    pub fn copy(&self, keys: &KeyRange, meter: Meter) -> Result<Projection<V>, Error> {
        self.start(keys, &self.new_writer, meter)
    }

    fn start(
        &self,
        keys: &KeyRange,
        new_writer: &NewWriter<V>,
        meter: Meter,
    ) -> Result<Projection<V>, Error> {
        let mut selections = self.tables.selections(keys);
        for selection in &mut selections {
            selection.changes_only = self.changes_only;
            selection.wants_old |= self.wants_old;
        }
        Projection::start(&self.tables.client, selections, new_writer.clone(), meter)
    }

    /// Reads from a copy of that one key, which lasts for this read. Also gives its rows' size.
    pub async fn read_through(
        &self,
        key: &Key,
        fresh: Fresh,
        deadline: Instant,
    ) -> Result<(Answer<super::Value<V>>, u64), Error> {
        let _permit = self.tables.reads_through.try_acquire().map_err(|_| {
            Error::Unavailable(format!(
                "{READS_THROUGH_MAX} reads through the nodes are under way already"
            ))
        })?;
        let keys = KeyRange::prefixed(key.clone());
        let copy = self.start(&keys, &self.new_transient_writer, Meter::default())?;
        Ok((
            copy.read(key, fresh, || deadline).await?,
            copy.meter.bytes().saturating_sub(copy.meter.shared_bytes()),
        ))
    }
}
