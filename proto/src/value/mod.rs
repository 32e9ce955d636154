//! Rows as consumers read them: as text, as JSON, or as their own types.

mod array;
mod cell_deserializer;
mod error;
mod json;
mod row_deserializer;
#[cfg(test)]
mod tests;
mod text;
mod typed;

use std::sync::Arc;
use std::{fmt, iter};

use bytes::Bytes;
pub use error::RowError;
use row_deserializer::RowDeserializer;
use serde::de::DeserializeOwned;
pub(crate) use text::{excerpt, parse_bool, parse_bytea};
pub use typed::Typed;

use crate::{Cell, Cells, Malformed, pb};

/// One row of a table. Cloning it copies no data.
///
/// Values are kept as PostgreSQL prints them, with ISO dates, in UTC and with bytea in hex.
/// Read them as [`text`](Self::text), or [`decode`](Self::decode) the row into a type of yours.
///
/// ```
/// # use watchd_proto::{Cell, Row, pb};
/// # let column = |name: &str| pb::Column { name: name.into(), kind: pb::Kind::Integer.into(), ..Default::default() };
/// # let schema = pb::Schema { columns: vec![column("id"), column("seats")], key: vec![0], ..Default::default() };
/// # let mut cells = Vec::new();
/// # Cell::Text(b"7").write(&mut cells);
/// # let row = Row::new(schema.into(), cells.into()).unwrap();
/// assert_eq!(row.key(), ["7"]);
/// assert_eq!(row.text("id"), Some("7"));
/// assert!(row.columns().eq([("id", Some("7")), ("seats", None)]));
/// let mut typed = Vec::new();
/// let mut text = Vec::new();
/// row.write_json(&mut typed);
/// row.write_text_json(&mut text);
/// assert_eq!(typed, br#"{"id":7,"seats":null}"#);
/// assert_eq!(text, br#"{"id":"7","seats":null}"#);
/// ```
#[derive(Clone)]
pub struct Row {
    schema: Arc<pb::Schema>,
    cells: Bytes,
}

impl Row {
    /// Checks encoded [`Cell`]s against their schema. Columns past the last cell are NULL.
    #[doc(hidden)]
    pub fn new(schema: Arc<pb::Schema>, cells: Bytes) -> Result<Row, Malformed> {
        for (index, cell) in Cells(&cells).enumerate() {
            match cell? {
                _ if index >= schema.columns.len() => {
                    return Err(Malformed("row: more cells than columns"));
                }
                Cell::Unchanged => return Err(Malformed("row: a value was left out")),
                Cell::Text(text) if str::from_utf8(text).is_err() => {
                    return Err(Malformed("row: a value is not UTF-8"));
                }
                Cell::Null | Cell::Text(_) => {}
            }
        }
        Ok(Self { schema, cells })
    }

    /// This row after an alter, which gives each column of `schema` its origin.
    #[doc(hidden)]
    pub fn altered(&self, schema: Arc<pb::Schema>, origins: &[pb::ColumnOrigin]) -> Row {
        let before = Vec::from_iter(Cells(&self.cells).flatten());
        let mut cells = Vec::with_capacity(self.cells.len());
        for origin in origins {
            match origin.index {
                Some(index) => before.get(index as usize).copied().unwrap_or(Cell::Null),
                None => Cell::of(origin.fill.as_deref()),
            }
            .write(&mut cells);
        }
        Self { schema, cells: cells.into() }
    }

    /// A copy that does not keep its batch's buffer alive.
    #[doc(hidden)]
    pub fn detached(&self) -> Row {
        Self { schema: self.schema.clone(), cells: Bytes::copy_from_slice(&self.cells) }
    }

    #[doc(hidden)]
    pub fn cells(&self) -> &Bytes {
        &self.cells
    }

    /// A column's text, or `None` if it is NULL or the table has no such column.
    pub fn text(&self, column: &str) -> Option<&str> {
        self.text_at(self.schema.columns.iter().position(|each| each.name == column)?)
    }

    /// Each column's name and text, in the table's order. NULL is `None`.
    pub fn columns(&self) -> impl Iterator<Item = (&str, Option<&str>)> {
        self.values().map(|(column, text)| (column.name.as_str(), text))
    }

    /// The text of the key columns, in key order.
    pub fn key(&self) -> Vec<&str> {
        let text = |index: &u32| self.text_at(*index as usize).unwrap_or_default();
        self.schema.key.iter().map(text).collect()
    }

    /// Appends the row as a JSON object on one line, typed much as `to_jsonb` would type it.
    ///
    /// Numbers keep every digit; NaN and the infinities are strings. Booleans, arrays and json
    /// are themselves. Timestamps are ISO 8601, and anything else is its text.
    pub fn write_json(&self, out: &mut Vec<u8>) {
        json::write_object(self.values(), out, json::write_typed);
    }

    /// Appends the row as a JSON object on one line, each value as its exact text or `null`.
    pub fn write_text_json(&self, out: &mut Vec<u8>) {
        json::write_object(self.values(), out, |_, text, out| json::write_string(text, out));
    }

    /// Reads the row into a struct or a map, by column name. Other columns are ignored.
    ///
    /// | Column | Field |
    /// |---|---|
    /// | any | `String`, which is the exact [`text`](Self::text); `Option<_>` where it can be NULL |
    /// | boolean | `bool` |
    /// | integers, numeric | any integer type that holds the value; `f32` and `f64`, which round |
    /// | real, double precision | `f32`, `f64` |
    /// | text, enums | an enum of unit variants |
    /// | bytea | `Vec<u8>`, `[u8; N]`, `Bytes` |
    /// | arrays | `Vec<_>`, nested for each dimension |
    /// | json, jsonb | any type that `serde_json` can read |
    /// | uuid, dates and times | the types of `uuid` and `chrono` |
    ///
    /// A type that takes whatever it is given, such as `serde_json::Value`, gets a numeric as a
    /// number when that loses no digit, and otherwise as a string.
    ///
    /// ```
    /// # use watchd_proto::{Cell, Row, pb};
    /// # let column = |name: &str| pb::Column { name: name.into(), kind: pb::Kind::Integer.into(), ..Default::default() };
    /// # let schema = pb::Schema { columns: vec![column("id"), column("seats")], key: vec![0], ..Default::default() };
    /// # let mut cells = Vec::new();
    /// # Cell::Text(b"7").write(&mut cells);
    /// # let row = Row::new(schema.into(), cells.into()).unwrap();
    /// #[derive(serde::Deserialize)]
    /// struct Plan {
    ///     id: i64,
    ///     seats: Option<u32>,
    /// }
    ///
    /// let plan: Plan = row.decode().unwrap();
    /// assert_eq!((plan.id, plan.seats), (7, None));
    /// ```
    pub fn decode<T: DeserializeOwned>(&self) -> Result<T, RowError> {
        T::deserialize(RowDeserializer(self)).map_err(|mismatch| mismatch.in_row(&self.key()))
    }

    fn text_at(&self, index: usize) -> Option<&str> {
        checked_text(Cells(&self.cells).nth(index)?)
    }

    fn values(&self) -> impl Iterator<Item = (&pb::Column, Option<&str>)> {
        let texts = Cells(&self.cells).map(checked_text).chain(iter::repeat(None));
        self.schema.columns.iter().zip(texts)
    }
}

/// `Row::new` has ruled out everything but text and NULL.
fn checked_text(cell: Result<Cell<'_>, Malformed>) -> Option<&str> {
    match cell {
        Ok(Cell::Text(text)) => str::from_utf8(text).ok(),
        _ => None,
    }
}

impl fmt::Debug for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.columns()).finish()
    }
}
