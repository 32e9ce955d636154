//! The entry point.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::de::DeserializeOwned;
use watchd_net::clock;
use watchd_net::cluster::{Link, Retry};
use watchd_proto::{Cursor, KeyCodec, Moment, Row, SourceKind, Span, TableName, Topology, Version};

use crate::barrier::{Barrier, Barriers};
use crate::error::AttemptError;
use crate::lookup::Lookup;
use crate::metrics::Metrics;
use crate::missing_table::missing_table_error;
use crate::sink::SinkBuilder;
use crate::stream::seek::seek;
use crate::{
    Answer, Error, Fresh, GroupBuilder, KeyValues, Options, Router, RowTypes, Rows, Scan,
    Selection, UntypedTables, View, Watch,
};

/// A connection to a cluster, from [`connect`](crate::connect) or [`Options::connect`].
/// Clones share it.
///
/// ```no_run
/// # use watchd_sdk::Error;
/// # async fn example() -> Result<(), Error> {
/// let watchd = watchd_sdk::connect("localhost:7400").await?;
/// let in_a_task = watchd.clone();
/// tokio::spawn(async move { in_a_task.barrier().await });
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Client {
    shared: Arc<Shared>,
    timeout: Duration,
    /// Batches that a watch reads ahead of its consumer. Beyond them, the nodes wait for it.
    pub(crate) read_ahead: usize,
    /// In a gateway: the number of the client that it is serving, or zero if that gave none.
    pub(crate) other_caller: Option<u64>,
}

struct Shared {
    link: Arc<Link>,
    options: Options,
    barriers: Barriers,
    committed_barriers: Barriers,
    metrics: Metrics,
}

impl Client {
    pub(crate) fn new(link: Arc<Link>, options: Options) -> Self {
        let metrics = Metrics::default();
        let barriers = Barriers::new(link.clone(), metrics.barriers.clone());
        let committed_barriers = barriers.committed();
        Self {
            timeout: options.timeout,
            read_ahead: 8,
            other_caller: None,
            shared: Arc::new(Shared { link, options, barriers, committed_barriers, metrics }),
        }
    }

    /// For the gateway on a node, which has a link already.
    #[doc(hidden)]
    pub fn from_link(link: Link) -> Self {
        // It has thousands of watches.
        Self { read_ahead: 1, ..Self::new(Arc::new(link), Options::default()) }
    }

