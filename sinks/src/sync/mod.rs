//! `watchd sync`: tables in a database that equal the source's at the cursor beside them.
//!
//! A resync deletes and inserts within the transaction that commits the next cursor, so readers see
//! the old rows of every table until they see the new rows of all.

mod mapping;
mod postgres;
mod settings;
mod sqlite;
mod target;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use tokio::task::block_in_place;
use watchd_sdk::sink::{Claim, Ledger, Sink, SinkError};
use watchd_sdk::{Change, Cursor, Event, Record, Signal, Table, Version};

pub use self::mapping::Mapping;
use self::mapping::Plan;
pub use self::settings::Settings;
use self::target::{Latitude, REGISTRY, Stamp, Target};
use crate::database::{Database, Failure, Store, forget};
use crate::stop;

async fn types(database: &mut Database, plan: &Plan) -> Result<Vec<String>, SinkError> {
    match database {
        Database::Postgres(client) => postgres::types(client, plan).await,
        Database::Sqlite(connection) => block_in_place(|| sqlite::types(connection, plan)),
    }
}

/// In the order in which a batch's edits of one table can be made.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Op {
    Load,
    Delete,
    Put,
}

#[derive(Clone, Copy)]
struct Edit<'a> {
    op: Op,
    record: &'a Record,
    /// `None` for a row of a snapshot.
    version: Option<Version>,
}

impl<'a> Edit<'a> {
    fn of(signal: &'a Signal) -> Option<Self> {
        let (op, record, version) = match signal {
            Signal::Row(record) => (Op::Load, record, None),
            Signal::Event(Event { change, version, .. }) => match change {
                Change::Insert(record) | Change::Update(record) => {
                    (Op::Put, record, Some(*version))
                }
                Change::Delete(record) => (Op::Delete, record, Some(*version)),
                Change::Truncate(_) => return None,
            },
            _ => return None,
        };
        Some(Self { op, record, version })
    }
}

fn refuse(edit: &Edit<'_>, failure: Failure) -> SinkError {
    let (table, key) = (edit.record.table.name(), edit.record.row.key());
    let why = format!("the row of {table} with key {key:?} was rejected: {}", failure.why);
    match edit.version {
        _ if failure.may_pass => failure.into(),
        Some(version) => SinkError::Rejected {
            version,
            why: format!(
                "{why}. The cursor stays before version {version}: mend the target, or mend the row and pass --rebuild"
            ),
        },
        None => stop(format!(
            "{why}. Nothing of this snapshot is committed: mend the target or the row"
        )),
    }
}

fn blame(place: &str, failure: Failure) -> SinkError {
    Failure { why: format!("{place}: {}", failure.why), ..failure }.into()
}

enum Writer {
    Postgres(postgres::Writer),
    Sqlite(sqlite::Writer),
}

pub struct SyncSink {
    settings: Arc<Settings>,
    store: Store,
    bounds: (Option<String>, Option<String>),
    /// By the table's index: its writer, and the statement that deletes the claim's rows.
    writers: BTreeMap<usize, (Writer, String)>,
    /// The tables whose resync waits for its schema.
    resyncing: BTreeSet<usize>,
    stamps: BTreeMap<usize, Stamp>,
}

impl SyncSink {
    pub fn new(settings: Arc<Settings>) -> Self {
        let store = Store::new(&settings.url, &settings.name, "sync");
        let (bounds, writers, resyncing, stamps) = Default::default();
        Self { settings, store, bounds, writers, resyncing, stamps }
    }

    fn is_partial(&self) -> bool {
        self.settings.sharded || self.bounds != (None, None)
    }

