//! Reading an event log back as a watch's signals.
//!
//! A replay starts at the log's first entry or at a progress, and every entry from there on must be
//! there. So old entries can be deleted, and that is an error for whoever asks for them.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use watchd_proto::{KeyRange, Lsn};
use watchd_sdk::sink::SinkError;
use watchd_sdk::{Cursor, Error, Signal, Table, TableName, Version};

use super::entry::{Entry, State, format_time};
use crate::database::{LedgerStore, literal};
use crate::{DatabaseUrl, parse_stored, stop};

const PAGE_ENTRIES: u64 = 1024;

#[derive(Clone, Copy)]
pub enum Start {
    Beginning,
    /// With the first commit after this version.
    After(Version),
    /// With the first commit at or after this time.
    Since(SystemTime),
}

/// Some tables of an archive, as far as it reached when this was opened.
pub struct Archive {
    url: DatabaseUrl,
    name: String,
    /// With their latest columns.
    pub tables: Vec<Table>,
    names: Vec<TableName>,
    last_seq: u64,
    end: Cursor,
}

struct Replay {
    archive: Arc<Archive>,
    store: LedgerStore,
    /// With the columns that they have at `seq`.
    tables: Vec<Table>,
    /// The number of the last entry read.
    seq: u64,
    /// Events before this start are skipped.
    start: Start,
    /// The tables whose snapshot has been emitted. They need every event after that.
    resynced: BTreeSet<usize>,
    until: Option<Version>,
    /// The last progress, unless a resync has followed it.
    last_cursor: Option<Cursor>,
    has_ended: bool,
}

/// The table with the columns that it had at an entry. It has none before its first.
async fn table_at(
    store: &mut LedgerStore,
    name: &TableName,
    index: usize,
    seq: u64,
) -> Result<Table, SinkError> {
    let sql = format!(
        "SELECT schema FROM watchd_event_schemas WHERE archive = {} AND table_name = {} AND seq <= {seq} \
         ORDER BY seq DESC LIMIT 1",
        literal(&store.name),
        literal(&name.to_string())
    );
    let schema = store.database().await?.value(&sql).await?;
    let damage = format!("the columns of {name} in watchd_event_schemas are damaged");
    Ok(Table::new(name.clone(), index, KeyRange::default(), parse_stored(schema, &damage)?))
}

impl Archive {
    /// With no name, the database's only archive. With no tables, all that it is kept for.
    pub async fn open(
        url: DatabaseUrl,
        name: Option<String>,
        tables: Vec<TableName>,
    ) -> Result<Arc<Self>, SinkError> {
        let mut all = LedgerStore::inspector(&url, "", "archive").names().await?;
        let name = match name {
            Some(name) if all.contains(&name) => name,
            _ if all.is_empty() => {
                return Err(stop(format!("{url} has no archive: `watchd archive` makes one")));
            }
            None if all.len() == 1 => all.remove(0),
            _ => {
                return Err(stop(format!(
                    "choose an archive with --name: {url} has {}",
                    all.join(", ")
                )));
            }
        };
        let mut store = LedgerStore::inspector(&url, &name, "archive");
        let (ledger, state) = store.load().await?;
        let state = State::parse(state)?;
        let end = ledger.entries()[0].cursor.clone();
        let end =
            end.ok_or_else(|| stop(format!("archive {name} has not finished its first snapshot")))?;
        let names = if tables.is_empty() { state.tables } else { tables };
        let mut tables = Vec::new();
        for (index, table) in names.iter().enumerate() {
            if !state.known.contains(table) || names[..index].contains(table) {
                let known = Vec::from_iter(state.known.iter().map(TableName::to_string)).join(", ");
                return Err(stop(format!(
                    "{table} is named twice, or is not in archive {name}, which has {known}"
                )));
            }
            tables.push(table_at(&mut store, table, index, state.seq).await?);
        }
        Ok(Arc::new(Self { url, name, tables, names, last_seq: state.seq, end }))
    }

    /// Where the archive ends.
    pub fn end(&self) -> &Cursor {
        &self.end
    }

    /// A sink's own cursor, if it has one, outranks `start`.
    pub fn signals(
        self: &Arc<Self>,
        start: Start,
        cursor: Option<Cursor>,
        until: Option<Version>,
    ) -> BoxStream<'static, Result<Signal, Error>> {
        let archive = self.clone();
        let pages = async move {
            let replay = Replay::open(archive, start, cursor, until).await?;
            Ok::<_, SinkError>(stream::try_unfold(replay, |(mut replay, mut signals)| async move {
                if replay.has_ended {
                    return Ok::<_, SinkError>(None);
                }
                replay.read(&mut signals).await?;
                Ok(Some((stream::iter(signals).map(Ok::<_, SinkError>), (replay, Vec::new()))))
            }))
        };
        let failed = |error: SinkError| Error::Invalid(error.to_string());
        stream::once(pages).try_flatten().try_flatten().map_err(failed).boxed()
    }
}

