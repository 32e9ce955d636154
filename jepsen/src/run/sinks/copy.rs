//! The rows that `watchd sync` has put in a target, read together with their cursors.

use std::ops::Range;
use std::time::Duration;

use super::database::{Database, StoredCursor, integer};
use crate::history::{ClientMode, Digest, Log, Read, Span, Value};
use crate::run::workload::{KEYS, TABLES};

/// A sharded sink is judged in windows of this many keys, each within one of its ranges.
pub const WINDOW: i64 = 25;

fn cursor_covering<'a>(
    cursors: &'a [StoredCursor],
    window: &Range<i64>,
) -> Option<&'a StoredCursor> {
    cursors.iter().find(|cursor| cursor.keys.start <= window.start && window.end <= cursor.keys.end)
}

/// Of the same keys in all the tables.
pub fn log_of<T>(client: String, keys: Range<i64>) -> Log<T> {
    let spans = (0..TABLES.len()).map(|table| Span { table, keys: keys.clone() }).collect();
    Log { client, mode: ClientMode::Stays, spans, entries: Vec::new() }
}

/// One for each window that no range's boundary cuts.
pub fn windows(sink: &str, cursors: &[StoredCursor]) -> Vec<Log<Read>> {
    let all = KEYS.step_by(WINDOW as usize).map(|key| key..key + WINDOW);
    let whole = all.filter(|window| cursor_covering(cursors, window).is_some());
    whole.map(|window| log_of(format!("{sink} {window:?}"), window)).collect()
}

/// To be called in the transaction that read `cursors`.
pub async fn poll(
    database: &Database,
    cursors: &[StoredCursor],
    logs: &mut [Log<Read>],
    now: Duration,
) -> anyhow::Result<()> {
    let mut rows = Vec::new();
    for (table, name) in TABLES.iter().enumerate() {
        let selected = database.select(["id", "stamp", "pad"], &format!("{name} t")).await?;
        for [key, stamp, pad] in selected {
            let value = Value::of(integer(stamp)?, &pad.unwrap_or_default());
            rows.push((table, integer(key)?, value));
        }
    }
    for log in logs {
        let window = &log.spans[0].keys;
        let Some(version) = cursor_covering(cursors, window).and_then(|cursor| cursor.version)
        else {
            continue;
        };
        let mut digest = Digest::default();
        let inside = rows.iter().filter(|(_, key, _)| window.contains(key));
        inside.for_each(|(table, key, value)| digest.add(*table, *key, *value));
        log.entries.push((now, Read { version, digest, as_of: None }));
    }
    Ok(())
}
