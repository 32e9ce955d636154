//! A node, as `status` shows it.

use std::fmt;

use bytesize::ByteSize;
use serde::Serialize;
use watchd_proto::{Version, pb};

use super::{or_none, size};

#[derive(Serialize)]
pub struct Node {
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

impl Node {
    pub fn new(
        node: &pb::Node,
        status: &pb::StatusResponse,
        reading: Option<&pb::ReaderReport>,
    ) -> Self {
        let report = status.reports.get(&node.name).cloned().unwrap_or_default();
        let version =
            report.frontier.filter(|at| at.lsn != 0).map(|at| Version::from(at).to_string());
        Self {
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
    }
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = if self.live {
            format!(
                "at version {}, lag {}, log {}",
                or_none(&self.version),
                size(self.lag_bytes),
                ByteSize(self.log_bytes)
            )
        } else {
            "DOWN".into()
        };
        let zone = self.zone.as_ref().map(|zone| format!(", zone {zone}")).unwrap_or_default();
        let draining = if self.draining { ", DRAINING" } else { "" };
        let cut_off = if self.cut_off { ", CUT OFF FROM THE READER" } else { "" };
        writeln!(f, "node {} ({}{zone}) {state}{draining}{cut_off}", self.name, self.address)?;
        if let Some(problem) = &self.disk_problem {
            writeln!(f, "  {problem}")?;
        }
        for load in &self.loading {
            writeln!(f, "  {}: {}", load.table, load.activity)?;
        }
        Ok(())
    }
}
