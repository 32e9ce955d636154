//! The resyncs that this node has served: counted for its metrics, and named for `status`.

use std::collections::VecDeque;
use std::time::Instant;

use parking_lot::Mutex;
use watchd_net::metrics::{self, IntCounterVec};
use watchd_proto::pb::{self, Reason};
use watchd_proto::{Layout, Lsn, Position, TableId, Topology};

use super::watched_table::describe;

/// Each is of one table and one cause. They go with every renewal.
const RECENT_MAX: usize = 16;

pub struct Resyncs {
    pub counts: IntCounterVec,
    /// The latest last.
    recent: Mutex<VecDeque<(pb::RecentResync, Instant)>>,
}

impl Default for Resyncs {
    fn default() -> Self {
        let help = "Snapshots that this node has begun to send for a resync";
        let counts =
            metrics::counters("watchd_node_resyncs_total", help, "reason", Reason::words());
        Self { counts, recent: Mutex::default() }
    }
}

impl Resyncs {
    pub fn note(&self, reason: Reason, table: TableId, layout: &Layout, topology: &Topology) {
        if reason == Reason::Unspecified {
            return;
        }
        self.counts.with_label_values(&[reason.word()]).inc();
        // Every watch begins with one of these, which would crowd out those that tell of trouble.
        let Some((name, table)) = topology.table_by_id(table).filter(|_| reason != Reason::Initial)
        else {
            return;
        };
        let of_history = topology.source.as_ref().and_then(|source| source.cause.clone());
        let mut causes =
            of_history.into_iter().chain(last_change(layout)).chain([table.cause.clone()]);
        let cause = causes.find(|it| it.reason() == reason);
        let mut resync = pb::RecentResync {
            table: name.to_string(),
            reason: reason.into(),
            detail: cause.map(|cause| cause.detail).unwrap_or_default(),
            count: 1,
            age_millis: 0,
        };
        let mut recent = self.recent.lock();
        let known = recent.iter().position(|(known, _)| {
            (&known.table, known.reason, &known.detail)
                == (&resync.table, resync.reason, &resync.detail)
        });
        resync.count += known.and_then(|at| recent.remove(at)).map_or(0, |(known, _)| known.count);
        recent.push_back((resync, Instant::now()));
        if recent.len() > RECENT_MAX {
            recent.pop_front();
        }
    }

    pub fn recent(&self) -> Vec<pb::RecentResync> {
        let dated = |(resync, at): &(pb::RecentResync, Instant)| pb::RecentResync {
            age_millis: at.elapsed().as_millis() as u64,
            ..resync.clone()
        };
        self.recent.lock().iter().map(dated).collect()
    }
}

/// The latest DDL that a plain watch cannot follow.
fn last_change(layout: &Layout) -> Option<pb::Cause> {
    let broken = layout.stored.breaks.last();
    let later = layout.alters_after(Position::end_of(Lsn(broken.map_or(0, |it| it.after))));
    let altered = later.filter(|(before, alter)| !alter.is_widening(&before.schema)).last();
    let altered = altered
        .map(|(before, alter)| Reason::SchemaChanged.because(describe(&before.schema, &alter)));
    altered.or_else(|| broken?.cause.clone())
}
