//! The resyncs that the nodes have lately served.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use serde::Serialize;
use watchd_proto::pb;

const KEPT: usize = 32;

#[derive(Serialize)]
pub struct Resync {
    table: String,
    reason: &'static str,
    /// By the node that served the most, since one resync may ask several.
    count: u64,
    /// Of the latest.
    seconds_ago: u64,
}

impl Resync {
    /// One for each table and reason, the latest first.
    pub fn recent(status: &pb::StatusResponse) -> Vec<Self> {
        let mut merged = BTreeMap::new();
        for served in status.reports.values().flat_map(|report| &report.resyncs) {
            let (table, reason) = (served.table.clone(), served.reason().word());
            let none = Self { table: table.clone(), reason, count: 0, seconds_ago: u64::MAX };
            let known = merged.entry((table, reason)).or_insert(none);
            known.count = known.count.max(served.count);
            known.seconds_ago = known.seconds_ago.min(served.age_millis / 1000);
        }
        let mut recent = Vec::from_iter(merged.into_values());
        recent.sort_by_key(|resync| resync.seconds_ago);
        recent.truncate(KEPT);
        recent
    }
}

impl fmt::Display for Resync {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ago = humantime::format_duration(Duration::from_secs(self.seconds_ago));
        write!(
            f,
            "resync of {}: {}, {} served, the last {ago} ago",
            self.table, self.reason, self.count
        )
    }
}
