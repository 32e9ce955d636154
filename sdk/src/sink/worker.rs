//! Feeds one [`Sink`] the keys of one claim, from the target's own cursor on.

use std::sync::Arc;
use std::time::Duration;

use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt};
use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::task::AbortOnDropHandle;
use watchd_net::Backoff;
use watchd_proto::faults::wall_clock;
use watchd_proto::{KeyRange, Lsn, TableName, micros_of, pb};

use super::batches::{Batch, Batches};
use super::table_wait::REFUSAL_PAUSE;
use super::{Claim, LedgerEntry, Sink, SinkError, SinkRecord};
use crate::stream::refusal::{is_refusal, probe};
use crate::{Cursor, Error, Signal, Version};

/// How often a cursor is committed with no change. Each commit may itself be WAL of the source.
const IDLE_COMMIT_INTERVAL: Duration = Duration::from_secs(1);
/// A little longer, so that a sink which commits is not checked too.
const CHECK_INTERVAL: Duration = Duration::from_millis(1250);
pub const PAUSE_MIN: Duration = Duration::from_millis(50);
pub const PAUSE_MAX: Duration = Duration::from_secs(10);

pub type Signals = BoxStream<'static, Result<Signal, Error>>;
type Open = dyn Fn(&Claim, Option<&Cursor>) -> Result<Signals, Error> + Send + Sync;

/// What the workers of one instance share.
pub struct Job {
    pub tables: Vec<TableName>,
    pub open: Box<Open>,
    /// How long to retry while the target takes nothing. `None`: for ever.
    pub time_limit: Option<Duration>,
    /// `None` in a replay, which has no cluster.
    pub record: Option<SinkRecord>,
    pub keeps_history: bool,
    /// The last commit of a worker that had all of the keys.
    pub last_commit: Mutex<Option<Commit>>,
    /// A version that somebody waits for.
    pub goal: watch::Sender<Option<Version>>,
    /// Told of each commit at or past the goal.
    pub goal_commits: watch::Sender<()>,
    /// Counts the running workers: each has a clone.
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

enum WorkerError {
    Sink(SinkError),
    Source(Error),
}

impl From<SinkError> for WorkerError {
    fn from(error: SinkError) -> Self {
        Self::Sink(error)
    }
}

/// Orders entries by their cursors. Histories are numbered in the order in which they began.
fn cursor_order(entry: &LedgerEntry) -> Option<(u64, Lsn)> {
    entry.cursor.as_ref().map(|cursor| (cursor.version().history.0, cursor.version().lsn))
}

impl Job {
    fn check_time_limit(&self, failing_since: Instant, why: &str) -> Result<(), Error> {
        match self.time_limit.filter(|limit| failing_since.elapsed() > *limit) {
            Some(limit) => Err(Error::Unavailable(format!("no headway for {limit:?}: {why}"))),
            None => Ok(()),
        }
    }

    async fn is_refusal(&self, claim: &Claim, error: &Error) -> bool {
        let Some(SinkRecord { client, tables, .. }) = &self.record else { return false };
        is_refusal(client, &claim.selections(tables), error).await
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
        let mut backoff = Backoff::new(PAUSE_MIN, PAUSE_MAX);
        let mut failing_since = Instant::now();
        loop {
            let mut is_refused = false;
            let why = match self.attempt(claim).await {
                Ok(()) => return Ending::Drained,
                Err(WorkerError::Sink(SinkError::Fenced)) => return Ending::Fenced,
                Err(WorkerError::Sink(SinkError::Retry(why))) => why,
                Err(WorkerError::Sink(_)) if self.is_deposed(claim).await => return Ending::Fenced,
                Err(WorkerError::Sink(stop)) => {
                    return Ending::Failed(Error::Application(stop.to_string()));
                }
                Err(WorkerError::Source(error)) => {
                    is_refused = self.job.is_refusal(claim, &error).await;
                    if !is_refused {
                        return Ending::Failed(error);
                    }
                    error.to_string()
                }
            };
            // A write or a commit clears the problem, so an empty one means that there was headway.
            if std::mem::replace(&mut self.report.lock().problem, why.clone()).is_empty() {
                backoff.reset();
                failing_since = Instant::now();
            }
            if let Err(error) = self.job.check_time_limit(failing_since, &why) {
                return Ending::Failed(error);
            }
            let pause = backoff.next_pause();
            if !is_refused {
                tracing::warn!("{why}; trying again in {pause:.1?}");
            } else if let Err(error) = self.await_tables(claim, why, failing_since).await {
                return Ending::Failed(error);
            }
            sleep(pause).await;
        }
    }

