//! One column's value in a row, in the encoding by which values are compared.

use bytes::Bytes;
use xxhash_rust::xxh3::xxh3_64;

use super::column::Encoding;
use crate::{Cell, Cells, Shape, pb};

/// It depends on nothing but the row's own cells, so it gives one answer whatever DDL follows.
#[derive(Clone, PartialEq, Eq, prost::Message)]
pub struct ColumnReader {
    #[prost(uint32, tag = "1")]
    pub slot: u32,
    #[prost(enumeration = "pb::Kind", tag = "2")]
    kind: i32,
    /// The value of the rows that end before the slot.
    #[prost(bytes = "bytes", optional, tag = "3")]
    fill: Option<Bytes>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Value<'a> {
    Null,
    Encoded(&'a [u8]),
    /// The column's type has changed, and the row waits for a repair. It equals nothing.
    Unfit,
}

impl Value<'_> {
    /// Indexes store it, so it must not change. Unequal values may share one.
    pub fn hash(self) -> u64 {
        match self {
            Self::Null => 0,
            Self::Unfit => 1,
            Self::Encoded(value) => xxh3_64(value),
        }
    }
}

impl ColumnReader {
    /// For rows as nodes store them.
    pub fn stored(shape: &Shape, column: usize) -> Self {
        let (slot, fill) = shape.columns[column].clone();
        Self { slot: slot as u32, fill, ..Self::shown(&shape.schema, column) }
    }

    /// For rows as consumers get them.
    pub fn shown(schema: &pb::Schema, column: usize) -> Self {
        Self { slot: column as u32, kind: schema.columns[column].key_kind().into(), fill: None }
    }

    pub fn cell<'a>(&'a self, row: &'a [u8]) -> Cell<'a> {
        Cells(row).flatten().nth(self.slot as usize).unwrap_or(Cell::of(self.fill.as_deref()))
    }

    pub fn read<'a>(&self, row: &[u8], buffer: &'a mut Vec<u8>) -> Value<'a> {
        let Cell::Text(text) = self.cell(row) else { return Value::Null };
        buffer.clear();
        let encoding = Encoding::of_kind(self.kind());
        match str::from_utf8(text).ok().and_then(|text| encoding.write(text, buffer)) {
            Some(()) => Value::Encoded(buffer),
            None => Value::Unfit,
        }
    }
}
