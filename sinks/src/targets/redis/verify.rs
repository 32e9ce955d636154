//! Reading a sync's keys for `watchd verify --into`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use async_trait::async_trait;
use redis::Value;
use watchd_sdk::sink::SinkError;
use watchd_sdk::{Cursor, Row, Table, TableName};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::server::{Connection, Server};
use super::state::{REGISTRY_SENTINEL, STATE_PREFIX, State, registry_key};
use super::template::{Layout, Templates, ValueFormat};
use crate::keyed::verify::{Entry, Found, StoredCopy};

const SCAN_COUNT: usize = 8192;

struct SyncedKeys {
    name: String,
    connection: Connection,
    layouts: BTreeMap<TableName, Layout>,
    /// By the table's index, with the table that they were made for.
    templates: BTreeMap<usize, (Table, Templates)>,
}

pub async fn copies(server: &Server) -> Result<Vec<Box<dyn StoredCopy>>, SinkError> {
    let mut connection = server.connect().await?;
    let mut keys = BTreeSet::new();
    let mut position = 0;
    loop {
        let mut scan = redis::cmd("SCAN");
        scan.arg(position).arg((
            "MATCH",
            format!("{STATE_PREFIX}*"),
            "COUNT",
            SCAN_COUNT,
            "TYPE",
            "hash",
        ));
        let (next, page): (u64, Vec<String>) = connection.call(&scan).await?;
        keys.extend(page);
        position = next;
        if position == 0 {
            break;
        }
    }
    let mut copies = Vec::<Box<dyn StoredCopy>>::new();
    for name in keys.iter().filter_map(|key| key.strip_prefix(STATE_PREFIX)) {
        let tables = State::read(&mut connection, name).await?.tables.into_iter();
        copies.push(Box::new(SyncedKeys {
            name: name.to_owned(),
            connection: server.connect().await?,
            layouts: tables
                .filter_map(|(table, state)| Some((table.parse().ok()?, state.layout)))
                .collect(),
            templates: BTreeMap::new(),
        }));
    }
    Ok(copies)
}

/// In any order.
fn hash_of_fields<'a>(fields: impl Iterator<Item = (&'a [u8], &'a [u8])>) -> u64 {
    fields.map(|(name, value)| xxh3_64_with_seed(value, xxh3_64(name))).fold(1, u64::wrapping_add)
}

/// `None` if there is no such key. One of another type gets a hash that no row has.
fn hash_of_reply(reply: &Value) -> Option<u64> {
    fn bytes(value: &Value) -> &[u8] {
        if let Value::BulkString(bytes) = value { bytes } else { &[] }
    }
    match reply {
        Value::Nil => None,
        Value::BulkString(json) => Some(xxh3_64(json)),
        Value::Array(items) if items.is_empty() => None,
        Value::Array(items) => Some(hash_of_fields(
            items.as_chunks().0.iter().map(|[name, value]| (bytes(name), bytes(value))),
        )),
        _ => Some(1),
    }
}

#[async_trait]
impl StoredCopy for SyncedKeys {
    fn name(&self) -> &str {
        &self.name
    }

    fn tables(&self) -> Vec<TableName> {
        self.layouts.keys().cloned().collect()
    }

    fn place(&self, table: &TableName) -> String {
        self.layouts[table].describe(table)
    }

    async fn cursor(&mut self) -> Result<Option<Cursor>, SinkError> {
        Ok(State::read(&mut self.connection, &self.name).await?.cursor)
    }

    fn entries(&mut self, table: &Table, row: &Row) -> Result<Vec<Entry>, SinkError> {
        let layout = &self.layouts[table.name()];
        let known = self.templates.get(&table.index());
        if known.is_none_or(|(known, _)| !Arc::ptr_eq(known.schema(), table.schema())) {
            self.templates.insert(table.index(), (table.clone(), layout.templates_for(table)?));
        }
        let hash = match layout.format {
            ValueFormat::Json => {
                let mut json = Vec::new();
                row.write_json(&mut json);
                xxh3_64(&json)
            }
            ValueFormat::Hash => hash_of_fields(
                row.columns().filter_map(|(name, text)| Some((name.as_bytes(), text?.as_bytes()))),
            ),
        };
        Ok(self.templates[&table.index()].1.keys(row).into_iter().map(|key| (key, hash)).collect())
    }

    async fn scan(&mut self, table: &TableName, found: &mut Found<'_>) -> Result<(), SinkError> {
        let registry = registry_key(&self.name, &table.to_string());
        let read = match self.layouts[table].format {
            ValueFormat::Json => "GET",
            ValueFormat::Hash => "HGETALL",
        };
        let mut position = 0;
        loop {
            let (next, mut entries) = self.connection.scan_registry(&registry, position).await?;
            entries.retain(|(key, _)| key != REGISTRY_SENTINEL.as_bytes());
            if !entries.is_empty() {
                let mut commands = redis::pipe();
                entries.iter().for_each(|(key, _)| _ = commands.cmd(read).arg(key));
                let replies: Vec<Value> = self.connection.run(commands.ignore_errors()).await?;
                for ((key, _), reply) in entries.iter().zip(&replies) {
                    found(key, hash_of_reply(reply))?;
                }
            }
            position = next;
            if position == 0 {
                return Ok(());
            }
        }
    }
}
