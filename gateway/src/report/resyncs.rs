//! The resyncs that the nodes have lately served.

use std::collections::BTreeMap;

use serde::Serialize;
use watchd_proto::pb;

const KEPT: usize = 32;

#[derive(Serialize)]
pub struct Resync {
    pub table: String,
    pub reason: &'static str,
    /// What happened, such as which column was added.
    pub detail: Option<String>,
    /// By the node that served the most, since one resync may ask several.
    pub count: u64,
    /// Of the latest.
    pub seconds_ago: u64,
}

impl Resync {
    /// One for each table and cause, the latest first.
    pub fn recent(status: &pb::StatusResponse) -> Vec<Self> {
        let mut merged = BTreeMap::new();
        for served in status.reports.values().flat_map(|report| &report.resyncs) {
            let none = Self {
                table: served.table.clone(),
                reason: served.reason().word(),
                detail: Some(served.detail.clone()).filter(|detail| !detail.is_empty()),
                count: 0,
                seconds_ago: u64::MAX,
            };
            let known =
                merged.entry((&served.table, served.reason, &served.detail)).or_insert(none);
            known.count = known.count.max(served.count);
            known.seconds_ago = known.seconds_ago.min(served.age_millis / 1000);
        }
        let mut recent = Vec::from_iter(merged.into_values());
        recent.sort_by_key(|resync| resync.seconds_ago);
        recent.truncate(KEPT);
        recent
    }
}
