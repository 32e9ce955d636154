//! Whether a failover would keep the history, and whether the stream waits for a standby that is away.

use futures::future::join_all;
use tokio_postgres::Client;
use watchd_proto::pb::FailoverOutcome;

use super::{Finding, Severity};
use crate::failover::{PrimaryState, StandbyState, assess, is_in_recovery};
use crate::wire::{ConnectionConfig, PostgresError};

/// `others` are the hosts besides that of `sql`.
pub async fn check(
    sql: &Client,
    slot: &str,
    others: Vec<ConnectionConfig>,
) -> Result<Vec<Finding>, PostgresError> {
    let read = async |host: &ConnectionConfig| {
        let sql = host.sql().await?;
        match is_in_recovery(&sql).await? {
            true => StandbyState::read(&sql, slot).await,
            false => Err(PostgresError::transient("it is not a standby")),
        }
    };
    let states = join_all(others.iter().map(read)).await;
    let standbys = others.iter().zip(&states);
    let standbys =
        standbys.map(|(host, state)| (host.address(), state.as_ref().map_err(ToString::to_string)));
    // After the standbys', so that no copy of the slot can seem to be ahead.
    let primary = PrimaryState::read(sql, slot).await?;
    let mut findings = Vec::new();
    if let Some(away) = primary.awaited_standby(sql).await?.filter(|it| it.lsn.is_none()) {
        findings.push(Severity::Warning.of(format!("{}. {}", away.stall(), away.advice())));
    }
    if let Some(outlook) = assess(&primary, &Vec::from_iter(standbys)) {
        let severity = if outlook.outcome() == FailoverOutcome::Loses {
            Severity::Warning
        } else {
            Severity::Hint
        };
        findings.push(severity.of(outlook.sentence()).sql(outlook.sql));
    }
    Ok(findings)
}
