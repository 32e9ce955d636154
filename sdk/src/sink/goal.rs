//! A version at which a sink ends.

use std::future;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::worker::Job;
use super::{Ledger, Sink, SinkError};
use crate::{Client, Cursor, Error, Version};

/// How often the target is asked whether other instances have brought it to the goal.
const LEDGER_POLL: Duration = Duration::from_millis(250);

#[derive(Clone, Copy)]
pub enum Goal {
    Now,
    Version(Version),
}

pub async fn read_ledger(reader: &mut impl Sink, patience: Duration) -> Result<Ledger, Error> {
    let began = Instant::now();
    loop {
        match reader.ledger().await {
            Ok(ledger) => return Ok(ledger),
            Err(SinkError::Retry(_)) if began.elapsed() < patience => sleep(LEDGER_POLL).await,
            Err(SinkError::Retry(why)) => {
                return Err(Error::Unavailable(format!("no headway for {patience:?}: {why}")));
            }
            Err(stop) => return Err(Error::Application(stop.to_string())),
        }
    }
}

/// Returns once the target's own ledger shows every key of every table at the goal.
pub async fn arrive(
    client: &Client,
    job: &Job,
    goal: Option<Goal>,
    reader: &mut impl Sink,
) -> Result<Ledger, Error> {
    let mut arrivals = job.arrivals.subscribe();
    let mut wanted = match goal {
        None => return future::pending().await,
        Some(Goal::Now) => client.barrier().await?,
        Some(Goal::Version(version)) => version,
    };
    let (mut seen, mut headway_at) = (Ledger::default(), Instant::now());
    loop {
        job.goal.send_replace(Some(wanted));
        let ledger = read_ledger(reader, client.timeout()).await?;
        let has_arrived = |cursor: Cursor| cursor.version() >= wanted;
        let mut cursors =
            ledger.entries().iter().map(|entry| entry.cursor.as_ref()?.of_whole(&job.tables));
        if cursors.all(|cursor| cursor.is_some_and(has_arrived)) {
            return Ok(ledger);
        }
        // A worker of our own keeps its own time.
        if ledger != seen || Arc::strong_count(&job.workers) > 1 {
            (seen, headway_at) = (ledger, Instant::now());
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
        _ = timeout(LEDGER_POLL, arrivals.changed()).await;
    }
}
