//! Applying a watch's signals to the target, under one claim.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::task::block_in_place;
use tokio::time::Instant;
use watchd_sdk::sink::SinkError;
use watchd_sdk::{Change, Event, Signal, Table, TableName};

use super::edit::{Edit, Op, WriteError};
use super::kept::Kept;
use super::mapping::Plan;
use super::reshape::{Latitude, Reshaping};
use super::row_counts::{self, Tally};
use super::shape::Shape;
use super::target::Target;
use super::{Settings, changed_in_target, postgres, sqlite};
use crate::database::{Database, Store};
use crate::stop;

/// How often a commit checks the tables that it has not written.
const FULL_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// The values of the first key column at which a claim starts and ends.
type Bounds = (Option<String>, Option<String>);

/// Tables are known by their index in the watch.
pub struct Session {
    settings: Arc<Settings>,
    bounds: Bounds,
    /// Of the tables whose columns have come.
    plans: BTreeMap<usize, Plan>,
    postgres: postgres::Writers,
    sqlite: sqlite::Writers,
    /// The tables whose resync waits for its schema.
    resyncing: BTreeSet<usize>,
    /// These two last until the commit.
    tallies: BTreeMap<TableName, Tally>,
    kept: BTreeMap<usize, Kept>,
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
            tallies: BTreeMap::new(),
            kept: BTreeMap::new(),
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
        store: &mut Store,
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
                Signal::Schema(table) => self.adapt(store, table).await?,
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
            self.tallies.entry(target).or_default().rows += run.iter().map(change).sum::<i64>();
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
        let condition = postgres::within(plan, &self.bounds);
        let count = match database {
            Database::Postgres(client) => {
                self.postgres.clear(client, index, plan, &condition).await?
            }
            Database::Sqlite(connection) => {
                block_in_place(|| sqlite::Writers::clear(connection, plan, &condition))?
            }
        };
        let is_partial = self.is_partial();
        let tally = self.tallies.entry(plan.target.clone()).or_default();
        match is_partial {
            true => tally.rows -= count as i64,
            false => *tally = Tally { is_emptied: true, rows: 0 },
        }
        Ok(())
    }

    /// Gets a table ready for rows with these columns. After a resync, that also empties it.
    async fn adapt(&mut self, store: &mut Store, table: &Table) -> Result<(), SinkError> {
        let settings = self.settings.clone();
        let index = table.index();
        let is_resync = self.resyncing.remove(&index);
        let database = store.transaction().await?;
        let plan = settings.plan(database, table).await?;
        let target = Target::inspect(database, &plan, &settings).await?;
        if !target.is_current && (settings.sharded || !is_resync) {
            return Err(changed_in_target(&plan));
        }
        let latitude = match (is_resync, self.is_partial()) {
            (false, _) => Latitude::Add,
            (true, true) => Latitude::AddOrRefuse,
            (true, false) => Latitude::Any { rekey: settings.is_rebuilding() },
        };
        let mut reshaping = Reshaping::of(database, &target, latitude).await?;
        // PostgreSQL alters no table whose deferred checks are pending, as they are after a delete.
        let is_late = reshaping.needs_no_rows;
        if !self.is_partial() {
            match is_late {
                true => reshaping.rename(database).await?,
                false => reshaping.apply(database).await?,
            }
        } else if reshaping.is_needed() {
            self.reshape_apart(store, &plan, latitude).await?;
        }
        let database = store.transaction().await?;
        if is_resync {
            // After an earlier resync in this transaction, the table may lack some rows.
            if !reshaping.own_columns.is_empty() && !self.kept.contains_key(&index) {
                let columns = std::mem::take(&mut reshaping.own_columns);
                let condition = postgres::within(&plan, &self.bounds);
                let kept = Kept::set_aside(database, &plan, index, columns, &condition).await?;
                self.kept.insert(index, kept);
            }
            self.clear(database, index, &plan).await?;
        }
        if is_late {
            reshaping.apply(database).await?;
        }
        let shape = Shape::of(database, &plan).await?;
        let kept = self.kept.get(&index);
        match database {
            Database::Postgres(client) => {
                self.postgres.open(client, index, plan.clone(), &shape, kept).await?
            }
            Database::Sqlite(connection) => {
                self.sqlite.open(connection, index, plan.clone(), &shape, kept)?
            }
        }
        self.plans.insert(index, plan);
        Ok(())
    }

    /// In a transaction of its own, or two ranges would wait for each other's locks.
    async fn reshape_apart(
        &self,
        store: &mut Store,
        plan: &Plan,
        latitude: Latitude,
    ) -> Result<(), SinkError> {
        let database = store.exclusive().await?;
        let target = Target::inspect(database, plan, &self.settings).await?;
        Reshaping::of(database, &target, latitude).await?.apply(database).await?;
        database.run("COMMIT").await?;
        // Every write is in the tallies, and has now been rolled back.
        match self.tallies.is_empty() {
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
                block_in_place(|| self.sqlite.check_stamps(connection))?;
                Vec::new()
            }
        };
        self.kept.clear();
        statements.extend(row_counts::statements(std::mem::take(&mut self.tallies)));
        Ok(statements)
    }
}
