//! The tables and their ranges, as `status` shows them.

use std::fmt;

use serde::Serialize;
use watchd_proto::{KeyCodec, Malformed, Topology, pb};

use super::groups::start_text;
use super::sinks::Horizon;
use super::{or_none, size};

#[derive(Serialize)]
pub struct Table {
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

impl Table {
    /// Those that are served, then those that are refused.
    pub fn all(status: &pb::StatusResponse, topology: &Topology) -> Result<Vec<Self>, Malformed> {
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
            let horizon = Horizon::of(status, topology, |table| table == name);
            tables.push(Self { name, problem: None, horizon, ranges });
        }
        for (name, problem) in &topology.refused {
            tables.push(Self {
                name: name.to_string(),
                problem: Some(problem.clone()),
                horizon: None,
                ranges: Vec::new(),
            });
        }
        Ok(tables)
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let refusal = self.problem.as_ref().map(|problem| format!(" CANNOT BE WATCHED: {problem}"));
        writeln!(f, "table {}{}", self.name, refusal.unwrap_or_default())?;
        self.horizon.iter().try_for_each(|horizon| writeln!(f, "  replay horizon {horizon}"))?;
        for range in &self.ranges {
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
                f,
                "  from {start:<24} {:>10} {:>6}/s  epoch {}  owner {owner}  standby {}",
                size(range.bytes),
                range.changes_per_second.map_or("?".into(), |rate| rate.to_string()),
                range.epoch,
                or_none(&standbys)
            )?;
        }
        Ok(())
    }
}
