//! Caches that own key ranges.

mod builder;
mod changes;
pub mod cuts;
#[cfg(feature = "tower")]
pub mod forward;
mod handoff_driver;
mod member_view;
pub mod membership;
mod read;
mod router;
mod settings;
mod shard;
mod shards;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use watchd_net::clock;
use watchd_net::cluster::Session;
use watchd_proto::{Epoch, Version};

pub use self::builder::GroupBuilder;
pub use self::changes::{RangeChange, RangeChanges};
use self::member_view::{MemberView, Phase};
use self::membership::Membership;
pub use self::router::Router;
use self::shards::Shards;
use crate::Error;
use crate::cache::tables::ProjectionFactory;
use crate::metrics::{GaugeSource, MemberGauges};

/// This process as a member of a cache group, from [`Client::group`](crate::Client::group).
/// `V` is what a read sees under one shard key.
///
/// The members share the tables by key range. No two own a key at once, and its owners' answers
/// never go back in version when it changes hands. Clones are the same member. Dropping the last
/// one stops it as a crash would, so prefer [`leave`](Self::leave).
///
/// ```no_run
/// # use watchd_sdk::{Error, Fresh};
/// # #[derive(serde::Deserialize)] struct Grant { resource: String }
/// # async fn example(watchd: watchd_sdk::Client) -> Result<(), Error> {
/// let authz = watchd.group("authz").table::<Grant>("grants").advertise("10.0.0.7:8080").join().await?;
/// let tenant = 42;
/// match authz.read(tenant, Fresh::Linearizable, |grants| grants.iter().any(|g| g.resource == "report")).await {
///     Ok(answer) => println!("{} at {}", answer.value, answer.version),
///     Err(Error::NotOwner { owner: Some(peer), .. }) => println!("ask {peer}"),
///     Err(unproved) => println!("deny: {unproved}"),
/// }
/// authz.leave().await
/// # }
/// ```
pub struct Group<V>(Arc<Member<V>>);

struct Member<V> {
    address: String,
    factory: Arc<ProjectionFactory<V>>,
    router: Router,
    phase: watch::Receiver<Phase<V>>,
    was_ready: AtomicBool,
    leaving: CancellationToken,
    left: Shared<BoxFuture<'static, Result<(), Error>>>,
}

impl<V: Send + Sync + 'static> GaugeSource for Member<V> {
    fn gauges(&self) -> MemberGauges {
        self.phase.borrow().view().map_or_else(MemberGauges::default, |view| MemberGauges {
            served_ranges: view.map.ranges.values().filter_map(|range| view.serving(range)).count(),
            bytes: view.shards.values().map(|shard| shard.copy.meter.bytes()).sum(),
            lease: view.lease.remaining(clock::now()),
        })
    }
}

impl<V> Clone for Group<V> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

/// One of a group's ranges, as a member last heard of it.
///
/// ```no_run
/// # use watchd_sdk::{Error, Group, Rows};
/// # #[derive(serde::Deserialize)] struct Grant { resource: String }
/// # async fn example(authz: Group<Rows<Grant>>) -> Result<(), Error> {
/// for range in authz.ranges() {
///     let is_mine = range.owner.as_deref() == Some(authz.address());
///     println!("{:?} to {:?}, epoch {}, mine: {is_mine}", range.start, range.end, range.epoch);
/// }
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GroupRange {
    /// The first shard key, by column. Empty for the first range.
    pub start: Vec<String>,
    /// The first shard key of the next range, if there is one.
    pub end: Option<Vec<String>>,
    /// The address that its owner advertises.
    pub owner: Option<String>,
    /// The fencing token. It rises with every change of owner or bounds.
    pub epoch: Epoch,
    /// The version of this member's copy, if it is serving the range.
    pub version: Option<Version>,
}