impl Replay {
    /// Also returns the schemas that the tables have where the replay starts.
    async fn open(
        archive: Arc<Archive>,
        start: Start,
        cursor: Option<Cursor>,
        until: Option<Version>,
    ) -> Result<(Self, Vec<Signal>), SinkError> {
        let store = LedgerStore::inspector(&archive.url, &archive.name, "archive");
        let end = archive.end.version();
        let cursor = cursor.and_then(|cursor| cursor.of_whole(&archive.names));
        let start = cursor.as_ref().map_or(start, |cursor| Start::After(cursor.version()));
        let after = if let Start::After(version) = start { Some(version) } else { None };
        if let Some(beyond) =
            after.into_iter().chain(until).find(|at| *at > end || at.history > end.history)
        {
            return Err(stop(format!(
                "version {beyond} is past the end of the archive, which is {end}"
            )));
        }
        let mut replay = Self {
            archive,
            store,
            tables: Vec::new(),
            seq: 0,
            start,
            resynced: BTreeSet::new(),
            until,
            last_cursor: None,
            has_ended: false,
        };
        replay.find_start().await?;
        // At one version, the sink may have a table from before it was seeded again, and the archive
        // from after. Then only a replay from the beginning is right.
        if cursor
            .zip(replay.last_cursor.as_ref())
            .is_some_and(|(ours, its)| ours.joined(&its.at(ours.version().lsn)).is_none())
        {
            replay.seq = 0;
            replay.start = Start::Beginning;
            replay.last_cursor = None;
            replay.find_start().await?;
        }
        let from = after.or(replay.last_cursor.as_ref().map(Cursor::version));
        if let Some((from, until)) =
            from.zip(until).filter(|(from, until)| from > until || from.history > until.history)
        {
            return Err(stop(format!(
                "the replay starts after version {from}, which is past {until}"
            )));
        }
        for (index, name) in replay.archive.names.iter().enumerate() {
            replay.tables.push(table_at(&mut replay.store, name, index, replay.seq).await?);
        }
        let schemas =
            replay.tables.iter().filter(|_| replay.seq > 0).cloned().map(Signal::Schema).collect();
        Ok((replay, schemas))
    }

    /// `rest` continues a WHERE clause that selects this archive.
    async fn entries(&mut self, rest: &str) -> Result<Vec<(u64, Entry)>, SinkError> {
        let Archive { name, last_seq, .. } = &*self.archive;
        let database = self.store.database().await?;
        let columns = Entry::columns(database);
        let archive = literal(name);
        let sql = format!(
            "SELECT {columns} FROM watchd_events WHERE archive = {archive} AND seq <= {last_seq} {rest}"
        );
        let entries =
            database.query(&sql).await?.into_iter().map(Entry::parse).collect::<Option<_>>();
        entries.ok_or_else(|| stop(format!("an entry of archive {name} is damaged")))
    }

    async fn find_start(&mut self) -> Result<(), SinkError> {
        let start = self.start;
        let before = match start {
            Start::Beginning if self.entries("AND seq = 1").await?.is_empty() => "false".into(),
            Start::Beginning => return Ok(()),
            Start::After(version) => {
                format!("version BETWEEN '{}' AND '{version}'", Version { lsn: Lsn(0), ..version })
            }
            Start::Since(time) => {
                let time = format_time(time);
                let first =
                    self.entries(&format!("AND time >= '{time}' ORDER BY seq LIMIT 1")).await?;
                format!("seq < {}", first.first().map_or(i64::MAX as u64, |(seq, _)| *seq))
            }
        };
        let last_progress = format!("AND type = 'progress' AND {before} ORDER BY seq DESC LIMIT 1");
        let Some((seq, entry)) = self.entries(&last_progress).await?.pop() else {
            let first = self.entries("AND type = 'progress' ORDER BY seq LIMIT 1").await?.pop();
            let horizon = first.and_then(|(_, entry)| {
                let time = format_time(entry.time + Duration::from_micros(1));
                Some(format!("its horizon is version {}, or {time}", entry.version?))
            });
            let horizon = horizon.unwrap_or_else(|| "all of its entries have been deleted".into());
            return Err(stop(format!(
                "archive {} does not reach back so far: {horizon}",
                self.archive.name
            )));
        };
        let cursor = entry.cursor().ok_or_else(|| self.damaged(seq))?;
        self.last_cursor = Some(self.narrow_cursor(&cursor)?);
        self.seq = seq;
        Ok(())
    }

