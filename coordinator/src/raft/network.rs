//! Calls to the other members, over gRPC.

use std::collections::{BTreeMap, BTreeSet};
use std::error::Error as _;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendError, AppendResult, SnapshotResponse, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::{RaftNetworkFactory, RaftNetworkV2};
use serde::de::DeserializeOwned;
use tonic::Status;
use tonic::transport::Endpoint;
use watchd_net::{Channel, Dialer};
use watchd_proto::pb::raft_service_client::RaftServiceClient;
use watchd_proto::{pb, planted};

use super::config::SNAPSHOT_DEADLINE;
use super::format;
use super::messages::{AppendResponse, Caller, MESSAGE_BYTES_MAX, Message, Request};
use super::rollback::Acknowledged;
use super::status::Statuses;
use super::types::{GroupId, Member, MemberId, Snapshot, StoredSnapshot, Types, Vote};
use crate::state::State;

/// openraft suggests the heartbeat interval, within which a follower on a slow disk could never
/// acknowledge an append.
const CALL_DEADLINE: Duration = Duration::from_secs(5);
/// Short, so that one silent address does not keep a member from calling the others.
const STATUS_DEADLINE: Duration = Duration::from_millis(750);
const CONNECT_DEADLINE: Duration = Duration::from_secs(1);
/// Replaces a connection that went silent, rather than waiting out TCP's backoff.
const KEEPALIVE: Duration = Duration::from_secs(2);

pub(super) async fn fetch_statuses(
    dialer: &Dialer,
    addresses: impl Iterator<Item = String>,
    caller: Caller,
) -> Statuses {
    let status = |address: String| async move {
        let connection = Connection::to(dialer, &address);
        let answer = connection.call(Request::Status(caller), STATUS_DEADLINE).await;
        (address, answer.map_err(|status| root_cause(&status)))
    };
    join_all(BTreeSet::from_iter(addresses).into_iter().map(status)).await.into_iter().collect()
}

fn root_cause(status: &Status) -> String {
    let root = std::iter::successors(status.source(), |error| (*error).source()).last();
    root.map_or_else(|| status.message().to_owned(), ToString::to_string)
}

fn endpoint(address: &str) -> Result<Endpoint, tonic::transport::Error> {
    Ok(Endpoint::from_shared(format!("http://{}", watchd_proto::transport::route(address)))?
        .connect_timeout(CONNECT_DEADLINE)
        .http2_keep_alive_interval(KEEPALIVE)
        .keep_alive_timeout(KEEPALIVE)
        .keep_alive_while_idle(true))
}

/// To whoever listens at an address. It connects, and reconnects, when it is used.
#[derive(Clone)]
struct Connection(Result<RaftServiceClient<Channel>, Status>);

impl Connection {
    fn to(dialer: &Dialer, address: &str) -> Self {
        Self(endpoint(address).map_err(|error| Status::from_error(error.into())).map(|endpoint| {
            RaftServiceClient::new(dialer.channel(address, endpoint))
                .max_encoding_message_size(MESSAGE_BYTES_MAX)
                .max_decoding_message_size(MESSAGE_BYTES_MAX)
        }))
    }

    async fn call<T: DeserializeOwned>(
        &self,
        request: Request,
        deadline: Duration,
    ) -> Result<T, Status> {
        let mut client = self.0.clone()?;
        let call = client.call(pb::CallRequest { message: format::encode(&request)?.into() });
        let response = tokio::time::timeout(deadline, call)
            .await
            .map_err(|_| Status::deadline_exceeded(format!("no answer in {deadline:?}")))??;
        Ok(format::decode(&response.into_inner().message)?)
    }
}

pub(super) struct Network {
    dialer: Dialer,
    /// By address. openraft asks for a new client for each vote, whose deadline leaves little time for a handshake.
    for_votes: BTreeMap<String, Connection>,
    acknowledged: Arc<Acknowledged>,
}

impl Network {
    pub fn new(dialer: Dialer) -> Self {
        Self { dialer, for_votes: BTreeMap::new(), acknowledged: Arc::default() }
    }
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Peer;

    async fn new_client(&mut self, id: MemberId, member: &Member) -> Peer {
        let connect = || Connection::to(&self.dialer, &member.address);
        Peer {
            group: member.group,
            id,
            connection: connect(),
            for_votes: self.for_votes.entry(member.address.clone()).or_insert_with(connect).clone(),
            acknowledged: self.acknowledged.clone(),
        }
    }
}

pub(super) struct Peer {
    group: GroupId,
    id: MemberId,
    connection: Connection,
    for_votes: Connection,
    acknowledged: Arc<Acknowledged>,
}

impl Peer {
    async fn send<T: DeserializeOwned>(&self, message: Message) -> Result<T, RPCError<Types>> {
        let is_snapshot = matches!(message, Message::Snapshot(..));
        let deadline = if is_snapshot { SNAPSHOT_DEADLINE } else { CALL_DEADLINE };
        let is_vote = matches!(message, Message::PreVote(_) | Message::Vote(_));
        let connection = if is_vote { &self.for_votes } else { &self.connection };
        let answer =
            connection.call(Request::To(self.group, self.id, message.into()), deadline).await;
        answer.map_err(rpc_error)
    }
}

/// Of openraft's errors, this is the one that makes it back off.
fn rpc_error(status: Status) -> RPCError<Types> {
    Unreachable::new(&status).into()
}

impl RaftNetworkV2<Types> for Peer {
    type SnapshotData = Arc<State>;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Result<AppendResult<Types>, RPCError<Types>> {
        let vote = request.vote;
        let previous = request.prev_log_id;
        let last = request.last_log_id();
        let must_match =
            previous.is_some_and(|id| self.acknowledged.covers(self.id, vote, id.index));
        match self.send(Message::Append(request)).await? {
            AppendResponse::Success => {
                if let Some(last) = last {
                    self.acknowledged.note(self.id, vote, last.index);
                }
                Ok(Ok(last))
            }
            // openraft relies on this never happening, so it does not get to see it.
            AppendResponse::Conflict if must_match && !planted!(IgnoredDamage) => {
                self.send::<()>(Message::RolledBack).await?;
                Err(rpc_error(Status::data_loss("the follower has lost entries")))
            }
            AppendResponse::Conflict => match previous {
                Some(log_id) => Ok(Err(AppendError::Conflict { log_id, hint: None })),
                None => Err(rpc_error(Status::internal("a conflict before the first entry"))),
            },
            AppendResponse::HigherVote(vote) => Ok(Err(AppendError::HigherVote(vote))),
        }
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.send(Message::PreVote(request.into())).await
    }

    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.send(Message::Vote(request.into())).await
    }

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: Snapshot,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let image = StoredSnapshot { meta: snapshot.meta, state: snapshot.snapshot };
        tokio::select! {
            answer = self.send(Message::Snapshot(vote, image)) => Ok(answer?),
            closed = cancel => Err(closed.into()),
        }
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        self.send(Message::TransferLeader(request)).await
    }
}
