//! What a target table does besides storing what it is sent: triggers, rules and foreign keys.
//!
//! Sync writes as a subscription does, in the replication role `replica`, in which those stay idle.
//! What fires all the same must be shown to be harmless.

use tokio_postgres::Client;
use tokio_postgres::error::SqlState;
use watchd_sdk::sink::SinkError;

use super::{identity, with_tree};
use crate::database::DatabaseError;
use crate::stop;
use crate::sync::mapping::Plan;

/// Does nothing if the role lacks the privilege. The session must be outside a transaction.
pub async fn act_as_replica(client: &Client) -> Result<(), DatabaseError> {
    match client.batch_execute("SET session_replication_role = replica").await {
        Err(error) if error.code() == Some(&SqlState::INSUFFICIENT_PRIVILEGE) => Ok(()),
        outcome => Ok(outcome?),
    }
}

/// The statement that lets this role act as a replica.
async fn grant(client: &Client) -> Result<String, DatabaseError> {
    let sql = "SELECT format(CASE WHEN current_setting('server_version_num')::int >= 150000 \
        THEN 'GRANT SET ON PARAMETER session_replication_role TO %I' \
        ELSE 'ALTER ROLE %I SET session_replication_role = replica' END, current_user)";
    Ok(client.query_one(sql, &[]).await?.get(0))
}

/// The side effects of one table that sync allows.
#[derive(Default)]
pub struct SideEffects {
    /// The triggers that fire, since the user has enabled them for replicas.
    pub triggers: Vec<String>,
    /// The triggers that do not fire.
    pub idle_triggers: Vec<String>,
    /// The advice for a foreign key that fails at the commit, if any is checked there.
    deferred_key_advice: Option<String>,
}

impl SideEffects {
    /// Fails if the table could lose rows, or change other rows than it is told to.
    pub async fn of(client: &Client, plan: &Plan) -> Result<Self, SinkError> {
        let sql = format!("{} {}", with_tree(&identity(plan)), include_str!("side_effects.sql"));
        let table = &plan.target;
        let mut side_effects = Self::default();
        for row in client.query(&sql, &[]).await.map_err(DatabaseError::from)? {
            let kind: &str = row.get(0);
            let name: String = row.get(1);
            let enabled: &str = row.get(2);
            let fires: bool = row.get(3);
            let problem = match kind {
                "trigger" if !fires => {
                    side_effects.idle_triggers.push(name);
                    continue;
                }
                _ if !fires => continue,
                "other relation" => format!(
                    "{table} in the target is not an ordinary table: map {} `into` one",
                    plan.source
                ),
                "unlogged" => format!(
                    "{name} in the target is unlogged, so a crash would empty it. \
                     Run: ALTER TABLE {name} SET LOGGED"
                ),
                "no privilege" => format!(
                    "the role may not fill {table} in the target. Map {} `into` another table, or run: \
                     GRANT SELECT, INSERT, UPDATE, DELETE ON {table} TO {name}",
                    plan.source
                ),
                "row security" => format!(
                    "row-level security would hide rows of {table} in the target. \
                     As a superuser, run: ALTER ROLE {name} BYPASSRLS"
                ),
                "trigger" if enabled != "O" => {
                    side_effects.triggers.push(name);
                    continue;
                }
                "deferrable foreign key" => {
                    side_effects.deferred_key_advice = Some(grant(client).await?);
                    continue;
                }
                _ if enabled == "O" => format!(
                    "{kind} {name} in the target would act on the rows that sync writes to {table}. \
                     To leave triggers, rules and foreign keys idle, as a subscription does, the role \
                     needs one privilege. As a superuser, run: {}",
                    grant(client).await?
                ),
                _ => format!(
                    "{kind} {name} in the target is enabled for replicas too, and would act on the \
                     rows that sync writes to {table}: disable it"
                ),
            };
            return Err(stop(problem));
        }
        Ok(side_effects)
    }
}

/// Runs what is deferred to the commit of the writes to these tables.
pub async fn run_deferred(client: &Client, tables: &[&SideEffects]) -> Result<(), SinkError> {
    let advice = tables.iter().find_map(|table| table.deferred_key_advice.as_ref());
    let counter = WriteCounter::start(client, tables).await?;
    if advice.is_none() && counter.triggers.is_empty() {
        return Ok(());
    }
    match (client.batch_execute("SET CONSTRAINTS ALL IMMEDIATE").await, advice) {
        (Err(error), Some(grant)) if error.code() == Some(&SqlState::FOREIGN_KEY_VIOLATION) => {
            Err(stop(format!(
                "{}. Sync that table too. Or leave foreign keys unchecked, as a subscription does: \
                 as a superuser, run: {grant}",
                DatabaseError::from(error).why
            )))
        }
        (outcome, _) => {
            outcome.map_err(DatabaseError::from)?;
            counter.check(client, 0).await
        }
    }
}

/// Catches a trigger that writes to any synchronized table, by PostgreSQL's own count of the rows
/// that this transaction has written there.
pub struct WriteCounter {
    triggers: Vec<String>,
    before: i64,
}

async fn rows_written(client: &Client) -> Result<i64, DatabaseError> {
    let sql = format!(
        "{} SELECT coalesce(sum(pg_stat_get_xact_tuples_inserted(oid) \
           + pg_stat_get_xact_tuples_updated(oid) + pg_stat_get_xact_tuples_deleted(oid)), 0)::int8 \
         FROM tree",
        with_tree("SELECT identity::oid FROM watchd_tables")
    );
    Ok(client.query_one(&sql, &[]).await?.get(0))
}

impl WriteCounter {
    /// Begins to count writes to these tables. It costs nothing if no trigger fires on them.
    pub async fn start(client: &Client, tables: &[&SideEffects]) -> Result<Self, DatabaseError> {
        let triggers = Vec::from_iter(tables.iter().flat_map(|table| &table.triggers).cloned());
        let before = if triggers.is_empty() { 0 } else { rows_written(client).await? };
        Ok(Self { triggers, before })
    }

    /// Fails unless just `rows` have been written since the start.
    pub async fn check(self, client: &Client, rows: usize) -> Result<(), SinkError> {
        if self.triggers.is_empty() || rows_written(client).await? - self.before == rows as i64 {
            return Ok(());
        }
        Err(stop(format!(
            "one of these triggers in the target writes to a synchronized table: {}. Nothing of that \
             is committed. Let it write only to other tables, or take ALWAYS or REPLICA from it. \
             (This check needs track_counts = on.)",
            self.triggers.join(", ")
        )))
    }
}
