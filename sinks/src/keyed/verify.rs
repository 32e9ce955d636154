//! `watchd verify --into` for a store of keys.
//!
//! Such a store cannot be read at one version. So the cluster's snapshot is taken first, the store
//! is read once the sync has passed that, and a key that changes meanwhile may have any value that
//! it has had since the snapshot. Every other key must have the snapshot's.

use std::time::Duration;

use async_trait::async_trait;
use rusqlite::{Connection, params};
use tokio::time::{Instant, sleep};
use watchd_sdk::sink::SinkError;
use watchd_sdk::{
    Change, Client, Cursor, Row, Selection, Signal, Table, TableName, Version, Watch,
};

use super::spill::{self, failed};
use super::{Store, old_row};
use crate::stop;
use crate::sync::verify::{
    Comparison, Difference, Report, Request, TableReport, check_filter, lacks_changes,
};

/// An attempt fails if a resync, a truncate or a new column comes while the store is read.
const ATTEMPTS_MAX: usize = 3;
const CURSOR_POLL: Duration = Duration::from_millis(100);
/// In place of a hash: the key may be absent.
const ABSENT: i64 = 0;

/// A key, and a hash of its value.
pub type Entry = (Vec<u8>, u64);
/// Takes keys with the hashes of their values. A later call replaces an earlier, and `None` removes.
pub type Found<'a> = dyn FnMut(&[u8], Option<u64>) -> Result<(), SinkError> + Send + 'a;

/// What one sync keeps in a store.
#[async_trait]
pub trait StoredCopy: Send {
    fn name(&self) -> &str;

    fn tables(&self) -> Vec<TableName>;

    /// Where the table's rows are, for people.
    fn place(&self, table: &TableName) -> String;

    /// A key, for people.
    fn show(&self, key: &[u8]) -> String {
        String::from_utf8_lossy(key).into_owned()
    }

    async fn cursor(&mut self) -> Result<Option<Cursor>, SinkError>;

    /// What the sync writes for a row.
    fn entries(&mut self, table: &Table, row: &Row) -> Result<Vec<Entry>, SinkError>;

    /// Reads at least all that the last cursor covers.
    async fn scan(&mut self, table: &TableName, found: &mut Found<'_>) -> Result<(), SinkError>;
}

pub async fn verify(
    client: &Client,
    store: &dyn Store,
    place: &str,
    request: &Request<'_>,
) -> Result<Vec<Report>, SinkError> {
    let mut copies = store.copies().await?;
    let names = Vec::from_iter(copies.iter().map(|copy| copy.name())).join(", ");
    if copies.is_empty() {
        return Err(stop(format!("no `watchd sync` has written to {place}")));
    }
    copies.retain(|copy| request.name.is_none_or(|name| name == copy.name()));
    if let Some(name) = request.name.filter(|_| copies.is_empty()) {
        return Err(stop(format!("{place} has no sync named {name}: it has {names}")));
    }
    let is_kept = |table: &TableName| copies.iter().any(|copy| copy.tables().contains(table));
    if let Some(table) = request.tables.iter().find(|table| !is_kept(table)) {
        return Err(stop(format!("no sync has filled a copy of {table} in {place}")));
    }
    let mut reports = Vec::new();
    for mut copy in copies {
        let all = copy.tables();
        let selections = (request.select)(&Vec::from_iter(all.iter().map(TableName::to_string)));
        let is_wanted =
            |table: &TableName| request.tables.is_empty() || request.tables.contains(table);
        let wanted = all.into_iter().zip(selections.map_err(stop)?).filter(|(it, _)| is_wanted(it));
        let (tables, selections): (Vec<_>, Vec<_>) = wanted.unzip();
        let cursor = copy.cursor().await?;
        for (table, selection) in tables.iter().zip(&selections) {
            check_filter(copy.name(), cursor.as_ref(), table, selection)?;
        }
        if !tables.is_empty() {
            let timeout = request.timeout;
            reports
                .push(Verification { client, copy, tables, selections, timeout }.report().await?);
        }
    }
    Ok(reports)
}

/// The hashes that keys may have, and those that they have. Tables are known by their index.
struct Hashes(Connection);

impl Hashes {
    fn new() -> Result<Self, SinkError> {
        let tables = "CREATE TABLE allowed (source, key, hash, PRIMARY KEY (source, key, hash)) WITHOUT ROWID;
            CREATE TABLE found (source, key, hash, PRIMARY KEY (source, key)) WITHOUT ROWID";
        spill::open(tables).map(Self)
    }

