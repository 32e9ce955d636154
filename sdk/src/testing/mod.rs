//! The real SDK against an in-memory source, for your own tests. No server and no socket is used.
//!
//! Run a test with `#[tokio::test(start_paused = true)]`. The clock then stands still until the
//! test calls [`Source::advance`] or waits for something, so leases and timeouts take no time.
//! A call that is wrong, such as one that names no table, panics.
//!
//! ```
//! use serde_json::json;
//! use watchd_sdk::testing::Source;
//! use watchd_sdk::{Error, Fresh};
//!
//! #[derive(serde::Deserialize)]
//! struct Price { cents: i64 }
//!
//! # #[tokio::main(flavor = "current_thread", start_paused = true)]
//! # async fn main() -> Result<(), Error> {
//! let source = Source::new();
//! source.create_table("prices", &[("sku", "text")], &[("cents", "bigint")]);
//! source.commit(|rows| rows.put("prices", json!({"sku": "tea", "cents": 250})));
//!
//! let watchd = source.connect().await;
//! let prices = watchd.group("prices").table::<Price>("prices").advertise("a").join().await?;
//! prices.ready().await?;
//! let price = || prices.read("tea", Fresh::Linearizable, |rows| rows.iter().map(|p| p.cents).min());
//! assert_eq!(price().await?.value, Some(250));
//!
//! source.stall();
//! source.commit(|rows| rows.put("prices", json!({"sku": "tea", "cents": 300})));
//! assert!(matches!(price().await, Err(Error::Stale(_))));
//! source.resume();
//! assert_eq!(price().await?.value, Some(300));
//! # Ok(()) }
//! ```

mod coordinator;
mod database;
mod node;
mod sinks;
mod watch_feed;
mod world;

use std::sync::Arc;
use std::time::Duration;

use hyper_util::rt::TokioIo;
use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::sync::{mpsc, watch};
use tokio_util::task::AbortOnDropHandle;
use tonic::transport::{Endpoint, Server};
use watchd_net::{Bearer, Channel, clock};
use watchd_proto::pb::cluster_service_server::ClusterServiceServer;
use watchd_proto::pb::coordinator_service_server::CoordinatorServiceServer;
use watchd_proto::pb::data_service_server::DataServiceServer;
use watchd_proto::pb::sink_service_server::SinkServiceServer;
use watchd_proto::{GroupMap, Key, KeyCodec, SessionId, Version, pb};

pub use self::database::Transaction;
use self::database::{schema_of, text_of};
use self::world::{ADDRESS, LEASE, Service, World};
use crate::{Client, KeyValues, Options};

const PIPE_BYTES: usize = 1 << 20;
/// On the test's clock.
const HANDOFF_TIMEOUT: Duration = Duration::from_secs(60);

/// A database and a watchd cluster in memory. It stops when it is dropped.
///
/// A group starts as one range, which goes to its oldest member. Ranges move only when the test
/// says so, or when their owner goes. Capacities and loads are not looked at.
///
/// The [module](crate::testing) has an example, with a table, commits and a stall.
pub struct Source {
    world: watch::Sender<World>,
    connections: mpsc::UnboundedSender<tokio::io::DuplexStream>,
    _server: AbortOnDropHandle<()>,
    _clock: clock::Simulated,
}

impl Default for Source {
    fn default() -> Self {
        Self::new()
    }
}

impl Source {
    /// It has no tables. Call it on a runtime of one thread, as `#[tokio::test]` makes.
    pub fn new() -> Self {
        let flavor = Handle::current().runtime_flavor();
        assert_eq!(flavor, RuntimeFlavor::CurrentThread, "use #[tokio::test(start_paused = true)]");
        let world = watch::Sender::new(World::new());
        let (connections, mut accepted) = mpsc::unbounded_channel();
        let service = Service(world.clone());
        let incoming = futures::stream::poll_fn(move |context| {
            accepted.poll_recv(context).map(|pipe| pipe.map(std::io::Result::Ok))
        });
        let server = Server::builder()
            .add_service(ClusterServiceServer::new(service.clone()))
            .add_service(CoordinatorServiceServer::new(service.clone()))
            .add_service(SinkServiceServer::new(service.clone()))
            .add_service(DataServiceServer::new(service.clone()))
            .serve_with_incoming(incoming);
        let run = async move { _ = tokio::join!(server, service.expire_leases()) };
        Self {
            world,
            connections,
            _server: AbortOnDropHandle::new(tokio::spawn(run)),
            _clock: clock::Simulated::start(),
        }
    }

