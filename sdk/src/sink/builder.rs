//! Describing a sink, and running one instance of it.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{self, BoxFuture};
use futures::{FutureExt, StreamExt};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use watchd_proto::{KeyCodec, KeyRange, TableName, pb};

use super::posts::{Office, Posts};
use super::worker::{Job, Signals};
use super::{Claim, Ledger, Sink, SinkError, predecessor};
use crate::cluster::patience::{Patience, Setback};
use crate::group::cuts;
use crate::group::membership::Membership;
use crate::stream::selection::key_kinds;
use crate::{Client, Cursor, Error, Router, Selection, Version};

/// How often the target is asked whether other instances have brought it to the goal.
const LEDGER_POLL: Duration = Duration::from_millis(250);
const OUTAGE_PAUSE: Duration = Duration::from_millis(250);

#[derive(Clone, Copy)]
enum Goal {
    Now,
    Version(Version),
}

/// A sink to run, from [`Client::sink`].
///
/// By default one instance is active, and applies whole source transactions. The others stand by.
///
/// ```no_run
/// # use watchd_sdk::sink::Sink;
/// # use watchd_sdk::{Client, Error};
/// # async fn example<S: Sink>(watchd: Client, new_sink: fn() -> S) -> Result<(), Error> {
/// let interrupted = async { _ = tokio::signal::ctrl_c().await };
/// watchd.sink("search", ["products"]).sharded().shutdown(interrupted).run(new_sink).await?;
/// # Ok(()) }
/// ```
pub struct SinkBuilder {
    client: Client,
    name: String,
    tables: Vec<String>,
    sharded: bool,
    goal: Option<Goal>,
    shutdown: BoxFuture<'static, ()>,
}

impl SinkBuilder {
    pub(crate) fn new(client: Client, name: &str, tables: Vec<String>) -> Self {
        let (name, shutdown) = (name.to_owned(), future::pending().boxed());
        Self { client, name, tables, sharded: false, goal: None, shutdown }
    }

    /// Shares the keys among all instances, in ranges of the tables' first key column.
    /// Each range then commits alone, and is at a version of its own.
    pub fn sharded(self) -> Self {
        Self { sharded: true, ..self }
    }

    /// Ends once the target is at or past `version`, whichever instances take it there.
    /// It then gives up after [`Options::timeout`](crate::Options::timeout) with no headway.
    ///
    /// ```no_run
    /// # use watchd_sdk::sink::Sink;
    /// # use watchd_sdk::{Client, Error};
    /// # async fn example<S: Sink>(watchd: Client, new_sink: fn() -> S) -> Result<(), Error> {
    /// let written = watchd.barrier().await?;
    /// watchd.sink("search", ["products"]).until(written).run(new_sink).await?;
    /// # Ok(()) }
    /// ```
    pub fn until(self, version: Version) -> Self {
        Self { goal: Some(Goal::Version(version)), ..self }
    }

    /// The same, for every commit that is visible in PostgreSQL when it starts to run.
    ///
    /// ```no_run
    /// # use watchd_sdk::sink::Sink;
    /// # use watchd_sdk::{Client, Error};
    /// # async fn example<S: Sink>(watchd: Client, new_sink: fn() -> S) -> Result<(), Error> {
    /// watchd.sink("search", ["products"]).until_now().run(new_sink).await?;
    /// # Ok(()) }
    /// ```
    pub fn until_now(self) -> Self {
        Self { goal: Some(Goal::Now), ..self }
    }

    /// Ends when `signal` resolves, and lets a standby take over at once.
    pub fn shutdown(self, signal: impl Future<Output = ()> + Send + 'static) -> Self {
        Self { shutdown: signal.boxed(), ..self }
    }

    /// Runs until it is told to end or is evicted, or an error needs an operator.
    pub async fn run<S: Sink>(
        mut self,
        new_sink: impl Fn() -> S + Send + Sync + 'static,
    ) -> Result<(), Error> {
        let mut shutdown = std::mem::replace(&mut self.shutdown, future::pending().boxed());
        let (client, goal, name) = (self.client.clone(), self.goal, self.name.clone());
        let (mut reader, (failures, mut failed)) = (new_sink(), mpsc::channel(1));
        let join = async {
            let membership = self.membership(&mut reader, Box::new(new_sink), failures).await?;
            let mut patience = client.patience();
            loop {
                match membership.open_session().await {
                    Ok(session) => return Ok::<_, Error>((membership, session)),
                    Err(setback) => patience.endure(client.link(), setback).await?,
                }
            }
        };
        let interrupted = || match goal {
            Some(_) => Err(Error::Unavailable(format!("sink {name} was stopped before its goal"))),
            None => Ok(()),
        };
        let (membership, session) = tokio::select! {
            joined = join => joined?,
            () = &mut shutdown => return interrupted(),
        };
        let (office, leaving) = (membership.holder.office.clone(), membership.leaving.clone());
        let mut member = pin!(membership.run(session));
        let outcome = tokio::select! {
            left = &mut member => return left.and(interrupted()),
            Some(error) = failed.recv() => Err(error),
            arrived = arrive(&client, &office.job, goal, &mut reader) => arrived,
            () = shutdown => interrupted(),
        };
        leaving.cancel();
        // If the coordinators do not hear of it, the session expires.
        _ = member.await;
        outcome
    }

