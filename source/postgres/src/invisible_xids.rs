//! The commits that have been streamed, and that a query may not see yet.
//!
//! A commit is in the WAL before it is visible, and for long if it waits for a synchronous standby.
//! Barriers carry this list, so that a cache can tell whether its own query missed one.

use parking_lot::Mutex;
use tokio_postgres::Client;
use watchd_proto::SqlSnapshot;

use crate::catalog::PublishedTables;
use crate::wire::PostgresError;

/// A transaction keeps its locks until it is visible.
const WRITERS: &str = "
    WITH held AS MATERIALIZED (SELECT * FROM pg_locks WHERE granted)
    SELECT own.transactionid::text::oid, written.relation
    FROM held own JOIN held written USING (virtualtransaction)
    WHERE own.locktype = 'transactionid' AND own.mode = 'ExclusiveLock'
      AND written.locktype = 'relation'
      AND written.mode IN ('RowExclusiveLock', 'AccessExclusiveLock')
      AND written.database = (SELECT oid FROM pg_database WHERE datname = current_database())";

/// Each is an open transaction on the source, or has ended since the catalog was last read.
#[derive(Default)]
pub struct InvisibleXids(Mutex<State>);

#[derive(Default)]
struct State {
    xids: Vec<u32>,
    snapshot: Option<SqlSnapshot>,
}

impl InvisibleXids {
    pub fn xids(&self) -> Vec<u32> {
        self.0.lock().xids.clone()
    }

    pub fn note(&self, streamed: u32) {
        let mut state = self.0.lock();
        if state.snapshot.as_ref().and_then(|snapshot| snapshot.sees(streamed)) != Some(true) {
            state.xids.push(streamed);
        }
    }

    /// What an earlier reader streamed is not known, so every open writer of `tables` counts.
    pub async fn note_writers(
        &self,
        sql: &Client,
        tables: &PublishedTables,
    ) -> Result<(), PostgresError> {
        let watchable = || tables.tables.values().flat_map(|table| &table.fingerprint);
        for writer in sql.query_typed(WRITERS, &[]).await? {
            if watchable().any(|table| table.storage.contains_key(&writer.get(1))) {
                self.note(writer.get(0));
            }
        }
        Ok(())
    }

    /// Forgets those that have become visible.
    pub fn refresh(&self, snapshot: SqlSnapshot) {
        let mut state = self.0.lock();
        state.xids.retain(|xid| snapshot.sees(*xid) != Some(true));
        state.snapshot = Some(snapshot);
    }
}
