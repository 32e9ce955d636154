//! The tables of one member, and the copies that it makes of them.

use std::sync::Arc;

use tokio::sync::Semaphore;
use tokio::time::Instant;
use watchd_proto::pb::Kind;
use watchd_proto::{Key, KeyCodec, KeyRange, TableName, pb};

use super::NewWriter;
use crate::projection::{Meter, Projection};
use crate::stream::selection::key_kinds;
use crate::{Answer, Client, Error, Fresh, Record, Selection};

const READS_THROUGH_MAX: usize = 1024;

pub struct ShardedTables {
    pub client: Client,
    pub names: Vec<String>,
    /// For each table, whether every copy holds all of it.
    pub shared: Arc<[bool]>,
    pub shard_key: KeyCodec,
    reads_through: Semaphore,
}

impl ShardedTables {
    pub fn new(
        client: Client,
        names: Vec<String>,
        shared: Arc<[bool]>,
        shard_key: KeyCodec,
    ) -> Self {
        Self { client, names, shared, shard_key, reads_through: Semaphore::new(READS_THROUGH_MAX) }
    }

    pub fn selections(&self, keys: &KeyRange) -> Vec<Selection> {
        let select = |(name, shared): (&String, &bool)| match shared {
            true => Selection::table(name),
            false => Selection::table(name).shard(keys.clone(), key_kinds(&self.shard_key)),
        };
        self.names.iter().zip(&*self.shared).map(select).collect()
    }

    /// `None` for a row of a shared table.
    pub fn shard_key_of(&self, record: &Record) -> Option<Key> {
        let sharded = !self.shared[record.table.index()];
        sharded.then(|| {
            self.shard_key.truncate(record.encoded_key(), self.shard_key.columns().len()).ok()
        })?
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
        let sharded = self.names.iter().zip(&*self.shared).filter(|(_, shared)| !**shared);
        sharded.filter_map(|(name, _)| name.parse().ok()).find_map(|name: TableName| {
            let key = KeyCodec::new(&topology.tables.get(&name)?.schema).ok()?;
            let mut columns = key.columns().iter().take(self.shard_key.columns().len());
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
            selection.wants_old = self.wants_old;
        }
        Projection::start(&self.tables.client, selections, new_writer.clone(), meter)
    }

    /// Reads from a copy of that one key, which lasts for this read. Also gives its rows' size.
    pub async fn read_through(
        &self,
        key: &Key,
        fresh: Fresh,
        deadline: Instant,
    ) -> Result<(Answer<Arc<V>>, u64), Error> {
        let _permit = self.tables.reads_through.try_acquire().map_err(|_| {
            Error::Unavailable(format!(
                "{READS_THROUGH_MAX} reads through the nodes are under way already"
            ))
        })?;
        let keys = KeyRange::prefixed(key.clone());
        let copy = self.start(&keys, &self.new_transient_writer, Meter::default())?;
        Ok((
            copy.read(key, fresh, deadline).await?,
            copy.meter.bytes().saturating_sub(copy.meter.shared_bytes()),
        ))
    }
}
