//! Applying a watch's signals to the target, under one claim.

mod columns;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::task::block_in_place;
use tokio::time::Instant;
use watchd_sdk::sink::SinkError;
use watchd_sdk::{Change, Cursor, Event, Repair, Signal, Table, TableName};

use super::edit::{Edit, Op, WriteError};
use super::mapping::Plan;
use super::patch::AlterId;
use super::row_counts::{self, RowCountChange};
use super::saved_columns::SavedColumns;
use super::{Settings, postgres, sqlite};
use crate::database::{Database, LedgerStore};
use crate::stop;

/// How often a commit checks the tables that it has not written.
const FULL_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// The values of the first key column at which a claim starts and ends.
type Bounds = (Option<String>, Option<String>);

/// A table whose columns have arrived.
#[derive(Clone)]
struct OpenTable {
    /// For the source's columns at this point of the watch.
    plan: Plan,
    /// The same with the target's names, which differ only while there is a `later_alter`.
    written: Plan,
    /// The target has the columns of this alter, which the watch has yet to reach.
    later_alter: Option<AlterId>,
}

/// Tables are known by their index in the watch.
pub struct Session {
    settings: Arc<Settings>,
    bounds: Bounds,
    /// As last committed.
    cursor: Option<Cursor>,
    tables: BTreeMap<usize, OpenTable>,
    postgres: postgres::Writers,
    sqlite: sqlite::Writers,
    /// The tables whose resync waits for its schema.
    resyncing: BTreeSet<usize>,
    uncommitted: Uncommitted,
    next_full_check: Instant,
}

/// What the open transaction has done.
#[derive(Default)]
struct Uncommitted {
    count_changes: BTreeMap<TableName, RowCountChange>,
    saved: BTreeMap<usize, SavedColumns>,
    resynced: BTreeSet<usize>,
    repairing: BTreeSet<usize>,
    last_alters: BTreeMap<usize, AlterId>,
}

impl Session {
    pub fn new(settings: Arc<Settings>, bounds: Bounds, cursor: Option<Cursor>) -> Self {
        Self {
            settings,
            bounds,
            cursor,
            tables: BTreeMap::new(),
            postgres: Default::default(),
            sqlite: Default::default(),
            resyncing: BTreeSet::new(),
            uncommitted: Uncommitted::default(),
            next_full_check: Instant::now(),
        }
    }

    /// The cause of the last error, if that was a trigger in SQLite.
    pub fn trigger_refusal(&self) -> Option<SinkError> {
        self.sqlite.guard.refusal()
    }

    fn is_partial(&self) -> bool {
        self.settings.sharded || self.bounds != (None, None)
    }

    fn opened(&self, table: &Table) -> Result<&OpenTable, SinkError> {
        let early = || stop(format!("a change of {} came before its columns", table.name()));
        self.tables.get(&table.index()).ok_or_else(early)
    }

