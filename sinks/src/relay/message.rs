//! From an outbox row to a message.

use std::collections::BTreeSet;

use bytes::Bytes;
use percent_encoding::{AsciiSet, CONTROLS, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use watchd_proto::pb::Kind;
use watchd_sdk::sink::SinkError;
use watchd_sdk::{Row, Table, TableName, Version};

use super::renames::Renames;
use crate::{digest, stop};

/// Bytes that a header cannot carry, or would lose at its ends.
const UNSAFE_IN_HEADER: &AsciiSet = &CONTROLS.add(b' ').add(b'%');
/// A webhook's signature joins the id to the rest with a dot.
const UNSAFE_IN_ID: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');
/// How much of the id column's value an id shows. Its hash covers the rest.
const SHOWN_ID_BYTES_MAX: usize = 64;
/// Starts the id of a row that was found in the table.
pub const ROW_ID_PREFIX: &str = "row-";

/// The columns that the user has named.
#[derive(Default)]
pub struct Columns {
    pub subject: Option<String>,
    pub key: Option<String>,
    pub payload: Option<String>,
    pub id: Option<String>,
}

/// The indexes of the [`Columns`] in one table.
pub struct ColumnIndexes {
    table: TableName,
    subject: Option<usize>,
    key: Option<usize>,
    payload: usize,
    id: Option<usize>,
    payload_kind: Kind,
    /// Tells apart the messages that two relays make from different columns of one insert.
    id_suffix: String,
}

/// Where a message comes from.
#[derive(Clone, Copy)]
pub enum RowOrigin<'a> {
    /// An insert, by its version and ordinal.
    Event(Version, u64),
    /// A row that was found in the table, by its encoded key.
    Table(&'a [u8]),
}

/// The columns of a row that go into its message.
#[derive(PartialEq)]
pub struct Contents<'a> {
    pub subject: Option<&'a str>,
    pub key: Option<&'a str>,
    pub payload: Option<&'a str>,
    /// The value in `--id-column`.
    pub row_id: Option<&'a str>,
}

pub struct Message<'a> {
    /// What receivers drop repeats by. It is safe in a header, and has no dot.
    pub id: String,
    /// The id that the message would have without `--id-column`.
    pub default_id: String,
    pub origin: RowOrigin<'a>,
    pub contents: Contents<'a>,
    pub payload_kind: Kind,
    pub row: &'a Row,
}

pub fn header_value(text: &str) -> String {
    utf8_percent_encode(text, UNSAFE_IN_HEADER).to_string()
}

fn hash(parts: &Value) -> String {
    hex::encode(&Sha256::digest(parts.to_string())[..16])
}

impl Columns {
    /// Those that may be read, as they were given or are by default.
    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        let roles = [(&self.subject, "subject"), (&self.key, "key"), (&self.payload, "payload")];
        let names = roles.into_iter().map(|(named, role)| named.as_deref().unwrap_or(role));
        BTreeSet::from_iter(names.chain(self.id.as_deref())).into_iter()
    }

    pub(super) fn in_table(
        &self,
        table: &Table,
        renames: &Renames,
        needs_subject: bool,
    ) -> Result<ColumnIndexes, SinkError> {
        let names = Vec::from_iter(table.columns().map(|(name, _)| name));
        let find = |role: &str, named: &Option<String>, is_needed: bool| {
            let name = named.as_deref().unwrap_or(role);
            match renames.find(table, name) {
                None if is_needed || named.is_some() => Err(stop(format!(
                    "{} has no column {name:?}: name one of {} with --{role}-column",
                    table.name(),
                    names.join(", ")
                ))),
                found => Ok(found),
            }
        };
        let payload = find("payload", &self.payload, true)?.unwrap_or_default();
        let column = &table.schema().columns[payload];
        Ok(ColumnIndexes {
            table: table.name().clone(),
            subject: find("subject", &self.subject, needs_subject)?,
            key: find("key", &self.key, false)?,
            id: find("id", &self.id, false)?.filter(|_| self.id.is_some()),
            payload,
            payload_kind: if column.array { Kind::Unspecified } else { column.kind() },
            id_suffix: self.id_suffix(),
        })
    }

    /// Empty unless the subject or the payload is in another column than by default.
    pub fn id_suffix(&self) -> String {
        let subject = self.subject.as_deref().unwrap_or("subject");
        let payload = self.payload.as_deref().unwrap_or("payload");
        match [subject, payload] {
            ["subject", "payload"] => String::new(),
            names => format!("-{}", &digest(&json!(names).to_string())[..8]),
        }
    }
}

impl ColumnIndexes {
    pub fn contents<'a>(&self, row: &'a Row) -> Contents<'a> {
        let text = |at: Option<usize>| row.columns().nth(at?)?.1;
        Contents {
            subject: text(self.subject),
            key: text(self.key),
            payload: text(Some(self.payload)),
            row_id: text(self.id).filter(|id| !id.is_empty()),
        }
    }

    /// A receiver drops a message whose id it has seen, so no two messages may share one. A key can be
    /// used again, so the default id is the insert's place in history, which no other database shares.
    /// Any other id has a hash of the database `source`, the table and the contents.
    pub fn message<'a>(&self, source: u64, row: &'a Row, origin: RowOrigin<'a>) -> Message<'a> {
        let contents = self.contents(row);
        let Contents { subject, key, payload, row_id } = contents;
        let hash_with =
            |name: &str| hash(&json!([source, self.table, name, subject, key, payload]));
        let default_id = match origin {
            RowOrigin::Event(version, ordinal) => format!("{version}-{ordinal}{}", self.id_suffix),
            RowOrigin::Table(row_key) => {
                format!("{ROW_ID_PREFIX}{}", hash_with(&hex::encode(row_key)))
            }
        };
        let id = match row_id {
            Some(value) => {
                let shown = &value[..value.floor_char_boundary(SHOWN_ID_BYTES_MAX)];
                format!("{}-{}", utf8_percent_encode(shown, UNSAFE_IN_ID), hash_with(value))
            }
            None => default_id.clone(),
        };
        Message { id, default_id, origin, contents, payload_kind: self.payload_kind, row }
    }
}

impl Message<'_> {
    /// The value in `--id-column`, safe in a header.
    pub fn row_id(&self) -> Option<String> {
        self.contents.row_id.map(header_value)
    }

    /// A `bytea` gives its bytes, and any other type its text.
    pub fn payload(&self) -> Option<Bytes> {
        let text = self.contents.payload?;
        let bytea = text.strip_prefix("\\x").filter(|_| self.payload_kind == Kind::Bytea);
        Some(bytea.and_then(|hex| hex::decode(hex).ok()).unwrap_or_else(|| text.into()).into())
    }

    /// `None` for a row that was found in the table.
    pub fn position(&self) -> Option<(Version, u64)> {
        match self.origin {
            RowOrigin::Event(version, ordinal) => Some((version, ordinal)),
            RowOrigin::Table(_) => None,
        }
    }
}

/// Why a message was not delivered.
pub enum SendError {
    /// A retry may deliver it.
    Transient(String),
    /// This message can never be delivered, though others may.
    Rejected(String),
    /// No message can be delivered until an operator acts.
    Fatal(String),
}

/// How many messages were delivered, from the first on, or why the first was not.
pub type Sent = Result<usize, SendError>;
