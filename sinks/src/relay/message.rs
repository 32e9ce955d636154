//! From an outbox row to a message.

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use watchd_proto::pb::Kind;
use watchd_sdk::sink::SinkError;
use watchd_sdk::{Row, Table, TableName, Version};

use crate::{digest, stop};

/// A header could not hold these, or would lose them at its ends.
const UNSAFE_IN_HEADER: &AsciiSet = &CONTROLS.add(b' ').add(b'%');

/// The columns that the user has named.
#[derive(Default)]
pub struct Columns {
    pub subject: Option<String>,
    pub key: Option<String>,
    pub payload: Option<String>,
    pub id: Option<String>,
}

/// Where a table has them.
#[derive(Clone, Copy)]
pub struct Layout {
    subject: Option<usize>,
    key: Option<usize>,
    payload: usize,
    id: Option<usize>,
    payload_kind: Kind,
}

pub struct Message<'a> {
    /// The same each time that it is sent, and safe in a header.
    pub id: String,
    pub subject: Option<&'a str>,
    pub key: Option<&'a str>,
    pub payload: Option<&'a str>,
    pub payload_kind: Kind,
    pub row: &'a Row,
    /// Its version and ordinal. `None` for a row that was found in the table.
    pub position: Option<(Version, u64)>,
}

pub fn header_value(text: &str) -> String {
    utf8_percent_encode(text, UNSAFE_IN_HEADER).to_string()
}

impl Columns {
    pub(super) fn in_table(&self, table: &Table, needs_subject: bool) -> Result<Layout, SinkError> {
        let names = Vec::from_iter(table.columns().map(|(name, _)| name));
        let find = |role: &str, named: &Option<String>, is_needed: bool| {
            let name = named.as_deref().unwrap_or(role);
            match names.iter().position(|column| *column == name) {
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
        Ok(Layout {
            subject: find("subject", &self.subject, needs_subject)?,
            key: find("key", &self.key, false)?,
            id: find("id", &self.id, false)?.filter(|_| self.id.is_some()),
            payload,
            payload_kind: if column.array { Kind::Unspecified } else { column.kind() },
        })
    }
}

impl Layout {
    /// A key may be used again, so the default id is the insert's own place in history.
    /// A row that was found in the table has none, and is known by its contents.
    pub fn message<'a>(
        &self,
        table: &TableName,
        row: &'a Row,
        position: Option<(Version, u64)>,
    ) -> Message<'a> {
        let text = |at: Option<usize>| row.columns().nth(at?)?.1;
        let id = match (text(self.id).filter(|id| !id.is_empty()), position) {
            (Some(id), _) => header_value(id),
            (None, Some((version, ordinal))) => format!("{version}-{ordinal}"),
            (None, None) => {
                let values = Vec::from_iter(row.columns().filter(|(_, text)| text.is_some()));
                let contents = serde_json::json!(values).to_string();
                format!("row-{}{}", digest(&contents), digest(&format!("{table}{:?}", row.key())))
            }
        };
        let (subject, key, payload) =
            (text(self.subject), text(self.key), text(Some(self.payload)));
        Message { id, subject, key, payload, payload_kind: self.payload_kind, row, position }
    }
}

/// Why a message was not taken.
pub enum Refusal {
    ForNow(String),
    ForGood(String),
}

/// How many messages were taken, from the first on, and why the next was not.
pub type Sent = (usize, Option<Refusal>);
