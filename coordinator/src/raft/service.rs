//! The gRPC service that the other members call.

use std::sync::Arc;
use std::time::Instant;

use openraft::async_runtime::WatchReceiver;
use serde::Serialize;
use tokio::sync::watch;
use tonic::Status;
use watchd_proto::pb::raft_service_server::{RaftService, RaftServiceServer};
use watchd_proto::{pb, planted};

use super::error::NotLeader;
use super::format;
use super::heartbeats::Heartbeats;
use super::local::LocalMember;
use super::messages::{AppendResponse, Caller, MESSAGE_BYTES_MAX, Message, Request};
use super::rollback::{self, RollbackMarker, Witness};
use super::state_machine::Raft;
use super::types::GroupId;
use crate::state::State;

#[derive(Clone)]
pub struct Service {
    pub(super) raft: Raft,
    pub(super) local: Arc<LocalMember>,
    pub(super) heartbeats: Heartbeats,
    pub(super) state: watch::Receiver<Arc<State>>,
    pub(super) rollback: Arc<RollbackMarker>,
}

impl Service {
    pub(super) fn into_server(self) -> RaftServiceServer<Self> {
        RaftServiceServer::new(self)
            .max_encoding_message_size(MESSAGE_BYTES_MAX)
            .max_decoding_message_size(MESSAGE_BYTES_MAX)
    }

    async fn answer(&self, request: Request) -> Result<Vec<u8>, Status> {
        let local = &self.local;
        if !matches!(request, Request::Status(Caller::Empty)) {
            *local.called_at.lock() = Instant::now();
        }
        match request {
            Request::Status(_) => reply(local.status().await),
            Request::To(_, id, _) if id != local.id() => Err(Status::failed_precondition(format!(
                "{} is not member {id}: its data directory was emptied or replaced",
                local.config.address
            ))),
            Request::To(group, _, message) if local.group().await == Ok(Some(group)) => {
                self.deliver(*message).await
            }
            // In a task, so that a caller who hangs up does not release the lock early.
            Request::To(group, _, message) => {
                let delivery = tokio::spawn(self.clone().deliver_if_empty(group, *message));
                delivery.await.map_err(unavailable)?
            }
        }
    }

    async fn deliver_if_empty(self, group: GroupId, message: Message) -> Result<Vec<u8>, Status> {
        let _first_entry = self.local.first_entry.lock().await;
        if self.local.group().await.map_err(unavailable)?.is_some_and(|own| own != group) {
            return Err(Status::failed_precondition("it is a member of another cluster"));
        }
        self.deliver(message).await
    }

    async fn deliver(&self, message: Message) -> Result<Vec<u8>, Status> {
        let raft = &self.raft;
        let own_vote = || raft.server_metrics().borrow_watched().vote;
        if matches!(message, Message::Append(_) | Message::Snapshot(..)) {
            *self.local.led_at.lock() = Some(Instant::now());
        }
        match message {
            Message::Append(request) => {
                reply(raft.append_entries(request).await.map(AppendResponse::from))
            }
            Message::PreVote(request) => reply(raft.pre_vote(request.received(own_vote())).await),
            Message::Vote(request) => reply(raft.vote(request.received(own_vote())).await),
            Message::Snapshot(vote, image) => {
                reply(raft.install_full_snapshot(vote, image.into()).await)
            }
            Message::TransferLeader(request) => {
                if *request.to_node_id() == self.local.id() {
                    tracing::info!("the leader is handing over to this coordinator");
                }
                reply(raft.handle_transfer_leader(request).await)
            }
            Message::RolledBack => {
                self.stop_as_rolled_back(Witness::Leader).await;
                Ok(format::encode(&())?)
            }
        }
    }

    /// Takes no further part, now or after a restart.
    async fn stop_as_rolled_back(&self, witness: Witness) {
        self.rollback.mark(witness);
        // An error means that Raft has stopped already.
        _ = self.raft.shutdown().await;
    }
}

fn unavailable(error: impl ToString) -> Status {
    Status::unavailable(error.to_string())
}

fn reply(result: Result<impl Serialize, impl ToString>) -> Result<Vec<u8>, Status> {
    Ok(format::encode(&result.map_err(unavailable)?)?)
}

#[tonic::async_trait]
impl RaftService for Service {
    async fn call(
        &self,
        request: tonic::Request<pb::CallRequest>,
    ) -> Result<tonic::Response<pb::CallResponse>, Status> {
        let message = self.answer(format::decode(&request.into_inner().message)?).await?.into();
        Ok(pb::CallResponse { message }.into())
    }

    async fn witness(
        &self,
        request: tonic::Request<pb::WitnessRequest>,
    ) -> Result<tonic::Response<pb::WitnessResponse>, Status> {
        if !self.raft.is_leader() {
            return Err(NotLeader::at(&self.raft).into());
        }
        let seen = request.into_inner().seen.unwrap_or_default();
        let is_known = || rollback::has_had(&self.state.borrow(), seen);
        if !is_known() && !planted!(IgnoredDamage) {
            // Our state may only be behind.
            self.heartbeats.confirm().await?;
            if !is_known() {
                self.stop_as_rolled_back(Witness::Node).await;
                return Err(Status::unavailable("its data directory is from an older copy"));
            }
        }
        let state = self.state.borrow();
        let current =
            pb::CounterValue { cluster: state.topology.cluster, counter: state.counter.0 };
        Ok(pb::WitnessResponse { current: Some(current) }.into())
    }
}
