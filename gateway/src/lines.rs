//! Signals and rows as JSON lines.

use std::collections::BTreeMap;
use std::io::{self, Write};

use serde::Serialize;
use watchd_sdk::{Alter, Change, Event, Missed, Record, Row, Signal, Table, TableName, Version};

/// It keeps the text that neighbouring lines share, which is most of what they cost.
#[derive(Default)]
pub struct Encoder {
    /// Each value as PostgreSQL's text, not as a typed JSON value.
    text: bool,
    /// The last line's table, and the field that names it.
    table: Option<TableName>,
    table_field: Vec<u8>,
    /// The last event's version, and the fields around its ordinal.
    version: Option<Version>,
    before_ordinal: String,
    after_ordinal: String,
}

pub fn write_row(row: &Row, text: bool, line: &mut Vec<u8>) {
    if text { row.write_text_json(line) } else { row.write_json(line) }
}

pub(crate) fn missed_word(missed: Missed) -> &'static str {
    match missed {
        Missed::Nothing => "nothing",
        Missed::Updates => "updates",
        Missed::Anything => "anything",
    }
}

fn field(line: &mut Vec<u8>, name: &str, value: impl Serialize) -> io::Result<()> {
    [",\"", name, "\":"].iter().for_each(|part| line.extend_from_slice(part.as_bytes()));
    Ok(serde_json::to_writer(line, &value)?)
}

impl Encoder {
    pub fn new(text: bool) -> Self {
        Self { text, ..Self::default() }
    }

    /// Appends one object, with no newline in it or after it.
    pub fn write(&mut self, signal: &Signal, line: &mut Vec<u8>) -> io::Result<()> {
        match signal {
            Signal::Resync(table, cause) => {
                self.begin(line, "resync", table)?;
                field(line, "reason", cause.reason)?;
                if cause.reason != "initial" {
                    field(line, "detail", &cause.detail)?;
                }
            }
            Signal::Schema(table) => {
                self.begin(line, "schema", table)?;
                let column =
                    |(name, sql_type)| serde_json::json!({ "name": name, "type": sql_type });
                field(line, "columns", table.columns().map(column).collect::<Vec<_>>())?;
                field(line, "key_columns", table.key_columns().collect::<Vec<_>>())?;
            }
            Signal::Row(record) => self.write_record(line, "row", record)?,
            Signal::SnapshotEnd(table) => self.begin(line, "snapshot_end", table)?,
            Signal::Event(event) => self.write_event(line, event)?,
            Signal::Progress(cursor) => {
                let version = cursor.version();
                write!(line, r#"{{"type":"progress","version":"{version}","cursor":"{cursor}""#)?;
            }
            Signal::Alter(alter) => self.write_alter(line, alter)?,
            Signal::Repair(repair) => {
                self.begin(line, "repair", &repair.table)?;
                field(line, "reason", repair.cause.reason)?;
                field(line, "detail", &repair.cause.detail)?;
                field(line, "missed", missed_word(repair.missed))?;
            }
            Signal::Remove(record) => self.write_key(line, "delete", record)?,
            other => return Err(io::Error::other(format!("there is no line for {other:?}"))),
        }
        line.push(b'}');
        Ok(())
    }

    fn begin(&mut self, line: &mut Vec<u8>, kind: &str, table: &Table) -> io::Result<()> {
        if self.table.as_ref() != Some(table.name()) {
            self.table = Some(table.name().clone());
            self.table_field.clear();
            field(&mut self.table_field, "table", table.name())?;
        }
        let parts = [b"{\"type\":\"", kind.as_bytes(), b"\"", &self.table_field];
        parts.iter().for_each(|part| line.extend_from_slice(part));
        Ok(())
    }

    fn write_key(&mut self, line: &mut Vec<u8>, kind: &str, record: &Record) -> io::Result<()> {
        self.begin(line, kind, &record.table)?;
        field(line, "key", record.row.key())
    }

    fn write_record(&mut self, line: &mut Vec<u8>, kind: &str, record: &Record) -> io::Result<()> {
        self.write_key(line, kind, record)?;
        line.extend_from_slice(b",\"row\":");
        write_row(&record.row, self.text, line);
        Ok(())
    }

    fn write_alter(&mut self, line: &mut Vec<u8>, alter: &Alter) -> io::Result<()> {
        self.begin(line, "alter", &alter.table)?;
        field(line, "drop", &alter.dropped)?;
        field(line, "rename", BTreeMap::from_iter(alter.renamed.iter().cloned()))?;
        line.extend_from_slice(b",\"add\":");
        write_row(&alter.added, self.text, line);
        field(line, "version", alter.version.to_string())
    }

    fn write_event(&mut self, line: &mut Vec<u8>, event: &Event) -> io::Result<()> {
        match &event.change {
            Change::Insert(record) => self.write_record(line, "insert", record)?,
            Change::Update(record) => self.write_record(line, "update", record)?,
            Change::Delete(record) => self.write_key(line, "delete", record)?,
            Change::Truncate(table) => self.begin(line, "truncate", table)?,
        }
        if let Some(old) = &event.old {
            line.extend_from_slice(b",\"old\":");
            write_row(old, self.text, line);
        }
        if self.version != Some(event.version) {
            let time = humantime::format_rfc3339_micros(event.commit_time);
            self.version = Some(event.version);
            self.before_ordinal = format!(r#","version":"{}""#, event.version);
            self.after_ordinal = format!(r#","xid":{},"time":"{time}""#, event.xid);
        }
        line.extend_from_slice(self.before_ordinal.as_bytes());
        field(line, "ordinal", event.ordinal)?;
        line.extend_from_slice(self.after_ordinal.as_bytes());
        Ok(())
    }
}
