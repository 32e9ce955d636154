//! How many rows sync has left in each table. The number commits with the rows, so a table that has
//! any other number has lost rows behind its cursor, or been given some.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::{Instant, sleep};
use watchd_sdk::TableName;
use watchd_sdk::sink::SinkError;

use super::mapping::Plan;
use super::shape::own_rows;
use crate::database::{Access, Database, literal};
use crate::{DatabaseUrl, stop};

const RECOUNT_INTERVAL_MIN: Duration = Duration::from_secs(10);
/// So counting takes at most a hundredth of one session's time.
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
    let count = format!("(SELECT count(*) FROM {})", own_rows(database, plan).await?);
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
        own_rows(database, plan).await?,
        literal(&plan.target.to_string())
    );
    let damaged = || stop(format!("the row of {} in watchd_row_counts is damaged", plan.target));
    database.value(&sql).await?.and_then(|rows| rows.parse().ok()).ok_or_else(damaged)
}

/// Counts the tables again and again, in a session of its own, and returns once one is off.
pub async fn watch(url: DatabaseUrl, plans: Vec<Plan>) {
    let mut took = Duration::ZERO;
    loop {
        sleep(RECOUNT_INTERVAL_MIN.max(took * RECOUNT_IDLE_FACTOR)).await;
        let began = Instant::now();
        let is_off = async {
            let mut database = Database::open(&url, Access::Read).await?;
            are_off(&mut database, &plans).await
        };
        // A target that cannot be read is for the writes to find.
        if let Ok(true) = is_off.await {
            return;
        }
        took = began.elapsed();
    }
}

/// Whether any of the tables has another number of rows than sync left there.
pub async fn are_off(database: &mut Database, plans: &[Plan]) -> Result<bool, SinkError> {
    for plan in plans {
        if is_counted(database, plan).await? && surplus(database, plan).await? != 0 {
            return Ok(true);
        }
    }
    Ok(false)
}

/// What the open transaction has done to one table's count.
#[derive(Default)]
pub struct Tally {
    /// It deleted every row, and `rows` counts from there.
    pub is_emptied: bool,
    pub rows: i64,
}

/// In the order of the names, so that two ranges never wait for each other's locks.
pub fn statements(tallies: BTreeMap<TableName, Tally>) -> impl Iterator<Item = String> {
    tallies.into_iter().filter_map(|(table, tally)| match tally {
        Tally { is_emptied: true, rows } => Some(set(&table, &rows.to_string())),
        Tally { rows: 0, .. } => None,
        Tally { rows, .. } => Some(add(&table, rows)),
    })
}
