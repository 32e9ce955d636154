//! The state of a cluster, as `watchd status` and the dashboard show it.

pub mod coordinators;
pub mod groups;
mod nodes;
mod resyncs;
mod sinks;
mod source;
mod tables;

use std::io::{self, Write};
use std::time::Duration;

use bytesize::ByteSize;
use serde::Serialize;
use watchd_proto::{GroupMap, Malformed, Topology, pb};
use watchd_sdk::Client;
use watchd_sdk::internal::{Patience, Setback};

use self::coordinators::Coordinator;
use self::groups::Group;
use self::nodes::Node;
use self::resyncs::Resync;
use self::sinks::{Horizon, Sink};
use self::source::Source;
use self::tables::Table;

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
        let reader = topology.reader.as_ref();
        let reading = reader.and_then(|reader| status.reports.get(&reader.node)?.reader.as_ref());
        let streaming = reading.filter(|reading| reading.problem.is_empty());
        let tables = Table::all(&status, &topology)?;
        let (mut groups, mut sinks) = (Vec::new(), Vec::new());
        for group in &status.groups {
            let map: GroupMap = group.group.clone().unwrap_or_default().try_into()?;
            let received = streaming.map(|reading| reading.received_lsn);
            groups.push(Group::new(&map, group));
            sinks.extend(Sink::new(&map, group, &status, &topology, received));
        }
        Ok(Self {
            source: Source::new(&topology, reading),
            nodes: topology.nodes.values().map(|node| Node::new(node, &status, reading)).collect(),
            horizon: Horizon::of(&status, &topology, |_| true),
            groups,
            sinks,
            resyncs: Resync::recent(&status),
            leader: status.leader,
            term: status.term,
            coordinators: status.coordinators.into_iter().map(Into::into).collect(),
            tables,
        })
    }

    pub fn print(&self, out: &mut impl Write) -> io::Result<()> {
        writeln!(out, "leader   {} in term {}", self.leader, self.term)?;
        write!(out, "{}", self.source)?;
        writeln!(out, "horizon  {}\n", or_none(&self.horizon.as_ref().map(Horizon::to_string)))?;
        for coordinator in &self.coordinators {
            writeln!(out, "{coordinator}")?;
        }
        self.nodes.iter().try_for_each(|node| write!(out, "{node}"))?;
        self.tables.iter().try_for_each(|table| write!(out, "\n{table}"))?;
        let is_cache = |group: &&Group| self.sinks.iter().all(|sink| sink.name != group.name);
        self.groups.iter().filter(is_cache).try_for_each(|group| write!(out, "\n{group}"))?;
        self.sinks.iter().try_for_each(|sink| write!(out, "\n{sink}"))?;
        self.resyncs.iter().take(1).try_for_each(|_| writeln!(out))?;
        self.resyncs.iter().try_for_each(|resync| writeln!(out, "{resync}"))
    }
}

fn or_none(text: &Option<String>) -> String {
    text.clone().unwrap_or_else(|| "none".into())
}

fn size(bytes: Option<u64>) -> String {
    bytes.map_or("?".into(), |bytes| ByteSize(bytes).to_string())
}
