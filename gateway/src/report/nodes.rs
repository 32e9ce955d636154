//! A node, as `status` shows it.

use serde::Serialize;
use watchd_health::{Cluster, Health, State};
use watchd_proto::{Version, pb};

#[derive(Serialize)]
pub struct Node {
    pub name: String,
    pub address: String,
    #[serde(flatten)]
    pub health: Health,
    live: bool,
    pub zone: Option<String>,
    draining: bool,
    /// It has replicas, and does not hear a reader that streams.
    cut_off: bool,
    /// How many ranges it owns.
    pub owns: usize,
    pub log_bytes: Option<u64>,
    disk_problem: Option<String>,
    pub version: Option<String>,
    pub loading: Vec<pb::Load>,
}

impl Node {
    pub fn new(node: &pb::Node, cluster: &Cluster<'_>, health: Health) -> Self {
        let report = cluster.status.reports.get(&node.name);
        let frontier = report.and_then(|report| report.frontier).filter(|at| at.lsn != 0);
        let owners = cluster.topology.assignments().filter_map(|range| range.replicas.first());
        Self {
            name: node.name.clone(),
            address: node.address.clone(),
            health,
            live: node.session != 0,
            zone: Some(node.zone.clone()).filter(|zone| !zone.is_empty()),
            draining: node.draining || node.stopping,
            cut_off: health.state == State::CutOff,
            owns: owners.filter(|owner| **owner == node.name).count(),
            log_bytes: report.map(|report| report.log_bytes),
            disk_problem: report.map(|it| it.disk_problem.clone()).filter(|it| !it.is_empty()),
            version: frontier.map(|at| Version::from(at).to_string()),
            loading: report.map(|report| report.loads.clone()).unwrap_or_default(),
        }
    }
}
