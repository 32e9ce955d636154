//! Builds a node's parts, and runs them until one ends.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use anyhow::Context;
use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::{JoinSet, block_in_place};
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;
use tracing::Instrument;
use watchd_net::cluster::{BadEndpoint, Link, Upstream};
use watchd_net::server::Security;
use watchd_proto::faults::wall_clock;
use watchd_proto::transport::endpoint;
use watchd_proto::{TableName, pb};
use watchd_source::Source;

use crate::comparison::Comparer;
use crate::demand::Demand;
use crate::follower::{FeedContact, Follower};
use crate::lease::Leases;
use crate::load::{LoadStatus, Loaders};
use crate::membership::Membership;
use crate::metrics::Metrics;
use crate::progress::ProgressNotifier;
use crate::reader::ReaderSettings;
use crate::reader::driver::Driver;
use crate::reader::role::CurrentRole;
use crate::report::Reporter;
use crate::serve::{ConcurrencyLimits, LocalReplicas, Resyncs, RowSender, Service};
use crate::store::{FORMAT, Retention, Store, StoreError};
use crate::usage::Usage;
use crate::{coordinators, indexing, usage, witness};

const TRIM_INTERVAL: Duration = Duration::from_secs(1);

pub struct Config {
    /// By default the name that the data directory remembers, or at first `advertise`.
    pub name: Option<String>,
    pub data_dir: PathBuf,
    /// Where others reach this node.
    pub advertise: String,
    /// From [`link_to`].
    pub link: Link,
    pub source: Arc<dyn Source>,
    pub reader: ReaderSettings,
    pub retention: Retention,
    /// The tables and columns that it adds indexes on when it starts.
    pub indexes: Vec<(TableName, String)>,
    /// Empty for a zone of its own.
    pub zone: String,
    /// How long it waits for others to take over, when it is asked to stop.
    pub stop_timeout: Duration,
    pub security: Security,
    /// What its port serves beside the node's own services.
    pub routes: Routes,
}

/// A node's connections to its cluster.
pub fn link_to(coordinators: Vec<String>, security: &Security) -> Result<Link, BadEndpoint> {
    let dialer = security.dialer();
    let dial = Arc::new(move |address: &str| Some(dialer.channel(address, endpoint(address)?)));
    Link::new(coordinators, Upstream::Coordinators, dial)
}

/// Serves on `listener` until `stop` is cancelled. Needs tokio's multi-threaded runtime.
pub async fn run(
    config: Config,
    listener: TcpListener,
    stop: CancellationToken,
) -> anyhow::Result<()> {
    let data_dir = config.data_dir.clone();
    let unusable = || {
        format!(
            "cannot use data directory {}: it must be writable, and this node's alone",
            data_dir.display()
        )
    };
    watchd_net::server::claim_data_dir(&data_dir, "node", FORMAT)?;
    let store = block_in_place(|| Store::open_or_replace(&data_dir)).with_context(unusable)?;
    let identity = store.identify(config.name.clone(), &config.advertise)?;
    let span = tracing::info_span!("member", node = %identity.name);

    // Each is a task of its own, so that waiting for the disk in one does not delay a lease.
    let mut tasks = JoinSet::new();
    for part in parts(config, Arc::new(store), identity, listener, stop) {
        tasks.spawn(part.instrument(span.clone()));
    }
    let first_ended = tasks.join_next().await;
    tasks.shutdown().await;
    first_ended.transpose()?.unwrap_or(Ok(())).map_err(|error| {
        match error.downcast_ref::<StoreError>() {
            Some(failure) => {
                let advice = Store::note_failure(&data_dir, failure);
                error.context(advice)
            }
            None => error,
        }
    })
}

type Part = BoxFuture<'static, anyhow::Result<()>>;

