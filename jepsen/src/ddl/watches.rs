//! Watches that note all that they are told, to be judged when the round is over.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;
use watchd_sdk::{Change, Client, Cursor, Error, Record, Signal, Watch};

use super::row::{Row, row_of};

/// Tables are numbered by their place in the watch.
#[derive(Clone)]
pub enum Entry {
    Resync { table: usize, cause: String },
    Put { table: usize, key: Vec<String>, row: Row, is_insert: bool },
    Delete { table: usize, key: Vec<String> },
    Truncate { table: usize },
    Progress(Cursor),
    Refusal(String),
    Error(String),
}

pub struct WatchLog {
    pub tables: Vec<&'static str>,
    pub entries: Vec<Entry>,
    /// How many entries it took over from the watch whose cursor it resumed from.
    pub inherited: usize,
}

pub struct Watcher {
    log: Arc<Mutex<WatchLog>>,
    task: AbortOnDropHandle<()>,
}

impl Watcher {
    pub fn start(client: &Client, tables: &[&'static str]) -> anyhow::Result<Self> {
        let log = WatchLog { tables: tables.to_vec(), entries: Vec::new(), inherited: 0 };
        Ok(Self::follow(client.watch(tables)?, log))
    }

    /// A second watch, from the last progress among this one's first `entries` entries.
    pub fn replay(&self, client: &Client, entries: usize) -> anyhow::Result<Option<Self>> {
        let log = self.log.lock();
        let Some((index, cursor)) = last_progress(&log.entries[..entries]) else { return Ok(None) };
        let watch = client.resume(&log.tables, cursor)?;
        let entries = log.entries[..=index].to_vec();
        let inherited = entries.len();
        Ok(Some(Self::follow(watch, WatchLog { tables: log.tables.clone(), entries, inherited })))
    }

    fn follow(mut watch: Watch, log: WatchLog) -> Self {
        let log = Arc::new(Mutex::new(log));
        let shared = log.clone();
        let task = tokio::spawn(async move {
            loop {
                let entry = entry_of(watch.next().await);
                shared.lock().entries.extend(entry);
            }
        });
        Self { log, task: AbortOnDropHandle::new(task) }
    }

    pub fn entry_count(&self) -> usize {
        self.log.lock().entries.len()
    }

    /// Every history of a round is of the same WAL, so positions alone can be compared.
    pub fn has_reached(&self, lsn: u64) -> bool {
        let log = self.log.lock();
        last_progress(&log.entries).is_some_and(|(_, cursor)| cursor.version().lsn.0 >= lsn)
    }

    pub fn is_refused(&self) -> bool {
        matches!(self.log.lock().entries.last(), Some(Entry::Refusal(_)))
    }

    /// Its tables, and the last thing that it was told.
    pub fn describe(&self) -> String {
        let log = self.log.lock();
        let last = log.entries.last().map_or("nothing".into(), |entry| log.describe(entry));
        format!("{} last had: {last}", log.name())
    }

    pub fn stop(self) -> WatchLog {
        self.task.abort();
        let mut log = self.log.lock();
        let entries = std::mem::take(&mut log.entries);
        WatchLog { tables: log.tables.clone(), entries, inherited: log.inherited }
    }
}

impl WatchLog {
    pub fn name(&self) -> String {
        let kind = if self.inherited == 0 { "watch" } else { "resumed watch" };
        format!("the {kind} of {}", self.tables.join(", "))
    }

    pub fn describe(&self, entry: &Entry) -> String {
        match entry {
            Entry::Resync { table, cause } => format!("resync {}: {cause}", self.tables[*table]),
            Entry::Put { table, row, is_insert, .. } => {
                let verb = if *is_insert { "insert" } else { "put" };
                format!("{verb} {} {row:?}", self.tables[*table])
            }
            Entry::Delete { table, key } => format!("delete {} {key:?}", self.tables[*table]),
            Entry::Truncate { table } => format!("truncate {}", self.tables[*table]),
            Entry::Progress(cursor) => format!("progress {}", cursor.version().lsn),
            Entry::Refusal(error) | Entry::Error(error) => format!("error: {error}"),
        }
    }
}

fn last_progress(entries: &[Entry]) -> Option<(usize, &Cursor)> {
    entries.iter().enumerate().rev().find_map(|(index, entry)| match entry {
        Entry::Progress(cursor) => Some((index, cursor)),
        _ => None,
    })
}

fn entry_of(signal: Result<Signal, Error>) -> Option<Entry> {
    let key = |record: &Record| record.row.key().into_iter().map(str::to_owned).collect();
    let put = |record: Record, is_insert| Entry::Put {
        table: record.table.index(),
        key: key(&record),
        row: row_of(record.row.columns()),
        is_insert,
    };
    Some(match signal {
        Ok(Signal::Resync(table, cause)) => Entry::Resync {
            table: table.index(),
            cause: format!("{}, {}", cause.reason, cause.detail),
        },
        Ok(Signal::Row(record)) => put(record, false),
        Ok(Signal::Event(event)) => match event.change {
            Change::Insert(record) => put(record, true),
            Change::Update(record) => put(record, false),
            Change::Delete(record) => {
                Entry::Delete { table: record.table.index(), key: key(&record) }
            }
            Change::Truncate(table) => Entry::Truncate { table: table.index() },
        },
        Ok(Signal::Progress(cursor)) => Entry::Progress(cursor),
        Ok(_) => return None,
        Err(error @ Error::Table { .. }) => Entry::Refusal(error.to_string()),
        Err(error) => Entry::Error(error.to_string()),
    })
}
