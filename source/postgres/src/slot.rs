//! Replication slots: the cluster's permanent one, and the temporary ones that give snapshots.

use std::time::Duration;

use tokio_postgres::Client;
use watchd_proto::Lsn;
use watchd_source::Claim;

use super::wire::{PostgresError, Replication, quote_ident};
use crate::settings::PostgresSource;

const BLOCKER_POLL: Duration = Duration::from_secs(1);
const EVICTION_POLL: Duration = Duration::from_millis(4);
const EVICTION_POLLS: u32 = 500;

/// The reader's `application_name` is this, then its cluster's id.
pub const READER_PREFIX: &str = "watchd reader ";
/// How the names of temporary slots begin.
pub const SEED_PREFIX: &str = "watchd_seed_";
pub const RUN: &str = "SELECT (extract(epoch FROM pg_postmaster_start_time()) * 1000000)::int8";

#[derive(Default)]
pub struct Slot {
    /// PostgreSQL has invalidated it.
    pub unusable: bool,
    /// The process that has it, and the name that it goes by.
    pub holder: Option<(i32, String)>,
    pub confirmed: Lsn,
    /// A standby's copy is, until it is complete.
    pub is_temporary: bool,
    /// PostgreSQL copies it to standbys.
    pub is_failover: bool,
    /// It is such a copy, or was until its server was promoted.
    pub is_synchronized: bool,
}

impl Slot {
    /// For a slot on a standby: it is from when that server was the primary, and keeps PostgreSQL from
    /// copying the new primary's.
    pub fn is_left_over(&self) -> bool {
        self.is_failover && !self.is_synchronized
    }
}

pub fn reader_name(claim: &Claim) -> String {
    format!("{READER_PREFIX}{:x}", claim.cluster)
}

/// The name of the temporary copy through which a reader catches up. Both names are SQL expressions.
pub fn copy_name(slot: &str) -> String {
    format!("('{SEED_PREFIX}copy_' || md5({slot}))::name")
}

/// The process that has slot `s` of `pg_replication_slots`, or is reading its copy.
pub fn holder_sql() -> String {
    let copy = copy_name("s.slot_name");
    format!(
        "coalesce(s.active_pid, (SELECT active_pid FROM pg_replication_slots WHERE slot_name = {copy}))"
    )
}

