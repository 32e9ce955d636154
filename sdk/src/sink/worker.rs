//! Feeds one [`Sink`] the keys of one claim, from the target's own cursor on.

use std::sync::Arc;
use std::time::Duration;

use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt};
use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::task::AbortOnDropHandle;
use watchd_proto::{KeyRange, Lsn, TableName, micros_of, pb};

use super::batches::{Batch, Batches};
use super::{Claim, LedgerEntry, Sink, SinkError};
use crate::{Cursor, Epoch, Error, Signal, Version};

/// How often a cursor is committed with no change. Each commit may itself be WAL of the source.
const IDLE_COMMIT_INTERVAL: Duration = Duration::from_secs(1);
const PAUSE_MIN: Duration = Duration::from_millis(50);
const PAUSE_MAX: Duration = Duration::from_secs(10);

pub type Signals = BoxStream<'static, Result<Signal, Error>>;
type Open = dyn Fn(&Claim, Option<&Cursor>) -> Result<Signals, Error> + Send + Sync;

/// What the workers of one instance share.
pub struct Job {
    pub tables: Vec<TableName>,
    pub open: Box<Open>,
    /// How long to bear a target that takes nothing. `None`: for ever.
    pub patience: Option<Duration>,
    /// A version that somebody waits for.
    pub goal: watch::Sender<Option<Version>>,
    /// Told of each commit at or past it.
    pub arrivals: watch::Sender<()>,
    /// Each that is running holds a clone.
    pub workers: Arc<()>,
}

pub struct Worker<'a, S> {
    pub sink: &'a mut S,
    pub job: &'a Job,
    pub report: &'a Mutex<pb::CopyReport>,
}

pub enum Ending {
    /// The stream has ended, and all of it is committed.
    Drained,
    Fenced,
    Failed(Error),
}

enum Setback {
    Sink(SinkError),
    Source(Error),
}

impl From<SinkError> for Setback {
    fn from(error: SinkError) -> Self {
        Self::Sink(error)
    }
}

/// Where an entry stands. Histories are numbered in the order in which they began.
fn rank(entry: &LedgerEntry) -> Option<(u64, Lsn)> {
    entry.cursor.as_ref().map(|cursor| (cursor.version().history.0, cursor.version().lsn))
}

impl<S: Sink> Worker<'_, S> {
    pub async fn run(mut self, claim: &Claim) -> Ending {
        let _running = self.job.workers.clone();
        let (mut pause, mut failing_since) = (PAUSE_MIN, Instant::now());
        loop {
            let why = match self.attempt(claim).await {
                Ok(()) => return Ending::Drained,
                Err(Setback::Sink(SinkError::Fenced)) => return Ending::Fenced,
                Err(Setback::Sink(SinkError::Retry(why))) => why,
                Err(Setback::Sink(stop)) => {
                    return Ending::Failed(Error::Application(stop.to_string()));
                }
                Err(Setback::Source(error)) => return Ending::Failed(error),
            };
            // Headway clears the problem.
            if std::mem::replace(&mut self.report.lock().problem, why.clone()).is_empty() {
                (pause, failing_since) = (PAUSE_MIN, Instant::now());
            }
            if let Some(limit) = self.job.patience.filter(|limit| failing_since.elapsed() > *limit)
            {
                return Ending::Failed(Error::Unavailable(format!(
                    "no headway for {limit:?}: {why}"
                )));
            }
            tracing::warn!("{why}; trying again in {pause:?}");
            sleep(pause).await;
            pause = PAUSE_MAX.min(pause * 2);
        }
    }

    /// A merged range starts with several cursors. Those behind are first brought level, each alone.
    async fn attempt(&mut self, claim: &Claim) -> Result<(), Setback> {
        loop {
            let ledger = self.sink.claim(claim).await?;
            let mut entries: Vec<_> = ledger.entries_of(claim).collect();
            entries.sort_by_key(|entry| rank(entry));
            let (behind, ahead) = (entries[0], entries[entries.len() - 1]);
            let after = behind.cursor.as_ref();
            self.report.lock().version = after.map(|cursor| cursor.version().into());
            if entries.iter().all(|entry| entry.cursor == ahead.cursor) {
                return self.follow(claim, after, None).await;
            }
            let part = Claim { keys: behind.keys(), ..claim.clone() };
            self.sink.claim(&part).await?;
            self.follow(&part, after, ahead.cursor.as_ref().map(Cursor::version)).await?;
        }
    }

    async fn follow(
        &mut self,
        claim: &Claim,
        after: Option<&Cursor>,
        limit: Option<Version>,
    ) -> Result<(), Setback> {
        let mut committed = after.cloned();
        let pumped = self.pump(claim, &mut committed, limit).await;
        if let Err(Setback::Sink(SinkError::Rejected { version, .. })) = &pumped {
            let before = Version { lsn: Lsn(version.lsn.0.saturating_sub(1)), ..*version };
            if committed.as_ref().is_some_and(|cursor| cursor.version() < before)
                && let Ok(ledger) = self.sink.claim(claim).await
                && ledger.entries_of(claim).all(|entry| entry.cursor == committed)
            {
                // Whatever comes of this, the rejection is the news.
                _ = self.pump(claim, &mut committed, Some(before)).await;
            }
        }
        pumped
    }

    async fn pump(
        &mut self,
        claim: &Claim,
        committed: &mut Option<Cursor>,
        limit: Option<Version>,
    ) -> Result<(), Setback> {
        let (job, after) = (self.job, committed.as_ref());
        let signals = (job.open)(claim, after).map_err(Setback::Source)?;
        let batches = Batches::new(&job.tables, after, limit, self.sink.batch_size().max(1));
        // The next batch is gathered while this one is written.
        let (sender, mut gathered) = mpsc::channel(1);
        let gathering = AbortOnDropHandle::new(tokio::spawn(gather(
            signals,
            batches,
            job.goal.subscribe(),
            sender,
        )));
        while let Some(Batch { signals, commit }) = gathered.recv().await {
            if let Some(Signal::Event(event)) =
                signals.iter().find(|signal| matches!(signal, Signal::Event(_)))
            {
                self.report.lock().pending_micros.get_or_insert(micros_of(event.commit_time));
            }
            if !signals.is_empty() {
                self.sink.write(&signals).await?;
            }
            let Some(cursor) = commit else {
                self.report.lock().problem.clear();
                continue;
            };
            self.sink.commit(claim, &cursor).await?;
            let version = cursor.version();
            *self.report.lock() =
                pb::CopyReport { version: Some(version.into()), ..Default::default() };
            *committed = Some(cursor);
            if job.goal.borrow().is_some_and(|goal| !version.lt(&goal)) {
                job.arrivals.send_replace(());
            }
        }
        let stopped = |error: tokio::task::JoinError| Err(Error::Unavailable(error.to_string()));
        gathering.await.unwrap_or_else(stopped).map_err(Setback::Source)
    }
}

