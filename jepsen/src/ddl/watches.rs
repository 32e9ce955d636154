//! Watches that note all that they are told, to be judged when the round is over.

use std::collections::BTreeSet;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;
use watchd_sdk::{
    Change, Client, Cursor, Error, Missed, Record, Selection, Signal, Version, Watch,
};

use super::oracle::Op;
use super::row::{Row, row_of};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    Plain,
    Patched,
    /// As a relay watches.
    EventsOnly,
}

/// What a watch asks for.
#[derive(Clone)]
pub struct Request {
    pub tables: Vec<&'static str>,
    pub mode: Mode,
    pub has_old: bool,
}

pub type Key = Vec<String>;

#[derive(Clone)]
pub enum Entry {
    /// The table is numbered by its place in the watch.
    Table(usize, TableEntry),
    Progress(Cursor),
    Refusal(String),
    Error(String),
}

#[derive(Clone, Debug)]
pub enum TableEntry {
    Resync(String),
    Schema(BTreeSet<String>),
    Row(Key, Row),
    SnapshotEnd,
    Event(Event),
    Alter(Alter),
    Repair(Missed, String),
    Remove(Key),
}

#[derive(Clone, Debug)]
pub struct Event {
    pub version: Version,
    pub ordinal: u64,
    /// `None` for a truncate.
    pub change: Option<(Op, Key, Row)>,
    pub old: Option<Row>,
}

#[derive(Clone, Debug, Default)]
pub struct Alter {
    pub dropped: Vec<String>,
    pub renamed: Vec<(String, String)>,
    pub added: Vec<String>,
    /// What the rows that are held get in the added columns.
    pub values: Row,
}

pub struct WatchLog {
    pub request: Request,
    pub entries: Vec<Entry>,
    /// How many entries it took over from the watch whose cursor it resumed from.
    pub inherited: usize,
}

pub struct Watcher {
    log: Arc<Mutex<WatchLog>>,
    task: AbortOnDropHandle<()>,
}

impl Request {
    fn selections(&self) -> impl Iterator<Item = Selection> {
        self.tables.iter().map(|name| {
            let selection = match self.mode {
                Mode::Plain => Selection::table(name),
                Mode::Patched => Selection::table(name).patch(),
                Mode::EventsOnly => Selection::table(name).events_only(),
            };
            if self.has_old { selection.old() } else { selection }
        })
    }
}

impl Watcher {
    pub fn start(client: &Client, request: Request) -> anyhow::Result<Self> {
        let watch = client.watch(request.selections())?;
        Ok(Self::follow(watch, WatchLog { request, entries: Vec::new(), inherited: 0 }))
    }

    /// A second watch, from the last progress among this one's first `entries` entries.
    pub fn replay(&self, client: &Client, entries: usize) -> anyhow::Result<Option<Self>> {
        let log = self.log.lock();
        let Some((index, cursor)) = last_progress(&log.entries[..entries]) else { return Ok(None) };
        let watch = client.resume(log.request.selections(), cursor)?;
        let entries = log.entries[..=index].to_vec();
        let inherited = entries.len();
        Ok(Some(Self::follow(watch, WatchLog { request: log.request.clone(), entries, inherited })))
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
        WatchLog { request: log.request.clone(), entries, inherited: log.inherited }
    }
}

impl WatchLog {
    pub fn name(&self) -> String {
        let Request { tables, mode, has_old } = &self.request;
        let resumed = if self.inherited == 0 { "" } else { "resumed " };
        let old = if *has_old { " with old rows" } else { "" };
        format!("the {resumed}{mode:?} watch{old} of {}", tables.join(", "))
    }

    pub fn describe(&self, entry: &Entry) -> String {
        let (table, entry) = match entry {
            Entry::Table(table, entry) => (self.request.tables[*table], entry),
            Entry::Progress(cursor) => {
                let precedes_unobserved = cursor.evidence().precedes_unobserved;
                let note = if precedes_unobserved { ", before unobserved versions" } else { "" };
                return format!("progress {}{note}", cursor.version().lsn);
            }
            Entry::Refusal(error) | Entry::Error(error) => return format!("error: {error}"),
        };
        match entry {
            TableEntry::Resync(cause) => format!("{table}: resync for {cause}"),
            TableEntry::Repair(missed, cause) => {
                format!("{table}: repair that misses {missed:?}, for {cause}")
            }
            TableEntry::Event(Event { version, change, old, .. }) => {
                let change = change.as_ref().map(|(op, _, row)| format!("{op:?} {row:?}"));
                let old = old.as_ref().map(|old| format!(", old {old:?}")).unwrap_or_default();
                format!("{table}: at {} {}{old}", version.lsn, change.unwrap_or("Truncate".into()))
            }
            other => format!("{table}: {other:?}"),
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
    Some(match signal {
        Ok(Signal::Progress(cursor)) => Entry::Progress(cursor),
        Ok(signal) => Entry::Table(signal.table()?.index(), table_entry_of(signal)?),
        Err(error @ Error::Table { .. }) => Entry::Refusal(error.to_string()),
        Err(error) => Entry::Error(error.to_string()),
    })
}

fn table_entry_of(signal: Signal) -> Option<TableEntry> {
    let key = |record: &Record| record.row.key().into_iter().map(str::to_owned).collect();
    let change = |op, record: Record| (op, key(&record), row_of(record.row.columns()));
    let why = |cause: watchd_sdk::Cause| format!("{}, {}", cause.reason, cause.detail);
    Some(match signal {
        Signal::Resync(_, cause) => TableEntry::Resync(why(cause)),
        Signal::Schema(table) => {
            TableEntry::Schema(table.columns().map(|(name, _)| name.to_owned()).collect())
        }
        Signal::Row(record) => TableEntry::Row(key(&record), row_of(record.row.columns())),
        Signal::SnapshotEnd(_) => TableEntry::SnapshotEnd,
        Signal::Event(event) => TableEntry::Event(Event {
            version: event.version,
            ordinal: event.ordinal,
            old: event.old.map(|old| row_of(old.columns())),
            change: match event.change {
                Change::Insert(record) => Some(change(Op::Insert, record)),
                Change::Update(record) => Some(change(Op::Update, record)),
                Change::Delete(record) => Some(change(Op::Delete, record)),
                Change::Truncate(_) => None,
            },
        }),
        Signal::Alter(alter) => TableEntry::Alter(Alter {
            added: alter.added.columns().map(|(name, _)| name.to_owned()).collect(),
            values: row_of(alter.added.columns()),
            dropped: alter.dropped,
            renamed: alter.renamed,
        }),
        Signal::Repair(repair) => TableEntry::Repair(repair.missed, why(repair.cause)),
        Signal::Remove(record) => TableEntry::Remove(key(&record)),
        _ => return None,
    })
}