pub async fn find(sql: &Client, name: &str) -> Result<Option<Slot>, PostgresError> {
    // Through JSON, because several of the columns are missing before version 17.
    let holder = holder_sql();
    let query = format!("SELECT coalesce(database = current_database() AND plugin = 'pgoutput', false),
                        coalesce(wal_status = 'lost', false) OR to_jsonb(s) ->> 'invalidation_reason' IS NOT NULL,
                        {holder}, (SELECT application_name FROM pg_stat_activity WHERE pid = {holder}),
                        coalesce(confirmed_flush_lsn, '0/0')::text, temporary,
                        coalesce((to_jsonb(s) -> 'failover')::bool, false), coalesce((to_jsonb(s) -> 'synced')::bool, false)
                 FROM pg_replication_slots s WHERE slot_name = $1");
    let Some(row) = sql.query_opt(&query, &[&name]).await? else { return Ok(None) };
    if !row.get::<_, bool>(0) {
        return Err(PostgresError::misconfigured(format!(
            "replication slot {name} belongs to another database or plugin: choose another name with --slot"
        )));
    }
    let holder = row
        .get::<_, Option<i32>>(2)
        .map(|pid| (pid, row.get::<_, Option<String>>(3).unwrap_or_default()));
    Ok(Some(Slot {
        unusable: row.get(1),
        holder,
        confirmed: row.get::<_, &str>(4).parse()?,
        is_temporary: row.get(5),
        is_failover: row.get(6),
        is_synchronized: row.get(7),
    }))
}

/// Where the WAL ends, and how much of it the slot keeps.
pub async fn retention(sql: &Client, name: &str) -> Result<(Lsn, u64), PostgresError> {
    let query = "SELECT wal::text, coalesce((SELECT wal - restart_lsn FROM pg_replication_slots WHERE slot_name = $1), 0)::int8
                 FROM pg_current_wal_lsn() wal";
    let row = sql.query_one(query, &[&name]).await?;
    Ok((row.get::<_, &str>(0).parse()?, row.get::<_, i64>(1).try_into().unwrap_or(0)))
}

/// When the server started, in microseconds.
pub async fn run(sql: &Client) -> Result<u64, PostgresError> {
    Ok(sql.query_one(RUN, &[]).await?.get::<_, i64>(0).cast_unsigned())
}

/// A proxy can lead each connection, or each statement, to another server.
pub fn on_another_server() -> PostgresError {
    PostgresError::transient(
        "two of the reader's sessions are on different servers: --postgres must lead to the primary alone",
    )
}

pub async fn flushed_wal(sql: &Client) -> Result<Lsn, PostgresError> {
    let row = sql.query_one("SELECT pg_current_wal_flush_lsn()::text", &[]).await?;
    Ok(row.get::<_, &str>(0).parse()?)
}

pub async fn evict(sql: &Client, pid: i32) -> Result<(), PostgresError> {
    sql.execute("SELECT pg_terminate_backend($1)", &[&pid]).await?;
    // The server can wait for it too, but looks only every 100 ms, and every watch waits with us.
    for _ in 0..EVICTION_POLLS {
        if sql
            .query("SELECT FROM pg_replication_slots WHERE active_pid = $1", &[&pid])
            .await?
            .is_empty()
        {
            break;
        }
        tokio::time::sleep(EVICTION_POLL).await;
    }
    Ok(())
}

pub async fn remove(sql: &Client, name: &str) -> Result<(), PostgresError> {
    let query =
        "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_name = $1";
    sql.execute(query, &[&name]).await?;
    Ok(())
}

#[derive(Clone, Copy)]
pub enum Purpose {
    Stream,
    Snapshot,
}

pub fn waiting_for(pid: i32) -> String {
    format!("waiting for the open transaction of PostgreSQL pid {pid} to end")
}

/// Creates a slot, which waits for every open writer. `waiting` is told who they are.
///
/// Returns the slot's consistent point, and for a snapshot the name under which it is exported.
pub async fn create(
    replication: &mut Replication,
    sql: &Client,
    (name, purpose): (&str, Purpose),
    waiting: impl Fn(String),
) -> Result<(Lsn, String), PostgresError> {
    // Without it the server would keep waiting, and keep the slot, after we have gone.
    // Some platforms refuse the setting. Only a later SQL statement starts its timer.
    _ = replication.query("SET client_connection_check_interval = 1000").await;
    replication.query("SELECT").await?;
    let options = match purpose {
        Purpose::Stream => "LOGICAL pgoutput NOEXPORT_SNAPSHOT",
        Purpose::Snapshot => "TEMPORARY LOGICAL pgoutput EXPORT_SNAPSHOT",
    };
    let command = format!("CREATE_REPLICATION_SLOT {} {options}", quote_ident(name));
    let pid = replication.backend_pid();
    let mut created = std::pin::pin!(replication.query(&command));
    let rows = loop {
        if let Ok(rows) = tokio::time::timeout(BLOCKER_POLL, &mut created).await {
            break rows?;
        }
        let blockers: Vec<i32> =
            sql.query_one("SELECT pg_blocking_pids($1)", &[&pid]).await?.get(0);
        if let Some(blocker) = blockers.first() {
            waiting(waiting_for(*blocker));
        }
    };
    Ok((
        Replication::field(&rows, 1)?.parse()?,
        Replication::field(&rows, 2).unwrap_or_default().to_owned(),
    ))
}

impl PostgresSource {
    /// For a cluster that did not make the slot that it `found`.
    pub(super) fn check_takeover(
        &self,
        name: &str,
        found: Option<&Slot>,
    ) -> Result<(), PostgresError> {
        // One that PostgreSQL has invalidated has no changes left to lose.
        if self.take_over_slot || found.is_none_or(|slot| slot.unusable) {
            return Ok(());
        }
        Err(PostgresError::misconfigured(format!(
            "replication slot {name} exists already, and another cluster may need its changes. \
             Give this cluster its own with --slot. If the other is gone for good, start with \
             --take-over-slot, which drops those changes"
        )))
    }

    /// Fails if a new cluster would refuse its slot.
    pub async fn check_new_cluster(&self) -> Result<(), PostgresError> {
        let sql = self.on_primary(None, &[]).await?.connection.sql().await?;
        let name = self.examine(&sql).await?;
        self.check_takeover(&name, find(&sql, &name).await?.as_ref())
    }

    /// Drops the cluster's slot once our reader has let go of it. It never queues for the slot:
    /// if another cluster has that, the drop would strike whenever its reader next reconnects.
    pub async fn drop_slot(&self) -> Result<(), PostgresError> {
        let primary = self.on_primary(None, &[]).await?;
        let sql = primary.connection.sql().await?;
        let name = self.examine(&sql).await?;
        for _ in 0..EVICTION_POLLS {
            if find(&sql, &name).await?.is_none_or(|slot| slot.holder.is_none()) {
                break;
            }
            tokio::time::sleep(EVICTION_POLL).await;
        }
        remove(&sql, &name).await?;
        self.remove_copies(&primary, &name).await
    }
}
