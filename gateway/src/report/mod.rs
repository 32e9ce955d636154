//! The state of a cluster, as `watchd status` and the dashboard show it.

pub mod coordinators;
pub mod groups;
mod resyncs;
mod sinks;

use std::io::{self, Write};
use std::time::Duration;

use bytesize::ByteSize;
use serde::Serialize;
use watchd_proto::{GroupMap, KeyCodec, Lsn, Malformed, Topology, Version, pb};
use watchd_sdk::Client;
use watchd_sdk::internal::{Patience, Setback};

use self::coordinators::Coordinator;
use self::groups::{Group, start_text};
use self::resyncs::Resync;
use self::sinks::{Horizon, Sink};

#[derive(Serialize)]
pub struct Report {
    leader: String,
    term: u64,
    coordinators: Vec<Coordinator>,
    source: Source,
    nodes: Vec<Node>,
    tables: Vec<Table>,
    groups: Vec<Group>,
    /// Of all the tables together.
    horizon: Option<Horizon>,
    /// Those that are running. Each is among the groups too.
    sinks: Vec<Sink>,
    resyncs: Vec<Resync>,
}

#[derive(Serialize)]
struct Source {
    reader: Option<String>,
    history: Option<String>,
    history_began_because: Option<String>,
    /// How far its WAL is known to reach.
    end: Option<String>,
    received: Option<String>,
    acknowledged: Option<String>,
    retained_wal_bytes: Option<u64>,
    /// The WAL that the reader has yet to receive.
    lag_bytes: Option<u64>,
    histories_lost: u64,
    detached: bool,
    problem: Option<String>,
}

#[derive(Serialize)]
struct Node {
    name: String,
    address: String,
    live: bool,
    zone: Option<String>,
    draining: bool,
    /// It has replicas, and does not hear the reader.
    cut_off: bool,
    /// The WAL between its version and the reader's, as each last reported.
    lag_bytes: Option<u64>,
    log_bytes: u64,
    disk_problem: Option<String>,
    version: Option<String>,
    loading: Vec<pb::Load>,
}

#[derive(Serialize)]
struct Table {
    name: String,
    problem: Option<String>,
    horizon: Option<Horizon>,
    ranges: Vec<Range>,
}

#[derive(Serialize)]
struct Range {
    start: Vec<String>,
    epoch: u64,
    owner: Option<String>,
    standbys: Vec<String>,
    /// The replicas that cannot serve it now.
    not_ready: Vec<String>,
    /// Some of its replicas are being replaced.
    moving: bool,
    bytes: Option<u64>,
    changes_per_second: Option<u64>,
}

/// The leader's account, once there is one.
pub async fn fetch(
    client: &Client,
    timeout: Duration,
) -> Result<pb::StatusResponse, watchd_sdk::Error> {
    let mut patience = Patience::new(timeout);
    loop {
        match client.link().status().await {
            Ok(status) => return Ok(status),
            Err(refusal) => patience.endure(client.link(), Setback::leader(&refusal)).await?,
        }
    }
}

impl Report {
    pub fn new(status: pb::StatusResponse) -> Result<Self, Malformed> {
        let topology = Topology::try_from(status.topology.clone().unwrap_or_default())?;
        let reader = topology.reader.as_ref().map(|reader| reader.node.clone());
        let reading = reader.as_ref().and_then(|node| status.reports.get(node)?.reader.as_ref());
        let streaming = reading.filter(|reading| reading.problem.is_empty());
        let source = Source {
            reader,
            history: topology.source.as_ref().map(|source| format!("{:x}", source.history)),
            history_began_because: topology
                .source
                .as_ref()
                .and_then(|source| Some(source.cause.as_ref()?.to_string())),
            end: reading
                .filter(|reading| reading.source_lsn != 0)
                .map(|reading| Lsn(reading.source_lsn.max(reading.received_lsn)).to_string()),
            received: streaming.map(|reading| Lsn(reading.received_lsn).to_string()),
            acknowledged: streaming.map(|reading| Lsn(reading.acknowledged_lsn).to_string()),
            retained_wal_bytes: reading
                .filter(|reading| reading.source_lsn != 0)
                .map(|reading| reading.retained_bytes),
            lag_bytes: streaming
                .map(|reading| reading.source_lsn.saturating_sub(reading.received_lsn)),
            histories_lost: topology.source.as_ref().map_or(0, |source| source.losses),
            detached: topology.attachment == pb::Attachment::Detached,
            problem: reading
                .map(|reading| reading.problem.clone())
                .filter(|problem| !problem.is_empty()),
        };
        let node = |node: &pb::Node| {
            let report = status.reports.get(&node.name).cloned().unwrap_or_default();
            let version =
                report.frontier.filter(|at| at.lsn != 0).map(|at| Version::from(at).to_string());
            Node {
                name: node.name.clone(),
                address: node.address.clone(),
                live: node.session != 0,
                zone: Some(node.zone.clone()).filter(|zone| !zone.is_empty()),
                draining: node.draining || node.stopping,
                cut_off: report.cut_off,
                lag_bytes: reading.and_then(|reading| report.lag_bytes(reading)),
                log_bytes: report.log_bytes,
                disk_problem: Some(report.disk_problem).filter(|problem| !problem.is_empty()),
                version,
                loading: report.loads,
            }
        };

        let mut tables = Vec::new();
        for (name, table) in &topology.tables {
            let (codec, mut ranges) = (KeyCodec::new(&table.schema)?, Vec::new());
            for (keys, range) in table.ranges.iter() {
                let is_ready = |node: &String| {
                    status
                        .reports
                        .get(node)
                        .is_some_and(|report| report.ready.contains(&range.id.0))
                };
                let usage = range
                    .replicas
                    .first()
                    .and_then(|owner| status.reports.get(owner)?.usage.get(&range.id.0));
                ranges.push(Range {
                    bytes: usage.map(|usage| usage.bytes),
                    changes_per_second: usage.map(|usage| usage.changes_per_second),
                    start: codec.describe(&keys.start.0)?,
                    moving: !range.retiring.is_empty(),
                    epoch: range.epoch.0,
                    owner: range.replicas.first().cloned(),
                    standbys: range.replicas.iter().skip(1).cloned().collect(),
                    not_ready: range
                        .replicas
                        .iter()
                        .filter(|node| !is_ready(node))
                        .cloned()
                        .collect(),
                });
            }
            let name = name.to_string();
            let horizon = Horizon::of(&status, &topology, |table| table == name);
            tables.push(Table { name, problem: None, horizon, ranges });
        }
        for (name, problem) in &topology.refused {
            tables.push(Table {
                name: name.to_string(),
                problem: Some(problem.clone()),
                horizon: None,
                ranges: Vec::new(),
            });
        }
        let (mut groups, mut sinks) = (Vec::new(), Vec::new());
        for group in &status.groups {
            let map: GroupMap = group.group.clone().unwrap_or_default().try_into()?;
            let received = streaming.map(|reading| reading.received_lsn);
            groups.push(Group::new(&map, group));
            sinks.extend(Sink::new(&map, group, &status, &topology, received));
        }
        Ok(Self {
            nodes: topology.nodes.values().map(node).collect(),
            horizon: Horizon::of(&status, &topology, |_| true),
            groups,
            sinks,
            resyncs: Resync::recent(&status),
            leader: status.leader,
            term: status.term,
            coordinators: status.coordinators.into_iter().map(Into::into).collect(),
            source,
            tables,
        })
    }

