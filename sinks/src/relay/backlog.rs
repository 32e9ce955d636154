//! The rows that are in the outbox when a relay first starts.
//!
//! A snapshot cannot be taken again at the same version, and one taken later lacks the rows that came
//! and went meanwhile. So the relay stores its cursor first, and then reads the table as often as it
//! must, undoing the events since the cursor. A row that was inserted is left out, since it follows
//! as an event. One whose key changed goes under its old key, which gives it its id and its turn.

use std::collections::{BTreeMap, HashMap};

use watchd_proto::{Key, KeyCodec};
use watchd_sdk::sink::SinkError;
use watchd_sdk::{
    Alter, Cause, Change, Client, Cursor, Error, Event, Record, Row, Scan, Selection, Signal,
};

use super::Settings;
use super::message::ColumnIndexes;
use super::moves::MoveDetector;
use super::renames::Renames;
use crate::stop;

const WRITTEN_KEYS_MAX: usize = 1 << 22;
const MOVED_BYTES_MAX: usize = 256 << 20;
const PAGE_BYTES_MAX: usize = 4 << 20;
const PAGE_ROWS_MAX: usize = 1024;

pub fn from_watchd(error: Error) -> SinkError {
    match error {
        Error::Unavailable(why) => SinkError::Retry(why),
        refused @ Error::Table { .. } => SinkError::Retry(refused.to_string()),
        other => stop(other),
    }
}

fn key_of(record: &Record) -> Key {
    record.encoded_key().to_vec().into()
}

fn size_of_row(row: &Row) -> usize {
    row.columns().filter_map(|(_, text)| text).map(str::len).sum()
}

/// What the events since the cursor did to the table.
#[derive(Default)]
struct Undo {
    /// The rows through this key have been sent.
    sent: Option<Key>,
    /// The keys that rows have gained, each with the row's key at the cursor, if it had one.
    written: HashMap<Key, Option<Key>>,
    /// The unsent rows whose key has changed, by their key at the cursor.
    moved: BTreeMap<Key, Row>,
    moved_bytes: usize,
    /// The key that the last deleted row had at the cursor.
    last_deleted: Option<Key>,
    /// How many deletes and truncates may have removed unsent rows.
    removals: usize,
    moves: MoveDetector,
}

impl Undo {
    fn is_unsent(&self, key: &Key) -> bool {
        Some(key) > self.sent.as_ref()
    }

    /// Whether the table is the only place that has this unsent row.
    fn is_only_in_table(&self, key: &Key) -> bool {
        self.is_unsent(key) && !self.moved.contains_key(key)
    }

    fn is_full(&self) -> bool {
        self.written.len() > WRITTEN_KEYS_MAX || self.moved_bytes > MOVED_BYTES_MAX
    }

    fn note(&mut self, event: Event, indexes: Option<&ColumnIndexes>) {
        let is_moved = self.moves.observe(&event, indexes).is_some();
        match event.change {
            Change::Delete(old) => {
                let key = key_of(&old);
                self.last_deleted = self.written.remove(&key).unwrap_or(Some(key));
                if self.last_deleted.as_ref().is_some_and(|key| self.is_only_in_table(key)) {
                    self.removals += 1;
                }
            }
            Change::Insert(new) => {
                let original = self.last_deleted.take().filter(|_| is_moved);
                self.written.insert(key_of(&new), original.clone());
                if let Some(original) = original.filter(|key| self.is_only_in_table(key)) {
                    self.removals -= 1;
                    self.moved_bytes += size_of_row(&new.row);
                    self.moved.insert(original, new.row);
                }
            }
            Change::Truncate(_) => {
                self.written.clear();
                self.removals += 1;
            }
            Change::Update(_) => {}
        }
    }
}

pub struct Backlog {
    pub indexes: ColumnIndexes,
    /// Why the events after the cursor are lost, if they are.
    pub gap: Option<Cause>,
    scan: Scan,
    codec: KeyCodec,
    /// The scan's next row that is to be sent.
    scanned: Option<(Key, Row)>,
    undo: Undo,
}

impl Backlog {
    /// Opens a scan of the rows that the table had at `cursor`, with keys above `sent`.
    /// They have the columns that it has now. `renames` are as of the cursor.
    pub async fn open(
        client: &Client,
        settings: &Settings,
        cursor: &Cursor,
        sent: Option<Key>,
        mut renames: Renames,
    ) -> Result<Self, SinkError> {
        let name = settings.table.name().to_string();
        let scan = client.scan(&name).await.map_err(from_watchd)?;
        let end = scan.version();
        let mut undo = Undo { sent, ..Undo::default() };
        let mut gap = None;
        let mut indexes = None;
        let mut events =
            client.resume([Selection::table(&name).events_only()], cursor).map_err(from_watchd)?;
        loop {
            match events.next().await.map_err(from_watchd)? {
                Signal::Resync(_, cause) => {
                    gap = Some(cause);
                    undo = Undo::default();
                    break;
                }
                Signal::Progress(cursor) if cursor.version() >= end => break,
                Signal::Event(Event { version, .. }) | Signal::Alter(Alter { version, .. })
                    if version > end =>
                {
                    break;
                }
                Signal::Event(event) if !undo.is_full() => undo.note(event, indexes.as_ref()),
                Signal::Alter(alter) => {
                    renames.follow(&settings.columns, &alter);
                    undo.moved.values_mut().for_each(|row| *row = alter.apply(row));
                }
                Signal::Schema(table) => indexes = settings.indexes(&table, &renames).ok(),
                _ => {}
            }
        }
        if undo.is_full() {
            tracing::warn!(
                "{name} has changed too much since the relay first started to tell its old rows from \
                 the new: sending all of them, and the new ones again as inserts"
            );
            undo = Undo { removals: undo.removals, ..Undo::default() };
        }
        Ok(Self {
            indexes: settings.indexes(scan.table(), &renames)?,
            codec: KeyCodec::new(scan.table().schema()).map_err(stop)?,
            gap,
            scan,
            scanned: None,
            undo,
        })
    }

    /// Whether rows may have left the table before they were sent.
    pub fn has_lost_rows(&self) -> bool {
        self.undo.removals > 0
    }

    async fn next(&mut self) -> Result<Option<(Key, Row)>, SinkError> {
        while self.scanned.is_none()
            && let Some(row) = self.scan.next().await.map_err(from_watchd)?
        {
            let key = self.codec.whole(&row.key()).map_err(stop)?;
            if self.undo.is_unsent(&key) && !self.undo.written.contains_key(&key) {
                self.scanned = Some((key, row));
            }
        }
        let is_first = |key: &Key| self.scanned.as_ref().is_none_or(|(scanned, _)| key < scanned);
        Ok(match self.undo.moved.first_entry().filter(|moved| is_first(moved.key())) {
            Some(moved) => Some(moved.remove_entry()),
            None => self.scanned.take(),
        })
    }

    /// The next rows, in the order of their keys at the cursor. Empty after the last.
    pub async fn page(&mut self) -> Result<Vec<(Key, Row)>, SinkError> {
        let mut page = Vec::new();
        let mut bytes = 0;
        while page.len() < PAGE_ROWS_MAX
            && bytes < PAGE_BYTES_MAX
            && let Some((key, row)) = self.next().await?
        {
            bytes += size_of_row(&row);
            page.push((key, row));
        }
        Ok(page)
    }
}
