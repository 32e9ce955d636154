//! `watchd explain`: follows one key from the source to its cache.

use std::fmt;
use std::io::{self, Write};
use std::time::Duration;

use clap::Args;
use serde::Serialize;
use tokio::time::{Instant, sleep, timeout};
use watchd_gateway::report::fetch;
use watchd_gateway::report::groups::{Handoff, Range, copy_of, start_text};
use watchd_proto::{GroupMap, Key, KeyRange, Topology, Version, pb};

use super::{GroupKey, group_named};

const BARRIER_TIMEOUT: Duration = Duration::from_secs(3);
/// Nodes and caches report with each renewal, so what is merely in flight has shown up by then.
const REPORTS_TIMEOUT: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(100);

#[derive(Args)]
pub struct Explain {
    #[command(flatten)]
    at: GroupKey,
    /// Print one JSON object
    #[arg(long, env = "WATCHD_JSON", value_parser = clap::builder::BoolishValueParser::new())]
    json: bool,
}

#[derive(Serialize)]
struct Explanation {
    range: Range,
    /// A barrier taken when the command began.
    source_version: Option<String>,
    nodes: Vec<Replica>,
    cache_version: Option<String>,
    /// The first step on the way that has not reached the source's version.
    held_back_by: Option<String>,
    handoffs: Vec<Handoff>,
}

#[derive(Serialize, PartialEq, Eq, PartialOrd, Ord)]
struct Replica {
    table: String,
    node: String,
    version: Option<String>,
    #[serde(skip)]
    is_current: bool,
}

impl Explain {
    pub async fn run(self) -> anyhow::Result<()> {
        let GroupKey { group, connection, .. } = &self.at;
        let client = connection.connect().await?;
        let key =
            self.at.encode(&group_named(&fetch(&client, connection.timeout).await?, group)?.0)?;
        let source = timeout(BARRIER_TIMEOUT, client.barrier()).await.ok().and_then(Result::ok);
        let deadline = Instant::now() + REPORTS_TIMEOUT;
        let explanation = loop {
            let explanation =
                Explanation::new(&fetch(&client, connection.timeout).await?, group, &key, source)?;
            if explanation.held_back_by.is_none() || source.is_none() || Instant::now() >= deadline
            {
                break explanation;
            }
            sleep(POLL).await;
        };
        let text = if self.json {
            serde_json::to_string(&explanation)? + "\n"
        } else {
            explanation.to_string()
        };
        Ok(io::stdout().write_all(text.as_bytes())?)
    }
}

fn has_reached(at: Option<pb::Version>, source: Option<Version>) -> bool {
    at.zip(source).is_some_and(|(at, source)| Version::from(at) >= source)
}

fn text(version: Option<pb::Version>) -> Option<String> {
    version.map(|version| Version::from(version).to_string())
}

/// The nodes that own the key's rows, in the tables of the member that has or is to have it.
fn replicas(
    status: &pb::StatusResponse,
    topology: &Topology,
    map: &GroupMap,
    key: &Key,
    source: Option<Version>,
) -> Vec<Replica> {
    let range = map.ranges.get(&key.0);
    let member = range
        .owner
        .or(range.next)
        .and_then(|id| map.members.get(&id))
        .or(map.members.values().next());
    let rows = match member.is_some_and(|member| member.has_shard_column) {
        true => KeyRange::default(),
        false => KeyRange::prefixed(key.clone()),
    };
    let mut replicas = Vec::new();
    for name in member.iter().flat_map(|member| &member.tables) {
        let table = name.parse().ok().and_then(|name| topology.tables.get(&name));
        for (_, range) in table.iter().flat_map(|table| table.ranges.overlapping(&rows)) {
            let node = range.replicas.first().cloned().unwrap_or_else(|| "none".into());
            let report =
                status.reports.get(&node).filter(|report| report.ready.contains(&range.id.0));
            let at = report.and_then(|report| report.frontier);
            replicas.push(Replica {
                table: name.clone(),
                node,
                version: text(at),
                is_current: has_reached(at, source),
            });
        }
    }
    replicas.sort();
    replicas.dedup();
    replicas
}

impl Explanation {
    fn new(
        status: &pb::StatusResponse,
        group: &str,
        key: &Key,
        source: Option<Version>,
    ) -> anyhow::Result<Self> {
        let (map, reports) = group_named(status, group)?;
        let topology = Topology::try_from(status.topology.clone().unwrap_or_default())?;
        let (keys, ownership) = map.ranges.locate(&key.0);
        let nodes = replicas(status, &topology, &map, key, source);
        let copy = copy_of(&reports, ownership.owner.or(ownership.next), ownership);
        let problem = copy.map(|copy| copy.problem.as_str()).filter(|problem| !problem.is_empty());
        let of_cache = |otherwise| Some(format!("the cache: {}", problem.unwrap_or(otherwise)));

        let held_back_by = if source.is_none() {
            let reader = topology
                .reader
                .as_ref()
                .and_then(|reader| status.reports.get(&reader.node)?.reader.as_ref());
            let problem =
                reader.map(|reader| reader.problem.as_str()).filter(|problem| !problem.is_empty());
            Some(format!("the source: {}", problem.unwrap_or("no barrier has come back from it")))
        } else if let Some(Replica { table, node, version, .. }) =
            nodes.iter().find(|node| !node.is_current)
        {
            let state = if version.is_some() {
                "is behind the source"
            } else {
                "is down, or is still loading it"
            };
            Some(format!("node {node}, which owns the key in {table}, {state}"))
        } else if ownership.owner.is_none() {
            of_cache(if ownership.next.is_some() {
                "the range is being loaded"
            } else {
                "no member has room for the range"
            })
        } else if ownership.releasing {
            of_cache("the owner has not released the range")
        } else if !has_reached(copy.and_then(|copy| copy.version), source) {
            of_cache("its watch is behind, or the member has stopped reporting")
        } else if !copy.is_some_and(|copy| copy.serving) {
            of_cache("the owner has not reached what the last one served")
        } else {
            None
        };
        let concerns = |handoff: &&pb::Handoff| {
            handoff.start <= key.0 && handoff.end.as_ref().is_none_or(|end| key.0 < *end)
        };
        Ok(Self {
            range: Range::new(&map, &reports, &keys, ownership),
            source_version: source.as_ref().map(Version::to_string),
            nodes,
            cache_version: text(copy.and_then(|copy| copy.version)),
            held_back_by,
            handoffs: reports
                .handoffs
                .iter()
                .filter(concerns)
                .map(|handoff| Handoff::new(&map, handoff))
                .collect(),
        })
    }
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let or_unknown =
            |version: &Option<String>| version.clone().unwrap_or_else(|| "unknown".into());
        writeln!(f, "range    from {}  {}", start_text(&self.range.start), self.range)?;
        writeln!(f, "source   {}", or_unknown(&self.source_version))?;
        for Replica { table, node, version, .. } in &self.nodes {
            writeln!(f, "node     {}  {node}, for {table}", or_unknown(version))?;
        }
        writeln!(f, "cache    {}", or_unknown(&self.cache_version))?;
        match &self.held_back_by {
            Some(cause) => writeln!(f, "HELD BACK by {cause}")?,
            None => writeln!(f, "The cache has every commit from before this command.")?,
        }
        self.handoffs.iter().try_for_each(|handoff| writeln!(f, "handoff  {handoff}"))
    }
}
