//! Describing a sink.

use std::sync::Arc;

use futures::FutureExt;
use futures::future::{self, BoxFuture};
use watchd_proto::{KeyRange, pb};

use super::goal::Goal;
use super::instance::{Exit, Instance};
use super::table_wait::{TableWait, latest};
use super::{Sink, SinkRecord, Task, task};
use crate::{Client, Error, Selection, Table, Version};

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
    instance: Instance,
    shutdown: BoxFuture<'static, ()>,
    waiting: TableWait,
}

impl SinkBuilder {
    pub(crate) fn new(client: Client, name: &str, tables: Vec<Selection>) -> Self {
        Self {
            instance: Instance::new(SinkRecord {
                client,
                name: name.to_owned(),
                tables,
                launched: Default::default(),
            }),
            shutdown: future::pending().boxed(),
            waiting: TableWait::default(),
        }
    }

    /// Shares the keys among all instances, in ranges of the tables' first key column.
    /// Each range then commits alone, and is at a version of its own.
    pub fn sharded(mut self) -> Self {
        self.instance.sharded = true;
        self
    }

    /// Where the sink would get a resync, it gets an [`Alter`](crate::Alter) or a
    /// [`Repair`](crate::Repair) if it can. No commit falls within a repair.
    ///
    /// ```no_run
    /// # use watchd_sdk::sink::Sink;
    /// # use watchd_sdk::{Client, Error};
    /// # async fn example<S: Sink>(watchd: Client, new_sink: fn() -> S) -> Result<(), Error> {
    /// watchd.sink("search", ["products"]).patch().run(new_sink).await?;
    /// # Ok(()) }
    /// ```
    pub fn patch(mut self) -> Self {
        self.instance.signals.mode = pb::WatchMode::Patches;
        self
    }

    /// Its updates and deletes have the [old row](crate::Event::old).
    ///
    /// ```no_run
    /// # use watchd_sdk::sink::Sink;
    /// # use watchd_sdk::{Client, Error};
    /// # async fn example<S: Sink>(watchd: Client, new_sink: fn() -> S) -> Result<(), Error> {
    /// watchd.sink("audit", ["payments"]).keeps_history().old().run(new_sink).await?;
    /// # Ok(()) }
    /// ```
    pub fn old(mut self) -> Self {
        self.instance.signals.wants_old = true;
        self
    }

    /// As [`Selection::events_only`](crate::Selection::events_only).
    #[doc(hidden)]
    pub fn events_only(mut self) -> Self {
        self.instance.signals.mode = pb::WatchMode::Events;
        self.keeps_history()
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
    pub fn until(mut self, version: Version) -> Self {
        self.instance.goal = Some(Goal::Version(version));
        self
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
    pub fn until_now(mut self) -> Self {
        self.instance.goal = Some(Goal::Now);
        self
    }

    /// Ends when `signal` resolves, and lets a standby take over at once.
    pub fn shutdown(self, signal: impl Future<Output = ()> + Send + 'static) -> Self {
        Self { shutdown: signal.boxed(), ..self }
    }

    /// For a sink whose work a snapshot cannot redo, such as one that logs or forwards changes.
    /// If the cluster remembers a commit and [`Sink::claim`] returns no cursor, the sink stops
    /// rather than start anew. To resume instead, see [`SinkRecord`].
    ///
    /// When a table is dropped or leaves the publication, the sink first gets the changes before that.
    ///
    /// ```no_run
    /// # use watchd_sdk::sink::Sink;
    /// # use watchd_sdk::{Client, Error};
    /// # async fn example<S: Sink>(watchd: Client, new_sink: fn() -> S) -> Result<(), Error> {
    /// watchd.sink("audit", ["payments"]).keeps_history().run(new_sink).await?;
    /// # Ok(()) }
    /// ```
    pub fn keeps_history(mut self) -> Self {
        self.instance.signals.keeps_history = true;
        self
    }

    /// What the cluster remembers of this sink, for its [`Sink`]s to ask when they have no cursor.
    ///
    /// ```no_run
    /// # use watchd_sdk::sink::{Sink, SinkRecord};
    /// # use watchd_sdk::{Client, Error};
    /// # async fn example<S: Sink>(watchd: Client, new_sink: fn(SinkRecord) -> S) -> Result<(), Error> {
    /// let emails = watchd.sink("emails", ["signups"]).keeps_history();
    /// let record = emails.record();
    /// emails.run(move || new_sink(record.clone())).await?;
    /// # Ok(()) }
    /// ```
    pub fn record(&self) -> SinkRecord {
        self.instance.record.clone()
    }

    /// Keeps the record of one command and target from being taken for another's.
    #[doc(hidden)]
    pub fn labelled(mut self, command: &str, target: &str) -> Self {
        command.clone_into(&mut self.instance.command);
        target.clone_into(&mut self.instance.target);
        self
    }

    /// Its tables, with the columns that they have now, once none is refused. A sink that keeps
    /// history may get one that has ended, with only its key's columns.
    /// `None` if it was told to end first, and it must not be run then.
    #[doc(hidden)]
    pub async fn tables(&mut self) -> Result<Option<Vec<Table>>, Error> {
        let Self { instance, shutdown, waiting } = self;
        let resolve = async {
            instance.await_tables(waiting).await?;
            // So that they have a column that has only just been added.
            instance.record.client.barrier().await?;
            let topology = instance.await_tables(waiting).await?;
            let names = instance.record.table_names()?.into_iter().enumerate();
            let tables = names.map(|(index, name)| {
                let mut schema = latest(&topology, &name)?.schema.clone();
                let filter = instance.record.tables[index].filter.or_none();
                if let Some(filter) = filter.filter(|_| topology.tables.contains_key(&name)) {
                    schema = filter.project(&schema)?;
                }
                Ok(Table::new(name, index, KeyRange::default(), schema))
            });
            tables.collect()
        };
        let exit = tokio::select! {
            resolved = resolve => match resolved {
                Ok(tables) => return Ok(Some(tables)),
                Err(error) => Exit::Failed(error),
            },
            () = shutdown => Exit::Stopped,
        };
        instance.exit_unjoined(exit, waiting).await.map(|()| None)
    }

    /// Runs until it is told to end or is evicted, or an error needs an operator.
    /// While one of its tables is refused, it waits.
    ///
    /// The cluster remembers where it got to and how it ended, until `watchd sink forget`.
    pub async fn run<S: Sink>(
        self,
        new_sink: impl Fn() -> S + Send + Sync + 'static,
    ) -> Result<(), Error> {
        self.instance.run(Arc::new(new_sink), self.shutdown, self.waiting).await
    }

    /// Like [`Self::run`], for a sink with no tables. Its only goal is [`Self::until_now`].
    #[doc(hidden)]
    pub async fn run_task<T: Task>(
        self,
        new_task: impl Fn() -> T + Send + Sync + 'static,
    ) -> Result<(), Error> {
        task::run(&self.instance, Arc::new(new_task), self.shutdown).await
    }
}
