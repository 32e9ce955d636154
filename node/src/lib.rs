//! A watchd node: it stores replicas of ranges, serves watches on them, and may be the reader.
//! This crate is internal to the `watchd` binary.
//!
//! A change goes from `source` (the reader) through `feed` into `store`, and out through `serve`.

mod audit;
mod coordinators;
mod feed;
mod load;
mod metrics;
mod node;
mod serve;
pub mod source;
mod store;
mod usage;
mod witness;

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use tokio::net::TcpListener;
use tokio::task::{JoinSet, block_in_place};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;
use watchd_net::cluster::{Link, Upstream};
use watchd_net::server::Security;
use watchd_proto::faults::wall_clock;
use watchd_proto::transport::endpoint;

use crate::node::Node;
use crate::source::Source;
use crate::source::doctor::{Occasion, Severity};
pub use crate::store::Retention;
use crate::store::{Store, StoreError};

const TRIM_INTERVAL: Duration = Duration::from_secs(1);

pub struct Config {
    /// By default the name that the data directory remembers, or at first `advertise`.
    pub name: Option<String>,
    pub data_dir: PathBuf,
    /// Where others reach this node.
    pub advertise: String,
    pub coordinators: Vec<String>,
    pub source: Source,
    pub retention: Retention,
    /// Empty for a zone of its own.
    pub zone: String,
    /// How long it waits for others to take over, when it is asked to stop.
    pub stop_timeout: Duration,
    pub security: Security,
}

/// Serves on `listener` until `stop` is cancelled. Needs tokio's multi-threaded runtime.
pub async fn run(
    config: Config,
    listener: TcpListener,
    stop: CancellationToken,
) -> anyhow::Result<()> {
    let Config {
        name,
        data_dir,
        advertise,
        coordinators,
        source,
        retention,
        zone,
        stop_timeout,
        security,
    } = config;
    let dialer = security.dialer();
    let dial = Arc::new(move |address: &str| Some(dialer.channel(address, endpoint(address)?)));
    let link =
        Arc::new(Link::new(coordinators, Upstream::Coordinators, dial).context("--coordinators")?);
    let unusable = || {
        format!(
            "cannot use data directory {}: it must be writable, and this node's alone",
            data_dir.display()
        )
    };
    watchd_net::server::claim_data_dir(&data_dir, "node", store::FORMAT)?;
    let store = block_in_place(|| Store::open_or_replace(&data_dir)).with_context(unusable)?;
    let role = watchd_proto::pb::NodeRole { zone, ..store.identify(name, &advertise)? };
    let span = tracing::info_span!("member", node = %role.name);
    let (loads, session, reader, stall, usage, awaiting_feed, places) = Default::default();
    let node = Arc::new(Node {
        name: role.name.clone(),
        link,
        security: security.clone(),
        store,
        source,
        loads,
        spill_dir: data_dir.clone(),
        session,
        reader,
        stall,
        usage,
        awaiting_feed,
        stop_timeout,
        places,
        nudges: Default::default(),
        resyncs: Default::default(),
    });

    // Each is a task of its own, so that waiting for the disk in one does not delay a lease.
    let mut tasks = JoinSet::new();
    tasks.spawn(node.clone().keep_session(advertise, role, stop).instrument(span.clone()));
    let remember = coordinators::remember(node.link.clone(), data_dir.clone());
    tasks.spawn(endless(remember).instrument(span.clone()));
    tasks.spawn(endless(node.clone().keep_reader()).instrument(span.clone()));
    tasks.spawn(endless(feed::follow::run(node.clone())).instrument(span.clone()));
    tasks.spawn(endless(load::run(node.clone())).instrument(span.clone()));
    tasks.spawn(endless(keep_nudging(node.clone())).instrument(span.clone()));
    tasks.spawn(endless(usage::run(node.clone())).instrument(span.clone()));
    tasks.spawn(endless(witness::run(node.clone())).instrument(span.clone()));
    tasks.spawn(endless(keep_trimming(node.clone(), retention)).instrument(span.clone()));
    tasks.spawn(endless(warn_of_source(node.clone())).instrument(span.clone()));
    let (routes, dir) = (serve::routes(node.clone()), data_dir.clone());
    let server = async move {
        match watchd_net::server::serve(listener, security, (node, &dir), routes).await {}
    };
    tasks.spawn(server.instrument(span));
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

async fn endless<E: Into<anyhow::Error>>(
    task: impl Future<Output = Result<Infallible, E>>,
) -> anyhow::Result<()> {
    let Err(error) = task.await;
    Err(error.into())
}

/// Whether a node has joined a cluster from this directory.
pub fn has_joined(data_dir: &Path) -> bool {
    data_dir.join(coordinators::FILE).exists()
}

/// Nothing that it finds stops the node, which can serve what it has until the source is mended.
async fn warn_of_source(node: Arc<Node>) -> anyhow::Result<Infallible> {
    node.link.topologies().wait_for(|now| now.revision != 0 && now.is_attached()).await?;
    let findings = node.source.diagnose(Occasion::Start).await.findings;
    for finding in findings.iter().filter(|finding| finding.severity != Severity::Hint) {
        tracing::warn!("{finding}");
    }
    std::future::pending().await
}

async fn keep_nudging(node: Arc<Node>) -> anyhow::Result<Infallible> {
    node.nudges.run(node.store.frontiers()).await
}

async fn keep_trimming(node: Arc<Node>, retention: Retention) -> anyhow::Result<Infallible> {
    loop {
        tokio::time::sleep(TRIM_INTERVAL).await;
        block_in_place(|| node.store.trim(retention, wall_clock()))?;
    }
}
