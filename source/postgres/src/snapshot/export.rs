//! Getting a snapshot whose place in the WAL is known, with one walsender for the whole cluster.
//!
//! Only a new slot gives such a snapshot, and making one waits for every open writer. So nodes take
//! turns, under an advisory lock. Each then exports its snapshot again and names it in its
//! `application_name`. The next in line takes that one if it is recent enough, and waits for no writer.

use std::time::Duration;

use tokio_postgres::Client;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::PgLsn;
use watchd_proto::{Lsn, pb};

use super::commits;
use crate::failover::{Kinship, identify};
use crate::settings::PostgresSource;
use crate::slot::{self, Purpose};
use crate::wire::{PostgresError, quote_ident, quote_literal};

/// The keys of the advisory lock spell `watchd`.
const LOCK: &str = "(2002875491, 26724)";
const LOCK_WAIT: Duration = Duration::from_secs(1);
/// The server ends the sessions of a node that has stopped answering during its turn.
const SILENCE_MAX: &str = "10s";
const NAME_PREFIX: &str = "watchd snapshot ";

const BLOCKER: &str = "
    SELECT unnest(pg_blocking_pids(active_pid)) FROM pg_replication_slots WHERE starts_with(slot_name, $1) LIMIT 1";
/// Only our own role is believed.
const OFFERED: &str = "
    SELECT substr(application_name, length($1) + 1) FROM pg_stat_activity
    WHERE starts_with(application_name, $1) AND datname = current_database() AND usename = session_user";

/// A snapshot that other sessions can import for as long as this lives.
pub struct Export {
    /// Inclusive: it shows every commit through here, and none after.
    pub lsn: Lsn,
    pub run: u64,
    pub id: String,
    _sql: Client,
}

/// The statements that begin a transaction in the snapshot `id`.
pub fn import(id: &str) -> String {
    let id = quote_literal(id);
    format!("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET TRANSACTION SNAPSHOT {id}")
}

fn limit_silence(limit: &str) -> String {
    format!(
        "SET idle_session_timeout = '{limit}'; SET idle_in_transaction_session_timeout = '{limit}'"
    )
}

impl Export {
    /// It shows every commit from before the call. `waiting` is told what keeps it from being taken.
    pub async fn take(
        source: &PostgresSource,
        expected: &pb::SourceIdentity,
        waiting: impl Fn(String) + Sync,
    ) -> Result<Self, PostgresError> {
        let sql = source.connection.sql().await?;
        source.examine(&sql).await?;
        let oldest: PgLsn = sql.query_one("SELECT pg_current_wal_insert_lsn()", &[]).await?.get(0);
        sql.batch_execute(&limit_silence(SILENCE_MAX)).await?;
        await_turn(&sql, &waiting).await?;

        let mut replication = source.connection.replication().await?;
        replication.query(&limit_silence(SILENCE_MAX)).await?;
        let found = identify(&mut replication, &source.publication).await?;
        if Kinship::of(&found, expected, &[]) != Kinship::Same {
            return Err(PostgresError::transient(
                "this node reaches another server, database or publication than the reader does: \
                 give every node the same --postgres and --publication",
            ));
        }
        let lsn = match import_offered(&sql, Lsn(oldest.into())).await? {
            Some(lsn) => lsn,
            None => {
                let name = format!("{}{:016x}", slot::SEED_PREFIX, rand::random::<u64>());
                let (lsn, id) =
                    slot::create(&mut replication, &sql, (&name, Purpose::Snapshot), &waiting)
                        .await?;
                sql.batch_execute(&import(&id)).await?;
                // From here on the copy holds back no WAL, however long it takes.
                replication.query(&format!("DROP_REPLICATION_SLOT {}", quote_ident(&name))).await?;
                lsn
            }
        };
        drop(replication);
        commits::wait(&sql, waiting).await?;
        let id: String = sql.query_one("SELECT pg_export_snapshot()", &[]).await?.get(0);
        let name = quote_literal(&format!("{NAME_PREFIX}{id} {lsn}"));
        let unlimited = limit_silence("0");
        sql.batch_execute(&format!(
            "SET application_name = {name}; {unlimited}; SELECT pg_advisory_unlock{LOCK}"
        ))
        .await?;
        Ok(Self { lsn, run: slot::run(&sql).await?, id, _sql: sql })
    }
}

async fn await_turn(sql: &Client, waiting: impl Fn(String)) -> Result<(), PostgresError> {
    let lock = format!(
        "SET LOCAL lock_timeout = {}; SELECT pg_advisory_lock{LOCK}",
        LOCK_WAIT.as_millis()
    );
    loop {
        match sql.batch_execute(&lock).await {
            Err(error) if error.code() == Some(&SqlState::LOCK_NOT_AVAILABLE) => {}
            locked => return Ok(locked?),
        }
        waiting(match sql.query_opt(BLOCKER, &[&slot::SEED_PREFIX]).await? {
            Some(blocker) => slot::waiting_for(blocker.get(0)),
            None => "waiting for another seed to take its snapshot".into(),
        });
    }
}

/// Returns the position of the snapshot that it has imported, if one at or above `oldest` is offered.
async fn import_offered(sql: &Client, oldest: Lsn) -> Result<Option<Lsn>, PostgresError> {
    for offer in sql.query(OFFERED, &[&NAME_PREFIX]).await? {
        let Some((id, lsn)) = offer.get::<_, &str>(0).split_once(' ') else { continue };
        let Some(lsn) = lsn.parse().ok().filter(|lsn| *lsn >= oldest) else { continue };
        match sql.batch_execute(&import(id)).await {
            Ok(()) => return Ok(Some(lsn)),
            // Its session has just ended.
            Err(_) => sql.batch_execute("ROLLBACK").await?,
        }
    }
    Ok(None)
}
