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
    let bytes = size(loads);
    if bytes <= IDLE_BYTES_MAX {
        return Ok(false);
    }
    tracing::info!(bytes, "a seed keeps only the latest changes until there is a snapshot");
    block_in_place(|| loads.iter().try_for_each(|load| store.trim_stash(load, through)))?;
    Ok(true)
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

fn give_way(store: &Store, status: &LoadStatus, free_bytes: u64) -> Result<(), StoreError> {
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

#[cfg(test)]
mod tests {
    use watchd_proto::{BatchBuilder, Header, History, Op, Position, RangeId, Span, pb};

    use super::*;
    use crate::store::{Assigned, Assignment, Update};

    #[test]
    fn the_largest_stash_goes_when_all_take_more_than_the_disk_has_left() {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::open(dir.path()).unwrap();
        let span = |table| Span { table: TableId(table), ..Span::default() };
        let ranges =
            [1, 2].map(|id| (RangeId(id), Assigned { span: span(id), repaired: 0 })).into();
        store.assign(&Assignment { history: History(1), ranges, ..Default::default() }).unwrap();
        let tracked = [1, 2].map(|table| pb::TableSchema { table, schema: None }).into();
        let tables = Some(pb::FeedTables { tracked, ..Default::default() });
        store.apply(Update { tables, through: Lsn(10), ..Update::default() }).unwrap();
        let mut events = BatchBuilder::default();
        for (table, bytes) in [(1, 100), (2, 300)] {
            let position = Position { lsn: Lsn(20), ordinal: table };
            let header =
                Header { op: Op::Insert, table: TableId(table), position, ..Header::default() };
            events.push(header, &[], &vec![0; bytes]);
        }
        store
            .apply(Update { events: events.finish(), through: Lsn(20), ..Update::default() })
            .unwrap();

        let status = LoadStatus::default();
        let joined_after = |free_bytes| {
            give_way(&store, &status, free_bytes).unwrap();
            [1, 2].map(|table| store.replicas().loading.of_table(TableId(table))[0].1.joined.0)
        };
        assert_eq!(joined_after(400), [10, 10]);
        assert_eq!(joined_after(399), [10, 20]);
        assert!(status.activity(TableId(2)).is_some() && status.activity(TableId(1)).is_none());
    }
}
