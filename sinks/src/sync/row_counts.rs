//! How many rows sync has left in each table. The number commits with the rows, so a table that has
//! any other number has lost rows behind its cursor, or been given some.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::{Instant, sleep};
use watchd_sdk::TableName;
use watchd_sdk::sink::SinkError;

use super::mapping::Plan;
use super::target_schema::from_clause;
use crate::database::{Access, Database, literal};
use crate::{DatabaseUrl, stop};

const RECOUNT_INTERVAL_MIN: Duration = Duration::from_secs(10);
/// The pause after a count, as a multiple of the time that the count took.
const RECOUNT_IDLE_FACTOR: u32 = 100;
pub const COLUMNS: &str = "name text PRIMARY KEY, row_count bigint NOT NULL";

fn set(table: &TableName, count: &str) -> String {
    format!(
        "INSERT INTO watchd_row_counts VALUES ({}, {count}) \
         ON CONFLICT (name) DO UPDATE SET row_count = excluded.row_count",
        literal(&table.to_string())
    )
}

pub fn add(table: &TableName, rows: i64) -> String {
    let name = literal(&table.to_string());
    format!("UPDATE watchd_row_counts SET row_count = row_count + {rows} WHERE name = {name}")
}

/// Takes the rows that the table has now for sync's own. No other range may be writing it.
pub async fn reset(database: &mut Database, plan: &Plan) -> Result<(), SinkError> {
    let count = format!("(SELECT count(*) FROM {})", from_clause(database, plan).await?);
    Ok(database.run(&set(&plan.target, &count)).await?)
}

pub async fn is_counted(database: &mut Database, plan: &Plan) -> Result<bool, SinkError> {
    let name = literal(&plan.target.to_string());
    let sql = format!("SELECT 1 FROM watchd_row_counts WHERE name = {name}");
    Ok(database.has_table("watchd_row_counts").await? && database.value(&sql).await?.is_some())
}

/// How many more rows the table has than sync left there. One statement reads both numbers, so
/// other ranges may commit meanwhile.
pub async fn surplus(database: &mut Database, plan: &Plan) -> Result<i64, SinkError> {
    let sql = format!(
        "SELECT (SELECT count(*) FROM {}) - row_count FROM watchd_row_counts WHERE name = {}",
        from_clause(database, plan).await?,
        literal(&plan.target.to_string())
    );
    let damaged = || stop(format!("the row of {} in watchd_row_counts is damaged", plan.target));
    database.value(&sql).await?.and_then(|rows| rows.parse().ok()).ok_or_else(damaged)
}

/// Counts the tables again and again, in a session of its own, and returns once a count is wrong.
pub async fn recount_until_wrong(url: DatabaseUrl, plans: Vec<Plan>) {
    let mut took = Duration::ZERO;
    loop {
        sleep(RECOUNT_INTERVAL_MIN.max(took * RECOUNT_IDLE_FACTOR)).await;
        let began = Instant::now();
        let is_wrong = async {
            let mut database = Database::open(&url, Access::Read).await?;
            any_is_wrong(&mut database, &plans).await
        };
        // Errors are ignored here: the writes will report a target that cannot be reached.
        if let Ok(true) = is_wrong.await {
            return;
        }
        took = began.elapsed();
    }
}

/// Whether any of the tables has another number of rows than sync left there.
pub async fn any_is_wrong(database: &mut Database, plans: &[Plan]) -> Result<bool, SinkError> {
    for plan in plans {
        if is_counted(database, plan).await? && surplus(database, plan).await? != 0 {
            return Ok(true);
        }
    }
    Ok(false)
}

/// What the open transaction has done to one table's count.
#[derive(Default)]
pub struct RowCountChange {
    /// The transaction deleted every row, and `rows` counts from there.
    pub is_emptied: bool,
    pub rows: i64,
}

/// Updates the counts in the order of the names, so that two ranges never wait for each other's locks.
pub fn statements(
    count_changes: BTreeMap<TableName, RowCountChange>,
) -> impl Iterator<Item = String> {
    count_changes.into_iter().filter_map(|(table, count_change)| match count_change {
        RowCountChange { is_emptied: true, rows } => Some(set(&table, &rows.to_string())),
        RowCountChange { rows: 0, .. } => None,
        RowCountChange { rows, .. } => Some(add(&table, rows)),
    })
}
