//! Running one instance of a sink: it joins its group, works, and says why it leaves.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt};
use tokio::sync::{mpsc, watch};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use watchd_net::cluster::{Retry, Session};
use watchd_proto::faults::wall_clock;
use watchd_proto::pb::SinkState;
use watchd_proto::{KeyCodec, KeyRange, TableName, Topology, micros_of, pb};
use xxhash_rust::xxh3::xxh3_64;

use super::goal::{Goal, await_goal, read_ledger};
use super::range_workers::{InstanceContext, RangeWorkers, Work};
use super::table_wait::{TableWait, latest};
use super::worker::{Commit, Job, Signals, Worker};
use super::{Claim, Ledger, Sink, SinkRecord, predecessor, shared_target};
use crate::error::AttemptError;
use crate::group::cuts;
use crate::group::membership::Membership;
use crate::stream::selection::key_kinds;
use crate::{Client, Cursor, Error, Router, Selection, Version};

const OUTAGE_PAUSE: Duration = Duration::from_millis(250);
/// The coordinators take no more. The names are only for operators.
const TABLES_NAMED_MAX: usize = 64;

pub struct Instance {
    pub record: SinkRecord,
    pub sharded: bool,
    pub goal: Option<Goal>,
    pub signals: WantedSignals,
    pub command: String,
    pub target: String,
}

/// What each of its watches asks for.
#[derive(Clone, Copy)]
pub struct WantedSignals {
    pub mode: pb::WatchMode,
    pub wants_old: bool,
    pub keeps_history: bool,
}

/// An instance that has joined its group.
pub struct Member {
    pub membership: Membership<RangeWorkers>,
    session: Session,
    /// Has the error of a worker that cannot go on.
    failed: mpsc::Receiver<Error>,
}

pub enum Exit {
    /// With the version that the target is at.
    Finished(Option<Version>),
    Stopped,
    Failed(Error),
}

impl Instance {
    pub fn new(record: SinkRecord) -> Self {
        Self {
            record,
            sharded: false,
            goal: None,
            signals: WantedSignals {
                mode: pb::WatchMode::Rows,
                wants_old: false,
                keeps_history: false,
            },
            command: String::new(),
            target: String::new(),
        }
    }

    pub async fn run<S: Sink>(
        self,
        new_sink: Arc<dyn Fn() -> S + Send + Sync>,
        mut shutdown: BoxFuture<'static, ()>,
        mut waiting: TableWait,
    ) -> Result<(), Error> {
        let client = &self.record.client;
        let mut reader = new_sink();
        let join = async {
            let (job, kind, role, ledger) = self.prepare(&mut waiting, &mut reader).await?;
            let shared_job = job.clone();
            let new_sink = new_sink.clone();
            let work: Box<Work> = Box::new(move |claim, report| {
                let job = shared_job.clone();
                let mut sink = new_sink();
                async move { Worker { sink: &mut sink, job: &job, report: &report }.run(&claim).await }.boxed()
            });
            Ok::<_, Error>((job, self.join(role, kind, &ledger, work).await?))
        };
        let joined = tokio::select! {
            joined = join => joined.map_err(Exit::Failed),
            () = &mut shutdown => Err(Exit::Stopped),
        };
        let (job, member) = match joined {
            Ok(joined) => joined,
            Err(exit) => return self.exit_unjoined(exit, &mut waiting).await,
        };
        waiting.close().await;

        let router = member.membership.router.clone();
        let ended = async {
            tokio::select! {
                error = shared_target::mismatch(&self.record, &router, || {
                    let mut sink = new_sink();
                    async move { sink.ledger().await }
                }) => Exit::Failed(error),
                arrived = await_goal(client, &job, self.goal, &mut reader) => match arrived {
                    Ok(ledger) => Exit::Finished(ledger.oldest_version()),
                    Err(error) => Exit::Failed(error),
                },
                () = shutdown => Exit::Stopped,
            }
        };
        self.serve(member, ended, || *job.last_commit.lock()).await
    }