    async fn take_over(&mut self, claim: &Claim) -> Result<Ledger, SinkError> {
        let settings = &*self.settings;
        (self.bounds, self.writers, self.resyncing) =
            (claim.bounds()?, BTreeMap::new(), BTreeSet::new());
        self.stamps.clear();
        self.store.begin_claim(claim).await?.ensure_table("watchd_tables", REGISTRY).await?;
        let (ledger, _) = self.store.load().await?;
        let database = self.store.database().await?;
        for table in settings.tables.iter().filter(|_| !settings.is_rebuilding()) {
            let plan = settings.mapping.plan(table)?;
            let target = Target::inspect(database, &plan, settings).await?;
            let mut cursors = ledger.entries().iter().flat_map(|entry| &entry.cursor);
            if !target.is_current && cursors.any(|cursor| cursor.span_of(&plan.source).is_some()) {
                tracing::warn!("{} is gone from the target: starting from a snapshot", plan.target);
                forget(database, &settings.name).await?;
            }
            if !target.is_current && settings.sharded {
                let types = types(database, &plan).await?;
                if let Some(reshaping) =
                    target.reshaping(database, &types, Latitude::AddOrRefuse).await?
                {
                    target.reshape(database, reshaping).await?;
                }
            }
        }
        let (mut ledger, _) = self.store.finish_claim(claim).await?;
        if settings.is_rebuilding() {
            ledger.forget();
        }
        Ok(ledger)
    }

    /// Gets a table ready for rows with these columns. After a resync, that also empties it.
    async fn adapt(&mut self, table: &Table) -> Result<(), SinkError> {
        let (settings, is_resync) = (&*self.settings, self.resyncing.remove(&table.index()));
        let (is_partial, has_written) = (self.is_partial(), self.store.is_in_transaction());
        let (plan, database) = (settings.mapping.plan(table)?, self.store.transaction().await?);
        let (types, target) =
            (types(database, &plan).await?, Target::inspect(database, &plan, settings).await?);
        if !target.is_current && (settings.sharded || !is_resync) {
            return Err(SinkError::Retry(format!(
                "{} has been replaced in the target",
                plan.target
            )));
        }
        let clear =
            format!("DELETE FROM {} WHERE {}", target.table, postgres::within(&plan, &self.bounds));
        if is_partial {
            // Apart from the rows, or two ranges would wait for each other's locks.
            let latitude = if is_resync { Latitude::AddOrRefuse } else { Latitude::Add };
            if target.reshaping(database, &types, latitude).await?.is_some() {
                let database = self.store.exclusive().await?;
                let target = Target::inspect(database, &plan, settings).await?;
                if let Some(reshaping) = target.reshaping(database, &types, latitude).await? {
                    target.reshape(database, reshaping).await?;
                }
                database.run("COMMIT").await?;
                if has_written {
                    return Err(SinkError::Retry(format!("{} has new columns", plan.target)));
                }
            }
        }
        let database = self.store.transaction().await?;
        let latitude = if is_resync {
            Latitude::Any { rekey: settings.is_rebuilding() }
        } else {
            Latitude::Add
        };
        let reshaping = match is_partial {
            true => None,
            false => target.reshaping(database, &types, latitude).await?,
        };
        // PostgreSQL alters no table whose deferred checks are pending, as they are after a delete.
        let (early, late) = match reshaping {
            Some(reshaping) if reshaping.needs_no_rows => (None, Some(reshaping)),
            reshaping => (reshaping, None),
        };
        if let Some(reshaping) = early {
            target.reshape(database, reshaping).await?;
        }
        if is_resync && (target.exists || is_partial) {
            database.run(&clear).await?;
        }
        if let Some(reshaping) = late {
            target.reshape(database, reshaping).await?;
        }
        self.stamps.insert(table.index(), Stamp::of(database, &plan).await?);
        let key = Vec::from_iter(plan.key.iter().map(|(name, _)| name.as_str())).join(", ");
        let unfit = format!("{} cannot take rows by the key ({key})", plan.target);
        let writer = match database {
            Database::Postgres(client) => {
                postgres::Writer::new(client, plan).await.map(Writer::Postgres)
            }
            Database::Sqlite(connection) => {
                sqlite::Writer::new(connection, plan).map(Writer::Sqlite)
            }
        };
        self.writers
            .insert(table.index(), (writer.map_err(|failure| blame(&unfit, failure))?, clear));
        Ok(())
    }

