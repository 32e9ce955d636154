//! The table that events are appended to.

use std::collections::BTreeMap;
use std::time::{Duration, UNIX_EPOCH};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use serde_json::{Value, json};
use watchd_sdk::sink::SinkError;

use super::log::Event;
use crate::database::{Database, DatabaseError, comma_list, identifier, own_table};
use crate::stop;

/// Each column's name, and its type in PostgreSQL and in SQLite.
const COLUMNS: [[&str; 3]; 9] = [
    ["partition", "integer", "integer"],
    ["message_offset", "bigint", "integer"],
    ["time", "timestamptz", "text"],
    ["subject", "text", "text"],
    ["key", "text", "text"],
    ["payload", "text", "text"],
    ["headers", "json", "text"],
    ["key_bytes", "bytea", "text"],
    ["payload_bytes", "bytea", "text"],
];
/// 10000-01-01, which RFC 3339 cannot spell.
const MICROS_END: u64 = 253_402_300_800_000_000;

pub struct EventTable {
    /// Quoted for SQL.
    pub name: String,
}

/// PostgreSQL's text is UTF-8 with no NUL.
fn as_text(bytes: &[u8]) -> Option<&str> {
    str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'))
}

/// For the column of text, and for that of bytes. At most one is set.
fn text_or_bytes(bytes: Option<&Bytes>) -> (Option<String>, Option<String>) {
    match bytes.map(|bytes| as_text(bytes).ok_or(bytes)) {
        Some(Ok(text)) => (Some(text.to_owned()), None),
        Some(Err(bytes)) => (None, Some(format!("\\x{}", hex::encode(bytes)))),
        None => (None, None),
    }
}

/// A name that is repeated gets an array.
fn headers_json(headers: &[(String, Option<Bytes>)]) -> String {
    let mut by_name = BTreeMap::<&str, Vec<Value>>::new();
    for (name, value) in headers {
        let value = value.as_ref().map(|bytes| {
            as_text(bytes).map_or_else(|| json!({ "base64": STANDARD.encode(bytes) }), Value::from)
        });
        by_name.entry(name).or_default().push(value.unwrap_or_default());
    }
    let single =
        |mut values: Vec<Value>| if values.len() == 1 { values.remove(0) } else { values.into() };
    Value::from_iter(by_name.into_iter().map(|(name, values)| (name, single(values)))).to_string()
}

fn row(event: &Event) -> [Option<String>; 9] {
    let micros = u64::try_from(event.micros).ok().filter(|micros| *micros < MICROS_END);
    let time =
        micros.map(|it| humantime::format_rfc3339_micros(UNIX_EPOCH + Duration::from_micros(it)));
    let (key, key_bytes) = text_or_bytes(event.key.as_ref());
    let (payload, payload_bytes) = text_or_bytes(event.payload.as_ref());
    [
        Some(event.partition.to_string()),
        Some(event.offset.to_string()),
        time.map(|time| time.to_string()),
        Some(event.subject.clone()),
        key,
        payload,
        Some(headers_json(&event.headers)),
        key_bytes,
        payload_bytes,
    ]
}

fn column_list() -> String {
    comma_list(COLUMNS.map(|[name, ..]| identifier(name)))
}

impl EventTable {
    /// By default it is named after the log, in a spelling that needs no quotes.
    pub fn new(given: Option<&str>, log: &str) -> Result<Self, SinkError> {
        let default =
            || identifier(&log.to_lowercase().replace(|c: char| !c.is_alphanumeric(), "_"));
        Ok(Self {
            name: given.map(|it| own_table(it, "--table")).transpose()?.unwrap_or_else(default),
        })
    }

    /// Call it in a transaction. Only an ingest that `is_new` makes the table, and it needs it empty.
    pub async fn prepare(&self, database: &mut Database, is_new: bool) -> Result<(), SinkError> {
        let name = &self.name;
        let probe = format!("SELECT {} FROM {name} WHERE false", column_list());
        if is_new && database.attempt(&probe).await?.is_some() {
            let types = if database.is_postgres() { 1 } else { 2 };
            let columns =
                comma_list(COLUMNS.map(|it| format!("{} {}", identifier(it[0]), it[types])));
            let key = r#"PRIMARY KEY ("partition", message_offset)"#;
            database.run(&format!("CREATE TABLE IF NOT EXISTS {name} ({columns}, {key})")).await?;
        }
        if let Some(why) = database.attempt(&probe).await? {
            return Err(stop(format!(
                "cannot keep events in {name}: {why}. It needs the columns {}. Restore it, or start \
                 anew with another --table",
                column_list()
            )));
        }
        if is_new && database.value(&format!("SELECT 1 FROM {name} LIMIT 1")).await?.is_some() {
            return Err(stop(format!(
                "{name} has rows that this ingest did not write: pass the --name of the one that did, \
                 or another --table"
            )));
        }
        Ok(())
    }

    pub async fn append(
        &self,
        database: &mut Database,
        events: &[Event],
    ) -> Result<(), DatabaseError> {
        let rows = Vec::from_iter(events.iter().map(row));
        let table = format!("{} ({})", self.name, column_list());
        database.append(&table, COLUMNS.map(|[_, in_postgres, _]| in_postgres), &rows).await
    }
}