fn parts(
    config: Config,
    store: Arc<Store>,
    identity: pb::NodeRole,
    listener: TcpListener,
    stop: CancellationToken,
) -> Vec<Part> {
    let Config { data_dir, source, security, .. } = config;
    let link = Arc::new(config.link);
    let name = identity.name.clone();
    let sessions = watch::Sender::default();
    let leases = Leases(sessions.subscribe());
    let role = Arc::<CurrentRole>::default();
    let loads = Arc::<LoadStatus>::default();
    let contact = Arc::<FeedContact>::default();
    let progress = Arc::<ProgressNotifier>::default();
    let limits = Arc::<ConcurrencyLimits>::default();
    let resyncs = Arc::<Resyncs>::default();
    let demand = Demand::default();
    let indexed_revision = Arc::<AtomicU64>::default();
    let usage = Arc::<Usage>::default();
    let comparer = Comparer { link: link.clone(), source: source.clone(), loads: loads.clone() };
    let replicas = Arc::new(LocalReplicas {
        store: store.clone(),
        link: link.clone(),
        loads: loads.clone(),
        demand: demand.clone(),
    });

    let reader = Driver::new(
        config.reader,
        source.clone(),
        link.clone(),
        comparer.clone(),
        role.clone(),
        data_dir.clone(),
    );
    let (followed, followed_revisions) = watch::channel(0);
    let follower = Follower {
        followed,
        demand,
        node: name.clone(),
        link: link.clone(),
        store: store.clone(),
        role: role.clone(),
        contact: contact.clone(),
        progress: progress.clone(),
    };
    let service = Service {
        name: name.clone(),
        rows: Arc::new(RowSender::new(replicas.clone(), resyncs.clone())),
        replicas: replicas.clone(),
        limits: limits.clone(),
        progress: progress.clone(),
        contact: contact.clone(),
        role: role.clone(),
        leases: leases.clone(),
        comparer,
        followed: followed_revisions.clone(),
    };
    let reporter = Arc::new(Reporter {
        replicas,
        role,
        contact,
        usage: usage.clone(),
        resyncs,
        indexed_revision: indexed_revision.clone(),
        security: security.clone(),
        data_dir: data_dir.clone(),
    });
    let metrics = Arc::new(Metrics {
        reporter: reporter.clone(),
        leases: leases.clone(),
        limits,
        source: source.clone(),
    });
    let membership = Membership {
        link: link.clone(),
        store: store.clone(),
        reporter,
        sessions,
        followed: followed_revisions,
        address: config.advertise,
        role: pb::NodeRole { zone: config.zone, ..identity },
        stop_timeout: config.stop_timeout,
    };
    let routes = service.add_to(config.routes);
    vec![
        membership.run(stop).boxed(),
        endless(reader.run(leases)),
        endless(follower.run()),
        endless(Loaders::new(name.clone(), link.clone(), source.clone()).run(
            store.clone(),
            loads,
            data_dir.clone(),
        )),
        endless(progress.run(store.frontiers())),
        endless(usage::run(name, link.clone(), store.clone(), usage)),
        endless(indexing::run(link.clone(), store.clone(), indexed_revision)),
        endless(indexing::declare(link.clone(), config.indexes)),
        endless(witness::run(link.clone(), store.clone())),
        endless(coordinators::remember(link.clone(), data_dir.clone())),
        endless(keep_trimming(store, config.retention)),
        endless(warn_of_source(link, source)),
        Box::pin(async move {
            match watchd_net::server::serve(listener, security, (metrics, &data_dir), routes).await {}
        }),
    ]
}

fn endless<E: Into<anyhow::Error>>(
    task: impl Future<Output = Result<Infallible, E>> + Send + 'static,
) -> Part {
    task.map(|Err(error)| Err(error.into())).boxed()
}

/// Nothing that it finds stops the node, which can serve what it has until the source is mended.
async fn warn_of_source(link: Arc<Link>, source: Arc<dyn Source>) -> anyhow::Result<Infallible> {
    link.topologies().wait_for(|now| now.revision != 0 && now.is_attached()).await?;
    for warning in source.warnings().await {
        tracing::warn!("{warning}");
    }
    std::future::pending().await
}

async fn keep_trimming(store: Arc<Store>, retention: Retention) -> anyhow::Result<Infallible> {
    loop {
        tokio::time::sleep(TRIM_INTERVAL).await;
        block_in_place(|| store.trim(retention, wall_clock()))?;
    }
}
