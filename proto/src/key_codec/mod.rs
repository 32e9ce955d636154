//! Column values as keys whose byte order is their order.
//!
//! A key is its columns' encodings, one after another. No encoding of a column is a prefix of
//! another, so keys compare column by column, and the keys that start with an encoded prefix are
//! exactly those with its leading values.
//!
//! | Kind | Encoding |
//! |---|---|
//! | integer, date, time, timestamps | an `i64`, big-endian, with the sign bit flipped |
//! | bool, uuid | 1 and 16 bytes |
//! | numeric | see [`numeric`] |
//! | bytea, and the text of anything else | see [`escaped`] |

mod column;
mod escaped;
pub(crate) mod numeric;
mod reader;
mod temporal;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use column::Encoding;
pub use reader::{ColumnReader, Value};
pub use temporal::Temporal;

use crate::value::excerpt;
use crate::{Key, Malformed, pb};

const MALFORMED_KEY: Malformed = Malformed("key");

/// Values or names that do not fit the table.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct KeyError(pub(crate) String);

impl From<KeyError> for tonic::Status {
    fn from(error: KeyError) -> Self {
        Self::invalid_argument(error.0)
    }
}

fn write(
    (role, column): (&str, &pb::Column),
    text: &[u8],
    key: &mut Vec<u8>,
) -> Result<(), KeyError> {
    let encoding = Encoding::of(column);
    str::from_utf8(text).ok().and_then(|text| encoding.write(text, key)).ok_or_else(|| {
        KeyError(format!(
            "{:?} does not fit {role} {:?} ({}): expected {}",
            excerpt(&String::from_utf8_lossy(text)),
            column.name,
            column.type_name,
            encoding.expected(),
        ))
    })
}

impl pb::Column {
    /// One of its values, as a key would have it.
    pub fn encode(&self, text: &str) -> Result<Key, KeyError> {
        let mut key = Vec::new();
        let printed = column::printed_float(self, text);
        write(("column", self), printed.as_deref().unwrap_or(text).as_bytes(), &mut key)?;
        Ok(key.into())
    }
}

impl pb::Schema {
    /// The index of the column with this name.
    pub fn find(&self, name: &str) -> Result<usize, KeyError> {
        self.columns.iter().position(|column| column.name == name).ok_or_else(|| {
            let known = Vec::from_iter(self.columns.iter().map(|column| &*column.name)).join(", ");
            KeyError(format!("there is no column {:?}: the columns are {known}", excerpt(name)))
        })
    }
}

/// Encodes and decodes the keys of one table.
#[derive(Clone, Debug)]
pub struct KeyCodec {
    columns: Arc<[pb::Column]>,
}

impl KeyCodec {
    pub fn new(schema: &pb::Schema) -> Result<KeyCodec, Malformed> {
        let columns = schema.key.iter().map(|index| schema.columns.get(*index as usize).cloned());
        match columns.collect::<Option<Arc<[_]>>>() {
            Some(columns) if !columns.is_empty() => Ok(Self { columns }),
            _ => Err(Malformed("schema key")),
        }
    }

    /// For when only the kinds are known. An array's kind is given as `Unspecified`.
    pub fn of_kinds(kinds: &[pb::Kind]) -> KeyCodec {
        let column = |(kind, number): (&pb::Kind, usize)| pb::Column {
            name: number.to_string(),
            type_name: match kind {
                pb::Kind::Unspecified => "text".to_owned(),
                _ => kind.as_str_name().trim_start_matches("KIND_").to_lowercase(),
            },
            kind: (*kind).into(),
            ..Default::default()
        };
        Self { columns: kinds.iter().zip(1..).map(column).collect() }
    }

    /// The key columns, in key order.
    pub fn columns(&self) -> &[pb::Column] {
        &self.columns
    }

    /// Appends the key column at `position` to `key`, which an error leaves as it was.
    pub fn push(&self, position: usize, text: &[u8], key: &mut Vec<u8>) -> Result<(), KeyError> {
        let column = self.columns.get(position).ok_or_else(|| self.wrong_count(position + 1))?;
        write(("key column", column), text, key)
    }

    /// Encodes the leading columns of a key.
    pub fn prefix<S: AsRef<str>>(&self, values: &[S]) -> Result<Key, KeyError> {
        if values.len() > self.columns.len() {
            return Err(self.wrong_count(values.len()));
        }
        // Exact for integers, so that becoming a `Key` takes no second allocation.
        let mut key = Vec::with_capacity(size_of::<i64>() * values.len());
        for (position, value) in values.iter().enumerate() {
            let printed = column::printed_float(&self.columns[position], value.as_ref());
            self.push(position, printed.as_deref().unwrap_or(value.as_ref()).as_bytes(), &mut key)?;
        }
        Ok(key.into())
    }

    /// Encodes a key of which every column is given.
    pub fn whole<S: AsRef<str>>(&self, values: &[S]) -> Result<Key, KeyError> {
        if values.len() != self.columns.len() {
            return Err(self.wrong_count(values.len()));
        }
        self.prefix(values)
    }

    /// The first `columns` columns of an encoded key, which must have that many.
    pub fn truncate(&self, key: &[u8], columns: usize) -> Result<Key, Malformed> {
        let mut end = 0;
        for column in self.columns.get(..columns).ok_or(MALFORMED_KEY)? {
            end += Encoding::of(column).length(&key[end..]).ok_or(MALFORMED_KEY)?;
        }
        Ok(key[..end].to_vec().into())
    }

    /// The canonical text of each column of a key, or of a prefix of whole columns.
    pub fn describe(&self, mut key: &[u8]) -> Result<Vec<String>, Malformed> {
        let mut values = Vec::new();
        while !key.is_empty() {
            let encoding = Encoding::of(self.columns.get(values.len()).ok_or(MALFORMED_KEY)?);
            let (encoded, rest) = key.split_at(encoding.length(key).ok_or(MALFORMED_KEY)?);
            values.push(encoding.read(encoded).ok_or(MALFORMED_KEY)?);
            key = rest;
        }
        Ok(values)
    }

    fn wrong_count(&self, given: usize) -> KeyError {
        let columns: Vec<_> =
            self.columns.iter().map(|key| format!("{} {}", key.name, key.type_name)).collect();
        let given = if given == 1 { "1 value was".into() } else { format!("{given} values were") };
        KeyError(format!(
            "the key is ({}), but {given} given; several values are given as a JSON array, \
             in the key's order",
            columns.join(", "),
        ))
    }
}
