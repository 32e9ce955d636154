//! The rows that are in the outbox when a relay first starts.
//!
//! A snapshot cannot be taken again at the same version, and one taken later lacks the rows that came
//! and went meanwhile. So the relay stores its cursor first, and then reads the table as often as it
//! must. Whatever was inserted after the cursor is left out here, since it follows as an event.

use std::collections::HashSet;

use watchd_proto::{Key, KeyCodec};
use watchd_sdk::sink::SinkError;
use watchd_sdk::{Cause, Change, Client, Cursor, Error, Row, Scan, Signal, Table};

use crate::stop;

/// Past this many inserts since the cursor, the later ones are sent both as rows and as events.
const NEWER_KEYS_MAX: usize = 1 << 20;
const PAGE_BYTES_MAX: usize = 4 << 20;
const PAGE_ROWS_MAX: usize = 4096;

pub fn from_source(error: Error) -> SinkError {
    match error {
        Error::Unavailable(why) => SinkError::Retry(why),
        other => stop(other),
    }
}

pub struct Backlog {
    scan: Scan,
    codec: KeyCodec,
    newer: HashSet<Key>,
}

impl Backlog {
    /// With a cause, the events after the cursor are lost.
    pub async fn open(
        client: &Client,
        table: &Table,
        cursor: &Cursor,
    ) -> Result<(Self, Option<Cause>), SinkError> {
        let name = table.name().to_string();
        let scan = client.scan(&name).await.map_err(from_source)?;
        let (end, codec) = (scan.version(), KeyCodec::new(table.schema()).map_err(stop)?);
        let mut backlog = Self { scan, codec, newer: HashSet::new() };
        let mut events = client.resume([&name], cursor).map_err(from_source)?;
        while backlog.newer.len() < NEWER_KEYS_MAX {
            match events.next().await.map_err(from_source)? {
                Signal::Resync(_, cause) => {
                    backlog.newer.clear();
                    return Ok((backlog, Some(cause)));
                }
                Signal::Progress(cursor) if cursor.version() >= end => break,
                Signal::Event(event) if event.version > end => break,
                Signal::Event(event) => {
                    if let Change::Insert(record) = event.change {
                        backlog.newer.insert(record.encoded_key().to_vec().into());
                    }
                }
                _ => {}
            }
        }
        Ok((backlog, None))
    }

    /// The next rows above `after`, in key order. Empty after the last.
    pub async fn page(&mut self, after: Option<&Key>) -> Result<Vec<(Key, Row)>, SinkError> {
        let (mut page, mut bytes) = (Vec::new(), 0);
        while page.len() < PAGE_ROWS_MAX
            && bytes < PAGE_BYTES_MAX
            && let Some(row) = self.scan.next().await.map_err(from_source)?
        {
            let key = self.codec.whole(&row.key()).map_err(stop)?;
            if Some(&key) > after && !self.newer.contains(&key) {
                bytes += row.columns().filter_map(|(_, text)| text).map(str::len).sum::<usize>();
                page.push((key, row));
            }
        }
        Ok(page)
    }
}