    #[doc(hidden)]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { timeout, ..self.clone() }
    }

    /// Its barriers bring progress at once to the watches of `caller`, on any gateway.
    #[doc(hidden)]
    pub fn on_behalf_of(self, caller: u64) -> Self {
        Self { other_caller: Some(caller), ..self }
    }

    /// Keeps a table in memory, as rows of type `T`. Returns once it is loaded.
    ///
    /// ```no_run
    /// # use watchd_sdk::{Client, Error, Selection};
    /// # async fn example(watchd: Client) -> Result<(), Error> {
    /// #[derive(serde::Deserialize)]
    /// struct Grant { resource: String }
    ///
    /// let all = watchd.view::<Grant>("grants").await?;
    /// let one_tenant = watchd.view::<Grant>(Selection::table("grants").where_eq("tenant_id", 42)).await?;
    /// # Ok(()) }
    /// ```
    pub async fn view<T>(&self, table: impl Into<Selection>) -> Result<View<Rows<T>>, Error>
    where
        T: DeserializeOwned + Send + Sync + 'static,
    {
        View::open(self, vec![table.into()]).await
    }

    /// Keeps several tables in memory, always at one version. `R` is a tuple of their row types.
    ///
    /// ```no_run
    /// # use watchd_sdk::{Client, Error, Fresh};
    /// # #[derive(serde::Deserialize)] struct Grant { resource: String }
    /// # #[derive(serde::Deserialize)] struct Lockdown { resource: String }
    /// # async fn example(watchd: Client) -> Result<(), Error> {
    /// let access = watchd.view_of::<(Grant, Lockdown)>(["grants", "lockdowns"]).await?;
    /// let (grants, lockdowns) = access.read(Fresh::Linearizable).await?.value;
    /// # Ok(()) }
    /// ```
    pub async fn view_of<R: RowTypes>(
        &self,
        tables: impl IntoIterator<Item: Into<Selection>>,
    ) -> Result<View<R::Tables>, Error> {
        View::open(self, tables.into_iter().map(Into::into).collect()).await
    }

    #[doc(hidden)]
    pub async fn untyped_view(&self, tables: Vec<Selection>) -> Result<View<UntypedTables>, Error> {
        View::open(self, tables).await
    }

    /// Begins to describe a cache group to join.
    ///
    /// ```no_run
    /// # use watchd_sdk::{Client, Error};
    /// # #[derive(serde::Deserialize)] struct Grant { resource: String }
    /// # async fn example(watchd: Client) -> Result<(), Error> {
    /// let authz = watchd.group("authz").table::<Grant>("grants").advertise("10.0.0.7:8080");
    /// let authz = authz.join().await?;
    /// # Ok(()) }
    /// ```
    pub fn group(&self, name: &str) -> GroupBuilder {
        GroupBuilder::new(self.clone(), name)
    }

    /// Follows a cache group's map, to find each key's owner without being a member.
    ///
    /// ```no_run
    /// # use watchd_sdk::{Client, Error};
    /// # async fn example(watchd: Client) -> Result<(), Error> {
    /// let owner = watchd.router("authz").await?.owner(42)?;
    /// # Ok(()) }
    /// ```
    pub async fn router(&self, group: &str) -> Result<Router, Error> {
        Router::open(self, group).await
    }

    /// Watches tables, starting with a snapshot of each.
    ///
    /// ```no_run
    /// # use watchd_sdk::{Client, Error, Signal};
    /// # async fn example(watchd: Client) -> Result<(), Error> {
    /// let mut watch = watchd.watch(["grants", "members"])?;
    /// while !matches!(watch.next().await?, Signal::Progress(_)) {} // both snapshots have come
    /// # Ok(()) }
    /// ```
    pub fn watch(&self, tables: impl IntoIterator<Item: Into<Selection>>) -> Result<Watch, Error> {
        Watch::start(self.clone(), tables.into_iter().map(Into::into).collect(), None)
    }

    /// Watches tables strictly after `cursor`. Those that cannot be continued get a resync.
    ///
    /// ```no_run
    /// # use watchd_sdk::{Client, Cursor, Error};
    /// # async fn example(watchd: Client, stored_text: &str) -> Result<(), Error> {
    /// let cursor: Cursor = stored_text.parse()?;
    /// let mut watch = watchd.resume(["grants", "members"], &cursor)?;
    /// # Ok(()) }
    /// ```
    pub fn resume(
        &self,
        tables: impl IntoIterator<Item: Into<Selection>>,
        cursor: &Cursor,
    ) -> Result<Watch, Error> {
        Watch::start(self.clone(), tables.into_iter().map(Into::into).collect(), Some(cursor))
    }

    /// A cursor from which to [`resume`](Self::resume) with the first commit at or after `time`,
    /// by the source's clock. [`Error::BeyondHorizon`] if the nodes' logs do not reach back so far.
    ///
    /// ```no_run
    /// # use std::time::{Duration, SystemTime};
    /// # use watchd_sdk::{Client, Error};
    /// # async fn example(watchd: Client) -> Result<(), Error> {
    /// let an_hour_ago = SystemTime::now() - Duration::from_secs(3600);
    /// let cursor = watchd.cursor_at(["orders"], an_hour_ago).await?;
    /// let mut since_then = watchd.resume(["orders"], &cursor)?;
    /// # Ok(()) }
    /// ```
    pub async fn cursor_at(
        &self,
        tables: impl IntoIterator<Item: Into<Selection>>,
        time: SystemTime,
    ) -> Result<Cursor, Error> {
        let selections: Vec<Selection> = tables.into_iter().map(Into::into).collect();
        let mut retry = self.retry();
        loop {
            match seek(self, &selections, time, &retry).await {
                Ok(cursor) => return Ok(cursor),
                Err(failure) => retry.pause_after(self.link(), failure).await?,
            }
        }
    }

    /// Begins to describe a [`Sink`](crate::sink::Sink) to run. `name` is its cache group's.
    ///
    /// ```no_run
    /// # use watchd_sdk::sink::Sink;
    /// # use watchd_sdk::{Client, Error};
    /// # async fn example<S: Sink>(watchd: Client, new_sink: fn() -> S) -> Result<(), Error> {
    /// watchd.sink("search", ["products"]).run(new_sink).await?;
    /// # Ok(()) }
    /// ```
    pub fn sink(
        &self,
        name: &str,
        tables: impl IntoIterator<Item: Into<Selection>>,
    ) -> SinkBuilder {
        SinkBuilder::new(self.clone(), name, tables.into_iter().map(Into::into).collect())
    }

    /// Reads rows from the nodes, after a barrier.
    ///
    /// ```no_run
    /// # use watchd_sdk::{Client, Error, Selection};
    /// # async fn example(watchd: Client) -> Result<(), Error> {
    /// let mut grants = watchd.scan(Selection::table("grants").where_eq("tenant_id", 42)).await?;
    /// let first = grants.next().await?;
    /// # Ok(()) }
    /// ```
    pub async fn scan(&self, table: impl Into<Selection>) -> Result<Scan, Error> {
        self.scan_with(table, Fresh::Linearizable).await
    }

    /// Like [`scan`](Self::scan), and only as fresh as asked. [`Fresh::Any`] and
    /// [`Fresh::AtLeast`] take no barrier, so they cost the source nothing.
    ///
    /// ```no_run
    /// # use watchd_sdk::{Client, Error, Fresh};
    /// # async fn example(watchd: Client) -> Result<(), Error> {
    /// let mut grants = watchd.scan_with("grants", Fresh::Any).await?;
    /// # Ok(()) }
    /// ```
    pub async fn scan_with(
        &self,
        table: impl Into<Selection>,
        fresh: Fresh,
    ) -> Result<Scan, Error> {
        Scan::open(self, table.into(), fresh).await
    }

    /// Reads one row from its node, after a barrier. A row outside the selection is absent.
    ///
    /// ```no_run
    /// # use watchd_sdk::{Client, Error};
    /// # #[derive(serde::Deserialize)] struct Plan { name: String, seats: u32 }
    /// # async fn example(watchd: Client) -> Result<(), Error> {
    /// if let Some(row) = watchd.get("plans", 7).await?.value {
    ///     let plan: Plan = row.decode()?;
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn get(
        &self,
        table: impl Into<Selection>,
        key: impl Into<KeyValues>,
    ) -> Result<Answer<Option<Row>>, Error> {
        let rows = self.get_many(table, [key], Fresh::Linearizable).await?;
        Ok(rows.map(|mut rows| rows.pop().flatten()))
    }

    /// Reads the rows with some keys from the nodes, all at one version, and only as fresh as asked.
    /// They are in the order of the keys. It takes from 1 to 1,000 keys, whose rows fit in 64 MiB.
    ///
    /// ```no_run
    /// # use watchd_sdk::{Client, Error, Fresh};
    /// # async fn example(watchd: Client) -> Result<(), Error> {
    /// let plans = watchd.get_many("plans", [7, 3], Fresh::Any).await?.value;
    /// let has_plan_3 = plans[1].is_some();
    /// # Ok(()) }
    /// ```
    pub async fn get_many(
        &self,
        table: impl Into<Selection>,
        keys: impl IntoIterator<Item: Into<KeyValues>>,
        fresh: Fresh,
    ) -> Result<Answer<Vec<Option<Row>>>, Error> {
        let keys = Vec::from_iter(keys.into_iter().map(Into::into));
        let found = Lookup::run(self, &table.into(), &keys, fresh).await?;
        Ok(Answer::new(found.rows, found.version))
    }

    /// A version that covers every commit that was visible in PostgreSQL before this call.
    ///
    /// Take one after a commit and read with [`Fresh::AtLeast`](crate::Fresh) to see that commit.
    ///
    /// ```no_run
    /// # use watchd_sdk::{Client, Error, Fresh, Rows, View};
    /// # #[derive(serde::Deserialize)] struct Plan { name: String, seats: u32 }
    /// # async fn example(watchd: Client, plans: View<Rows<Plan>>) -> Result<(), Error> {
    /// // After your transaction has committed:
    /// let written = watchd.barrier().await?;
    /// let with_your_write = plans.read(Fresh::AtLeast(written)).await?;
    /// # Ok(()) }
    /// ```
    pub async fn barrier(&self) -> Result<Version, Error> {
        Ok(self.new_barrier(&mut self.retry()).await?.version)
    }

    /// This client's metrics, in Prometheus's text format. Serve them, or append them to your own.
    ///
    /// ```
    /// # use watchd_sdk::testing::Source;
    /// # use watchd_sdk::Error;
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)]
    /// # async fn main() -> Result<(), Error> {
    /// # let source = Source::new();
    /// # let watchd = source.connect().await;
    /// assert!(watchd.metrics().contains("watchd_sdk_retries_total"));
    /// # Ok(()) }
    /// ```
    pub fn metrics(&self) -> String {
        self.shared.metrics.text()
    }

    pub(crate) fn instruments(&self) -> &Metrics {
        &self.shared.metrics
    }

    pub(crate) async fn new_barrier(&self, retry: &mut Retry) -> Result<Barrier, Error> {
        self.new_barrier_of(self.barriers(), retry).await
    }

    pub(crate) async fn new_committed_barrier(&self, retry: &mut Retry) -> Result<Barrier, Error> {
        self.new_barrier_of(self.committed_barriers(), retry).await
    }

    async fn new_barrier_of(
        &self,
        barriers: &Barriers,
        retry: &mut Retry,
    ) -> Result<Barrier, Error> {
        let began = clock::now();
        loop {
            match self.barrier_of(barriers, began).await {
                Ok(barrier) => return Ok(barrier),
                Err(failure) => retry.pause_after(self.link(), failure).await?,
            }
        }
    }

    pub(crate) fn barriers(&self) -> &Barriers {
        &self.shared.barriers
    }

    pub(crate) fn committed_barriers(&self) -> &Barriers {
        &self.shared.committed_barriers
    }

    #[doc(hidden)]
    pub fn link(&self) -> &Link {
        &self.shared.link
    }

    /// The table as the topology has it, once it has.
    #[doc(hidden)]
    pub async fn table(&self, table: &str) -> Result<(TableName, watchd_proto::Table), Error> {
        let name: TableName = table.parse()?;
        let table = self.await_table(&name).await?.tables[&name].clone();
        Ok((name, table))
    }

    /// Whether the table is served, and has all that the selection names.
    #[doc(hidden)]
    pub async fn check(&self, selection: &Selection) -> Result<(), Error> {
        let mut retry = self.retry();
        while let Err(failure) = self.resolve(&[selection]).await {
            retry.pause_after(self.link(), failure).await?;
        }
        Ok(())
    }

    /// A topology that has the table, once one has.
    #[doc(hidden)]
    pub async fn await_table(&self, name: &TableName) -> Result<Arc<Topology>, Error> {
        let mut retry = self.retry();
        loop {
            match self.topology_with(std::slice::from_ref(name)).await {
                Ok(topology) => return Ok(topology),
                Err(failure) => retry.pause_after(self.link(), failure).await?,
            }
        }
    }

    pub(crate) fn retry(&self) -> Retry {
        Retry::new(self.timeout)
    }

    pub(crate) fn timeout(&self) -> Duration {
        self.timeout
    }

    pub(crate) fn read_timeout(&self) -> Duration {
        self.shared.options.read_timeout
    }

    /// `feature` rests on PostgreSQL's snapshots or WAL.
    pub(crate) fn require_postgres(&self, feature: &str, instead: &str) -> Result<(), Error> {
        match self.link().topology().source_kind() {
            Some(SourceKind::Other) => Err(Error::Invalid(format!(
                "{feature} is only for a PostgreSQL source, and this cluster has another: {instead}"
            ))),
            _ => Ok(()),
        }
    }

    pub(crate) fn check_takes_log_positions(&self) -> Result<(), Error> {
        self.require_postgres("a log position", "after your commit, read with a barrier")
    }

    pub(crate) fn check_takes_sql_loaders(&self) -> Result<(), Error> {
        self.require_postgres("a SQL loader", "use look_aside, which reads through the nodes")
    }

    pub(crate) async fn barrier_since(&self, since: Moment) -> Result<Barrier, AttemptError> {
        self.barrier_of(self.barriers(), since).await
    }

    async fn barrier_of(
        &self,
        barriers: &Barriers,
        since: Moment,
    ) -> Result<Barrier, AttemptError> {
        let late = |_| {
            Err(AttemptError::Wait(
                "the reader has not seen the barrier come back from the source".into(),
            ))
        };
        tokio::time::timeout(self.timeout(), barriers.since(since, self.other_caller))
            .await
            .unwrap_or_else(late)
    }

    /// A topology that has all of the selected tables, and the span that each selection means in it.
    pub(crate) async fn resolve(
        &self,
        selections: &[&Selection],
    ) -> Result<(Arc<Topology>, Vec<Span>), AttemptError> {
        let names =
            selections.iter().map(|selection| selection.name()).collect::<Result<Vec<_>, _>>()?;
        let topology = self.topology_with(&names).await?;
        self.check_columns(&topology, selections).await?;
        let mut spans = Vec::new();
        for (name, selection) in names.iter().zip(selections) {
            let table = &topology.tables[name];
            spans.push(Span {
                table: table.id,
                keys: selection.keys(&KeyCodec::new(&table.schema)?)?,
            });
        }
        Ok((topology, spans))
    }

    pub(crate) async fn check_columns(
        &self,
        topology: &Topology,
        selections: &[&Selection],
    ) -> Result<(), AttemptError> {
        let check = |topology| selections.iter().try_for_each(|it| it.check_columns(topology));
        if check(topology).is_ok() {
            return Ok(());
        }
        // A column may be newer than the topology, as a table may.
        let barrier = Box::pin(self.barrier_of(self.committed_barriers(), clock::now())).await;
        let newer = self.link().topology();
        match check(&newer) {
            Err(misfit) if !barrier.is_ok_and(|barrier| barrier.listing) => Err(misfit.into()),
            _ => Err(AttemptError::Wait("a table's columns are changing".into())),
        }
    }

    pub(crate) async fn topology_with(
        &self,
        names: &[TableName],
    ) -> Result<Arc<Topology>, AttemptError> {
        let missing =
            |topology: &Topology| names.iter().find(|name| !topology.tables.contains_key(name));
        let topology = self.link().topology();
        if missing(&topology).is_none() {
            return Ok(topology);
        }
        // The table may be newer than the topology. A barrier makes the reader look.
        let barrier = Box::pin(self.barrier_of(self.committed_barriers(), clock::now())).await?;
        let topology = self.link().topology();
        match missing(&topology) {
            None => Ok(topology),
            Some(_) if barrier.listing => {
                Err(AttemptError::Wait("the reader is listing the tables".into()))
            }
            Some(name) => Err(missing_table_error(&topology, name.clone())),
        }
    }
}
