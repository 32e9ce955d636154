//! Feeds one [`Sink`] the keys of one claim, from the target's own cursor on.

use std::sync::Arc;
use std::time::Duration;

use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt};
use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::task::AbortOnDropHandle;
use watchd_proto::faults::wall_clock;
use watchd_proto::{KeyRange, Lsn, TableName, micros_of, pb};

use super::batches::{Batch, Batches};
use super::waiting::REFUSAL_PAUSE;
use super::{Claim, LedgerEntry, Sink, SinkError, SinkRecord};
use crate::stream::refusal::{is_refusal, probe};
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
    /// `None` in a replay, which has no cluster.
    pub record: Option<SinkRecord>,
    pub keeps_history: bool,
    /// By a worker that had all of the keys.
    pub last_commit: Mutex<Option<Commit>>,
    /// A version that somebody waits for.
    pub goal: watch::Sender<Option<Version>>,
    /// Told of each commit at or past it.
    pub arrivals: watch::Sender<()>,
    /// Each that is running holds a clone.
    pub workers: Arc<()>,
}

#[derive(Clone, Copy)]
pub struct Commit {
    pub version: Version,
    pub micros: i64,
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

impl Job {
    fn check_patience(&self, failing_since: Instant, why: &str) -> Result<(), Error> {
        match self.patience.filter(|limit| failing_since.elapsed() > *limit) {
            Some(limit) => Err(Error::Unavailable(format!("no headway for {limit:?}: {why}"))),
            None => Ok(()),
        }
    }

    async fn is_refusal(&self, claim: &Claim, error: &Error) -> bool {
        let Some(SinkRecord { client, .. }) = &self.record else { return false };
        is_refusal(client, &claim.selections(&self.tables), error).await
    }

    /// For a target that has no cursor: a snapshot would hide that it has lost what came before.
    async fn check_first_start(&self) -> Result<(), SinkError> {
        let Some(record) = self.record.as_ref().filter(|_| self.keeps_history) else {
            return Ok(());
        };
        let recalled =
            record.recall().await.map_err(|error| SinkError::Retry(error.to_string()))?;
        let remembered = recalled.record.and_then(|record| record.version).map(Version::from);
        let own = self.last_commit.lock().map(|commit| commit.version);
        let Some(version) = own.or(remembered) else { return Ok(()) };
        let name = &record.name;
        Err(SinkError::Stop(format!(
            "the target has no cursor, though sink {name} has committed up to version {version}: \
             what it held is missing. Check its URL and the working directory, restore the target, \
             or begin anew from a snapshot after `watchd sink forget {name}`"
        )))
    }
}

impl<S: Sink> Worker<'_, S> {
    pub async fn run(mut self, claim: &Claim) -> Ending {
        let _running = self.job.workers.clone();
        let (mut pause, mut failing_since) = (PAUSE_MIN, Instant::now());
        loop {
            let mut is_refused = false;
            let why = match self.attempt(claim).await {
                Ok(()) => return Ending::Drained,
                Err(Setback::Sink(SinkError::Fenced)) => return Ending::Fenced,
                Err(Setback::Sink(SinkError::Retry(why))) => why,
                Err(Setback::Sink(stop)) => {
                    return Ending::Failed(Error::Application(stop.to_string()));
                }
                Err(Setback::Source(error)) => {
                    is_refused = self.job.is_refusal(claim, &error).await;
                    if !is_refused {
                        return Ending::Failed(error);
                    }
                    error.to_string()
                }
            };
            // Headway clears the problem.
            if std::mem::replace(&mut self.report.lock().problem, why.clone()).is_empty() {
                (pause, failing_since) = (PAUSE_MIN, Instant::now());
            }
            if let Err(error) = self.job.check_patience(failing_since, &why) {
                return Ending::Failed(error);
            }
            if !is_refused {
                tracing::warn!("{why}; trying again in {pause:?}");
            } else if let Err(error) = self.await_tables(claim, why, failing_since).await {
                return Ending::Failed(error);
            }
            sleep(pause).await;
            pause = PAUSE_MAX.min(pause * 2);
        }
    }

    /// An attempt would take the other tables' snapshots anew each time, so this only probes.
    async fn await_tables(
        &mut self,
        claim: &Claim,
        mut why: String,
        since: Instant,
    ) -> Result<(), Error> {
        let Some(SinkRecord { client, .. }) = &self.job.record else { return Ok(()) };
        tracing::warn!("{why}; waiting until that is mended");
        // Rolls back, so that the target holds no lock meanwhile. The next attempt meets any error.
        _ = self.sink.claim(claim).await;
        let selections = claim.selections(&self.job.tables);
        while let Err(error) = probe(client, &selections).await {
            let is_outage = matches!(error, Error::Unavailable(_));
            let ends_the_sink = match is_outage {
                true => self.job.patience.is_some(),
                false => !is_refusal(client, &selections, &error).await,
            };
            if ends_the_sink {
                return Err(error);
            }
            if error.to_string() != why {
                why = error.to_string();
                tracing::warn!("{why}; waiting until that is mended");
                self.report.lock().problem.clone_from(&why);
            }
            self.job.check_patience(since, &why)?;
            sleep(REFUSAL_PAUSE).await;
        }
        tracing::info!("the tables are served again");
        Ok(())
    }

    /// A merged range starts with several cursors. Those behind are first brought level, each alone.
    async fn attempt(&mut self, claim: &Claim) -> Result<(), Setback> {
        loop {
            let ledger = self.sink.claim(claim).await?;
            let mut entries: Vec<_> = ledger.entries_of(claim).collect();
            entries.sort_by_key(|entry| rank(entry));
            let (behind, ahead) = (entries[0], entries[entries.len() - 1]);
            let after = behind.cursor.as_ref();
            if after.is_none() {
                self.job.check_first_start().await?;
            }
            self.report_claim(claim, after);
            if entries.iter().all(|entry| entry.cursor == ahead.cursor) {
                return self.follow(claim, after, None).await;
            }
            let part = Claim { keys: behind.keys(), ..claim.clone() };
            self.sink.claim(&part).await?;
            self.follow(&part, after, ahead.cursor.as_ref().map(Cursor::version)).await?;
        }
    }

    fn report_claim(&self, claim: &Claim, cursor: Option<&Cursor>) {
        let version = cursor.map(|cursor| cursor.version().into());
        let mut report = self.report.lock();
        if report.version != version {
            report.version = version;
            report.committed_micros = 0;
        }
        report.claimed_epoch = claim.epoch.0;
    }

    fn report_commit(&self, claim: &Claim, version: Version) {
        let micros = micros_of(wall_clock());
        *self.report.lock() = pb::CopyReport {
            version: Some(version.into()),
            committed_micros: micros,
            claimed_epoch: claim.epoch.0,
            ..Default::default()
        };
        if claim.keys == KeyRange::default() {
            *self.job.last_commit.lock() = Some(Commit { version, micros });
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
            self.report_commit(claim, version);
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
        record: None,
        keeps_history: false,
        last_commit: Mutex::default(),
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
