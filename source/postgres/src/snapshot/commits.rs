//! Waits for the commits that an exported snapshot includes, but that have not finished.
//!
//! A slot builds its snapshot from the WAL, where a commit appears a moment before the commit log
//! has it. A read in that moment takes the transaction for aborted, misses its rows, and marks them
//! so in the source. Only the newest releases of PostgreSQL wait by themselves.

use std::time::Duration;

use tokio_postgres::Client;

use crate::wire::PostgresError;

const POLL: Duration = Duration::from_millis(10);

/// A transaction keeps the lock on its id until after the commit log is written. This reads no
/// table, so it cannot itself meet such a row.
const UNFINISHED: &str = "
    SELECT transactionid::text FROM pg_locks, pg_current_snapshot() snapshot
    WHERE locktype = 'transactionid' AND mode = 'ExclusiveLock' AND granted
      AND age(transactionid) > age(pg_snapshot_xmax(snapshot)::xid)
      AND transactionid NOT IN (SELECT pg_snapshot_xip(snapshot)::xid)
    LIMIT 1";

/// `sql` must have imported the snapshot, and read nothing with it yet.
pub async fn wait(sql: &Client, waiting: impl Fn(String)) -> Result<(), PostgresError> {
    while let Some(unfinished) = sql.query_opt(UNFINISHED, &[]).await? {
        let xid: &str = unfinished.get(0);
        waiting(format!("waiting for PostgreSQL transaction {xid} to finish its commit"));
        tokio::time::sleep(POLL).await;
    }
    Ok(())
}
