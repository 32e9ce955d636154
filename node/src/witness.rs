//! Remembers how far the coordinators have got, so that they notice if they go back.
//!
//! A data directory that was put back from an older copy is intact, and only others can tell that it is old.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::block_in_place;
use watchd_net::cluster::{CALL_TIMEOUT, Link};
use watchd_proto::pb;
use watchd_proto::pb::raft_service_client::RaftServiceClient;

use crate::store::{Store, StoreError};

const INTERVAL: Duration = Duration::from_millis(500);

pub async fn run(link: Arc<Link>, store: Arc<Store>) -> Result<Infallible, StoreError> {
    let mut topologies = link.topologies();
    loop {
        exchange(&link, &store).await?;
        _ = tokio::time::timeout(INTERVAL, topologies.changed()).await;
    }
}

/// Tells the leader, if there is one, what this node has seen. Returns the latest counter that it knows of.
pub async fn exchange(link: &Link, store: &Store) -> Result<u64, StoreError> {
    let seen = block_in_place(|| store.witnessed())?;
    let call = |channel| async move {
        RaftServiceClient::new(channel).witness(pb::WitnessRequest { seen: Some(seen) }).await
    };
    let answer = link.call_leader_on(CALL_TIMEOUT, call).await;
    // A new cluster's counter passes ours when we open a session, and until then ours is worth more.
    match answer.ok().and_then(|answer| answer.current) {
        Some(current) if current.counter > seen.counter => {
            block_in_place(|| store.witness(current))?;
            Ok(current.counter)
        }
        _ => Ok(seen.counter),
    }
}
