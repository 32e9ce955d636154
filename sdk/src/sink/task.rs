//! A sink whose input is no table of the cluster. It has a sink's group, fence and record, and no cursor.

use std::future;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::time::{Instant, sleep};
use watchd_net::Backoff;
use watchd_proto::pb;

use super::goal::LEDGER_POLL;
use super::instance::{Exit, Instance};
use super::range_workers::{Report, Work};
use super::table_wait::TableWait;
use super::worker::{Ending, PAUSE_MAX, PAUSE_MIN};
use super::{Claim, Ledger, SinkError, shared_target};
use crate::Error;

/// The calls are a `claim`, and then steps. After an error the next call is a `claim` again.
pub trait Task: Send + 'static {
    /// As [`Sink::ledger`](super::Sink::ledger).
    fn ledger(&mut self) -> impl Future<Output = Result<Ledger, SinkError>> + Send;

    /// Raises the fence in the target.
    fn claim(&mut self, claim: &Claim) -> impl Future<Output = Result<(), SinkError>> + Send;

    /// Commits some of its input, or returns after a short wait for any.
    fn step(&mut self, claim: &Claim) -> impl Future<Output = Result<Step, SinkError>> + Send;

    /// How much the target lacks of the input that there was at the first call, in any unit.
    fn remaining(&mut self) -> impl Future<Output = Result<u64, SinkError>> + Send;
}

/// What a [`Task`] says after a step.
pub struct Step {
    /// While it is behind: the time of the input that it has got to.
    pub pending_micros: Option<i64>,
}

fn no_headway(limit: Duration, why: &str) -> Error {
    Error::Unavailable(format!("no headway for {limit:?}: {why}"))
}

pub async fn run<T: Task>(
    instance: &Instance,
    new_task: Arc<dyn Fn() -> T + Send + Sync>,
    mut shutdown: BoxFuture<'static, ()>,
) -> Result<(), Error> {
    let timeout = instance.record.client.timeout();
    let join = async {
        let began = Instant::now();
        let ledger = loop {
            match new_task().ledger().await {
                Ok(ledger) => break ledger,
                Err(SinkError::Retry(_)) if began.elapsed() < timeout => sleep(LEDGER_POLL).await,
                Err(SinkError::Retry(why)) => return Err(no_headway(timeout, &why)),
                Err(stop) => return Err(Error::Application(stop.to_string())),
            }
        };
        let new_task = new_task.clone();
        let work: Box<Work> =
            Box::new(move |claim, report| work(new_task(), claim, report).boxed());
        instance.join(instance.role()?, pb::Kind::Unspecified, &ledger, work).await
    };
    let joined = tokio::select! {
        joined = join => joined.map_err(Exit::Failed),
        () = &mut shutdown => Err(Exit::Stopped),
    };
    let member = match joined {
        Ok(member) => member,
        Err(exit) => return instance.exit_unjoined(exit, &mut TableWait::default()).await,
    };
    let router = member.membership.router.clone();
    let ended = async {
        tokio::select! {
            error = shared_target::mismatch(&instance.record, &router, || {
                let mut task = new_task();
                async move { task.ledger().await }
            }) => Exit::Failed(error),
            arrived = await_goal(new_task(), instance.time_limit()) => {
                arrived.map_or_else(Exit::Failed, |()| Exit::Finished(None))
            }
            () = shutdown => Exit::Stopped,
        }
    };
    instance.serve(member, ended, || None).await
}

/// Only an instance that has a goal has a time limit.
async fn await_goal(mut reader: impl Task, time_limit: Option<Duration>) -> Result<(), Error> {
    let Some(limit) = time_limit else { return future::pending().await };
    let mut least = u64::MAX;
    let mut headway_at = Instant::now();
    loop {
        let why = match reader.remaining().await {
            Ok(0) => return Ok(()),
            Ok(remaining) => {
                if remaining < least {
                    least = remaining;
                    headway_at = Instant::now();
                }
                "the target is short of the goal: see the active instance's log, and whether a producer has \
                 left a transaction open".to_owned()
            }
            Err(SinkError::Retry(why)) => why,
            Err(stop) => return Err(Error::Application(stop.to_string())),
        };
        if headway_at.elapsed() > limit {
            return Err(no_headway(limit, &why));
        }
        sleep(LEDGER_POLL).await;
    }
}

async fn work(mut task: impl Task, claim: Claim, report: Report) -> Ending {
    let mut backoff = Backoff::new(PAUSE_MIN, PAUSE_MAX);
    loop {
        let mut outcome = task.claim(&claim).await;
        while outcome.is_ok() {
            report.lock().claimed_epoch = claim.epoch.0;
            outcome = task.step(&claim).await.map(|Step { pending_micros }| {
                backoff.reset();
                let mut report = report.lock();
                report.pending_micros = pending_micros;
                report.problem.clear();
            });
        }
        match outcome {
            Err(SinkError::Retry(why)) => {
                let pause = backoff.next_pause();
                tracing::warn!("{why}; trying again in {pause:.1?}");
                report.lock().problem = why;
                sleep(pause).await;
            }
            Err(SinkError::Fenced) | Ok(()) => return Ending::Fenced,
            // The fence is checked at the commit. Before it, a write can collide with the successor's.
            Err(_) if task.ledger().await.is_ok_and(|mut it| it.claim(&claim).is_err()) => {
                return Ending::Fenced;
            }
            Err(stop) => return Ending::Failed(Error::Application(stop.to_string())),
        }
    }
}
