//! Whether the other coordinators can apply a command that older releases lack.

use std::time::Duration;

use futures::future::join_all;
use tonic::Status;
use watchd_net::{Dialer, PROTOCOL_HEADER};
use watchd_proto::pb;
use watchd_proto::pb::coordinator_service_client::CoordinatorServiceClient;
use watchd_proto::transport::endpoint;

use crate::driver::Driver;

const PROBE_TIMEOUT: Duration = Duration::from_millis(750);

/// `None` if the coordinator does not answer.
async fn newest_protocol(dialer: &Dialer, address: &str) -> Option<u32> {
    let mut peer = CoordinatorServiceClient::new(dialer.channel(address, endpoint(address)?));
    let call = peer.status(pb::StatusRequest {});
    // Every release has this call. A follower refuses it, and every answer has the header.
    let refusal = tokio::time::timeout(PROBE_TIMEOUT, call).await.ok()?.err()?;
    let protocols = refusal.metadata().get(PROTOCOL_HEADER)?.to_str().ok()?;
    protocols.split_once('-')?.1.parse().ok()
}

/// `kept` is what an older coordinator could not keep.
pub async fn require_protocol_2(
    driver: &Driver,
    dialer: &Dialer,
    kept: &str,
) -> Result<(), Status> {
    let coordinators = driver.consensus.coordinators();
    let others = coordinators.iter().filter(|one| one.role() != pb::CoordinatorRole::Leader);
    let check = async |other: &pb::Coordinator| match newest_protocol(dialer, &other.address).await
    {
        Some(..2) => Err(Status::aborted(format!(
            "coordinator {} runs an older release, which keeps no {kept}: upgrade it",
            other.address
        ))),
        _ => Ok(()),
    };
    join_all(others.map(check)).await.into_iter().collect()
}
