//! What a primary and its standbys say about the slot.

use std::time::Duration;

use tokio::time::timeout;
use tokio_postgres::Client;
use watchd_proto::{Lsn, pb};

use crate::slot::{self, Slot};
use crate::wire::PostgresError;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);

/// A physical standby's walsender is in no database, and nor is a backup's.
const PRIMARY: &str = "
    SELECT current_setting('server_version_num')::int / 10000,
           (SELECT count(*) FROM pg_stat_replication r JOIN pg_stat_activity a USING (pid)
            WHERE a.datid IS NULL AND r.application_name !~ '^(pg_basebackup|pg_receivewal|barman_)'),
           ARRAY(SELECT slot_name::text FROM pg_replication_slots
                 WHERE slot_type = 'physical' AND active AND coalesce(xmin, catalog_xmin) IS NOT NULL ORDER BY 1),
           ARRAY(SELECT lower(trim(both ' \"' FROM name)) FROM string_to_table(
                     nullif(current_setting('synchronized_standby_slots', true), ''), ',') name),
           (SELECT count(*) FROM pg_replication_slots WHERE slot_type = 'physical' AND NOT active)";
const FURTHEST_BEHIND: &str = "
    SELECT name, (SELECT (restart_lsn - '0/0')::int8 FROM pg_replication_slots
                  WHERE slot_name = name AND slot_type = 'physical' AND active AND wal_status <> 'lost') lsn
    FROM unnest($1::text[]) name ORDER BY lsn NULLS FIRST LIMIT 1";
const STANDBY: &str = "
    SELECT current_setting('wal_level') = 'logical', current_setting('hot_standby_feedback')::bool,
           coalesce(current_setting('sync_replication_slots', true)::bool, false),
           current_setting('primary_slot_name'), (pg_last_wal_replay_lsn() - '0/0')::int8,
           EXISTS (SELECT FROM pg_stat_wal_receiver)";

#[derive(Default)]
pub struct PrimaryState {
    pub major: i32,
    pub standbys_connected: usize,
    pub idle_physical_slots: usize,
    /// The physical slots whose standbys send feedback.
    pub slots_with_feedback: Vec<String>,
    /// Those in `synchronized_standby_slots`.
    pub awaited_slots: Vec<String>,
    pub slot_name: String,
    pub slot: Option<Slot>,
}

#[derive(Default)]
pub struct StandbyState {
    pub is_logical: bool,
    pub sends_feedback: bool,
    pub synchronizes_slots: bool,
    /// Its own, on the primary. Empty if it has none.
    pub physical_slot: String,
    pub replayed: Lsn,
    pub is_receiving: bool,
    pub slot: Option<Slot>,
}

impl PrimaryState {
    pub async fn read(sql: &Client, slot_name: &str) -> Result<Self, PostgresError> {
        let row = sql.query_one(PRIMARY, &[]).await?;
        Ok(Self {
            major: row.get(0),
            standbys_connected: row.get::<_, i64>(1).try_into().unwrap_or(0),
            idle_physical_slots: row.get::<_, i64>(4).try_into().unwrap_or(0),
            slots_with_feedback: row.get(2),
            awaited_slots: row.get(3),
            slot_name: slot_name.to_owned(),
            slot: slot::find(sql, slot_name).await?,
        })
    }

    pub async fn awaited_standby(
        &self,
        sql: &Client,
    ) -> Result<Option<pb::AwaitedStandby>, PostgresError> {
        if self.awaited_slots.is_empty() {
            return Ok(None);
        }
        let row = sql.query_one(FURTHEST_BEHIND, &[&self.awaited_slots]).await?;
        let lsn = row.get::<_, Option<i64>>(1).map(i64::cast_unsigned);
        Ok(Some(pb::AwaitedStandby { slot: row.get(0), lsn }))
    }

    /// Inclusive: every node has the stream through here.
    pub fn confirmed(&self) -> Option<Lsn> {
        self.slot.as_ref().map(|slot| slot.confirmed)
    }
}

impl StandbyState {
    pub async fn read(sql: &Client, slot_name: &str) -> Result<Self, PostgresError> {
        let row = sql.query_one(STANDBY, &[]).await?;
        Ok(Self {
            is_logical: row.get(0),
            sends_feedback: row.get(1),
            synchronizes_slots: row.get(2),
            physical_slot: row.get(3),
            replayed: Lsn(row.get::<_, Option<i64>>(4).unwrap_or(0).cast_unsigned()),
            is_receiving: row.get(5),
            slot: slot::find(sql, slot_name).await?,
        })
    }
}

pub async fn is_in_recovery(sql: &Client) -> Result<bool, PostgresError> {
    let silent =
        |_| PostgresError::transient(format!("it has not answered for {ANSWER_TIMEOUT:?}"));
    let row = timeout(ANSWER_TIMEOUT, sql.query_typed_one("SELECT pg_is_in_recovery()", &[]))
        .await
        .map_err(silent)?;
    Ok(row?.get(0))
}
