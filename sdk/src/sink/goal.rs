//! A version at which a sink ends.

use std::future;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::worker::Job;
use super::{Ledger, Sink, SinkError};
use crate::stream::lineage::Lineage;
use crate::{Client, Cursor, Error, Version};

/// How often the target is asked whether other instances have brought it to the goal.
pub const LEDGER_POLL: Duration = Duration::from_millis(250);

#[derive(Clone, Copy)]
pub enum Goal {
    Now,
    Version(Version),
}

pub async fn read_ledger(reader: &mut impl Sink, time_limit: Duration) -> Result<Ledger, Error> {
    let began = Instant::now();
    loop {
        match reader.ledger().await {
            Ok(ledger) => return Ok(ledger),
            Err(SinkError::Retry(_)) if began.elapsed() < time_limit => sleep(LEDGER_POLL).await,
            Err(SinkError::Retry(why)) => {
                return Err(Error::Unavailable(format!("no headway for {time_limit:?}: {why}")));
            }
            Err(stop) => return Err(Error::Application(stop.to_string())),
        }
    }
}

/// After a restore, a cursor can be ahead of a barrier by commits that the source has lost.
async fn is_still_in_source(client: &Client, ledger: &Ledger) -> bool {
    for cursor in ledger.entries().iter().flat_map(|entry| &entry.cursor) {
        let mut lineage = Lineage::new(cursor.evidence().sighting);
        if lineage.check(client.link(), cursor.version().history).await.is_err() {
            return false;
        }
    }
    true
}

/// Returns once the target's own ledger shows every key of every table at the goal.
pub async fn await_goal(
    client: &Client,
    job: &Job,
    goal: Option<Goal>,
    reader: &mut impl Sink,
) -> Result<Ledger, Error> {
    let mut goal_commits = job.goal_commits.subscribe();
    let mut wanted = match goal {
        None => return future::pending().await,
        // Above the target's cursor even if the source is idle, so that the target is checked once more.
        Some(Goal::Now) => client.new_committed_barrier(&mut client.retry()).await?.version,
        Some(Goal::Version(version)) => version,
    };
    let mut seen = Ledger::default();
    let mut headway_at = Instant::now();
    loop {
        job.goal.send_replace(Some(wanted));
        let ledger = read_ledger(reader, client.timeout()).await?;
        let is_at_goal = |cursor: Cursor| {
            let mut tables = job.tables.iter().zip(job.record.iter().flat_map(|it| &it.tables));
            cursor.version() >= wanted
                && tables.all(|(name, it)| cursor.filter_of(name) == it.filter.digest())
        };
        let mut cursors =
            ledger.entries().iter().map(|entry| entry.cursor.as_ref()?.of_whole(&job.tables));
        if cursors.all(|cursor| cursor.is_some_and(is_at_goal))
            && (!matches!(goal, Some(Goal::Now)) || is_still_in_source(client, &ledger).await)
        {
            return Ok(ledger);
        }
        // This instance's own workers apply the time limit themselves.
        if ledger != seen || Arc::strong_count(&job.workers) > 1 {
            seen = ledger;
            headway_at = Instant::now();
        } else if headway_at.elapsed() > client.timeout() {
            return Err(Error::Unavailable(format!(
                "no headway for {:?}: this instance stands by, and the active one has not brought \
                 the target to the goal. Stop that one first",
                client.timeout()
            )));
        }
        if client.link().topology().history() != wanted.history {
            let now = client.barrier().await?;
            if matches!(goal, Some(Goal::Now)) {
                wanted = now;
            } else if now.history != wanted.history {
                return Err(Error::Invalid(format!(
                    "version {wanted} is from another history, so it will never be reached"
                )));
            }
        }
        _ = timeout(LEDGER_POLL, goal_commits.changed()).await;
    }
}
