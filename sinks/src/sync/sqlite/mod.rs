//! What a plan means in SQLite: its table in the schema, its types and its values.

mod triggers;
mod writers;

use std::collections::BTreeSet;

use rusqlite::Connection;
use rusqlite::types::{Value as Owned, ValueRef};
use watchd_proto::pb::{self, Kind};
use watchd_sdk::sink::SinkError;

pub use self::writers::Writers;
use super::mapping::{Plan, Value};
use super::with_context;
use crate::database::{comma_list, identifier, literal};
use crate::stop;

/// SQLite has no schemas, so any but `public` becomes part of the name.
pub fn name(plan: &Plan) -> String {
    match plan.target.schema() {
        "public" => plan.target.name().to_owned(),
        schema => format!("{schema}.{}", plan.target.name()),
    }
}

pub fn table(plan: &Plan) -> String {
    identifier(&name(plan))
}

fn marker_name(plan: &Plan) -> String {
    format!("watchd_fills_{}", name(plan))
}

/// Creates an index with no entries. It goes with the table, so its absence shows a new table.
pub fn create_marker(plan: &Plan) -> String {
    let index = identifier(&marker_name(plan));
    let key = identifier(&plan.key[0].0);
    format!("DROP INDEX IF EXISTS {index}; CREATE INDEX {index} ON {} ({key}) WHERE 0", table(plan))
}

pub fn identity(plan: &Plan) -> String {
    format!(
        "SELECT EXISTS (SELECT 1 FROM sqlite_schema WHERE name = {} AND tbl_name = target_row.name) \
         FROM sqlite_schema target_row WHERE name = {} COLLATE NOCASE",
        literal(&marker_name(plan)),
        literal(&name(plan))
    )
}

/// The fields of each [`TargetColumn`](super::target_schema::TargetColumn).
pub fn columns(plan: &Plan) -> String {
    format!(
        "SELECT name, type, type, dflt_value, hidden > 0, 0, 0, NULL, \"notnull\" FROM pragma_table_xinfo({})",
        literal(&name(plan))
    )
}

/// The type, the name and the SQL of each index and trigger that the user has put on the table.
pub fn user_objects(plan: &Plan) -> String {
    format!(
        "SELECT type, name, sql FROM sqlite_schema \
         WHERE tbl_name = {} COLLATE NOCASE AND type <> 'table' AND sql IS NOT NULL AND name <> {}",
        literal(&name(plan)),
        literal(&marker_name(plan))
    )
}

/// A numeric stays text, so that it loses no digit.
fn type_of(column: &pb::Column) -> &'static str {
    match column.kind() {
        _ if column.array => "TEXT",
        Kind::Bool | Kind::Integer => "INTEGER",
        Kind::Float => "REAL",
        Kind::Bytea => "BLOB",
        _ => "TEXT",
    }
}

/// `None` if it stays text.
fn typed(column: &pb::Column, text: &str) -> Option<Owned> {
    match column.kind() {
        _ if column.array => None,
        Kind::Bool => Some(Owned::Integer((text == "t").into())),
        Kind::Integer => text.parse().ok().map(Owned::Integer),
        // SQLite would store NaN as NULL.
        Kind::Float => text.parse().ok().filter(|real: &f64| !real.is_nan()).map(Owned::Real),
        Kind::Bytea => {
            text.strip_prefix("\\x").and_then(|hex| hex::decode(hex).ok()).map(Owned::Blob)
        }
        _ => None,
    }
}

/// The literal for what a value of the source's is stored as.
pub fn literal_of(column: &pb::Column, text: &str) -> String {
    match typed(column, text) {
        Some(Owned::Integer(number)) => number.to_string(),
        // SQLite has no word for infinity, but rounds to it.
        Some(Owned::Real(number)) => format!("{number:e}").replace("inf", "9e999"),
        Some(Owned::Blob(bytes)) => format!("X'{}'", hex::encode(bytes)),
        _ => literal(text),
    }
}

/// A stored value, as PostgreSQL might spell it.
pub fn text_of(value: ValueRef<'_>) -> Option<String> {
    match value {
        ValueRef::Null => None,
        ValueRef::Integer(number) => Some(number.to_string()),
        ValueRef::Real(number) => Some(number.to_string()),
        ValueRef::Text(bytes) => Some(String::from_utf8_lossy(bytes).into_owned()),
        ValueRef::Blob(bytes) => Some(format!("\\x{}", hex::encode(bytes))),
    }
}

/// One row with the source's columns, each the parameter of its number.
fn source_row(plan: &Plan) -> String {
    let input = |at: &usize| {
        let column = &plan.schema.columns[*at];
        let number = at + 1;
        // As text, it would be greater than every number.
        match column.kind() == Kind::Numeric && !column.array {
            true => format!("CAST(?{number} AS NUMERIC) AS {}", identifier(&column.name)),
            false => format!("?{number} AS {}", identifier(&column.name)),
        }
    };
    format!("(SELECT {})", comma_list(plan.inputs.iter().map(input)))
}

/// The types of the plan's columns. A computed one has none, so it keeps what its expression gives.
pub fn types(connection: &Connection, plan: &Plan) -> Result<Vec<String>, SinkError> {
    let mut names = BTreeSet::new();
    if let Some(duplicate) =
        plan.columns.iter().find(|it| !names.insert(it.name.to_ascii_lowercase()))
    {
        return Err(stop(format!(
            "SQLite ignores case, so {} would have two columns {:?}: rename one in a mapping",
            plan.target, duplicate.name
        )));
    }
    let typed = |value: &Value| match value {
        Value::Copied(at) => Ok(type_of(&plan.schema.columns[*at]).to_owned()),
        Value::Computed { sql, context } => {
            let check = format!("SELECT 1 FROM {} WHERE {sql} IS NULL", source_row(plan));
            connection
                .prepare(&check)
                .map(|_| String::new())
                .map_err(|error| with_context(context, error.into()))
        }
    };
    plan.columns.iter().map(|column| typed(&column.value)).collect()
}
