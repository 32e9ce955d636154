//! What can go wrong on a source and leave its stream running. The verdict on health names these.

use tokio_postgres::Client;
use watchd_proto::pb;

use crate::wire::PostgresError;

/// `pg_logical_emit_message` has one more parameter from version 17, so it is found by name.
const QUERY: &str = "
    SELECT NOT EXISTS (SELECT FROM pg_publication WHERE pubname = $1),
           (SELECT format('GRANT EXECUTE ON FUNCTION %s TO %I', oid::regprocedure, current_user)
            FROM pg_proc
            WHERE proname = 'pg_logical_emit_message' AND proargtypes[2] = 'text'::regtype
              AND pronamespace = 'pg_catalog'::regnamespace AND NOT has_function_privilege(oid, 'EXECUTE')
            LIMIT 1),
           (SELECT safe_wal_size FROM pg_replication_slots WHERE slot_name = $2),
           (SELECT pid
            FROM (SELECT pid, backend_xid FROM pg_stat_activity WHERE backend_xid IS NOT NULL
                  UNION ALL SELECT 0, transaction FROM pg_prepared_xacts) writers (pid, xid)
            ORDER BY age(xid) DESC LIMIT 1)";

pub async fn read(
    sql: &Client,
    publication: &str,
    slot: &str,
) -> Result<pb::SourceConditions, PostgresError> {
    let row = sql.query_one(QUERY, &[&publication, &slot]).await?;
    Ok(pb::SourceConditions {
        publication_missing: row.get(0),
        barrier_grant: row.get::<_, Option<String>>(1).unwrap_or_default(),
        // It is negative between passing the limit and the checkpoint that invalidates the slot.
        safe_wal_bytes: row.get::<_, Option<i64>>(2).map(|bytes| bytes.try_into().unwrap_or(0)),
        oldest_writer: row.get::<_, Option<i32>>(3).map(i32::unsigned_abs),
        ..Default::default()
    })
}