    pub async fn apply(
        &mut self,
        store: &mut LedgerStore,
        mut signals: &[Signal],
    ) -> Result<(), WriteError> {
        if self.tables.is_empty()
            && let Database::Sqlite(connection) = store.transaction().await?
        {
            // A trigger on one table may write to another, whose columns have not come yet.
            for table in &self.settings.tables {
                let plan = self.settings.mapping.plan(table, table.name().clone())?;
                self.sqlite.guard.protect(connection, &plan)?;
            }
        }
        while let Some(first) = signals.first() {
            let edits = Vec::from_iter(signals.iter().map_while(Edit::of));
            signals = &signals[edits.len().max(1)..];
            match first {
                _ if !edits.is_empty() => self.edit(store.transaction().await?, edits).await?,
                Signal::Resync(table, cause) => {
                    if !self.settings.sharded || cause.reason != "initial" {
                        tracing::info!("copying {}: {}", table.name(), cause.detail);
                    }
                    self.resyncing.insert(table.index());
                    self.uncommitted.resynced.insert(table.index());
                    self.uncommitted.repairing.remove(&table.index());
                }
                Signal::Repair(Repair { table, cause, .. }) => {
                    tracing::info!("repairing {}: {}", table.name(), cause.detail);
                    self.uncommitted.repairing.insert(table.index());
                }
                Signal::Alter(alter) => self.patch(store, &alter.table, Some(alter)).await?,
                Signal::Schema(table) => self.prepare_table(store, table).await?,
                Signal::Event(Event { change: Change::Truncate(table), .. }) => {
                    let plan = self.opened(table)?.written.clone();
                    self.clear(store.transaction().await?, table.index(), &plan).await?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    async fn edit(
        &mut self,
        database: &mut Database,
        edits: Vec<Edit<'_>>,
    ) -> Result<(), WriteError> {
        let is_repaired = |table: &&Table| self.uncommitted.repairing.contains(&table.index());
        let Some(table) = edits.iter().map(|edit| &edit.record.table).find(is_repaired) else {
            return self.write(database, &edits).await;
        };
        let outcome = async {
            let edits = self.reconcile(database, &edits).await?;
            self.write(database, &edits).await
        };
        // A repair's rows come in no order, so a constraint may refuse what a snapshot passes.
        outcome.await.map_err(|error| match error {
            WriteError::Other(SinkError::Stop(_) | SinkError::Rejected { .. }) => {
                let why = "the target has refused a row of its repair";
                WriteError::NeedsSnapshot(table.name().clone(), why.into())
            }
            other => other,
        })
    }

    /// Makes the edits of the tables that are being repaired fit the rows that the target has.
    async fn reconcile<'a>(
        &mut self,
        database: &mut Database,
        edits: &[Edit<'a>],
    ) -> Result<Vec<Edit<'a>>, SinkError> {
        let repairing = &self.uncommitted.repairing;
        let mut present = HashSet::new();
        for &index in repairing {
            let records = edits.iter().map(|edit| edit.record);
            let records = Vec::from_iter(records.filter(|record| record.table.index() == index));
            let Some(first) = records.first() else { continue };
            self.opened(&first.table)?;
            let found = match database {
                Database::Postgres(client) => self.postgres.find(client, index, &records).await?,
                Database::Sqlite(connection) => {
                    block_in_place(|| self.sqlite.find(connection, index, &records))?
                }
            };
            present.extend(found.into_iter().map(|record| (index, record.encoded_key())));
        }
        let reconcile = |edit: &Edit<'a>| match repairing.contains(&edit.record.table.index()) {
            true => edit.reconcile(&mut present),
            false => Some(*edit),
        };
        Ok(edits.iter().filter_map(reconcile).collect())
    }

    async fn write(
        &mut self,
        database: &mut Database,
        edits: &[Edit<'_>],
    ) -> Result<(), WriteError> {
        for run in edits.chunk_by(|one, next| one.record.table.index() == next.record.table.index())
        {
            let change = |edit: &Edit<'_>| match edit.op {
                Op::Load | Op::Insert => 1,
                Op::Update => 0,
                Op::Delete => -1,
            };
            let target = self.opened(&run[0].record.table)?.plan.target.clone();
            self.uncommitted.count_changes.entry(target).or_default().rows +=
                run.iter().map(change).sum::<i64>();
        }
        match database {
            Database::Postgres(client) => self.postgres.write(client, edits).await,
            Database::Sqlite(connection) => block_in_place(|| self.sqlite.write(connection, edits)),
        }
    }

    /// Deletes the claim's rows.
    async fn clear(
        &mut self,
        database: &mut Database,
        index: usize,
        plan: &Plan,
    ) -> Result<(), SinkError> {
        let condition = postgres::key_range_condition(plan, &self.bounds);
        let count = match database {
            Database::Postgres(client) => {
                self.postgres.clear(client, index, plan, &condition).await?
            }
            Database::Sqlite(connection) => {
                block_in_place(|| sqlite::Writers::clear(connection, plan, &condition))?
            }
        };
        let is_partial = self.is_partial();
        let count_change = self.uncommitted.count_changes.entry(plan.target.clone()).or_default();
        match is_partial {
            true => count_change.rows -= count as i64,
            false => *count_change = RowCountChange { is_emptied: true, rows: 0 },
        }
        Ok(())
    }

    /// Fails if the watch has passed an alter of the target's and not met it, as after a failover.
    pub fn check_reached(&self, cursor: &Cursor) -> Result<(), WriteError> {
        let is_passed = |table: &&OpenTable| {
            table.later_alter.is_some_and(|alter| !alter.follows(AlterId::last_through(cursor)))
        };
        self.tables.values().find(is_passed).map_or(Ok(()), |table| {
            let why = "the target has an alter that the source has lost";
            Err(WriteError::NeedsSnapshot(table.plan.source.clone(), why.into()))
        })
    }

    /// Checks that the transaction may commit, and gives the statements that must run before that.
    pub async fn finish(
        &mut self,
        database: &mut Database,
        cursor: &Cursor,
    ) -> Result<Vec<String>, SinkError> {
        let is_due = Instant::now() >= self.next_full_check;
        if is_due {
            self.next_full_check = Instant::now() + FULL_CHECK_INTERVAL;
        }
        let mut statements = match database {
            Database::Postgres(client) => self.postgres.finish(client, is_due).await?,
            Database::Sqlite(connection) => {
                block_in_place(|| self.sqlite.check_signatures(connection))?;
                Vec::new()
            }
        };
        self.cursor = Some(cursor.clone());
        let Uncommitted { count_changes, .. } = std::mem::take(&mut self.uncommitted);
        statements.extend(row_counts::statements(count_changes));
        Ok(statements)
    }
}
