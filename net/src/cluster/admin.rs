//! Operations on the cluster itself.

use tonic::Status;
use watchd_proto::pb;
use watchd_proto::pb::operate_request::Operation;

use super::link::{CALL_TIMEOUT, Link};

/// Takes the next step of `operation`, and returns what it still waits for, if anything.
pub async fn operate(link: &Link, operation: Operation) -> Result<Option<String>, Status> {
    let request = &pb::OperateRequest { operation: Some(operation) };
    let call = link.call_leader(CALL_TIMEOUT, |mut leader| async move {
        leader.operate(request.clone()).await
    });
    Ok(Some(call.await?.waiting_for).filter(|waiting| !waiting.is_empty()))
}