    fn run(&self, sql: &str, table: usize, key: &[u8], hash: i64) -> Result<(), SinkError> {
        let mut statement = self.0.prepare_cached(sql).map_err(failed)?;
        statement.execute(params![table as i64, key, hash]).map(drop).map_err(failed)
    }

    fn allow(&self, table: usize, key: &[u8], hash: i64) -> Result<(), SinkError> {
        self.run("REPLACE INTO allowed VALUES (?, ?, ?)", table, key, hash)
    }

    fn disallow(&self, table: usize, key: &[u8], hash: i64) -> Result<(), SinkError> {
        self.run("DELETE FROM allowed WHERE source = ? AND key = ? AND hash = ?", table, key, hash)
    }

    fn find(&self, table: usize, key: &[u8], hash: Option<u64>) -> Result<(), SinkError> {
        match hash {
            Some(hash) => self.run("REPLACE INTO found VALUES (?, ?, ?)", table, key, hash as i64),
            None => {
                self.run("DELETE FROM found WHERE source = ? AND key = ? AND ? = 0", table, key, 0)
            }
        }
    }

    fn compare(&self, table: usize, copy: &dyn StoredCopy) -> rusqlite::Result<Comparison> {
        let count = "SELECT count(*) FROM found WHERE source = ?";
        let rows: i64 = self.0.query_row(count, [table as i64], |row| row.get(0))?;
        let mut comparison = Comparison { rows: rows as u64, ..Comparison::default() };
        let mut differing = self.0.prepare(
            "SELECT key, EXISTS (SELECT 1 FROM allowed a WHERE (a.source, a.key) = (f.source, f.key))
               FROM found f WHERE source = ?1 AND NOT EXISTS
                 (SELECT 1 FROM allowed a WHERE (a.source, a.key, a.hash) = (f.source, f.key, f.hash))
             UNION ALL
             SELECT key, NULL FROM allowed a WHERE source = ?1 AND NOT EXISTS
                 (SELECT 1 FROM found f WHERE (a.source, a.key) = (f.source, f.key))
               GROUP BY key HAVING NOT max(hash = ?2)",
        )?;
        let mut differences = differing.query([table as i64, ABSENT])?;
        while let Some(row) = differences.next()? {
            let difference = match row.get(1)? {
                Some(true) => Difference::Values(Vec::new()),
                Some(false) => Difference::Extra,
                None => Difference::Missing,
            };
            comparison.note(copy.show(&row.get::<_, Vec<u8>>(0)?), difference);
        }
        Ok(comparison)
    }
}

struct Verification<'a> {
    client: &'a Client,
    copy: Box<dyn StoredCopy>,
    tables: Vec<TableName>,
    /// For each of those.
    selections: Vec<Selection>,
    timeout: Duration,
}