async fn gather(
    mut signals: Signals,
    mut batches: Batches,
    goal: watch::Receiver<Option<Version>>,
    sender: mpsc::Sender<Batch>,
) -> Result<(), Error> {
    let (mut idle_until, mut outcome, mut arrived) = (Instant::now(), Ok(()), None);
    while !batches.is_exhausted() {
        let ready = batches.has_room().then(|| signals.next().now_or_never()).flatten();
        let next = match ready {
            Some(next) => next,
            None => {
                let is_due = batches.is_due();
                let room = async {
                    if !is_due {
                        sleep_until(idle_until).await;
                    }
                    sender.reserve().await
                };
                tokio::select! {
                    next = signals.next(), if batches.has_room() => next,
                    place = room, if batches.has_any() => {
                        let Ok(place) = place else { break };
                        place.send(batches.take());
                        idle_until = Instant::now() + IDLE_COMMIT_INTERVAL;
                        continue;
                    }
                }
            }
        };
        match next {
            Some(Ok(signal)) => {
                if let Signal::Progress(cursor) = &signal
                    && let goal @ Some(wanted) = *goal.borrow()
                    && goal != arrived
                    && cursor.version() >= wanted
                {
                    (arrived, idle_until) = (goal, Instant::now());
                }
                batches.push(signal);
            }
            ended => {
                outcome = ended.transpose().map(drop);
                batches.end();
            }
        }
    }
    outcome
}

/// Runs a sink with no cluster, on signals that `open` gives from after a cursor, until they end.
pub async fn replay<S: Sink>(
    mut sink: S,
    tables: Vec<TableName>,
    patience: Duration,
    open: impl Fn(Option<&Cursor>) -> Signals + Send + Sync + 'static,
) -> Result<(), Error> {
    let ledger = sink.ledger().await.map_err(|error| Error::Application(error.to_string()))?;
    let cursor = &ledger.entries()[0].cursor;
    if ledger.entries().iter().any(|entry| entry.cursor != *cursor) {
        let problem = "the target's ranges are at different versions: rebuild it";
        return Err(Error::Invalid(problem.into()));
    }
    // A claim would fence a running sink, also for a replay that cannot even begin.
    open(cursor.as_ref()).next().await.transpose()?;
    let epoch = Epoch(ledger.highest_epoch().0 + 1);
    let claim = Claim { keys: KeyRange::default(), epoch, kind: pb::Kind::Unspecified };
    let job = Job {
        tables,
        open: Box::new(move |_, after| Ok(open(after))),
        patience: Some(patience),
        goal: watch::Sender::default(),
        arrivals: watch::Sender::default(),
        workers: Arc::default(),
    };
    match (Worker { sink: &mut sink, job: &job, report: &Mutex::default() }).run(&claim).await {
        Ending::Drained => Ok(()),
        Ending::Fenced => Err(Error::Application(
            "a running sink has taken the target back: stop it before a replay".into(),
        )),
        Ending::Failed(error) => Err(error),
    }
}