    /// `ledger` is the target's, whose epochs the member's must be above.
    pub async fn join(
        &self,
        role: pb::MemberRole,
        kind: pb::Kind,
        ledger: &Ledger,
        work: Box<Work>,
    ) -> Result<Member, Error> {
        let client = self.record.client.clone();
        let router = Router::open(&client, &self.record.name).await?;
        // Coordinators that keep no records would let it join, and forget it.
        self.record.recall().await?;
        let group = router.maps.borrow().clone();
        if let Some(group) = group {
            predecessor::close_dead_sessions(&client, &group).await;
        }
        let (failures, failed) = mpsc::channel(1);
        let context = Arc::new(InstanceContext { client: client.clone(), kind, work, failures });
        let membership = Membership {
            client: client.clone(),
            address: predecessor::own_address(),
            role,
            router,
            handler: RangeWorkers { context, reports: Default::default() },
            highest_seen: ledger.highest_epoch().0,
            leaving: CancellationToken::new(),
        };
        let mut retry = client.retry();
        loop {
            match membership.open_session().await {
                Ok(session) => return Ok(Member { membership, session, failed }),
                Err(failure) => retry.pause_after(client.link(), failure).await?,
            }
        }
    }

    /// Works until `ended` resolves, a worker fails, or the member is evicted. Then it leaves.
    pub async fn serve(
        &self,
        Member { membership, session, mut failed }: Member,
        ended: impl Future<Output = Exit>,
        last_commit: impl Fn() -> Option<Commit>,
    ) -> Result<(), Error> {
        let leaving = membership.leaving.clone();
        let mut member = pin!(membership.run(session));
        let exit = tokio::select! {
            left = &mut member => {
                return self.exit(left.map_or_else(Exit::Failed, |()| Exit::Stopped), None).await;
            }
            Some(error) = failed.recv() => Exit::Failed(error),
            exit = ended => exit,
        };
        let commit = match exit {
            Exit::Finished(Some(version)) => {
                Some(Commit { version, micros: micros_of(wall_clock()) })
            }
            _ => last_commit(),
        };
        let outcome = self.exit(exit, commit).await;
        leaving.cancel();
        // If the coordinators do not hear of it, the session expires.
        _ = member.await;
        outcome
    }

    pub async fn await_tables(&self, waiting: &mut TableWait) -> Result<Arc<Topology>, Error> {
        // The same check as each range's watch will make, but before anything is claimed.
        drop(self.record.client.watch(self.record.tables.clone())?);
        self.record.tables.iter().try_for_each(Selection::require_all_keys)?;
        // A sharded sink cuts its ranges from the rows, which a table that has ended lacks.
        let takes_ended = self.signals.keeps_history && !self.sharded;
        waiting.for_tables(&self.record, &self.role()?, takes_ended, self.time_limit()).await
    }

    pub async fn exit_unjoined(&self, exit: Exit, waiting: &mut TableWait) -> Result<(), Error> {
        // The cluster never saw this instance, so its record stays as the last one left it.
        if matches!(exit, Exit::Stopped) && !waiting.has_begun() {
            return self.outcome(exit);
        }
        let outcome = self.exit(exit, None).await;
        waiting.close().await;
        outcome
    }

    async fn exit(&self, exit: Exit, commit: Option<Commit>) -> Result<(), Error> {
        let (state, error) = match &exit {
            Exit::Finished(_) => (SinkState::Finished, String::new()),
            Exit::Stopped => (SinkState::Stopped, String::new()),
            Exit::Failed(error) => (SinkState::Failed, error.to_string()),
        };
        let request = pb::EndSinkRequest {
            name: self.record.name.clone(),
            address: predecessor::own_address(),
            state: state.into(),
            error,
            version: commit.map(|commit| commit.version.into()),
            committed_micros: commit.map_or(0, |commit| commit.micros),
            work: self.work()?,
        };
        self.record.end(&request).await;
        self.outcome(exit)
    }

    fn outcome(&self, exit: Exit) -> Result<(), Error> {
        match exit {
            Exit::Failed(error) => Err(error),
            Exit::Stopped if self.goal.is_some() => Err(Error::Unavailable(format!(
                "sink {} was stopped before its goal",
                self.record.name
            ))),
            Exit::Stopped | Exit::Finished(_) => Ok(()),
        }
    }

    /// How long the instance retries with no headway. With no goal, for ever.
    pub fn time_limit(&self) -> Option<Duration> {
        self.goal.map(|_| self.record.client.timeout())
    }

    /// Stands for the command and the selections, in any order. Records keep it, so it must not change.
    fn work(&self) -> Result<u64, Error> {
        let name = |selection: &Selection| match selection.filter.digest() {
            0 => Ok(selection.name()?.quoted()),
            digest => Ok(format!("{} {digest}", selection.name()?.quoted())),
        };
        let mut names = self.record.tables.iter().map(name).collect::<Result<Vec<_>, Error>>()?;
        names.sort();
        Ok(xxh3_64(format!("{} {}", self.command, names.join(",")).as_bytes()))
    }