impl Verification<'_> {
    async fn report(&mut self) -> Result<Report, SinkError> {
        for _ in 0..ATTEMPTS_MAX {
            if let Some(report) = self.attempt().await? {
                return Ok(report);
            }
        }
        Err(stop(format!(
            "a resync, a truncate or a migration interrupted each of {ATTEMPTS_MAX} attempts: run it again"
        )))
    }

    async fn attempt(&mut self) -> Result<Option<Report>, SinkError> {
        let mut hashes = Hashes::new()?;
        let mut watch = self.client.watch(self.with_old_rows()).map_err(stop)?;
        let Some(start) = self.follow(&mut watch, &mut hashes, true).await? else {
            return Ok(None);
        };
        drop(watch);
        let is_behind = !self.await_sink(start.version()).await?;
        for (index, table) in self.tables.iter().enumerate() {
            let hashes = &mut hashes;
            self.copy.scan(table, &mut move |key, hash| hashes.find(index, key, hash)).await?;
        }
        let mut watch = self.client.resume(self.with_old_rows(), &start).map_err(stop)?;
        if self.follow(&mut watch, &mut hashes, false).await?.is_none() {
            return Ok(None);
        }
        let mut tables = Vec::new();
        for (index, source) in self.tables.iter().enumerate() {
            tables.push(TableReport {
                source: source.clone(),
                target: self.copy.place(source),
                comparison: hashes.compare(index, &*self.copy).map_err(failed)?,
                computed: Vec::new(),
            });
        }
        let versions = (start.version(), start.version());
        Ok(Some(Report { sink: self.copy.name().to_owned(), versions, is_behind, tables }))
    }

    fn with_old_rows(&self) -> Vec<Selection> {
        self.selections.iter().cloned().map(Selection::old).collect()
    }

    /// Applies signals until it has every commit so far. While `is_snapshot`, a change replaces a
    /// key's hash, and afterwards it adds one. `None` if the attempt is interrupted.
    async fn follow(
        &mut self,
        watch: &mut Watch,
        hashes: &mut Hashes,
        is_snapshot: bool,
    ) -> Result<Option<Cursor>, SinkError> {
        let barrier = self.client.barrier().await.map_err(stop)?;
        let mut has_resynced = vec![!is_snapshot; self.tables.len()];
        let mut has_schema = vec![false; self.tables.len()];
        loop {
            let signal = watch.next().await.map_err(stop)?;
            let is_again = |seen: &mut [bool], table: &Table| {
                std::mem::replace(&mut seen[table.index()], true)
            };
            let (record, old, new) = match &signal {
                Signal::Progress(cursor) if !cursor.version().lt(&barrier) => {
                    return Ok(Some(cursor.clone()));
                }
                Signal::Resync(table, _) if is_again(&mut has_resynced, table) => return Ok(None),
                Signal::Schema(table) if is_again(&mut has_schema, table) => return Ok(None),
                Signal::Row(record) => (record, None, Some(&record.row)),
                Signal::Event(event) => match &event.change {
                    Change::Insert(record) => (record, None, Some(&record.row)),
                    Change::Update(record) => (record, Some(old_row(event)?), Some(&record.row)),
                    Change::Delete(record) => (record, Some(old_row(event)?), None),
                    Change::Truncate(_) => return Ok(None),
                },
                _ => continue,
            };
            let mut entries = |row: Option<&Row>| {
                row.map_or(Ok(Vec::new()), |row| self.copy.entries(&record.table, row))
            };
            let old = entries(old)?;
            let new = entries(new)?;
            let table = record.table.index();
            for (key, hash) in &old {
                match is_snapshot {
                    true => hashes.disallow(table, key, *hash as i64)?,
                    false if new.iter().all(|(kept, _)| kept != key) => {
                        hashes.allow(table, key, ABSENT)?
                    }
                    false => {}
                }
            }
            for (key, hash) in &new {
                hashes.allow(table, key, *hash as i64)?;
                if !is_snapshot && old.iter().all(|(had, _)| had != key) {
                    hashes.allow(table, key, ABSENT)?;
                }
            }
        }
    }

    /// Waits until the store has every change up to `version`. False if it stopped short of that.
    async fn await_sink(&mut self, version: Version) -> Result<bool, SinkError> {
        let mut seen = self.copy.cursor().await?;
        let topology = self.client.link().topology();
        let name = self.copy.name().to_owned();
        if seen.as_ref().is_some_and(|cursor| cursor.is_foreign_to(&topology)) {
            return Err(stop(format!(
                "sync {name} copies another database, through another cluster"
            )));
        }
        if !lacks_changes(self.client, &self.selections, seen.as_ref(), version).await? {
            return Ok(true);
        }
        tracing::info!("waiting for sync {name} to reach version {version}");
        let mut headway_at = Instant::now();
        while headway_at.elapsed() < self.timeout {
            let whole = seen.as_ref().and_then(|cursor| cursor.of_whole(&self.tables));
            if whole
                .is_some_and(|it| it.version() >= version || it.version().history > version.history)
            {
                return Ok(true);
            }
            sleep(CURSOR_POLL).await;
            let cursor = self.copy.cursor().await?;
            if cursor != seen {
                headway_at = Instant::now();
            }
            seen = cursor;
        }
        Ok(false)
    }
}
