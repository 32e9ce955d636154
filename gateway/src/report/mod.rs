//! The state of a cluster and the verdict on it, as `watchd status` and the dashboard show them.

pub mod coordinators;
pub mod groups;
mod nodes;
mod resyncs;
mod sinks;
mod source;
mod tables;
mod text;

use std::time::Duration;

use serde::Serialize;
use watchd_health::{Cluster, Problem, Verdict};
use watchd_net::cluster::Retry;
use watchd_proto::{Malformed, pb};
use watchd_sdk::Client;

use self::coordinators::Coordinator;
use self::groups::Group;
use self::nodes::Node;
use self::resyncs::Resync;
use self::sinks::{Horizon, Sink};
use self::source::Source;
use self::tables::Table;
pub use self::text::Detail;

#[derive(Serialize)]
pub struct Report {
    healthy: bool,
    problems: Vec<Problem>,
    leader: String,
    term: u64,
    coordinators: Vec<Coordinator>,
    source: Source,
    nodes: Vec<Node>,
    tables: Vec<Table>,
    groups: Vec<Group>,
    /// Of all the tables together.
    horizon: Option<Horizon>,
    /// Those that are running are among the groups too.
    sinks: Vec<Sink>,
    resyncs: Vec<Resync>,
}

/// The cluster's status, once a leader answers.
pub async fn fetch(
    client: &Client,
    timeout: Duration,
) -> Result<pb::StatusResponse, watchd_sdk::Error> {
    Ok(Retry::new(timeout).status(client.link()).await?)
}

impl Report {
    pub fn new(status: pb::StatusResponse) -> Result<Self, Malformed> {
        let cluster = Cluster::new(&status)?;
        let verdict = Verdict::on(&cluster);
        let topology = &cluster.topology;
        let node = |node: &pb::Node| Node::new(node, &cluster, verdict.nodes[&node.name]);
        Ok(Self {
            leader: status.leader.clone(),
            term: status.term,
            coordinators: status.coordinators.iter().cloned().map(Into::into).collect(),
            source: Source::new(&cluster, verdict.source),
            nodes: topology.nodes.values().map(node).collect(),
            tables: Table::all(&cluster, &verdict)?,
            groups: (cluster.groups.iter())
                .map(|(map, group)| Group::new(map, group, verdict.caches.get(&map.name)))
                .collect(),
            horizon: Horizon::of(&cluster, topology.tables.values()),
            sinks: (verdict.sinks.into_iter())
                .map(|(name, sink)| Sink::new(name, sink, &cluster))
                .collect(),
            resyncs: Resync::recent(&status),
            healthy: verdict.problems.is_empty(),
            problems: verdict.problems,
        })
    }
}
