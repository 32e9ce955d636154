//! Remembers how far the coordinators have got, so that they notice if they go back.
//!
//! A data directory that was put back from an older copy is intact, and only others can tell that it is old.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::block_in_place;
use watchd_net::cluster::CALL_TIMEOUT;
use watchd_proto::pb;
use watchd_proto::pb::raft_service_client::RaftServiceClient;

use crate::node::Node;
use crate::store::StoreError;

const INTERVAL: Duration = Duration::from_millis(500);

pub async fn run(node: Arc<Node>) -> Result<Infallible, StoreError> {
    let mut topologies = node.link.topologies();
    loop {
        exchange(&node).await?;
        _ = tokio::time::timeout(INTERVAL, topologies.changed()).await;
    }
}

/// Tells the leader, if there is one, what this node has seen. Returns the latest counter that it knows of.
pub async fn exchange(node: &Node) -> Result<u64, StoreError> {
    let seen = block_in_place(|| node.store.witnessed())?;
    let call = |channel| async move {
        RaftServiceClient::new(channel).witness(pb::WitnessRequest { seen: Some(seen) }).await
    };
    let answer = node.link.call_leader_on(CALL_TIMEOUT, call).await;
    // A new cluster's counter passes ours when we open a session, and until then ours is worth more.
    match answer.ok().and_then(|answer| answer.current) {
        Some(current) if current.counter > seen.counter => {
            block_in_place(|| node.store.witness(current))?;
            Ok(current.counter)
        }
        _ => Ok(seen.counter),
    }
}