    /// A client with the default [`Options`].
    pub async fn connect(&self) -> Client {
        self.connect_with(Options::default()).await
    }

    /// A client with these timeouts.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use watchd_sdk::testing::Source;
    /// # use watchd_sdk::{Error, Options};
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)]
    /// # async fn main() -> Result<(), Error> {
    /// # let source = Source::new();
    /// let watchd = source.connect_with(Options::default().read_timeout(Duration::from_secs(1))).await;
    /// # Ok(()) }
    /// ```
    pub async fn connect_with(&self, options: Options) -> Client {
        let connections = self.connections.clone();
        let connector = tower::service_fn(move |_| {
            let (near, far) = tokio::io::duplex(PIPE_BYTES);
            let sent =
                connections.send(far).map_err(|_| std::io::Error::other("the source was dropped"));
            std::future::ready(sent.map(|()| TokioIo::new(near)))
        });
        let dial = move |_: &str| {
            let pipe = Endpoint::from_static("http://memory")
                .connect_with_connector_lazy(connector.clone());
            Some(Channel::new(pipe, Bearer::default()))
        };
        options.connect_by(Arc::new(dial), ADDRESS).await.expect("the source is running")
    }

    /// Publishes an empty table. Each column is a name and a type as SQL spells it.
    pub fn create_table(&self, table: &str, key: &[(&str, &str)], others: &[(&str, &str)]) {
        self.change(|world| world.create_table(table, key, others));
    }

    /// Commits one transaction, and returns its version.
    pub fn commit(&self, write: impl FnOnce(&mut Transaction)) -> Version {
        let mut transaction = Transaction::default();
        write(&mut transaction);
        self.change(|world| world.commit(transaction))
    }

    /// Commits writes that PostgreSQL does not publish, as while a slot is lost. A watch gets them
    /// as a [`Repair`](crate::Repair) if it asks for patches, and otherwise by a resync.
    pub fn repair(&self, write: impl FnOnce(&mut Transaction)) -> Version {
        self.commit(|transaction| {
            transaction.is_unpublished = true;
            write(transaction);
        })
    }

    /// Adds a column, in which the rows that exist have `default`.
    ///
    /// ```
    /// # use serde_json::json;
    /// # use watchd_sdk::testing::Source;
    /// # use watchd_sdk::Error;
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)]
    /// # async fn main() -> Result<(), Error> {
    /// # let source = Source::new();
    /// # source.create_table("grants", &[("tenant", "int"), ("resource", "text")], &[]);
    /// # source.commit(|rows| rows.put("grants", json!({"tenant": 42, "resource": "report"})));
    /// # let watchd = source.connect().await;
    /// source.add_column("grants", ("level", "int"), 1);
    /// source.rename_column("grants", "level", "rank");
    /// let grant = watchd.get("grants", (42, "report")).await?.value.unwrap();
    /// assert_eq!(grant.text("rank"), Some("1"));
    /// # Ok(()) }
    /// ```
    pub fn add_column(
        &self,
        table: &str,
        column: (&str, &str),
        default: impl serde::Serialize,
    ) -> Version {
        let column = schema_of(&[], &[column]).columns.remove(0);
        let default = serde_json::to_value(default).expect("a default must serialize as JSON");
        let fill = text_of(&default, &column).map(Into::into);
        let slot = pb::Slot { column: Some(column), number: 0, fill };
        self.change(|world| world.alter(table, |slots| slots.push(slot)))
    }

    /// Renames a column. [`add_column`](Self::add_column) has an example.
    pub fn rename_column(&self, table: &str, old: &str, new: &str) -> Version {
        self.alter_column(table, old, |slot| {
            slot.column.iter_mut().for_each(|it| it.name = new.into())
        })
    }

    /// Drops a column that is not in the key.
    pub fn drop_column(&self, table: &str, column: &str) -> Version {
        self.alter_column(table, column, |slot| *slot = pb::Slot::default())
    }

    fn alter_column(&self, table: &str, name: &str, change: impl FnOnce(&mut pb::Slot)) -> Version {
        let has_name =
            |slot: &&mut pb::Slot| slot.column.as_ref().is_some_and(|it| it.name == name);
        let change = |slots: &mut Vec<pb::Slot>| {
            let slot = slots.iter_mut().find(has_name);
            change(slot.unwrap_or_else(|| panic!("there is no column {name:?}")))
        };
        self.change(|world| world.alter(table, change))
    }

    /// What `pg_current_snapshot()::text` would be now, for a stand-in for a SQL loader.
    ///
    /// ```
    /// # use watchd_sdk::testing::Source;
    /// # use watchd_sdk::{Error, Loaded};
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)]
    /// # async fn main() -> Result<(), Error> {
    /// # let source = Source::new();
    /// let loaded = Loaded { value: 250, bytes: 8, snapshot: source.sql_snapshot() };
    /// # Ok(()) }
    /// ```
    pub fn sql_snapshot(&self) -> String {
        format!("{0}:{0}:", self.world.borrow().database.head.0 + 1)
    }

    /// Holds back all that is committed from now on, barriers too.
    pub fn stall(&self) {
        self.change(|world| world.stalled_at = Some(world.visible()));
    }

    /// Ends a stall.
    pub fn resume(&self) {
        self.change(|world| world.stalled_at = None);
    }

    /// Makes every copy of `table` start over from a snapshot.
    ///
    /// ```
    /// # use serde_json::json;
    /// # use watchd_sdk::testing::Source;
    /// # use watchd_sdk::{Error, Signal};
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)]
    /// # async fn main() -> Result<(), Error> {
    /// # let source = Source::new();
    /// # source.create_table("grants", &[("tenant", "int"), ("resource", "text")], &[]);
    /// # source.commit(|rows| rows.put("grants", json!({"tenant": 42, "resource": "report"})));
    /// # let watchd = source.connect().await;
    /// let mut watch = watchd.watch(["grants"])?;
    /// while !matches!(watch.next().await?, Signal::Progress(_)) {}
    /// source.resync("grants");
    /// while !matches!(watch.next().await?, Signal::Resync(..)) {}
    /// # Ok(()) }
    /// ```
    pub fn resync(&self, table: &str) {
        self.change(|world| world.reseed(table));
    }

    /// Moves the clock on. Leases are renewed meanwhile.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use serde_json::json;
    /// # use watchd_sdk::testing::Source;
    /// # use watchd_sdk::{Error, Fresh};
    /// # #[derive(serde::Deserialize)] struct Grant { resource: String }
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)]
    /// # async fn main() -> Result<(), Error> {
    /// # let source = Source::new();
    /// # source.create_table("grants", &[("tenant", "int"), ("resource", "text")], &[]);
    /// # source.commit(|rows| rows.put("grants", json!({"tenant": 42, "resource": "report"})));
    /// # let watchd = source.connect().await;
    /// let grants = watchd.view::<Grant>("grants").await?;
    /// let within = Fresh::Within(Duration::from_secs(10));
    /// grants.read(within).await?;
    /// source.stall();
    /// source.advance(Duration::from_secs(11)).await;
    /// assert!(matches!(grants.read(within).await, Err(Error::Stale(_))));
    /// # Ok(()) }
    /// ```
    pub async fn advance(&self, duration: Duration) {
        tokio::time::sleep(duration).await;
    }

    /// Hands the range that holds `shard_key` to the member that advertises `address`.
    /// Returns once it is granted.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use serde_json::json;
    /// # use watchd_sdk::testing::Source;
    /// # use watchd_sdk::{Error, Fresh};
    /// # #[derive(serde::Deserialize)] struct Grant { resource: String }
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)]
    /// # async fn main() -> Result<(), Error> {
    /// # let source = Source::new();
    /// # source.create_table("grants", &[("tenant", "int"), ("resource", "text")], &[]);
    /// # source.commit(|rows| rows.put("grants", json!({"tenant": 42, "resource": "report"})));
    /// # let a = source.connect().await.group("authz").table::<Grant>("grants").advertise("a").join().await?;
    /// # a.ready().await?;
    /// # let b = source.connect().await.group("authz").table::<Grant>("grants").advertise("b").join().await?;
    /// # b.ready().await?;
    /// source.move_range("authz", 42, "b").await;
    /// source.advance(Duration::from_secs(1)).await;
    /// assert!(matches!(a.read(42, Fresh::Any, |_| ()).await, Err(Error::NotOwner { .. })));
    /// # Ok(()) }
    /// ```
    pub async fn move_range(&self, group: &str, shard_key: impl Into<KeyValues>, address: &str) {
        let key = self.key(group, shard_key);
        let next_owner = self.member(group, address);
        self.change(|world| {
            world.change_group(group, |map, ids| {
                map.direct(&[(map.ranges.get(&key.0).id, Some(next_owner))], ids)
            })
        });
        self.wait_for(group, |map| map.ranges.get(&key.0).owner == Some(next_owner)).await;
    }

    /// Starts a range at `shard_key`. Both halves stay with their owner.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use serde_json::json;
    /// # use watchd_sdk::testing::Source;
    /// # use watchd_sdk::Error;
    /// # #[derive(serde::Deserialize)] struct Grant { resource: String }
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)]
    /// # async fn main() -> Result<(), Error> {
    /// # let source = Source::new();
    /// # source.create_table("grants", &[("tenant", "int"), ("resource", "text")], &[]);
    /// # source.commit(|rows| rows.put("grants", json!({"tenant": 42, "resource": "report"})));
    /// # let watchd = source.connect().await;
    /// # let authz = watchd.group("authz").table::<Grant>("grants").advertise("authz").join().await?;
    /// # authz.ready().await?;
    /// source.split_range("authz", 100).await;
    /// source.advance(Duration::from_secs(1)).await;
    /// assert_eq!(authz.ranges()[1].start, ["100"]);
    /// # Ok(()) }
    /// ```
    pub async fn split_range(&self, group: &str, shard_key: impl Into<KeyValues>) {
        let cut = self.key(group, shard_key);
        self.wait_for(group, |map| map.reshape.is_none() && map.ranges.get(&cut.0).next.is_none())
            .await;
        self.change(|world| {
            world.change_group(group, |map, ids| {
                let (keys, range) = map.ranges.locate(&cut.0);
                map.begin_reshape(
                    vec![(keys.start, range.owner), (cut.clone(), range.owner)],
                    keys.end,
                    ids,
                );
            })
        });
        self.wait_for(group, |map| map.ranges.around(&cut).is_some()).await;
    }

    /// Drops the renewals of the member that advertises `address`, and moves the clock on until its
    /// lease has lapsed and its ranges are taken away. It then joins again, as a real one does.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use serde_json::json;
    /// # use watchd_sdk::testing::Source;
    /// # use watchd_sdk::{Error, Fresh};
    /// # #[derive(serde::Deserialize)] struct Grant { resource: String }
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)]
    /// # async fn main() -> Result<(), Error> {
    /// # let source = Source::new();
    /// # source.create_table("grants", &[("tenant", "int"), ("resource", "text")], &[]);
    /// # source.commit(|rows| rows.put("grants", json!({"tenant": 42, "resource": "report"})));
    /// # let a = source.connect().await.group("authz").table::<Grant>("grants").advertise("a").join().await?;
    /// # a.ready().await?;
    /// # let b = source.connect().await.group("authz").table::<Grant>("grants").advertise("b").join().await?;
    /// # b.ready().await?;
    /// let before = a.read(42, Fresh::Any, |_| ()).await?;
    /// source.expire_lease("authz", "a").await;
    /// source.advance(Duration::from_secs(1)).await;
    /// assert!(b.read(42, Fresh::Any, |_| ()).await?.epoch > before.epoch);
    /// # Ok(()) }
    /// ```
    pub async fn expire_lease(&self, group: &str, address: &str) {
        let member = self.member(group, address);
        self.change(|world| world.cut_off.insert(member));
        self.advance(LEASE).await;
        _ = self.world.subscribe().wait_for(|world| !world.sessions.contains_key(&member)).await;
    }

    fn change<T>(&self, change: impl FnOnce(&mut World) -> T) -> T {
        Service(self.world.clone()).change(change)
    }

    fn key(&self, group: &str, shard_key: impl Into<KeyValues>) -> Key {
        let codec = KeyCodec::of_kinds(&self.world.borrow().group(group).shard_key);
        codec.whole(&shard_key.into().0).expect("the shard key must fit the group")
    }

    fn member(&self, group: &str, address: &str) -> SessionId {
        let world = self.world.borrow();
        let member =
            world.group(group).members.iter().rfind(|(_, member)| member.address == address);
        *member.unwrap_or_else(|| panic!("no member of {group:?} advertises {address:?}")).0
    }

    async fn wait_for(&self, group: &str, done: impl Fn(&GroupMap) -> bool) {
        let mut worlds = self.world.subscribe();
        let waited = tokio::time::timeout(
            HANDOFF_TIMEOUT,
            worlds.wait_for(|world| done(world.group(group))),
        )
        .await;
        assert!(waited.is_ok(), "the handoff has not ended: a member cannot load the range");
    }
}