    /// With no shard key, a group stays one range.
    pub fn role(&self) -> Result<pb::MemberRole, Error> {
        let names = self.record.table_names()?;
        let sink = pb::SinkRole {
            work: self.work()?,
            keeps_history: self.signals.keeps_history,
            target: xxh3_64(self.target.as_bytes()),
            ..Default::default()
        };
        Ok(pb::MemberRole {
            group: self.record.name.clone(),
            tables: names.iter().take(TABLES_NAMED_MAX).map(TableName::to_string).collect(),
            sink: Some(sink),
            ..Default::default()
        })
    }

    /// Its job, the kind of its first key column, its role, and the target's ledger.
    async fn prepare(
        &self,
        waiting: &mut TableWait,
        reader: &mut impl Sink,
    ) -> Result<(Arc<Job>, pb::Kind, pb::MemberRole, Ledger), Error> {
        let client = self.record.client.clone();
        let tables = self.record.table_names()?;
        let mut retry = client.retry();
        let (kind, mut role) = loop {
            let topology = self.await_tables(waiting).await?;
            match self.describe(&topology, &tables[0], &retry).await {
                Ok(described) => break described,
                Err(failure) => retry.pause_after(client.link(), failure).await?,
            }
        };
        if self.signals.keeps_history && !self.record.has_position().await? {
            self.record.launched().await?;
        }
        let ledger = read_ledger(reader, client.timeout()).await?;
        let topology = client.link().topology();
        let mut cursors = ledger.entries().iter().flat_map(|entry| &entry.cursor);
        if cursors.any(|cursor| cursor.is_foreign_to(&topology)) {
            return Err(Error::Invalid(
                "the target has this sink's name from another cluster, which read another \
                 database: give this one a name of its own (--name)"
                    .into(),
            ));
        }
        if let Some(sink) = &mut role.sink {
            sink.version = ledger.oldest_version().map(Into::into);
        }
        let time_limit = self.time_limit();
        let record = self.record.clone();
        let wanted = self.signals;
        let job = Job {
            tables,
            time_limit,
            open: Box::new(move |claim, after| {
                watch(
                    &record.client,
                    wanted.select(claim, &record.tables),
                    after,
                    time_limit.is_none(),
                )
            }),
            record: Some(self.record.clone()),
            keeps_history: self.signals.keeps_history,
            last_commit: Default::default(),
            goal: watch::Sender::default(),
            goal_commits: watch::Sender::default(),
            workers: Arc::default(),
        };
        Ok((Arc::new(job), kind, role, ledger))
    }

    /// The kind of the first key column, and the role to join in.
    async fn describe(
        &self,
        topology: &Topology,
        first: &TableName,
        retry: &Retry,
    ) -> Result<(pb::Kind, pb::MemberRole), AttemptError> {
        let client = &self.record.client;
        let first = latest(topology, first)?;
        let kind = key_kinds(&KeyCodec::new(&first.schema)?)[0];
        let mut role = self.role()?;
        if self.sharded {
            let shard = |table: Selection| table.shard(KeyRange::default(), vec![kind]);
            let selections = Vec::from_iter(self.record.tables.iter().cloned().map(shard));
            client.resolve(&Vec::from_iter(&selections)).await?;
            let shard_key = KeyCodec::of_kinds(&[kind]);
            let cuts = cuts::sample(client, (topology, first), (&shard_key, None), retry).await?;
            role.cuts = cuts.into_iter().map(|cut| cut.0).collect();
            role.shard_key = vec![kind.into()];
        }
        Ok((kind, role))
    }
}

impl WantedSignals {
    fn select(self, claim: &Claim, tables: &[Selection]) -> Vec<Selection> {
        let mut selections = claim.selections(tables);
        for selection in &mut selections {
            selection.wants_previews = false;
            selection.mode = selection.mode.max(self.mode);
            selection.wants_old |= self.wants_old;
            selection.keeps_history = self.keeps_history;
        }
        selections
    }
}

fn watch(
    client: &Client,
    selections: Vec<Selection>,
    after: Option<&Cursor>,
    retries_outages: bool,
) -> Result<Signals, Error> {
    let watch = match after {
        Some(cursor) => client.resume(selections, cursor)?,
        None => client.watch(selections)?,
    };
    let without_outages = move |signal| async move {
        match signal {
            Err(Error::Unavailable(why)) if retries_outages => {
                tracing::warn!("{why}");
                sleep(OUTAGE_PAUSE).await;
                None
            }
            signal => Some(signal),
        }
    };
    Ok(watch.filter_map(without_outages).boxed())
}
