//! The simulated database: a log of changes. A commit's LSN is also its transaction id.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Serialize;
use serde_json::Value;
use watchd_proto::pb::Kind;
use watchd_proto::{Cell, Key, KeyCodec, Layout, Lsn, Op, Position, TableName, pb};

use crate::KeyValues;

/// The writes of one commit: see [`Source::commit`](super::Source::commit).
///
/// ```
/// # use serde_json::json;
/// # use watchd_sdk::testing::Source;
/// # use watchd_sdk::Error;
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), Error> {
/// # let source = Source::new();
/// # source.create_table("grants", &[("tenant", "int"), ("resource", "text")], &[]);
/// # source.commit(|rows| rows.put("grants", json!({"tenant": 42, "resource": "report"})));
/// # let watchd = source.connect().await;
/// source.commit(|rows| {
///     rows.delete("grants", (42, "report"));
///     rows.put("grants", json!({"tenant": 42, "resource": "ledger"}));
/// });
/// assert!(watchd.get("grants", (42, "report")).await?.value.is_none());
/// # Ok(()) }
/// ```
#[derive(Default)]
pub struct Transaction {
    writes: Vec<(TableName, Write)>,
    /// Its writes are no events, and only a repair finds them.
    pub(super) is_unpublished: bool,
}

enum Write {
    Put(Value),
    Delete(KeyValues),
}

impl Transaction {
    /// Inserts a row, or replaces the one with its key. `row` is a struct or a JSON object.
    /// Columns that it leaves out are NULL, and a string is taken as PostgreSQL's text.
    pub fn put(&mut self, table: &str, row: impl Serialize) {
        let row = serde_json::to_value(row).expect("a row must serialize as JSON");
        self.writes.push((table_name(table), Write::Put(row)));
    }

    /// Deletes the row with this key, if there is one.
    pub fn delete(&mut self, table: &str, key: impl Into<KeyValues>) {
        self.writes.push((table_name(table), Write::Delete(key.into())));
    }
}

pub struct Change {
    pub table: TableName,
    pub position: Position,
    pub op: Op,
    pub key: Key,
    /// In the slots of the table's layout, as `old` is.
    pub cells: Vec<u8>,
    pub old: Option<Vec<u8>>,
}

impl Change {
    pub fn is_difference(&self) -> bool {
        matches!(self.op, Op::Row | Op::Remove)
    }
}

#[derive(Default)]
pub struct Database {
    pub head: Lsn,
    pub log: Vec<Change>,
    pub layouts: BTreeMap<TableName, Layout>,
    present: BTreeMap<(TableName, Key), Vec<u8>>,
}

pub fn table_name(table: &str) -> TableName {
    table.parse().unwrap_or_else(|error| panic!("{error}"))
}

pub fn schema_of(key: &[(&str, &str)], others: &[(&str, &str)]) -> pb::Schema {
    let column = |(name, type_name): &(&str, &str)| {
        let element = type_name.trim_end_matches("[]");
        let kind = match element.split('(').next().unwrap_or_default() {
            "bool" | "boolean" => Kind::Bool,
            "smallint" | "int" | "integer" | "bigint" | "int2" | "int4" | "int8" | "serial"
            | "bigserial" => Kind::Integer,
            "real" | "float4" | "float8" | "double precision" => Kind::Float,
            "numeric" | "decimal" => Kind::Numeric,
            "char" | "character" => Kind::PaddedText,
            "bytea" => Kind::Bytea,
            "uuid" => Kind::Uuid,
            "date" => Kind::Date,
            "time" => Kind::Time,
            "timestamp" => Kind::Timestamp,
            "timestamptz" | "timestamp with time zone" => Kind::Timestamptz,
            "json" | "jsonb" => Kind::Json,
            _ => Kind::Unspecified,
        };
        pb::Column {
            name: (*name).into(),
            type_name: type_name.replace("varchar", "character varying"),
            kind: kind.into(),
            array: element != *type_name,
            loose: false,
        }
    };
    pb::Schema {
        columns: key.iter().chain(others).map(column).collect(),
        key: (0..key.len() as u32).collect(),
        ..Default::default()
    }
}

/// As PostgreSQL would print it.
pub fn text_of(value: &Value, column: &pb::Column) -> Option<String> {
    let quoted = |element: &Value| match text_of(element, column) {
        Some(text) if element.is_array() => text,
        Some(text) => format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"")),
        None => "NULL".into(),
    };
    Some(match value {
        Value::Null => return None,
        Value::Array(elements) if column.array => {
            format!("{{{}}}", elements.iter().map(quoted).collect::<Vec<_>>().join(","))
        }
        _ if column.kind() == Kind::Json => value.to_string(),
        Value::Bool(truth) => if *truth { "t" } else { "f" }.into(),
        Value::String(text) => text.clone(),
        _ => value.to_string(),
    })
}

