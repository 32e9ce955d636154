//! Applying a watch's signals to the target, under one claim.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::task::block_in_place;
use tokio::time::Instant;
use watchd_sdk::sink::SinkError;
use watchd_sdk::{Change, Event, Signal, Table, TableName};

use super::edit::{Edit, Op, WriteError};
use super::mapping::Plan;
use super::migration::{AlterMode, Migration};
use super::row_counts::{self, RowCountChange};
use super::saved_columns::SavedColumns;
use super::target::Target;
use super::target_schema::TargetSchema;
use super::{Settings, changed_in_target, postgres, sqlite};
use crate::database::{Database, LedgerStore};
use crate::stop;

/// How often a commit checks the tables that it has not written.
const FULL_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// The values of the first key column at which a claim starts and ends.
type Bounds = (Option<String>, Option<String>);

/// Tables are known by their index in the watch.
pub struct Session {
    settings: Arc<Settings>,
    bounds: Bounds,
    /// The plans of the tables whose schemas have arrived.
    plans: BTreeMap<usize, Plan>,
    postgres: postgres::Writers,
    sqlite: sqlite::Writers,
    /// The tables whose resync waits for its schema.
    resyncing: BTreeSet<usize>,
    /// `count_changes` and `saved` last until the commit.
    count_changes: BTreeMap<TableName, RowCountChange>,
    saved: BTreeMap<usize, SavedColumns>,
    next_full_check: Instant,
}

impl Session {
    pub fn new(settings: Arc<Settings>, bounds: Bounds) -> Self {
        Self {
            settings,
            bounds,
            plans: BTreeMap::new(),
            postgres: Default::default(),
            sqlite: Default::default(),
            resyncing: BTreeSet::new(),
            count_changes: BTreeMap::new(),
            saved: BTreeMap::new(),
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

    fn plan_of(&self, table: &Table) -> Result<&Plan, SinkError> {
        let early = || stop(format!("a change of {} came before its columns", table.name()));
        self.plans.get(&table.index()).ok_or_else(early)
    }

    pub async fn apply(
        &mut self,
        store: &mut LedgerStore,
        mut signals: &[Signal],
    ) -> Result<(), WriteError> {
        if self.plans.is_empty()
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
                _ if !edits.is_empty() => self.edit(store.transaction().await?, &edits).await?,
                Signal::Resync(table, cause) => {
                    if !self.settings.sharded || cause.reason != "initial" {
                        tracing::info!("copying {}: {}", table.name(), cause.detail);
                    }
                    self.resyncing.insert(table.index());
                }
                Signal::Schema(table) => self.prepare_table(store, table).await?,
                Signal::Event(Event { change: Change::Truncate(table), .. }) => {
                    let plan = self.plan_of(table)?.clone();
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
        edits: &[Edit<'_>],
    ) -> Result<(), WriteError> {
        for run in edits.chunk_by(|one, next| one.record.table.index() == next.record.table.index())
        {
            let change = |edit: &Edit<'_>| match edit.op {
                Op::Load | Op::Insert => 1,
                Op::Update => 0,
                Op::Delete => -1,
            };
            let target = self.plan_of(&run[0].record.table)?.target.clone();
            self.count_changes.entry(target).or_default().rows +=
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
        let count_change = self.count_changes.entry(plan.target.clone()).or_default();
        match is_partial {
            true => count_change.rows -= count as i64,
            false => *count_change = RowCountChange { is_emptied: true, rows: 0 },
        }
        Ok(())
    }

    /// Gets a table ready for rows with these columns. After a resync, that also empties it.
    async fn prepare_table(
        &mut self,
        store: &mut LedgerStore,
        table: &Table,
    ) -> Result<(), SinkError> {
        let settings = self.settings.clone();
        let index = table.index();
        let is_resync = self.resyncing.remove(&index);
        let database = store.transaction().await?;
        let plan = settings.plan(database, table).await?;
        let target = Target::inspect(database, &plan, &settings).await?;
        if !target.is_current && (settings.sharded || !is_resync) {
            return Err(changed_in_target(&plan));
        }
        let mode = match (is_resync, self.is_partial()) {
            (false, _) => AlterMode::KeepRows,
            (true, true) => AlterMode::PartialResync,
            (true, false) => AlterMode::FullResync { rekey: settings.is_rebuilding() },
        };
        let mut migration = Migration::of(database, &target, mode).await?;
        // PostgreSQL alters no table whose deferred checks are pending, as they are after a delete.
        let alters_after_clear = migration.needs_no_rows;
        if !self.is_partial() {
            match alters_after_clear {
                true => migration.rename(database).await?,
                false => migration.apply(database).await?,
            }
        } else if migration.is_needed() {
            self.migrate_separately(store, &plan, mode).await?;
        }
        let database = store.transaction().await?;
        if is_resync {
            // After an earlier resync in this transaction, the table may lack some rows.
            if !migration.user_columns.is_empty() && !self.saved.contains_key(&index) {
                let columns = std::mem::take(&mut migration.user_columns);
                let condition = postgres::key_range_condition(&plan, &self.bounds);
                let saved = SavedColumns::save(database, &plan, index, columns, &condition).await?;
                self.saved.insert(index, saved);
            }
            self.clear(database, index, &plan).await?;
        }
        if alters_after_clear {
            migration.apply(database).await?;
        }
        let target_schema = TargetSchema::of(database, &plan).await?;
        let saved = self.saved.get(&index);
        match database {
            Database::Postgres(client) => {
                self.postgres.open(client, index, plan.clone(), &target_schema, saved).await?
            }
            Database::Sqlite(connection) => {
                self.sqlite.open(connection, index, plan.clone(), &target_schema, saved)?
            }
        }
        self.plans.insert(index, plan);
        Ok(())
    }

    /// Alters the table in a transaction of its own, or two ranges would wait for each other's locks.
    async fn migrate_separately(
        &self,
        store: &mut LedgerStore,
        plan: &Plan,
        mode: AlterMode,
    ) -> Result<(), SinkError> {
        let database = store.begin_exclusive().await?;
        let target = Target::inspect(database, plan, &self.settings).await?;
        Migration::of(database, &target, mode).await?.apply(database).await?;
        database.run("COMMIT").await?;
        // `begin_exclusive` rolled back any earlier writes, and each of those is in `count_changes`.
        match self.count_changes.is_empty() {
            true => Ok(()),
            false => Err(SinkError::Retry(format!("{} has new columns", plan.target))),
        }
    }

    /// Checks that the transaction may commit, and gives the statements that must run before that.
    pub async fn finish(&mut self, database: &mut Database) -> Result<Vec<String>, SinkError> {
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
        self.saved.clear();
        statements.extend(row_counts::statements(std::mem::take(&mut self.count_changes)));
        Ok(statements)
    }
}