    /// The fence is checked at the commit. Before it, a write can collide with the successor's.
    async fn is_deposed(&mut self, claim: &Claim) -> bool {
        self.sink.ledger().await.is_ok_and(|mut ledger| ledger.claim(claim).is_err())
    }

    /// An attempt would take the other tables' snapshots anew each time, so this only probes.
    async fn await_tables(
        &mut self,
        claim: &Claim,
        mut why: String,
        since: Instant,
    ) -> Result<(), Error> {
        let Some(SinkRecord { client, tables, .. }) = &self.job.record else { return Ok(()) };
        tracing::warn!("{why}; waiting until that is mended");
        // Rolls back, so that the target holds no lock meanwhile. The next attempt meets any error.
        _ = self.sink.claim(claim).await;
        let selections = claim.selections(tables);
        while let Err(error) = probe(client, &selections).await {
            let is_outage = matches!(error, Error::Unavailable(_));
            let ends_the_sink = match is_outage {
                true => self.job.time_limit.is_some(),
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
            self.job.check_time_limit(since, &why)?;
            sleep(REFUSAL_PAUSE).await;
        }
        tracing::info!("the tables are served again");
        Ok(())
    }

    /// A merged range starts with several cursors. Those behind are first brought level, each alone.
    async fn attempt(&mut self, claim: &Claim) -> Result<(), WorkerError> {
        loop {
            let ledger = self.sink.claim(claim).await?;
            let mut entries: Vec<_> = ledger.entries_of(claim).collect();
            entries.sort_by_key(|entry| cursor_order(entry));
            let behind = entries[0];
            let ahead = entries[entries.len() - 1];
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
    ) -> Result<(), WorkerError> {
        let mut committed = after.cloned();
        let applied = self.apply_stream(claim, &mut committed, limit).await;
        if let Err(WorkerError::Sink(SinkError::Rejected { version, .. })) = &applied {
            let before = Version { lsn: Lsn(version.lsn.0.saturating_sub(1)), ..*version };
            if committed.as_ref().is_some_and(|cursor| cursor.version() < before)
                && let Ok(ledger) = self.sink.claim(claim).await
                && ledger.entries_of(claim).all(|entry| entry.cursor == committed)
            {
                // Commits what came before the rejected transaction. The rejection is reported either way.
                _ = self.apply_stream(claim, &mut committed, Some(before)).await;
            }
        }
        applied
    }

    /// Checks the target while it waits, unless a transaction `is_open`.
    async fn next_batch(
        &mut self,
        collected: &mut mpsc::Receiver<Batch>,
        is_open: bool,
    ) -> Result<Option<Batch>, SinkError> {
        loop {
            match timeout(CHECK_INTERVAL, collected.recv()).await {
                Ok(batch) => return Ok(batch),
                Err(_) if is_open => {}
                Err(_) => self.sink.check().await?,
            }
        }
    }

    async fn apply_stream(
        &mut self,
        claim: &Claim,
        committed: &mut Option<Cursor>,
        limit: Option<Version>,
    ) -> Result<(), WorkerError> {
        let job = self.job;
        let after = committed.as_ref();
        let signals = (job.open)(claim, after).map_err(WorkerError::Source)?;
        let batches = Batches::new(&job.tables, after, limit, self.sink.batch_size().max(1));
        // The next batch is collected while this one is written.
        let (sender, mut collected) = mpsc::channel(1);
        let collector = AbortOnDropHandle::new(tokio::spawn(collect_batches(
            signals,
            batches,
            job.goal.subscribe(),
            sender,
        )));
        let mut is_open = false;
        while let Some(Batch { signals, commit }) = self.next_batch(&mut collected, is_open).await?
        {
            is_open = commit.is_none();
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
                job.goal_commits.send_replace(());
            }
        }
        let stopped = |error: tokio::task::JoinError| Err(Error::Unavailable(error.to_string()));
        collector.await.unwrap_or_else(stopped).map_err(WorkerError::Source)
    }
}

async fn collect_batches(
    mut signals: Signals,
    mut batches: Batches,
    goal: watch::Receiver<Option<Version>>,
    sender: mpsc::Sender<Batch>,
) -> Result<(), Error> {
    let mut idle_until = Instant::now();
    let mut outcome = Ok(());
    let mut arrived = None;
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
                    permit = room, if batches.has_any() => {
                        let Ok(permit) = permit else { break };
                        permit.send(batches.take());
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
                    arrived = goal;
                    idle_until = Instant::now();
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
