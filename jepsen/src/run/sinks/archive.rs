//! An archive's entries as a watch's signals: from its table, and from `watchd replay`.

use std::time::Duration;

use anyhow::{Context, bail};
use serde::Deserialize;
use serde_json::Value as Json;

use super::copy::log_of;
use super::database::{Database, StoredCursor, integer, version_of};
use crate::history::sinks::ArchiveLog;
use crate::history::{Change, Op, Seen, Span, Value};
use crate::run::child;
use crate::run::workload::TABLES;

/// A line of `watchd replay --text`. A row of `watchd_events` is put in the same form.
#[derive(Debug, Deserialize)]
struct Line {
    #[serde(rename = "type")]
    kind: String,
    table: Option<String>,
    version: Option<String>,
    ordinal: Option<u64>,
    #[serde(default)]
    key: Json,
    #[serde(default)]
    row: Json,
    reason: Option<String>,
    missed: Option<String>,
}

impl Line {
    /// `None` for a schema.
    fn seen(&self) -> anyhow::Result<Option<Seen>> {
        let lacks = || format!("an entry lacks a field: {self:?}");
        let version = || version_of(self.version.as_deref().with_context(lacks)?);
        let number = |text: &Json| integer::<i64>(text.as_str().map(str::to_owned));
        let key = || number(&self.key[0]);
        let value = || {
            let pad = self.row["pad"].as_str().with_context(lacks)?;
            anyhow::Ok(Value::of(number(&self.row["stamp"])?, pad))
        };
        if self.kind == "progress" {
            return Ok(Some(Seen::Progress(version()?)));
        }
        let name = self.table.as_deref().map(|name| name.trim_start_matches("public."));
        let table = TABLES.iter().position(|table| Some(*table) == name).with_context(lacks)?;
        let event = |key, op| {
            let ordinal = self.ordinal.with_context(lacks)?;
            anyhow::Ok(Seen::Event {
                version: version()?,
                ordinal,
                change: Change { table, key, op },
            })
        };
        Ok(Some(match self.kind.as_str() {
            "schema" => return Ok(None),
            "resync" | "gap" => {
                Seen::Resync { table, reason: self.reason.clone().with_context(lacks)? }
            }
            "alter" => Seen::Alter { table },
            "repair" => Seen::Repair {
                table,
                reason: self.reason.clone().with_context(lacks)?,
                misses_events: self.missed.as_deref().with_context(lacks)? != "nothing",
            },
            "remove" => Seen::Remove { table, key: key()? },
            // A replay prints it as a delete that is no event.
            "delete" if self.ordinal.is_none() => Seen::Remove { table, key: key()? },
            "row" => Seen::Row { table, key: key()?, value: value()? },
            "snapshot_end" => Seen::SnapshotEnd { table },
            "insert" => event(key()?, Op::Insert(value()?))?,
            "update" => event(key()?, Op::Update(value()?))?,
            "delete" => event(key()?, Op::Delete)?,
            "truncate" => event(0, Op::Truncate)?,
            _ => bail!("cannot record {self:?}"),
        }))
    }
}

pub fn empty_log(sink: &str) -> ArchiveLog {
    let opened = |client| {
        let mut log = log_of(client, Span::ALL_KEYS);
        log.entries.push((Duration::ZERO, Seen::Opened { after: None }));
        log
    };
    let replayed = opened(format!("the replay of {sink}"));
    ArchiveLog { stored: opened(sink.into()), numbers: Vec::new(), replayed }
}

/// Adds the new entries. To be called in the transaction that read `cursors`.
pub async fn poll(
    database: &Database,
    cursors: &[StoredCursor],
    log: &mut ArchiveLog,
    now: Duration,
) -> anyhow::Result<()> {
    let columns = ["seq", "type", "table_name", "version", "ordinal", "key", "data"];
    let last = log.numbers.last().unwrap_or(&0);
    let newer = format!("watchd_events t WHERE seq > {last} ORDER BY seq");
    for row in database.select(columns, &newer).await? {
        let [seq, kind, table, version, ordinal, key, data] = row;
        let json = |text: Option<String>| serde_json::from_str(text.as_deref().unwrap_or("null"));
        let kind = kind.unwrap_or_default();
        let row: Json = json(data)?;
        let reason = if kind == "resync" { Some("initial") } else { row["reason"].as_str() };
        let reason = reason.map(str::to_owned);
        let missed = row["missed"].as_str().map(str::to_owned);
        let ordinal = ordinal.map(|text| text.parse()).transpose()?;
        let line = Line { kind, table, version, ordinal, key: json(key)?, row, reason, missed };
        log.numbers.push(integer(seq)?);
        log.stored.entries.extend(line.seen()?.map(|seen| (now, seen)));
    }
    let versions = cursors.iter().filter_map(|cursor| cursor.version);
    log.stored.entries.extend(versions.map(|version| (now, Seen::Progress(version))));
    Ok(())
}

/// A replay that fails ends in an error.
pub async fn replay(url: &str, log: &mut ArchiveLog, now: Duration) -> anyhow::Result<()> {
    let output = child::watchd(["replay", "--archive", url, "--text"])?.output().await?;
    for line in serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Line>() {
        log.replayed.entries.extend(line?.seen()?.map(|seen| (now, seen)));
    }
    if !output.status.success() {
        let error = String::from_utf8_lossy(&output.stderr).trim().to_owned();
        log.replayed.entries.push((now, Seen::Error(error)));
    }
    Ok(())
}