fn texts_of(row: &Value, schema: &pb::Schema) -> Vec<Option<String>> {
    for name in row.as_object().expect("a row must be a struct or a JSON object").keys() {
        assert!(
            schema.columns.iter().any(|column| column.name == *name),
            "there is no column {name:?}"
        );
    }
    schema.columns.iter().map(|column| text_of(&row[&column.name], column)).collect()
}

impl Database {
    pub fn commit(&mut self, transaction: Transaction) {
        self.head.0 += 1;
        for (ordinal, (table, write)) in (0..).zip(transaction.writes) {
            let shape = self
                .layouts
                .get(&table)
                .unwrap_or_else(|| panic!("there is no table {table}"))
                .latest();
            let schema = &shape.schema;
            let (texts, key_columns) = match &write {
                Write::Put(row) => (texts_of(row, schema), schema.key.len()),
                Write::Delete(key) => {
                    (key.0.iter().cloned().map(|text| Some(text.into())).collect(), key.0.len())
                }
            };
            let values: Vec<&String> = texts[..key_columns].iter().flatten().collect();
            let codec = KeyCodec::new(schema).expect("every table has a key");
            let key = codec.whole(&values).unwrap_or_else(|error| panic!("in {table}: {error}"));
            let row = (table.clone(), key.clone());
            let mut cells = Vec::new();
            texts.iter().for_each(|text| {
                text.as_ref()
                    .map_or(Cell::Null, |text| Cell::Text(text.as_bytes()))
                    .write(&mut cells)
            });
            let cells = shape.store(&cells, &mut Vec::new()).to_vec();
            let old = match write {
                Write::Put(_) => self.present.insert(row, cells.clone()),
                Write::Delete(_) => self.present.remove(&row),
            };
            let op = match (write, &old) {
                (Write::Delete(_), None) => continue,
                (Write::Put(_), _) if transaction.is_unpublished => Op::Row,
                (Write::Delete(_), _) if transaction.is_unpublished => Op::Remove,
                (Write::Put(_), None) => Op::Insert,
                (Write::Put(_), Some(_)) => Op::Update,
                (Write::Delete(_), Some(_)) => Op::Delete,
            };
            let position = Position { lsn: self.head, ordinal };
            self.log.push(Change { table, position, op, key, cells, old });
        }
    }

    /// Commits a change of the table's columns, and returns those that it now has.
    pub fn alter(
        &mut self,
        table: &TableName,
        change: impl FnOnce(&mut Vec<pb::Slot>),
    ) -> Arc<pb::Schema> {
        let layout =
            self.layouts.get_mut(table).unwrap_or_else(|| panic!("there is no table {table}"));
        let mut stored = layout.stored.clone();
        let mut slots = stored.slots.clone();
        change(&mut slots);
        let keeps_key = stored.key.iter().all(|slot| slots[*slot as usize].column.is_some());
        assert!(keeps_key, "a column of the key cannot be dropped");
        self.head.0 += 1;
        stored.alter(Position::of_alter(self.head), 0, &slots);
        *layout = Layout::new(stored);
        layout.latest().schema.clone()
    }

    pub fn rows_at(&self, table: &TableName, lsn: Lsn) -> BTreeMap<&Key, &[u8]> {
        let mut rows = BTreeMap::new();
        for change in
            self.log.iter().filter(|change| change.table == *table && change.position.lsn <= lsn)
        {
            match change.op {
                Op::Delete | Op::Remove => rows.remove(&change.key),
                _ => rows.insert(&change.key, &change.cells[..]),
            };
        }
        rows
    }
}
