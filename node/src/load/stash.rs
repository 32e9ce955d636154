//! Bounds on the changes that are kept for replicas whose rows have not come.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::path::Path;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::task::block_in_place;
use watchd_proto::{Lsn, TableId};

use super::status::{Activity, LoadStatus};
use super::target::Target;
use crate::store::{Load, Store, StoreError};

/// What a table's loads may stash before they have a version to copy.
const IDLE_BYTES_MAX: usize = 16 << 20;
pub const INTERVAL: Duration = Duration::from_secs(1);

fn size(loads: &[Load]) -> usize {
    loads.iter().map(|load| load.stashed_bytes.load(Ordering::Relaxed)).sum()
}

/// Between attempts, the loads lose nothing by joining the feed anew: their rows will be newer.
pub fn bound_between_attempts(target: &Target) -> Result<(), StoreError> {
    let loads = target.loads();
    let bytes = size(&loads);
    if bytes > IDLE_BYTES_MAX {
        tracing::info!(bytes, "dropping the changes that were kept for rows that have not come");
        target.restart(&loads)?;
    }
    Ok(())
}

/// For loads that wait for a snapshot. If it returns true, that must be at or above `through`.
pub fn trim(store: &Store, loads: &[Load], through: Lsn) -> Result<bool, StoreError> {
    let is_large = size(loads) > IDLE_BYTES_MAX;
    for load in loads.iter().filter(|_| is_large) {
        block_in_place(|| store.trim_stash(load, through))?;
    }
    Ok(is_large)
}

/// Gives up the load with the largest stash whenever all of them take more room than the disk has left.
pub async fn keep_within_disk(
    store: &Store,
    status: &LoadStatus,
    data_dir: &Path,
) -> Result<Infallible, StoreError> {
    loop {
        tokio::time::sleep(INTERVAL).await;
        let Ok(disk) = rustix::fs::statvfs(data_dir) else { continue };
        give_way(store, status, disk.f_bavail.saturating_mul(disk.f_frsize))?;
    }
}

pub(crate) fn give_way(
    store: &Store,
    status: &LoadStatus,
    free_bytes: u64,
) -> Result<(), StoreError> {
    let replicas = store.replicas();
    let loads_of = |table| replicas.loading.of_table(table).iter().map(|(_, load)| load.clone());
    let tables: BTreeMap<TableId, Vec<Load>> =
        replicas.loading.tables().map(|table| (table, loads_of(table).collect())).collect();
    let total: usize = tables.values().map(|loads| size(loads)).sum();
    let largest = tables.iter().max_by_key(|(_, loads)| size(loads));
    if let Some((table, loads)) = largest.filter(|_| total as u64 > free_bytes) {
        let why = "its load starts over, since the changes that came meanwhile have taken half of the \
                   node's free disk. Give the node more disk";
        tracing::error!(table = table.0, bytes = size(loads), "{why}");
        status.activities.lock().insert(*table, Activity::Busy(why.into()));
        block_in_place(|| loads.iter().try_for_each(|load| store.discard(&load.replica, None)))?;
    }
    Ok(())
}
