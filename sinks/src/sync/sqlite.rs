//! Writing a plan's rows to SQLite.

use std::collections::BTreeSet;

use rusqlite::Connection;
use rusqlite::types::Value as Owned;
use watchd_proto::KeyCodec;
use watchd_proto::pb::{self, Kind};
use watchd_sdk::sink::SinkError;

use super::mapping::{Plan, Value};
use super::{Edit, blame, refuse};
use crate::database::{Failure, identifier, listed, literal};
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

fn mark(plan: &Plan) -> String {
    format!("watchd_fills_{}", name(plan))
}

/// An index with no entries. It goes if the table is dropped, which shows that.
pub fn stamp(plan: &Plan) -> String {
    let (index, key) = (identifier(&mark(plan)), identifier(&plan.key[0].0));
    format!("DROP INDEX IF EXISTS {index}; CREATE INDEX {index} ON {} ({key}) WHERE 0", table(plan))
}

pub fn identity(plan: &Plan) -> String {
    format!(
        "SELECT EXISTS (SELECT 1 FROM sqlite_schema WHERE name = {} AND tbl_name = held.name) \
         FROM sqlite_schema held WHERE name = {} COLLATE NOCASE",
        literal(&mark(plan)),
        literal(&name(plan))
    )
}

pub fn columns(plan: &Plan) -> String {
    format!("SELECT name FROM pragma_table_info({})", literal(&name(plan)))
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

/// One row with the source's columns, each the parameter of its number.
fn source_row(plan: &Plan) -> String {
    let input = |at: &usize| {
        let (column, number) = (&plan.schema.columns[*at], at + 1);
        // As text, it would be greater than every number.
        match column.kind() == Kind::Numeric && !column.array {
            true => format!("CAST(?{number} AS NUMERIC) AS {}", identifier(&column.name)),
            false => format!("?{number} AS {}", identifier(&column.name)),
        }
    };
    format!("(SELECT {})", listed(plan.inputs.iter().map(input)))
}

/// Those of the plan's columns. A computed one has none, so it keeps what its expression gives.
pub fn types(connection: &Connection, plan: &Plan) -> Result<Vec<String>, SinkError> {
    let mut names = BTreeSet::new();
    if let Some(twin) = plan.columns.iter().find(|it| !names.insert(it.name.to_ascii_lowercase())) {
        return Err(stop(format!(
            "SQLite ignores case, so {} would have two columns {:?}: rename one in a mapping",
            plan.target, twin.name
        )));
    }
    let typed = |value: &Value| match value {
        Value::Copied(at) => Ok(type_of(&plan.schema.columns[*at]).to_owned()),
        Value::Computed { sql, place } => {
            let check = format!("SELECT 1 FROM {} WHERE {sql} IS NULL", source_row(plan));
            connection
                .prepare(&check)
                .map(|_| String::new())
                .map_err(|error| blame(place, error.into()))
        }
    };
    plan.columns.iter().map(|column| typed(&column.value)).collect()
}

pub struct Writer {
    plan: Plan,
    /// In the order of [`Op`](super::Op).
    statements: [String; 3],
}

impl Writer {
    pub fn new(connection: &Connection, plan: Plan) -> Result<Self, Failure> {
        let values = plan.columns.iter().map(|column| match &column.value {
            Value::Copied(at) => format!("?{}", at + 1),
            Value::Computed { sql, .. } => format!("(SELECT {sql} FROM {})", source_row(&plan)),
        });
        let (table, names) =
            (table(&plan), || plan.columns.iter().map(|column| identifier(&column.name)));
        // ABORT outranks a constraint's own clause, which could drop a row in silence.
        let insert = format!(
            "INSERT OR ABORT INTO {table} ({}) VALUES ({})",
            listed(names()),
            listed(values)
        );
        let primary = listed(plan.key.iter().map(|(name, _)| identifier(name)));
        let update = listed(names().map(|name| format!("{name} = excluded.{name}")));
        let matches =
            plan.key.iter().map(|(name, at)| format!("{} = ?{}", identifier(name), at + 1));
        let delete = format!("DELETE FROM {table} WHERE {}", Vec::from_iter(matches).join(" AND "));
        let put = format!("{insert} ON CONFLICT ({primary}) DO UPDATE SET {update}");
        connection.prepare(&put)?;
        Ok(Self { plan, statements: [insert, delete, put] })
    }

    /// `1.0` and `1.00` are one key, and would be two texts.
    fn spelling(&self, at: usize, text: &str) -> Option<String> {
        let column = &self.plan.schema.columns[at];
        let varies =
            column.kind() == Kind::Numeric && !column.array && !column.type_name.contains('(');
        if !varies || self.plan.key.iter().all(|(_, key)| *key != at) {
            return None;
        }
        let codec = KeyCodec::of_kinds(&[Kind::Numeric]);
        codec.describe(&codec.whole(&[text]).ok()?.0).ok()?.pop()
    }

    pub fn write(&self, connection: &Connection, edit: &Edit<'_>) -> Result<(), SinkError> {
        let execute = || {
            let mut statement = connection.prepare_cached(&self.statements[edit.op as usize])?;
            let cells = edit.record.row.columns().zip(&self.plan.schema.columns);
            for (at, ((_, text), column)) in cells.enumerate().take(statement.parameter_count()) {
                let key = text.and_then(|text| self.spelling(at, text)).map(Owned::Text);
                match key.or_else(|| typed(column, text?)) {
                    Some(value) => statement.raw_bind_parameter(at + 1, value)?,
                    None => statement.raw_bind_parameter(at + 1, text)?,
                }
            }
            statement.raw_execute()
        };
        execute().map(drop).map_err(|error| refuse(edit, error.into()))
    }
}