    fn damaged(&self, seq: u64) -> SinkError {
        stop(format!("entry {seq} of archive {} is damaged or has been deleted", self.archive.name))
    }

    fn narrow_cursor(&self, cursor: &Cursor) -> Result<Cursor, SinkError> {
        cursor.of_whole(&self.archive.names).ok_or_else(|| {
            let absent = self.archive.names.iter().filter(|name| cursor.span_of(name).is_none());
            let absent = Vec::from_iter(absent.map(TableName::to_string)).join(", ");
            stop(format!(
                "the archive did not have {absent} at version {}: name the tables that it had",
                cursor.version()
            ))
        })
    }

    async fn read(&mut self, signals: &mut Vec<Signal>) -> Result<(), SinkError> {
        if self.seq == self.archive.last_seq {
            let end = self.narrow_cursor(&self.archive.end)?;
            self.progress(&end, signals)?;
            self.has_ended = true;
            return Ok(());
        }
        let first = self.seq + 1;
        let last = self.archive.last_seq.min(self.seq + PAGE_ENTRIES);
        let mut page = self
            .entries(&format!("AND seq BETWEEN {first} AND {last} ORDER BY seq"))
            .await?
            .into_iter();
        while self.seq < last && !self.has_ended {
            self.seq += 1;
            let next = page.next().filter(|(seq, _)| *seq == self.seq);
            let (seq, entry) = next.ok_or_else(|| self.damaged(self.seq))?;
            let Some(name) = &entry.table else {
                self.progress(&entry.cursor().ok_or_else(|| self.damaged(seq))?, signals)?;
                continue;
            };
            let Some(index) = self.archive.names.iter().position(|wanted| wanted == name) else {
                continue;
            };
            if entry.kind == "schema" {
                self.tables[index] = table_at(&mut self.store, name, index, seq).await?;
            }
            let signal = entry.signal(&self.tables[index]).ok_or_else(|| self.damaged(seq))?;
            self.emit(index, signal, signals)?;
        }
        Ok(())
    }

    fn emit(
        &mut self,
        index: usize,
        signal: Signal,
        signals: &mut Vec<Signal>,
    ) -> Result<(), SinkError> {
        match (&signal, self.start) {
            (Signal::Resync(..), _) => {
                self.last_cursor = None;
                self.resynced.insert(index);
            }
            (Signal::Event(event), _) if self.until.is_some_and(|until| event.version > until) => {
                return self.end_at_until(signals);
            }
            (Signal::Event(_), _) if self.resynced.contains(&index) => {}
            (Signal::Event(event), Start::After(version)) if event.version <= version => {
                return Ok(());
            }
            (Signal::Event(event), Start::Since(time)) if event.commit_time < time => return Ok(()),
            (Signal::Event(_), _) => self.start = Start::Beginning,
            _ => {}
        }
        signals.push(signal);
        Ok(())
    }

    fn progress(&mut self, cursor: &Cursor, signals: &mut Vec<Signal>) -> Result<(), SinkError> {
        let version = cursor.version();
        if self.until.is_some_and(|until| version > until || version.history > until.history) {
            return self.end_at_until(signals);
        }
        self.has_ended = self.until == Some(version);
        let last_cursor = if self.has_ended {
            Some(self.narrow_cursor(cursor)?)
        } else {
            cursor.of_whole(&self.archive.names)
        };
        if last_cursor != self.last_cursor
            || !matches!(self.start, Start::Beginning)
            || self.has_ended
        {
            signals.extend(last_cursor.clone().map(Signal::Progress));
        }
        self.last_cursor = last_cursor;
        Ok(())
    }

    /// Call it once every event through `until` has been emitted, and none after.
    fn end_at_until(&mut self, signals: &mut Vec<Signal>) -> Result<(), SinkError> {
        let goal = self.until.zip(self.last_cursor.as_ref()).filter(|(until, last)| {
            match last.evidence().precedes_unobserved {
                true => last.version() == *until,
                false => last.version() <= *until,
            }
        });
        let (until, last_cursor) = goal.ok_or_else(|| {
            stop("--until is before a table's first snapshot, in a gap, or too near a schema change: the archive has no state of that version")
        })?;
        signals.push(Signal::Progress(last_cursor.at(until.lsn)));
        self.has_ended = true;
        Ok(())
    }
}
