//! Bringing the cluster's rows and one sync's target to one version.
//!
//! The cluster has no snapshot of the past, and the target has no future. So the cluster's snapshot
//! is taken first. Once the sync has passed it, the target's rows and cursors are read in one
//! transaction, and the snapshot is brought up to those cursors by the changes between.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::{Instant, sleep};
use watchd_sdk::sink::{Ledger, LedgerEntry, SinkError};
use watchd_sdk::{Change, Client, Cursor, Record, Selection, Signal, Table, Version};

use super::expected::ExpectedRows;
use super::{Report, SyncedTable, TableReport, rows, spill_failed};
use crate::database::{LedgerStore, comma_list};
use crate::stop;
use crate::sync::Mapping;
use crate::sync::mapping::{Plan, Value};
use crate::sync::target_schema::{self, TargetSchema};

/// An attempt fails if a resync comes while the snapshot catches up.
const ATTEMPTS_MAX: usize = 3;
const LEDGER_POLL: Duration = Duration::from_millis(100);

/// The cluster's rows.
struct Snapshot {
    rows: ExpectedRows,
    /// With their latest columns, by index.
    tables: BTreeMap<usize, Table>,
}

impl Snapshot {
    /// Applies a signal to the keys of `ranges`.
    fn apply(&mut self, signal: &Signal, ranges: &[&LedgerEntry]) -> Result<(), SinkError> {
        let is_within = |record: &Record| {
            let key = record.encoded_key();
            ranges.iter().any(|range| {
                *range.start <= *key && range.end.as_deref().is_none_or(|end| key < end)
            })
        };
        let clear = |table: &Table| {
            ranges.iter().try_for_each(|range| self.rows.clear(table.index(), range))
        };
        let applied = match signal {
            Signal::Resync(table, _) => clear(table),
            Signal::Schema(table) => {
                self.tables.insert(table.index(), table.clone());
                Ok(())
            }
            Signal::Row(record) => self.rows.put(record),
            Signal::Event(event) => match &event.change {
                Change::Insert(record) | Change::Update(record) if is_within(record) => {
                    self.rows.put(record)
                }
                Change::Delete(record) if is_within(record) => self.rows.delete(record),
                Change::Truncate(table) => clear(table),
                _ => Ok(()),
            },
            _ => Ok(()),
        };
        applied.map_err(spill_failed)
    }
}

fn version_of(entry: &LedgerEntry) -> Option<Version> {
    entry.cursor.as_ref().map(Cursor::version)
}

/// Whether the tables have changed between a target's cursor and `version`.
pub async fn lacks_changes(
    client: &Client,
    selections: &[Selection],
    cursor: Option<&Cursor>,
    version: Version,
) -> Result<bool, SinkError> {
    let names: Vec<_> =
        selections.iter().map(Selection::name).collect::<Result<_, _>>().map_err(stop)?;
    let Some(cursor) = cursor.and_then(|cursor| cursor.of_whole(&names)) else { return Ok(true) };
    if cursor.version() >= version {
        return Ok(false);
    }
    let mut watch = client.resume(selections.to_vec(), &cursor).map_err(stop)?;
    loop {
        match watch.next().await.map_err(stop)? {
            Signal::Resync(..) => return Ok(true),
            Signal::Event(event) => return Ok(event.version <= version),
            Signal::Progress(cursor) if !cursor.version().lt(&version) => return Ok(false),
            _ => {}
        }
    }
}

/// The comparison of one sync's tables.
pub struct Verification<'a> {
    pub client: &'a Client,
    pub store: LedgerStore,
    pub tables: Vec<SyncedTable>,
    /// For each of those.
    pub selections: Vec<Selection>,
    pub mapping: &'a Mapping,
    pub timeout: Duration,
}