    pub fn print(&self, out: &mut impl Write) -> io::Result<()> {
        let or_none = |text: &Option<String>| text.clone().unwrap_or_else(|| "none".into());
        let source = &self.source;
        writeln!(out, "leader   {} in term {}", self.leader, self.term)?;
        writeln!(
            out,
            "history  {} ({})",
            or_none(&source.history),
            or_none(&source.history_began_because)
        )?;
        match (&source.problem, &source.received) {
            (Some(problem), _) => {
                writeln!(out, "reader   {}, NOT STREAMING: {problem}", or_none(&source.reader))?
            }
            (None, received) => {
                let (reader, acknowledged) =
                    (or_none(&source.reader), or_none(&source.acknowledged));
                writeln!(
                    out,
                    "reader   {reader}, received {}, acknowledged {acknowledged}",
                    or_none(received)
                )?;
            }
        }
        let size =
            |bytes: Option<u64>| bytes.map_or("?".into(), |bytes| ByteSize(bytes).to_string());
        let (retained, lag, lost) =
            (size(source.retained_wal_bytes), size(source.lag_bytes), source.histories_lost);
        writeln!(
            out,
            "WAL      {retained} retained, {lag} not yet received; histories lost: {lost}"
        )?;
        writeln!(out, "horizon  {}\n", or_none(&self.horizon.as_ref().map(Horizon::to_string)))?;
        for coordinator in &self.coordinators {
            writeln!(out, "{coordinator}")?;
        }
        for node in &self.nodes {
            let state = if node.live {
                format!(
                    "at version {}, lag {}, log {}",
                    or_none(&node.version),
                    size(node.lag_bytes),
                    ByteSize(node.log_bytes)
                )
            } else {
                "DOWN".into()
            };
            let zone = node.zone.as_ref().map(|zone| format!(", zone {zone}")).unwrap_or_default();
            let draining = if node.draining { ", DRAINING" } else { "" };
            let cut_off = if node.cut_off { ", CUT OFF FROM THE READER" } else { "" };
            writeln!(
                out,
                "node {} ({}{zone}) {state}{draining}{cut_off}",
                node.name, node.address
            )?;
            if let Some(problem) = &node.disk_problem {
                writeln!(out, "  {problem}")?;
            }
            for load in &node.loading {
                writeln!(out, "  {}: {}", load.table, load.activity)?;
            }
        }
        for table in &self.tables {
            let refusal =
                table.problem.as_ref().map(|problem| format!(" CANNOT BE WATCHED: {problem}"));
            writeln!(out, "\ntable {}{}", table.name, refusal.unwrap_or_default())?;
            table
                .horizon
                .iter()
                .try_for_each(|horizon| writeln!(out, "  replay horizon {horizon}"))?;
            for range in &table.ranges {
                let mark = |node: &String| {
                    if range.not_ready.contains(node) {
                        format!("{node} (not ready)")
                    } else {
                        node.clone()
                    }
                };
                let standbys = Some(range.standbys.iter().map(mark).collect::<Vec<_>>().join(", "))
                    .filter(|all| !all.is_empty());
                let (start, owner) =
                    (start_text(&range.start), or_none(&range.owner.as_ref().map(mark)));
                writeln!(
                    out,
                    "  from {start:<24} {:>10} {:>6}/s  epoch {}  owner {owner}  standby {}",
                    size(range.bytes),
                    range.changes_per_second.map_or("?".into(), |rate| rate.to_string()),
                    range.epoch,
                    or_none(&standbys)
                )?;
            }
        }
        let is_cache = |group: &&Group| self.sinks.iter().all(|sink| sink.name != group.name);
        self.groups.iter().filter(is_cache).try_for_each(|group| write!(out, "\n{group}"))?;
        self.sinks.iter().try_for_each(|sink| write!(out, "\n{sink}"))?;
        self.resyncs.iter().take(1).try_for_each(|_| writeln!(out))?;
        self.resyncs.iter().try_for_each(|resync| writeln!(out, "{resync}"))
    }
}