    async fn edit(&mut self, edits: &[Edit<'_>]) -> Result<(), SinkError> {
        let writers =
            edits.iter().map(|edit| Ok((&writer_of(&self.writers, &edit.record.table)?.0, *edit)));
        let edits = writers.collect::<Result<Vec<_>, SinkError>>()?;
        match self.store.transaction().await? {
            Database::Postgres(client) => {
                let ours = edits.into_iter().map(|(writer, edit)| match writer {
                    Writer::Postgres(writer) => (writer, edit),
                    Writer::Sqlite(_) => unreachable!("a writer is made for its session"),
                });
                postgres::write(client, &Vec::from_iter(ours)).await
            }
            Database::Sqlite(connection) => block_in_place(|| {
                edits.iter().try_for_each(|(writer, edit)| match writer {
                    Writer::Sqlite(writer) => writer.write(connection, edit),
                    Writer::Postgres(_) => unreachable!("a writer is made for its session"),
                })
            }),
        }
    }

    async fn apply(&mut self, mut signals: &[Signal]) -> Result<(), SinkError> {
        while let Some(first) = signals.first() {
            let edits = Vec::from_iter(signals.iter().map_while(Edit::of));
            signals = &signals[edits.len().max(1)..];
            match first {
                _ if !edits.is_empty() => self.edit(&edits).await?,
                Signal::Resync(table, cause) => {
                    if !self.settings.sharded || cause.reason != "initial" {
                        tracing::info!("copying {}: {}", table.name(), cause.detail);
                    }
                    self.resyncing.insert(table.index());
                }
                Signal::Schema(table) => self.adapt(table).await?,
                Signal::Event(Event { change: Change::Truncate(table), .. }) => {
                    let (_, clear) = writer_of(&self.writers, table)?;
                    self.store.transaction().await?.run(clear).await?;
                }
                _ => {}
            }
        }
        Ok(())
    }
}

fn writer_of<'a, T>(writers: &'a BTreeMap<usize, T>, table: &Table) -> Result<&'a T, SinkError> {
    let early = || stop(format!("a change of {} came before its columns", table.name()));
    writers.get(&table.index()).ok_or_else(early)
}

impl Sink for SyncSink {
    async fn ledger(&mut self) -> Result<Ledger, SinkError> {
        let is_rebuilding = self.settings.is_rebuilding();
        let (mut ledger, _) = self.store.read().await?;
        let is_current = async {
            for table in &self.settings.tables {
                let (plan, database) =
                    (self.settings.mapping.plan(table)?, self.store.database().await?);
                if !Target::look_up(database, &plan, &self.settings).await?.is_current {
                    return Ok(false);
                }
            }
            Ok(true)
        };
        // A cursor says nothing of a table that has been dropped, or that another mapping filled.
        let is_current = is_current.await;
        self.store.end_read();
        if is_rebuilding || !self.store.checked(is_current)? {
            ledger.forget();
        }
        Ok(ledger)
    }

    async fn claim(&mut self, claim: &Claim) -> Result<Ledger, SinkError> {
        let outcome = self.take_over(claim).await;
        self.store.checked(outcome)
    }

    async fn write(&mut self, signals: &[Signal]) -> Result<(), SinkError> {
        let outcome = self.apply(signals).await;
        self.store.checked(outcome)
    }

    async fn commit(&mut self, claim: &Claim, cursor: &Cursor) -> Result<(), SinkError> {
        let outcome = async {
            Stamp::check(self.store.transaction().await?, self.stamps.values()).await?;
            self.store.commit(claim, cursor, None).await
        };
        let outcome = outcome.await;
        self.store.checked(outcome)?;
        self.settings.rebuild.store(false, Ordering::SeqCst);
        Ok(())
    }
}
