//! `watchd sync`: tables in a database that equal the source's at the cursor beside them.
//!
//! A resync deletes and inserts within the transaction that commits the next cursor, so readers see
//! the old rows of every table until they see the new rows of all. A patch is applied in that
//! transaction too. One that cannot be applied exactly is given up for a resync of its table.
//!
//! The target is not trusted to do as it is told. Each write is checked to have stored what was sent
//! and nothing else, each commit that the tables are still those that were inspected, and each claim,
//! and a count now and then, that they still have as many rows as sync left there.

mod claim;
mod compare;
mod edit;
mod mapping;
mod migration;
mod patch;
mod postgres;
mod row_counts;
mod saved_columns;
mod session;
mod settings;
mod sqlite;
mod steps;
mod target;
mod target_schema;
pub mod verify;

use std::sync::Arc;
use std::sync::atomic::Ordering;

use tokio::task::JoinSet;
use watchd_sdk::sink::{Claim, Ledger, Sink, SinkError};
use watchd_sdk::{Cursor, Signal};

use self::edit::WriteError;
pub use self::mapping::Mapping;
use self::mapping::Plan;
use self::session::Session;
pub use self::settings::Settings;
use self::target::Target;
use crate::database::{DatabaseError, LedgerStore, clear_cursors};
use crate::stop;

fn with_context(context: &str, error: DatabaseError) -> SinkError {
    DatabaseError { why: format!("{context}: {}", error.why), ..error }.into()
}

fn unusable_key(plan: &Plan, error: DatabaseError) -> SinkError {
    let key = plan.key_names().join(", ");
    with_context(&format!("{} cannot take rows by the key ({key})", plan.target), error)
}

/// The next claim inspects the table again.
fn changed_in_target(plan: &Plan) -> SinkError {
    SinkError::Retry(format!("{} has been changed or replaced in the target", plan.target))
}

fn kept_by_trigger(plan: &Plan, triggers: &[String]) -> SinkError {
    stop(format!(
        "{} in the target kept rows that were deleted, because of one of these triggers: {}",
        plan.target,
        triggers.join(", ")
    ))
}

pub struct SyncSink {
    settings: Arc<Settings>,
    store: LedgerStore,
    session: Session,
    /// Has at most one task, which ends if a table's row count is wrong.
    recount: JoinSet<()>,
    /// `ledger` has found the row counts right.
    has_counted: bool,
}

impl SyncSink {
    pub fn new(settings: Arc<Settings>) -> Self {
        let store = LedgerStore::new(&settings.url, &settings.name, "sync");
        let session = Session::new(settings.clone(), (None, None), None);
        Self { settings, store, session, recount: JoinSet::new(), has_counted: false }
    }

    async fn take_over(&mut self, claim: &Claim) -> Result<Ledger, SinkError> {
        self.recount = JoinSet::new();
        let bounds = claim.bounds()?;
        let ledger = claim::take_over(&mut self.store, &self.settings, claim).await?;
        let cursor = ledger.entries_of(claim).next().and_then(|entry| entry.cursor.clone());
        self.session = Session::new(self.settings.clone(), bounds, cursor);
        if claim::counts_rows(claim)? {
            let plans = self.settings.plans(self.store.database().await?).await?;
            self.recount.spawn(row_counts::recount_until_wrong(self.settings.url.clone(), plans));
        }
        Ok(ledger)
    }

    async fn recover_from<T>(&mut self, outcome: Result<T, WriteError>) -> Result<T, SinkError> {
        let error = match outcome {
            Ok(value) => return Ok(value),
            Err(error) => error,
        };
        let (Ok(error) | Err(error)) = self.recover(error).await;
        self.store.close_on_error(Err(error))
    }

    /// Rolls a failed write back, and says what should follow.
    async fn recover(&mut self, error: WriteError) -> Result<SinkError, SinkError> {
        self.store.close();
        if let WriteError::Other(retry @ SinkError::Retry(_)) = error {
            return Ok(retry);
        }
        // The error may only mean that this instance is deposed, and met what its successor wrote.
        if !self.store.is_claim_intact().await? {
            return Ok(SinkError::Retry("the cursor in the target has been changed".into()));
        }
        match error {
            WriteError::Other(error) => Ok(self.session.trigger_refusal().unwrap_or(error)),
            WriteError::RowMissing(why) => {
                clear_cursors(self.store.database().await?, &self.settings.name).await?;
                Ok(SinkError::Retry(format!("{why}: starting from a snapshot")))
            }
            WriteError::NeedsSnapshot(table, why) => {
                let database = self.store.begin_exclusive().await?;
                self.settings.forget_table(database, &table).await?;
                database.run("COMMIT").await?;
                Ok(SinkError::Retry(format!("{table} needs a snapshot: {why}")))
            }
        }
    }
}

impl Sink for SyncSink {
    async fn ledger(&mut self) -> Result<Ledger, SinkError> {
        let is_rebuilding = self.settings.is_rebuilding();
        let (mut ledger, _) = self.store.read().await?;
        let is_current = async {
            let database = self.store.database().await?;
            let plans = self.settings.plans(database).await?;
            for plan in &plans {
                if !Target::look_up(database, plan, &self.settings).await?.is_current {
                    return Ok(false);
                }
            }
            if self.settings.has_fixed_goal && !self.has_counted {
                self.has_counted = !row_counts::any_is_wrong(database, &plans).await?;
                return Ok(self.has_counted);
            }
            Ok(true)
        };
        // A cursor says nothing of a table that has been dropped, or that another mapping filled.
        let is_current = is_current.await;
        self.store.end_read();
        if is_rebuilding || !self.store.close_on_error(is_current)? {
            ledger.forget();
            return Ok(ledger);
        }
        // Again, since a claim in between may have made the checks pass by clearing the cursors.
        Ok(self.store.read().await?.0)
    }

    async fn claim(&mut self, claim: &Claim) -> Result<Ledger, SinkError> {
        let outcome = self.take_over(claim).await;
        self.store.close_on_error(outcome)
    }

    async fn write(&mut self, signals: &[Signal]) -> Result<(), SinkError> {
        let outcome = self.session.apply(&mut self.store, signals).await;
        self.recover_from(outcome).await
    }

    async fn commit(&mut self, claim: &Claim, cursor: &Cursor) -> Result<(), SinkError> {
        let outcome = self.session.check_reached(cursor);
        self.recover_from(outcome).await?;
        let outcome = async {
            self.check().await?;
            let statements = self.session.finish(self.store.transaction().await?, cursor).await?;
            self.store.commit_after(claim, cursor, statements).await
        };
        let outcome = outcome.await;
        self.store.close_on_error(outcome)?;
        self.settings.rebuild.store(false, Ordering::SeqCst);
        Ok(())
    }

    async fn check(&mut self) -> Result<(), SinkError> {
        match self.recount.try_join_next() {
            Some(_) => Err(SinkError::Retry(
                "somebody else has deleted or inserted rows in the target".into(),
            )),
            None => Ok(()),
        }
    }
}
