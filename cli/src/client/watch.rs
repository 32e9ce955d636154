//! `watchd watch`.

use std::io::{self, Write};
use std::time::SystemTime;

use clap::Args;
use futures::FutureExt;
use serde::Serialize;
use watchd_sdk::{BadVersion, Change, Cursor, Event, Record, Signal, Table, Version};

use super::output::{Format, Lines, reader_gone};
use super::since::parse_since;
use super::{Connection, Keys};

#[derive(Args)]
pub struct Watch {
    /// Spelled as in SQL
    #[arg(required = true, value_name = "TABLE")]
    tables: Vec<String>,
    #[command(flatten)]
    connection: Connection,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    keys: Keys,
    /// Resume after the `cursor` of a progress line, with no snapshot if that can be done
    #[arg(long, env = "WATCHD_AFTER", value_name = "CURSOR")]
    after: Option<Cursor>,
    /// Start with the first commit at or after this time, or this long ago, and with no snapshot
    #[arg(long, env = "WATCHD_SINCE", value_name = "TIME|DURATION", conflicts_with = "after", value_parser = parse_since)]
    since: Option<SystemTime>,
    /// Exit after the first progress at or past this version, or past every commit made so far
    #[arg(long, env = "WATCHD_UNTIL", value_name = "VERSION|now", value_parser = parse_until)]
    until: Option<Until>,
}

#[derive(Clone, Copy)]
pub enum Until {
    Now,
    Version(Version),
}

pub fn parse_until(text: &str) -> Result<Until, String> {
    match text {
        "now" => Ok(Until::Now),
        _ => text
            .parse()
            .map(Until::Version)
            .map_err(|error: BadVersion| format!("{error}, or say `now`")),
    }
}

impl Watch {
    pub async fn run(self) -> anyhow::Result<()> {
        tokio::select! {
            ended = self.print_until_done() => ended,
            () = reader_gone() => Ok(()),
        }
    }

    async fn print_until_done(&self) -> anyhow::Result<()> {
        let client = self.connection.connect().await?;
        let mut goal = match self.until {
            Some(Until::Now) => Some(client.barrier().await?),
            Some(Until::Version(version)) => Some(version),
            None => None,
        };
        let selections = || self.tables.iter().map(|table| self.keys.of(table));
        // The past is owed whole, up to the version of the present.
        let (after, mut owed) = match self.since {
            Some(time) => {
                let cursor = client.cursor_at(selections(), time).await?;
                (Some(cursor), Some((time, client.barrier().await?)))
            }
            None => (self.after.clone(), None),
        };
        let mut watch = match &after {
            Some(cursor) => client.resume(selections(), cursor)?,
            None => client.watch(selections())?,
        };
        let mut lines = Lines::default();
        loop {
            let next = match watch.next().now_or_never() {
                Some(Ok(signal)) => Ok(signal),
                ready => {
                    lines.flush()?;
                    if let Some(failed) = ready { failed } else { watch.next().await }
                }
            };
            let signal = next?;
            match (&signal, owed) {
                (Signal::Resync(table, cause), Some((time, _))) => {
                    lines.flush()?;
                    client.cursor_at(selections(), time).await?;
                    anyhow::bail!("the replay of {} was cut short: {}", table.name(), cause.detail);
                }
                (Signal::Progress(cursor), Some((_, now))) if cursor.version() >= now => {
                    owed = None
                }
                _ => {}
            }
            lines.print(|line| write_signal(&signal, self.format, line))?;
            let (Signal::Progress(cursor), Some(wanted)) = (signal, &mut goal) else { continue };
            if cursor.version().history != wanted.history {
                lines.flush()?;
                anyhow::ensure!(
                    matches!(self.until, Some(Until::Now)),
                    "version {wanted} is from another history, so it will never be reached: use --until now"
                );
                *wanted = client.barrier().await?;
            }
            if cursor.version() >= *wanted {
                return Ok(lines.flush()?);
            }
        }
    }
}

fn field(line: &mut Vec<u8>, name: &str, value: impl Serialize) -> io::Result<()> {
    write!(line, ",\"{name}\":")?;
    Ok(serde_json::to_writer(line, &value)?)
}

fn begin(line: &mut Vec<u8>, kind: &str, table: &Table) -> io::Result<()> {
    write!(line, "{{\"type\":\"{kind}\"")?;
    field(line, "table", table.name())
}

fn write_record(
    line: &mut Vec<u8>,
    kind: &str,
    record: &Record,
    row: Option<Format>,
) -> io::Result<()> {
    begin(line, kind, &record.table)?;
    field(line, "key", record.row.key())?;
    if let Some(format) = row {
        line.extend_from_slice(b",\"row\":");
        format.write(&record.row, line);
    }
    Ok(())
}

fn write_event(line: &mut Vec<u8>, event: &Event, format: Format) -> io::Result<()> {
    match &event.change {
        Change::Insert(record) => write_record(line, "insert", record, Some(format))?,
        Change::Update(record) => write_record(line, "update", record, Some(format))?,
        Change::Delete(record) => write_record(line, "delete", record, None)?,
        Change::Truncate(table) => begin(line, "truncate", table)?,
    }
    let (version, time) = (event.version, humantime::format_rfc3339_micros(event.commit_time));
    write!(
        line,
        r#","version":"{version}","ordinal":{},"xid":{},"time":"{time}""#,
        event.ordinal, event.xid
    )
}

pub fn write_signal(signal: &Signal, format: Format, line: &mut Vec<u8>) -> io::Result<()> {
    match signal {
        Signal::Resync(table, cause) => {
            begin(line, "resync", table)?;
            field(line, "reason", cause.reason)?;
            if cause.reason != "initial" {
                field(line, "detail", &cause.detail)?;
            }
        }
        Signal::Schema(table) => {
            begin(line, "schema", table)?;
            let column = |(name, sql_type)| serde_json::json!({ "name": name, "type": sql_type });
            field(line, "columns", table.columns().map(column).collect::<Vec<_>>())?;
            field(line, "key_columns", table.key().collect::<Vec<_>>())?;
        }
        Signal::Row(record) => write_record(line, "row", record, Some(format))?,
        Signal::SnapshotEnd(table) => begin(line, "snapshot_end", table)?,
        Signal::Event(event) => write_event(line, event, format)?,
        Signal::Progress(cursor) => {
            write!(
                line,
                r#"{{"type":"progress","version":"{}","cursor":"{cursor}""#,
                cursor.version()
            )?;
        }
        other => return Err(io::Error::other(format!("this command cannot print {other:?}"))),
    }
    line.push(b'}');
    Ok(())
}
