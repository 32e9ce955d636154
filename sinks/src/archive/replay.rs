//! Reading an event log back as a watch's signals.
//!
//! A replay starts at the log's first entry or at a progress, and every entry from there on must be
//! there. So old entries can be deleted, and that is an error for whoever asks for them.
//!
//! A consumer that takes no patches gets a resync in their place, as it would from a node. Its rows
//! are worked out from the table's last snapshot in the log.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use tokio::task::block_in_place;
use watchd_proto::{Lsn, pb};
use watchd_sdk::sink::SinkError;
use watchd_sdk::{
    Alter, Cause, Change, Cursor, Error, Event, Repair, Signal, Table, TableName, Version,
};

use super::copy::TableCopy;
use super::entry::{Entry, State, format_time};
use super::log::Log;
use crate::database::LedgerStore;
use crate::{DatabaseUrl, stop};

#[derive(Clone, Copy)]
pub enum Start {
    Beginning,
    /// With the first commit after this version.
    After(Version),
    /// With the first commit at or after this time.
    Since(SystemTime),
}

/// What a consumer gets for the archive's alters and repairs.
#[derive(Clone, Copy, PartialEq)]
pub enum Delivery {
    Resyncs,
    Patches,
    /// Patches if it goes on from a cursor. So a sync that drops its cursor at one gets past it.
    PatchesAfterCursor,
    /// It keeps no copy, so it takes a repair wherever it starts.
    Events,
}

#[derive(Clone, Copy)]
pub struct Request {
    pub start: Start,
    pub until: Option<Version>,
    pub delivery: Delivery,
    /// Updates and deletes must have their old row.
    pub wants_old: bool,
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
    log: Log,
    delivery: Delivery,
    wants_old: bool,
    /// With the columns that they have at `seq`.
    tables: Vec<Table>,
    /// The tables whose columns the consumer has yet to be told.
    unannounced: BTreeSet<usize>,
    /// The last entry was an alter, or had the old row of the next.
    follows_alter: bool,
    old_row: Option<Entry>,
    /// The tables with a repair since the last progress.
    repaired: BTreeSet<usize>,
    /// Those of them whose entries are left out, for a resync before the next progress.
    withheld: BTreeMap<usize, Cause>,
    /// The rows of the last such resyncs.
    copies: BTreeMap<usize, TableCopy>,
    /// The table whose rows are being emitted, and the encoded key that they go on from.
    snapshot: Option<(usize, Vec<u8>)>,
    /// The number of the last entry read.
    seq: u64,
    /// Events before this start are skipped.
    start: Start,
    /// The tables whose snapshot or repair has been emitted. They need every event after that.
    resynced: BTreeSet<usize>,
    until: Option<Version>,
    /// For a consumer that no repair could make up to: the events above these are left out, since failovers lost them.
    lost_after: Vec<Version>,
    /// The last progress, unless a resync or a repair has followed it.
    last_cursor: Option<Cursor>,
    has_ended: bool,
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
        let mut log = Log { store, last_seq: state.seq };
        let mut tables = Vec::new();
        for (index, table) in names.iter().enumerate() {
            if !state.known.contains(table) || names[..index].contains(table) {
                let known = Vec::from_iter(state.known.iter().map(TableName::to_string)).join(", ");
                return Err(stop(format!(
                    "{table} is named twice, or is not in archive {name}, which has {known}"
                )));
            }
            tables.push(log.table_at(table, index, state.seq).await?);
        }
        Ok(Arc::new(Self { url, name, tables, names, last_seq: state.seq, end }))
    }

    /// Where the archive ends.
    pub fn end(&self) -> &Cursor {
        &self.end
    }

    /// A sink's own cursor, if it has one, outranks the request's start.
    pub fn signals(
        self: &Arc<Self>,
        request: Request,
        cursor: Option<Cursor>,
    ) -> BoxStream<'static, Result<Signal, Error>> {
        let archive = self.clone();
        let pages = async move {
            let replay = Replay::open(archive, request, cursor).await?;
            Ok::<_, SinkError>(stream::try_unfold(replay, |mut replay| async move {
                if replay.has_ended {
                    return Ok::<_, SinkError>(None);
                }
                let mut signals = Vec::new();
                replay.read(&mut signals).await?;
                Ok(Some((stream::iter(signals).map(Ok::<_, SinkError>), replay)))
            }))
        };
        let failed = |error: SinkError| Error::Invalid(error.to_string());
        stream::once(pages).try_flatten().try_flatten().map_err(failed).boxed()
    }
}

