//! Taking a range over, and finding out whether its cursor still describes the target.

use watchd_sdk::sink::{Claim, Ledger, SinkError};

use super::mapping::Plan;
use super::migration::{AlterMode, Migration};
use super::target::{REGISTRY, Target};
use super::{Settings, postgres, row_counts};
use crate::database::{Database, LedgerStore, clear_cursors};
use crate::stop;

/// The claim of the first range counts the rows of all ranges.
pub fn counts_rows(claim: &Claim) -> Result<bool, SinkError> {
    Ok(claim.bounds()?.0.is_none())
}

pub async fn take_over(
    store: &mut LedgerStore,
    settings: &Settings,
    claim: &Claim,
) -> Result<Ledger, SinkError> {
    let is_rebuilding = settings.is_rebuilding();
    let database = store.begin_claim(claim).await?;
    database.ensure_table("watchd_tables", REGISTRY).await?;
    database.ensure_table("watchd_row_counts", row_counts::COLUMNS).await?;
    let filled = if is_rebuilding { Vec::new() } else { inspect(store, settings).await? };
    let (mut ledger, _) = store.finish_claim(claim).await?;
    if let Database::Postgres(client) = store.database().await? {
        postgres::act_as_replica(client).await?;
    }
    if counts_rows(claim)? {
        for plan in &filled {
            check_row_count(store, settings, plan).await?;
        }
    }
    if is_rebuilding {
        ledger.forget();
    }
    Ok(ledger)
}

/// Runs within the claim's transaction. Returns the plans of the tables that this sink has filled.
async fn inspect(store: &mut LedgerStore, settings: &Settings) -> Result<Vec<Plan>, SinkError> {
    let (ledger, _) = store.load().await?;
    let database = store.database().await?;
    let mut filled = Vec::new();
    for plan in settings.plans(database).await? {
        let target = Target::inspect(database, &plan, settings).await?;
        if target.is_current {
            if !row_counts::is_counted(database, &plan).await? {
                row_counts::reset(database, &plan).await?;
            }
            filled.push(plan);
            continue;
        }
        let mut cursors = ledger.entries().iter().flat_map(|entry| &entry.cursor);
        if cursors.any(|cursor| cursor.span_of(&plan.source).is_some()) {
            tracing::warn!("{} is gone from the target: starting from a snapshot", plan.target);
            clear_cursors(database, &settings.name).await?;
        }
        if settings.sharded {
            Migration::of(database, &target, AlterMode::PartialResync)
                .await?
                .apply(database)
                .await?;
        }
    }
    Ok(filled)
}

async fn check_row_count(
    store: &mut LedgerStore,
    settings: &Settings,
    plan: &Plan,
) -> Result<(), SinkError> {
    if row_counts::surplus(store.database().await?, plan).await? == 0 {
        return Ok(());
    }
    // Count again under the lock, so that no two instances correct the count.
    let database = store.begin_exclusive().await?;
    let surplus = row_counts::surplus(database, plan).await?;
    let table = &plan.target;
    if surplus > 0 && !settings.overwrite {
        return Err(stop(format!(
            "{table} in the target has rows that watchd did not put there ({surplus} too many). \
             `watchd verify --into` lists them: delete them, or pass --overwrite to copy the table again"
        )));
    }
    clear_cursors(database, &settings.name).await?;
    database.run(&format!("{}; COMMIT", row_counts::add(table, surplus))).await?;
    let how = if surplus > 0 { "gained" } else { "lost" };
    Err(SinkError::Retry(format!(
        "{table} in the target has {how} rows ({}): starting from a snapshot",
        surplus.abs()
    )))
}