impl<V: Send + Sync + 'static> Group<V> {
    fn start(membership: Membership<Shards<V>>, session: Session) -> Self {
        let stopped = |error: tokio::task::JoinError| Err(Error::Unavailable(error.to_string()));
        let client = membership.client.clone();
        let name = membership.role.group.clone();
        let member = Arc::new(Member {
            address: membership.address.clone(),
            factory: membership.handler.factory.clone(),
            router: membership.router.clone(),
            phase: membership.handler.phase.subscribe(),
            was_ready: AtomicBool::new(false),
            leaving: membership.leaving.clone(),
            left: AbortOnDropHandle::new(tokio::spawn(membership.run(session)))
                .map(move |ran| ran.unwrap_or_else(stopped))
                .boxed()
                .shared(),
        });
        client.instruments().register(&name, Arc::<Member<V>>::downgrade(&member));
        Self(member)
    }

    /// The address that this member advertises.
    pub fn address(&self) -> &str {
        &self.0.address
    }

    /// Whether another member that is not leaving advertises the same address.
    #[doc(hidden)]
    pub fn shares_address(&self) -> bool {
        self.0.router.members().iter().filter(|it| **it == self.0.address).count() > 1
    }

    /// For a readiness probe: true from when this member first serves its share of the ranges,
    /// until it leaves or is evicted. Later handoffs and outages do not make it false.
    pub fn is_ready(&self) -> bool {
        let ready_now = self.0.phase.borrow().view().is_some_and(MemberView::is_ready);
        (self.0.was_ready.fetch_or(ready_now, Ordering::Relaxed) || ready_now)
            && !self.0.leaving.is_cancelled()
    }

    /// Waits until it [`is_ready`](Self::is_ready), for as long as its ranges' loads make headway.
    ///
    /// ```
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
    /// let authz = watchd.group("authz").table::<Grant>("grants").advertise("a").join().await?;
    /// authz.ready().await?;
    /// assert!(authz.is_ready());
    /// # Ok(()) }
    /// ```
    pub async fn ready(&self) -> Result<(), Error> {
        let mut phases = self.0.phase.clone();
        let limit = self.0.factory.tables.client.timeout();
        let shards = |phase: &Phase<V>| {
            Vec::from_iter(phase.view().into_iter().flat_map(|view| view.shards.values().cloned()))
        };
        let loaded = || {
            shards(&self.0.phase.borrow())
                .iter()
                .map(|shard| shard.copy.meter.bytes() + 1)
                .sum::<u64>()
        };
        let mut loaded_before = 0;
        let mut deadline = tokio::time::Instant::now() + limit;
        while !self.is_ready() {
            if self.0.leaving.is_cancelled() {
                return Err(Error::Invalid(
                    "this member has left the group, or has been evicted".into(),
                ));
            }
            if !matches!(tokio::time::timeout_at(deadline, phases.changed()).await, Ok(Ok(()))) {
                if std::mem::replace(&mut loaded_before, loaded()) >= loaded_before {
                    let problem =
                        shards(&phases.borrow()).iter().find_map(|shard| shard.copy.problem());
                    let problem = problem.as_deref().unwrap_or("see `watchd status`");
                    return Err(Error::Unavailable(format!(
                        "this member has not been given its ranges within {limit:?}: {problem}"
                    )));
                }
                deadline += limit;
            }
        }
        Ok(())
    }

    /// The group's ranges in key order. Empty while this member has no session.
    pub fn ranges(&self) -> Vec<GroupRange> {
        let phase = self.0.phase.borrow();
        phase
            .view()
            .into_iter()
            .flat_map(|view| view.ranges(&self.0.factory.tables.shard_key))
            .collect()
    }

    /// Tells of each range that this member begins or ceases to serve, starting with those it has.
    /// [`RangeChanges`] has an example.
    pub fn changes(&self) -> RangeChanges<V> {
        RangeChanges::new(self.0.phase.clone(), self.0.factory.tables.shard_key.clone())
    }

    /// Hands this member's ranges to the others, serving each until its next owner has loaded it, and leaves.
    ///
    /// If none is handed off for [`Options::timeout`](crate::Options::timeout), it leaves with an error.
    ///
    /// ```no_run
    /// # use watchd_sdk::{Error, Group, Rows};
    /// # #[derive(serde::Deserialize)] struct Grant { resource: String }
    /// # async fn example(authz: Group<Rows<Grant>>) -> Result<(), Error> {
    /// _ = tokio::signal::ctrl_c().await;
    /// authz.leave().await?; // and only then stop taking requests
    /// # Ok(()) }
    /// ```
    pub async fn leave(&self) -> Result<(), Error> {
        self.0.leaving.cancel();
        self.0.left.clone().await
    }
}