impl Replay {
    async fn open(
        archive: Arc<Archive>,
        Request { start, until, delivery, wants_old }: Request,
        cursor: Option<Cursor>,
    ) -> Result<Self, SinkError> {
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
            log: Log { store, last_seq: archive.last_seq },
            archive,
            delivery,
            wants_old,
            tables: Vec::new(),
            unannounced: BTreeSet::new(),
            follows_alter: false,
            old_row: None,
            repaired: BTreeSet::new(),
            withheld: BTreeMap::new(),
            copies: BTreeMap::new(),
            snapshot: None,
            seq: 0,
            start,
            resynced: BTreeSet::new(),
            until,
            lost_after: Vec::new(),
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
            replay.tables.push(replay.log.table_at(name, index, replay.seq).await?);
        }
        if delivery == Delivery::Events {
            let breaks = format!("AND seq > {} AND type IN ('repair', 'gap')", replay.seq);
            let breaks = replay.log.entries(&breaks).await?;
            replay.lost_after.extend(breaks.iter().filter_map(|(_, entry)| entry.lost_after()));
        }
        if replay.seq > 0 {
            replay.unannounced.extend(0..replay.tables.len());
        } else if delivery == Delivery::PatchesAfterCursor {
            replay.delivery = Delivery::Resyncs;
        }
        Ok(replay)
    }

    async fn find_start(&mut self) -> Result<(), SinkError> {
        let start = self.start;
        let before = match start {
            Start::Beginning if self.log.entries("AND seq = 1").await?.is_empty() => "false".into(),
            Start::Beginning => return Ok(()),
            Start::After(version) => {
                format!("version BETWEEN '{}' AND '{version}'", Version { lsn: Lsn(0), ..version })
            }
            Start::Since(time) => {
                let time = format_time(time);
                let first =
                    self.log.entries(&format!("AND time >= '{time}' ORDER BY seq LIMIT 1")).await?;
                format!("seq < {}", first.first().map_or(i64::MAX as u64, |(seq, _)| *seq))
            }
        };
        let last_progress = format!("AND type = 'progress' AND {before} ORDER BY seq DESC LIMIT 1");
        let Some((seq, entry)) = self.log.entries(&last_progress).await?.pop() else {
            let first = self.log.entries("AND type = 'progress' ORDER BY seq LIMIT 1").await?.pop();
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
        let cursor = entry.cursor().ok_or_else(|| self.log.damaged(seq))?;
        self.last_cursor = Some(self.narrow_cursor(&cursor)?);
        self.seq = seq;
        Ok(())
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
        if let Some((index, start)) = self.snapshot.take() {
            return self.continue_snapshot(index, &start, signals);
        }
        if self.seq == self.archive.last_seq {
            let end = self.narrow_cursor(&self.archive.end)?;
            self.progress(&end, signals)?;
            self.has_ended = true;
            return Ok(());
        }
        for numbered in self.log.page(self.seq, self.archive.last_seq).await? {
            let numbered = numbered?;
            let (seq, entry) = &numbered;
            // The repairs end here, so their tables' resyncs come first.
            if entry.table.is_none()
                && let Some((index, cause)) = self.withheld.pop_first()
            {
                return self.begin_snapshot(index, cause, signals).await;
            }
            self.seq = *seq;
            let index = |name| self.archive.names.iter().position(|wanted| wanted == name);
            match entry.table.as_ref().map(index) {
                None => {
                    self.progress(&entry.cursor().ok_or_else(|| self.log.damaged(*seq))?, signals)?
                }
                Some(None) => {}
                Some(Some(_)) if entry.is_old_row() => {
                    self.old_row = Some(numbered.1).filter(|_| self.wants_old);
                }
                Some(Some(index)) => {
                    let old = self.old_row.take();
                    let signal =
                        self.log.signal(&self.tables[index], &numbered, old.as_ref()).await?;
                    self.emit(index, signal, entry, signals).await?;
                }
            }
            if self.has_ended || self.snapshot.is_some() {
                break;
            }
        }
        Ok(())
    }

    /// Whether the replay starts after this version or this time, or leaves the version out.
    fn skips(&self, index: usize, version: Version, time: SystemTime) -> bool {
        match self.start {
            _ if self.lost_after.iter().any(|kept| version > *kept) => true,
            _ if self.resynced.contains(&index) => false,
            Start::Beginning => false,
            Start::After(start) => version <= start,
            Start::Since(start) => time < start,
        }
    }

    fn is_past_until(&self, version: Version) -> bool {
        self.until.is_some_and(|until| version > until)
    }

    async fn emit(
        &mut self,
        index: usize,
        signal: Signal,
        entry: &Entry,
        signals: &mut Vec<Signal>,
    ) -> Result<(), SinkError> {
        match &signal {
            Signal::Resync(..) => {
                self.last_cursor = None;
                self.resynced.insert(index);
                self.withheld.remove(&index);
                self.unannounced.remove(&index);
            }
            // An alter has passed its schema on already.
            Signal::Schema(_) if std::mem::take(&mut self.follows_alter) => return Ok(()),
            Signal::Schema(table) => {
                self.announce(index, signals);
                self.tables[index] = table.clone();
            }
            Signal::Alter(Alter { version, .. }) | Signal::Event(Event { version, .. })
                if self.is_past_until(*version) =>
            {
                return self.end_at_until(signals);
            }
            Signal::Alter(alter) => return self.emit_alter(alter, entry.time, signals).await,
            Signal::Repair(_)
                if self.until.zip(entry.version).is_some_and(|(until, base)| until <= base) =>
            {
                return self.end_at_until(signals);
            }
            Signal::Repair(repair) => self.begin_repair(repair, entry.version),
            Signal::Event(event) if self.skips(index, event.version, event.commit_time) => {
                return Ok(());
            }
            Signal::Event(event) => {
                self.check_old_row(event)?;
                if !self.resynced.contains(&index) {
                    self.start = Start::Beginning;
                }
            }
            _ => {}
        }
        if !self.withheld.contains_key(&index) {
            self.announce(index, signals);
            signals.push(signal);
        }
        Ok(())
    }

    fn check_old_row(&self, event: &Event) -> Result<(), SinkError> {
        let has_one = matches!(event.change, Change::Update(_) | Change::Delete(_));
        match self.wants_old && has_one && event.old.is_none() && self.repaired.is_empty() {
            true => Err(stop(format!(
                "archive {} has no old row for a change at version {}: it keeps them only while \
                 `watchd archive` runs with --old",
                self.archive.name, event.version
            ))),
            false => Ok(()),
        }
    }

    /// Gives a table's first columns, unless they have been given.
    fn announce(&mut self, index: usize, signals: &mut Vec<Signal>) {
        if self.unannounced.remove(&index) {
            signals.push(Signal::Schema(self.tables[index].clone()));
        }
    }

    fn announce_all(&mut self, signals: &mut Vec<Signal>) {
        (0..self.tables.len()).for_each(|index| self.announce(index, signals));
    }

    async fn emit_alter(
        &mut self,
        alter: &Alter,
        time: SystemTime,
        signals: &mut Vec<Signal>,
    ) -> Result<(), SinkError> {
        let index = alter.table.index();
        self.follows_alter = true;
        let is_unseen =
            self.withheld.contains_key(&index) || self.skips(index, alter.version, time);
        if !is_unseen {
            self.announce(index, signals);
        }
        let before = std::mem::replace(&mut self.tables[index], alter.table.clone());
        if is_unseen {
            self.unannounced.insert(index);
            return Ok(());
        }
        let schema = Some((**alter.table.schema()).clone());
        let change = pb::Alter { schema, origins: alter.origins().to_vec(), ..Default::default() };
        if self.delivery != Delivery::Resyncs {
            signals.push(Signal::Alter(alter.clone()));
        } else if !change.is_widening(before.schema()) {
            let cause = pb::Reason::SchemaChanged.because("columns were added, dropped or renamed");
            return self.begin_snapshot(index, Cause::new(cause), signals).await;
        }
        signals.push(Signal::Schema(alter.table.clone()));
        Ok(())
    }

    /// `base` is the last version before it.
    fn begin_repair(&mut self, repair: &Repair, base: Option<Version>) {
        let index = repair.table.index();
        self.last_cursor = None;
        self.repaired.insert(index);
        if self.delivery == Delivery::Events {
            return;
        }
        // A repair applies only to a copy that is at its base.
        let is_past_base = match self.start {
            Start::After(start) => {
                !self.resynced.contains(&index) && !base.is_some_and(|base| start <= base)
            }
            _ => false,
        };
        if self.delivery == Delivery::Resyncs || is_past_base {
            self.withheld.entry(index).or_insert_with(|| repair.cause.clone());
        }
        self.resynced.insert(index);
    }

    /// Gives a resync in place of a patch, with the rows that the table has after the last entry read.
    async fn begin_snapshot(
        &mut self,
        index: usize,
        cause: Cause,
        signals: &mut Vec<Signal>,
    ) -> Result<(), SinkError> {
        let table = self.tables[index].clone();
        let copy = self.log.copy_at(&table, self.seq, self.copies.remove(&index)).await?;
        self.copies.insert(index, copy);
        self.resynced.insert(index);
        self.unannounced.remove(&index);
        self.snapshot = Some((index, Vec::new()));
        signals.extend([Signal::Resync(table.clone(), cause), Signal::Schema(table)]);
        Ok(())
    }

    fn continue_snapshot(
        &mut self,
        index: usize,
        start: &[u8],
        signals: &mut Vec<Signal>,
    ) -> Result<(), SinkError> {
        let rows = block_in_place(|| self.copies[&index].page(start))?;
        match rows.last() {
            Some(last) => self.snapshot = Some((index, [last.encoded_key(), &[0]].concat())),
            None => signals.push(Signal::SnapshotEnd(self.tables[index].clone())),
        }
        signals.extend(rows.into_iter().map(Signal::Row));
        Ok(())
    }

    fn progress(&mut self, cursor: &Cursor, signals: &mut Vec<Signal>) -> Result<(), SinkError> {
        let version = cursor.version();
        if self.until.is_some_and(|until| version > until || version.history > until.history) {
            return self.end_at_until(signals);
        }
        self.announce_all(signals);
        self.repaired.clear();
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
        let end = last_cursor.at(until.lsn);
        self.announce_all(signals);
        signals.push(Signal::Progress(end));
        self.has_ended = true;
        Ok(())
    }
}