impl Verification<'_> {
    pub async fn report(&mut self) -> Result<Report, SinkError> {
        for _ in 0..ATTEMPTS_MAX {
            let (mut snapshot, cursor) = self.snapshot().await?;
            let is_behind = !self.await_sink(cursor.version()).await?;
            let ledger = self.begin_target_snapshot(&self.plans(&snapshot)?).await?;
            let versions = self.catch_up(&mut snapshot, &cursor, &ledger).await?;
            if let Some(versions) = versions {
                let tables = self.compare(&snapshot).await?;
                return Ok(Report { sink: self.store.name.clone(), versions, is_behind, tables });
            }
            self.store.close();
        }
        Err(stop(format!("a resync interrupted each of {ATTEMPTS_MAX} attempts: run it again")))
    }

    /// Takes a snapshot that has every commit so far.
    async fn snapshot(&self) -> Result<(Snapshot, Cursor), SinkError> {
        let barrier = self.client.barrier().await.map_err(stop)?;
        let mut watch = self.client.watch(self.selections.clone()).map_err(stop)?;
        let mut snapshot =
            Snapshot { rows: ExpectedRows::new().map_err(spill_failed)?, tables: BTreeMap::new() };
        let all_keys = LedgerEntry::default();
        loop {
            match watch.next().await.map_err(stop)? {
                Signal::Progress(cursor) if !cursor.version().lt(&barrier) => {
                    return Ok((snapshot, cursor));
                }
                // Refuses the wrong mapping before the rows are read.
                signal @ Signal::Schema(_) => {
                    snapshot.apply(&signal, &[])?;
                    signal.table().map(|table| self.plan(table)).transpose()?;
                }
                signal => snapshot.apply(&signal, &[&all_keys])?,
            }
        }
    }

    fn plan(&self, table: &Table) -> Result<Plan, SinkError> {
        let SyncedTable { source, target, fingerprint } = &self.tables[table.index()];
        let plan = self.mapping.plan(table, target.clone())?;
        match plan.fingerprint == *fingerprint {
            true => Ok(plan),
            false => Err(stop(format!(
                "sync {0} fills {target} from {source} by another mapping: pass the --mapping that \
                 it runs with, and --name {0} if other syncs write there too",
                self.store.name
            ))),
        }
    }

    fn plans(&self, snapshot: &Snapshot) -> Result<Vec<Plan>, SinkError> {
        snapshot.tables.values().map(|table| self.plan(table)).collect()
    }

    /// Waits until the target has every change up to `version`. False if it stopped short of that.
    async fn await_sink(&mut self, version: Version) -> Result<bool, SinkError> {
        let (mut seen, _) = self.store.read().await?;
        let mut is_behind = false;
        for entry in seen.entries() {
            let cursor = entry.cursor.as_ref();
            is_behind =
                is_behind || lacks_changes(self.client, &self.selections, cursor, version).await?;
        }
        if !is_behind {
            return Ok(true);
        }
        tracing::info!("waiting for sync {} to reach version {version}", self.store.name);
        let has_arrived = |entry: &LedgerEntry| {
            version_of(entry).is_some_and(|at| at >= version || at.history > version.history)
        };
        let waited_for = |ledger: &Ledger| {
            Vec::from_iter(
                ledger.entries().iter().filter(|entry| !has_arrived(entry)).map(version_of),
            )
        };
        let mut headway_at = Instant::now();
        while !waited_for(&seen).is_empty() {
            if headway_at.elapsed() > self.timeout {
                return Ok(false);
            }
            sleep(LEDGER_POLL).await;
            let (ledger, _) = self.store.read().await?;
            if waited_for(&ledger) != waited_for(&seen) {
                headway_at = Instant::now();
            }
            seen = ledger;
        }
        Ok(true)
    }

    /// Begins the transaction in which the target is read, and gives its cursors there.
    async fn begin_target_snapshot(&mut self, plans: &[Plan]) -> Result<Ledger, SinkError> {
        let database = self.store.database().await?;
        for plan in plans {
            if TargetSchema::of(database, plan).await?.columns.is_empty() {
                return Err(stop(format!(
                    "{} is gone from the target: sync makes it again",
                    plan.target
                )));
            }
        }
        let begin = match database.is_postgres() {
            // Locked before the snapshot, to which a table that was rewritten since would look empty.
            true => format!(
                "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; LOCK {} IN ACCESS SHARE MODE",
                comma_list(plans.iter().map(|plan| target_schema::table(database, plan)))
            ),
            false => "BEGIN".into(),
        };
        database.run(&begin).await?;
        Ok(self.store.load().await?.0)
    }

    /// Applies the changes after `from` to each range, up to its cursor. Gives the lowest and the
    /// highest version that the rows are then at, or `None` if a resync came between.
    async fn catch_up(
        &self,
        snapshot: &mut Snapshot,
        from: &Cursor,
        ledger: &Ledger,
    ) -> Result<Option<(Version, Version)>, SinkError> {
        let start = from.version();
        let topology = self.client.link().topology();
        let mut cursors = ledger.entries().iter().flat_map(|entry| &entry.cursor);
        if cursors.clone().any(|cursor| cursor.is_foreign_to(&topology)) {
            return Err(stop(format!(
                "sync {} copies another database, through another cluster",
                self.store.name
            )));
        }
        if cursors.any(|cursor| cursor.version().history > start.history) {
            return Ok(None);
        }
        let goal =
            |entry: &LedgerEntry| version_of(entry).filter(|at| *at > start).unwrap_or(start);
        let goals = || ledger.entries().iter().map(goal);
        let lowest = goals().min_by_key(|at| at.lsn).unwrap_or(start);
        let highest = goals().max_by_key(|at| at.lsn).unwrap_or(start);
        if highest == start {
            return Ok(Some((lowest, highest)));
        }
        let mut watch = self.client.resume(self.selections.clone(), from).map_err(stop)?;
        loop {
            let signal = watch.next().await.map_err(stop)?;
            let version = match &signal {
                Signal::Resync(..) => return Ok(None),
                Signal::Progress(cursor) if cursor.version() >= highest => break,
                Signal::Event(event) if event.version > highest => break,
                Signal::Event(event) => event.version,
                _ => start,
            };
            let ranges = ledger.entries().iter().filter(|entry| version <= goal(entry));
            snapshot.apply(&signal, &Vec::from_iter(ranges))?;
        }
        Ok(Some((lowest, highest)))
    }

    async fn compare(&mut self, snapshot: &Snapshot) -> Result<Vec<TableReport>, SinkError> {
        let mut reports = Vec::new();
        for (index, table) in &snapshot.tables {
            let plan = self.plan(table)?;
            let comparison =
                rows::compare(self.store.database().await?, &plan, &snapshot.rows, *index).await?;
            let computed =
                plan.columns.into_iter().filter(|it| matches!(it.value, Value::Computed { .. }));
            let computed = computed.map(|column| column.name).collect();
            reports.push(TableReport {
                source: plan.source,
                target: plan.target.to_string(),
                comparison,
                computed,
            });
        }
        Ok(reports)
    }
}
