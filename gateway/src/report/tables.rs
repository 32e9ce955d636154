//! The tables and their ranges, as `status` shows them.

use serde::Serialize;
use watchd_health::{Cluster, Health, Verdict};
use watchd_proto::{Assignment, KeyCodec, Malformed};

use super::sinks::Horizon;

#[derive(Serialize)]
pub struct Table {
    pub name: String,
    #[serde(flatten)]
    pub health: Health,
    /// Why it is refused.
    problem: Option<String>,
    pub horizon: Option<Horizon>,
    pub ranges: Vec<Range>,
}

#[derive(Serialize)]
pub struct Range {
    pub start: Vec<String>,
    #[serde(flatten)]
    pub health: Health,
    pub epoch: u64,
    pub owner: Option<String>,
    pub standbys: Vec<String>,
    /// The replicas that cannot serve it now.
    pub not_ready: Vec<String>,
    /// Some of its replicas are being replaced.
    moving: bool,
    pub bytes: Option<u64>,
    pub changes_per_second: Option<u64>,
}

impl Table {
    /// Those that are served, then those that are refused.
    pub fn all(cluster: &Cluster<'_>, verdict: &Verdict) -> Result<Vec<Self>, Malformed> {
        let mut tables = Vec::new();
        for (name, table) in &cluster.topology.tables {
            let name = name.to_string();
            let verdict_on = &verdict.tables[&name];
            let codec = KeyCodec::new(&table.schema)?;
            let mut ranges = Vec::new();
            for ((keys, range), verdict_on) in table.ranges.iter().zip(&verdict_on.ranges) {
                ranges.push(Range::new(
                    codec.describe(&keys.start.0)?,
                    range,
                    verdict_on.health,
                    cluster,
                ));
            }
            let horizon = Horizon::of(cluster, [table]);
            tables.push(Self { name, health: verdict_on.health, problem: None, horizon, ranges });
        }
        for (name, problem) in &cluster.topology.refused {
            let name = name.to_string();
            tables.push(Self {
                health: verdict.tables[&name].health,
                name,
                problem: Some(problem.clone()),
                horizon: None,
                ranges: Vec::new(),
            });
        }
        Ok(tables)
    }
}

impl Range {
    fn new(start: Vec<String>, range: &Assignment, health: Health, cluster: &Cluster<'_>) -> Self {
        let owner = range.replicas.first();
        let usage =
            owner.and_then(|owner| cluster.status.reports.get(owner)?.usage.get(&range.id.0));
        let not_ready = range.replicas.iter().filter(|node| !cluster.is_ready(node, range));
        Self {
            start,
            health,
            epoch: range.epoch.0,
            owner: owner.cloned(),
            standbys: range.replicas.iter().skip(1).cloned().collect(),
            not_ready: not_ready.cloned().collect(),
            moving: !range.retiring.is_empty(),
            bytes: usage.map(|usage| usage.bytes),
            changes_per_second: usage.map(|usage| usage.changes_per_second),
        }
    }
}
