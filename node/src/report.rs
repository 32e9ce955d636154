//! What a node tells the coordinators about itself, with each renewal of its lease.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, UNIX_EPOCH};

use rustix::fs::StatVfs;
use watchd_net::server::Security;
use watchd_proto::faults::wall_clock;
use watchd_proto::{Lsn, Table, TableName, Version, pb};

use crate::follower::FeedContact;
use crate::load::Activity;
use crate::reader::role::CurrentRole;
use crate::serve::{LocalReplicas, Resyncs};
use crate::usage::Usage;

pub struct Reporter {
    pub replicas: Arc<LocalReplicas>,
    pub role: Arc<CurrentRole>,
    pub contact: Arc<FeedContact>,
    pub usage: Arc<Usage>,
    pub resyncs: Arc<Resyncs>,
    pub indexed_revision: Arc<AtomicU64>,
    pub security: Security,
    pub data_dir: PathBuf,
}

impl Reporter {
    /// It leaves out which ranges are ready, since only those that are on disk may be named.
    pub fn report(&self) -> pb::NodeReport {
        let LocalReplicas { store, link, loads, .. } = &*self.replicas;
        let frontier = store.frontier();
        let topology = link.topology();
        let role = self.role.get().ok();
        let load = |(name, table): (&TableName, &Table)| {
            let (Activity::Busy(activity) | Activity::Refused(activity, _)) =
                loads.activity(table.id)?;
            let is_loading = !store.replicas().loading.of_table(table.id).is_empty();
            is_loading.then(|| pb::Load { table: name.to_string(), activity })
        };
        let comparisons = role.iter().flat_map(|role| role.comparisons());
        let replicas = store.replicas();
        let hold = |table: &Table| {
            let broken = replicas.stale.of_table(table.id).iter();
            let breaks = broken
                .filter_map(|(_, it)| Some(Lsn(it.replica.continuity().broken.as_ref()?.after)));
            let visible = breaks.fold(frontier.visible(table.id), Lsn::min);
            (visible < frontier.through).then_some((table.id.0, visible.0))
        };
        let disk = rustix::fs::statvfs(&self.data_dir).ok();
        let disk_bytes = |blocks: fn(&StatVfs) -> u64| {
            disk.as_ref().map_or(0, |disk| blocks(disk).saturating_mul(disk.f_frsize))
        };
        let seconds_until = |expiry: Duration| {
            (UNIX_EPOCH + expiry).duration_since(wall_clock()).unwrap_or_default().as_secs()
        };
        pb::NodeReport {
            frontier: Some(Version { history: frontier.history, lsn: frontier.through }.into()),
            ready: Vec::new(),
            revision: None,
            broken: replicas.broken_ranges.iter().map(|range| range.0).collect(),
            loads: topology.tables.iter().filter_map(load).chain(comparisons).collect(),
            reader: role.map(|role| role.report()),
            usage: self.usage.lock().clone(),
            log_bytes: store.log_bytes(),
            horizons: store.horizons(),
            cut_off: self.contact.is_cut_off(&topology),
            resyncs: self.resyncs.recent(),
            disk_problem: store.disk_problem.lock().clone(),
            held: topology.tables.values().filter_map(hold).collect(),
            lagging: frontier.lagging().map(|table| table.0).collect(),
            indexed_revision: self.indexed_revision.load(Ordering::Relaxed),
            disk_free_bytes: disk_bytes(|disk| disk.f_bavail),
            disk_size_bytes: disk_bytes(|disk| disk.f_blocks),
            certificate_seconds: self.security.certificate_expiry().map(seconds_until),
            failing_files: self.security.failing_files().into_iter().map(str::to_owned).collect(),
        }
    }
}
