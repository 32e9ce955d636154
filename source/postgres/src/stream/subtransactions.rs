//! Asks the server which subtransactions of a streamed transaction were rolled back.
//!
//! The stream cannot be trusted with that. PostgreSQL sends no abort for a subtransaction whose changes
//! it had read back from its disk before it streamed them, as with a value of more than 8 MB. Its
//! commit log knows: an abort is there before the parent can commit, and the slot keeps it.

use std::collections::HashSet;
use std::sync::Arc;

use tokio_postgres::Client;
use watchd_proto::Malformed;

use crate::wire::PostgresError;

/// The stream has only the low half of each id. The whole is the one nearest to the next id.
const NOT_COMMITTED: &str = "
    SELECT low, status IS NULL FROM unnest($1::oid[]) low,
      CAST(pg_snapshot_xmax(pg_current_snapshot())::text AS int8) next,
      pg_xact_status((next + ((low::int8 - next + 2147483648) & 4294967295) - 2147483648)::text::xid8) status
    WHERE status IS NULL OR status = 'aborted'";

pub async fn aborted(sql: Arc<Client>, xids: Vec<u32>) -> Result<HashSet<u32>, PostgresError> {
    let mut aborted = HashSet::new();
    if !xids.is_empty() {
        for row in sql.query(NOT_COMMITTED, &[&xids]).await? {
            if row.get(1) {
                return Err(Malformed("stream: the server has forgotten a subtransaction").into());
            }
            aborted.insert(row.get(0));
        }
    }
    Ok(aborted)
}
