//! Keeps the replicas' indexes as the topology names them, and asks for those that the node declares.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio::task::block_in_place;
use tonic::Code;
use watchd_net::cluster::{Link, operate};
use watchd_proto::TableName;
use watchd_proto::pb::{self, operate_request::Operation};

use crate::store::Store;

/// How soon it notices a new column, or keys that have gone.
const TICK: Duration = Duration::from_secs(1);

/// `built` is set to the newest revision whose indexes every loaded replica has.
pub async fn run(
    link: Arc<Link>,
    store: Arc<Store>,
    built: Arc<AtomicU64>,
) -> anyhow::Result<Infallible> {
    let mut topologies = link.topologies();
    // An empty one would drop every index.
    topologies.wait_for(|topology| topology.revision != 0).await?;
    loop {
        let topology = topologies.borrow_and_update().clone();
        let wanted = topology.indexes.iter().filter_map(|(name, columns)| {
            Some((topology.tables.get(name)?.id, columns.keys().cloned().collect()))
        });
        store.want_indexes(wanted.collect());
        for replica in store.replicas().loaded.clone() {
            if let Some(mut work) = store.plan_indexes(&replica, true)? {
                while block_in_place(|| store.work_on_indexes(&mut work))? {
                    tokio::task::yield_now().await;
                }
            }
        }
        built.store(topology.revision, Ordering::Relaxed);
        let has_others = |newer: &Arc<watchd_proto::Topology>| newer.indexes != topology.indexes;
        _ = tokio::time::timeout(TICK, topologies.wait_for(has_others)).await;
    }
}

/// Adds each index once, if the cluster lacks it.
pub async fn declare(
    link: Arc<Link>,
    indexes: Vec<(TableName, String)>,
) -> anyhow::Result<Infallible> {
    link.topologies().wait_for(|topology| topology.revision != 0).await?;
    for (table, column) in indexes {
        let index = pb::TableColumn { table: table.to_string(), column: column.clone() };
        while !link.topology().has_index(&table, &column) {
            match operate(&link, Operation::AddIndex(index.clone())).await {
                Ok(_) => break,
                Err(refusal) if refusal.code() == Code::FailedPrecondition => {
                    tracing::error!("no index on {column} of {table}: {}", refusal.message());
                    break;
                }
                Err(_) => tokio::time::sleep(TICK).await,
            }
        }
    }
    std::future::pending().await
}
