//! The coordinators and the nodes.

use std::collections::{BTreeMap, BTreeSet};

use bytesize::ByteSize;
use watchd_proto::pb;

use crate::problem::{Problems, RootCause, argument};
use crate::state::PartHealth;
use crate::{Cluster, Health, Kind, Lag, Problem, State};

/// A disk is low below both of these.
const DISK_FREE_PERCENT_MIN: u64 = 15;
const DISK_FREE_BYTES_MIN: u64 = 4 << 30;
const DAY_SECONDS: u64 = 86_400;
const CERTIFICATE_DAYS_MIN: u64 = 14;

pub(crate) struct Nodes {
    pub each: BTreeMap<String, PartHealth>,
    /// Why ranges cannot have all of their copies, or have yet to get them back.
    pub shortage: Option<RootCause>,
}

impl Nodes {
    pub fn root_if_down(&self, name: &str) -> Option<RootCause> {
        self.each.get(name).filter(|node| node.health.state == State::Down)?.root
    }

    pub fn first_down(&self) -> Option<RootCause> {
        self.each.keys().find_map(|name| self.root_if_down(name))
    }
}

pub(crate) fn judge_coordinators(cluster: &Cluster<'_>, problems: &mut Problems) {
    let silent = cluster.status.coordinators.iter().filter(|member| !member.heard);
    for address in BTreeSet::from_iter(silent.map(|member| &member.address)) {
        let cause = "the leader does not hear it, so the quorum has one vote less";
        problems.add(
            Problem::new(Kind::CoordinatorSilent, "coordinator", address, cause)
                .fix("Start it again. If its machine is gone, start another and run:")
                .run(format!("watchd membership replace {} NEW_ADDRESS", argument(address))),
        );
    }
}

/// Which nodes are there, and whether they are enough.
pub(crate) fn judge_presence(cluster: &Cluster<'_>, problems: &mut Problems) -> Nodes {
    let Cluster { status, topology, .. } = cluster;
    let with_replicas =
        BTreeSet::from_iter(topology.assignments().flat_map(|range| &range.replicas));
    let mut nodes = Nodes { each: BTreeMap::new(), shortage: None };
    for (name, node) in &topology.nodes {
        let is_silent = status.silent_nodes.contains(name);
        let state = match node {
            pb::Node { draining: true, .. } if !with_replicas.contains(name) => State::Drained,
            _ if node.session == 0 || is_silent => State::Down,
            pb::Node { draining: true, .. } => State::Draining,
            pb::Node { stopping: true, .. } => State::Stopping,
            _ => State::Live,
        };
        let root = (state == State::Down).then(|| {
            let cause = if is_silent { "it has stopped answering" } else { "it is down" };
            problems.add(
                Problem::new(Kind::NodeDown, "node", name, cause)
                    .fix("Start it again. If it is gone for good, run:")
                    .run(format!("watchd drain {} --forget", argument(name))),
            )
        });
        nodes.each.insert(
            name.clone(),
            PartHealth { health: Health { state, lag: Lag::default() }, root },
        );
        if let Some(report) = status.reports.get(name) {
            judge_maintenance(name, report, problems);
        }
    }

    let serving = topology.nodes.values().filter(|node| !node.draining).count();
    let copies = status.copies as usize;
    let too_few = (serving < copies && !topology.nodes.is_empty()).then(|| {
        let cause =
            format!("--copies asks for {copies} nodes that take ranges, and it has {serving}");
        problems.add(Problem::of(Kind::TooFewNodes, "the cluster", cause).fix(
            "Start another node, end a drain with --undo, or lower the coordinators' --copies.",
        ))
    });
    nodes.shortage = too_few.or(nodes.first_down());
    nodes
}

/// Trouble with a node's disk, certificate or files, which does not stop the node yet.
fn judge_maintenance(name: &str, report: &pb::NodeReport, problems: &mut Problems) {
    let mut add = |kind: Kind, cause: String, fix: &str| {
        problems.add(Problem::new(kind, "node", name, cause).fix(fix));
    };
    if !report.disk_problem.is_empty() {
        let fix = "Check or replace its disk, restart it, and run `watchd verify` on the tables.";
        add(Kind::DiskDamaged, report.disk_problem.clone(), fix);
    }
    let free_min = DISK_FREE_BYTES_MIN.min(report.disk_size_bytes / 100 * DISK_FREE_PERCENT_MIN);
    if report.disk_free_bytes < free_min {
        let free = ByteSize(report.disk_free_bytes);
        let cause = format!("its disk has {free} free, and it stops when that is full");
        add(Kind::DiskLow, cause, "Enlarge the disk, add nodes, or lower --retention-size.");
    }
    let days = report.certificate_seconds.map(|seconds| seconds / DAY_SECONDS);
    if let Some(days) = days.filter(|days| *days < CERTIFICATE_DAYS_MIN) {
        let cause = match days {
            0 => "the certificate has expired, or does within a day".into(),
            days => format!("the certificate expires within {} days", days + 1),
        };
        add(Kind::CertificateExpiring, cause, "Issue a new one. It needs no restart.");
    }
    for file in &report.failing_files {
        let cause = format!("its {file} file has changed, and has a mistake");
        add(Kind::ReloadFailing, cause, "Mend the file. The node's log names the mistake.");
    }
}

/// Whether the nodes that have replicas keep up with the reader.
pub(crate) fn judge_progress(
    cluster: &Cluster<'_>,
    source: &PartHealth,
    nodes: &mut Nodes,
    problems: &mut Problems,
) {
    for (name, node) in &mut nodes.each {
        let Some(report) = cluster.status.reports.get(name) else { continue };
        if !report.ready.is_empty() {
            node.health.lag = cluster.lag_at(report.frontier.unwrap_or_default().into());
        }
        // While the reader has nothing to say, no node is to blame for not hearing it.
        if source.root.is_some() || node.health.state == State::Drained {
            continue;
        }
        let lag = node.health.lag;
        let (state, problem) = if report.cut_off {
            let problem =
                Problem::new(Kind::NodeCutOff, "node", name, "it does not hear the reader");
            (State::CutOff, problem.fix("Check the network from it to the reader's node, or run:"))
        } else if lag.seconds_beyond(source.health.lag) >= cluster.lag_seconds_max() {
            let cause = format!("it is {lag} behind the source");
            let problem = Problem::new(Kind::NodeLagging, "node", name, cause);
            (State::Lagging, problem.fix("Check its disk and its CPU, or run:"))
        } else {
            continue;
        };
        node.health.state = state;
        node.root = Some(problems.add(problem.run(format!("watchd drain {}", argument(name)))));
    }
}