    async fn membership<S: Sink>(
        self,
        reader: &mut S,
        new_sink: Box<dyn Fn() -> S + Send + Sync>,
        failures: mpsc::Sender<Error>,
    ) -> Result<Membership<Posts<S>>, Error> {
        let client = self.client.clone();
        // The same check as each range's watch will make, but before anything is claimed.
        drop(client.watch(&self.tables)?);
        let names = self.tables.iter().map(|table| Selection::table(table).name());
        let (tables, mut patience) = (names.collect::<Result<Vec<_>, _>>()?, client.patience());
        let (kind, role) = loop {
            match self.describe(&tables, &patience).await {
                Ok(described) => break described,
                Err(setback) => patience.endure(client.link(), setback).await?,
            }
        };
        let (ledger, topology) =
            (read_ledger(reader, client.timeout()).await?, client.link().topology());
        let mut cursors = ledger.entries().iter().flat_map(|entry| &entry.cursor);
        if cursors.any(|cursor| cursor.is_foreign_to(&topology)) {
            return Err(Error::Invalid(
                "the target has this sink's name from another cluster, which read another \
                 database: give this one a name of its own (--name)"
                    .into(),
            ));
        }
        let highest_seen = ledger.highest_epoch().0;
        let router = Router::open(&client, &self.name).await?;
        let group = router.maps.borrow().clone();
        if let Some(group) = group {
            predecessor::dismiss(&client, &group).await;
        }
        let patience = self.goal.map(|_| client.timeout());
        let job = Job {
            tables,
            patience,
            open: Box::new(move |claim, after| {
                watch(&self.client, &self.tables, claim, after, patience.is_none())
            }),
            goal: watch::Sender::default(),
            arrivals: watch::Sender::default(),
            workers: Arc::default(),
        };
        let office = Arc::new(Office { client: client.clone(), job, kind, new_sink, failures });
        Ok(Membership {
            client,
            address: predecessor::own_address(),
            role,
            router,
            holder: Posts { office, reports: Default::default() },
            highest_seen,
            leaving: CancellationToken::new(),
        })
    }

    /// The kind of the first key column, and the role to join in. With no shard key, a group
    /// stays one range.
    fn describe<'a>(
        &self,
        tables: &'a [TableName],
        patience: &'a Patience,
    ) -> impl Future<Output = Result<(pb::Kind, pb::MemberRole), Setback>> + use<'a> {
        let (client, group, sharded) = (self.client.clone(), self.name.clone(), self.sharded);
        async move {
            let names: Vec<String> = tables.iter().map(TableName::to_string).collect();
            let mut selections: Vec<Selection> = names.iter().map(Into::into).collect();
            let (topology, _) = client.resolve(&Vec::from_iter(&selections)).await?;
            let first = &topology.tables[&tables[0]];
            let kind = key_kinds(&KeyCodec::new(&first.schema)?)[0];
            let mut role = pb::MemberRole { group, tables: names, ..Default::default() };
            role.tables.truncate(TABLES_NAMED_MAX);
            if sharded {
                let shard = |table: Selection| table.shard(KeyRange::default(), vec![kind]);
                selections = selections.into_iter().map(shard).collect();
                client.resolve(&Vec::from_iter(&selections)).await?;
                let shard_key = KeyCodec::of_kinds(&[kind]);
                let cuts = cuts::sample(&client, (&topology, first), &shard_key, patience).await?;
                role.cuts = cuts.into_iter().map(|cut| cut.0).collect();
                role.shard_key = vec![kind.into()];
            }
            Ok((kind, role))
        }
    }
}

/// The coordinators take no more. The names are only for operators.
const TABLES_NAMED_MAX: usize = 64;

fn watch(
    client: &Client,
    tables: &[String],
    claim: &Claim,
    after: Option<&Cursor>,
    outlasts_outages: bool,
) -> Result<Signals, Error> {
    let selections = tables.iter().map(|table| match claim.keys == KeyRange::default() {
        true => Selection::table(table),
        false => Selection::table(table).shard(claim.keys.clone(), vec![claim.kind]),
    });
    let watch = match after {
        Some(cursor) => client.resume(selections, cursor)?,
        None => client.watch(selections)?,
    };
    let news = move |signal| async move {
        match signal {
            Err(Error::Unavailable(why)) if outlasts_outages => {
                tracing::warn!("{why}");
                sleep(OUTAGE_PAUSE).await;
                None
            }
            signal => Some(signal),
        }
    };
    Ok(watch.filter_map(news).boxed())
}

async fn read_ledger(reader: &mut impl Sink, patience: Duration) -> Result<Ledger, Error> {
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
async fn arrive(
    client: &Client,
    job: &Job,
    goal: Option<Goal>,
    reader: &mut impl Sink,
) -> Result<(), Error> {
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
            return Ok(());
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
