//! A row's cells as bytes. Each is a varint, then text: 0 is NULL, 1 is unchanged, and
//! `n + 2` is followed by `n` bytes of UTF-8.

use prost::encoding::{decode_varint, encode_varint};

const NULL: u64 = 0;
const UNCHANGED: u64 = 1;
const TEXT: u64 = 2;

/// Bytes from a peer or a disk that do not follow their format.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("malformed {0}")]
pub struct Malformed(pub &'static str);

impl From<Malformed> for tonic::Status {
    fn from(error: Malformed) -> Self {
        Self::invalid_argument(error.to_string())
    }
}

/// One column of one row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cell<'a> {
    Null,
    /// A large value that PostgreSQL left out of an update. Nodes fill it in before they serve it.
    Unchanged,
    /// PostgreSQL's text output.
    Text(&'a [u8]),
}

impl<'a> Cell<'a> {
    pub fn of(text: Option<&'a [u8]>) -> Self {
        text.map_or(Cell::Null, Cell::Text)
    }

    pub fn write(self, row: &mut Vec<u8>) {
        match self {
            Cell::Null => encode_varint(NULL, row),
            Cell::Unchanged => encode_varint(UNCHANGED, row),
            Cell::Text(text) => {
                encode_varint(text.len() as u64 + TEXT, row);
                row.extend_from_slice(text);
            }
        }
    }
}

/// Reads the cells of an encoded row. Ends after the first error.
#[derive(Clone)]
pub struct Cells<'a>(pub &'a [u8]);

impl<'a> Iterator for Cells<'a> {
    type Item = Result<Cell<'a>, Malformed>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.0.is_empty() {
            return None;
        }
        Some(match decode_varint(&mut self.0) {
            Ok(NULL) => Ok(Cell::Null),
            Ok(UNCHANGED) => Ok(Cell::Unchanged),
            Ok(tag) if tag - TEXT <= self.0.len() as u64 => {
                let (text, rest) = self.0.split_at((tag - TEXT) as usize);
                self.0 = rest;
                Ok(Cell::Text(text))
            }
            _ => {
                self.0 = &[];
                Err(Malformed("row"))
            }
        })
    }
}
