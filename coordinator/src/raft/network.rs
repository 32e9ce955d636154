//! Raft's messages over gRPC, in both directions.

use std::collections::{BTreeMap, BTreeSet};
use std::error::Error as _;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::join_all;
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, SnapshotResponse, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::{RaftNetworkFactory, RaftNetworkV2};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tonic::Status;
use tonic::transport::Endpoint;
use watchd_net::{Channel, Dialer};
use watchd_proto::pb::raft_service_client::RaftServiceClient;
use watchd_proto::pb::raft_service_server::{RaftService, RaftServiceServer};
use watchd_proto::{pb, planted};

use super::format;
use super::local::{Introduction, Local};
use super::rollback::{self, Acknowledged, Witness};
use super::types::{GroupId, Image, Member, MemberId, Snapshot, Types, Vote};
use crate::state::State;

/// A snapshot travels as one message, so this also bounds the state.
const MESSAGE_BYTES_MAX: usize = 64 << 20;
/// openraft suggests the heartbeat interval, within which a follower on a slow disk could never
/// acknowledge an append.
const CALL_DEADLINE: Duration = Duration::from_secs(5);
pub(super) const SNAPSHOT_DEADLINE: Duration = Duration::from_secs(30);
/// Short, so that one silent address does not keep a member from calling the others.
const INTRODUCTION_DEADLINE: Duration = Duration::from_millis(750);
const CONNECT_DEADLINE: Duration = Duration::from_secs(1);
/// Replaces a connection that went silent, rather than waiting out TCP's backoff.
const KEEPALIVE: Duration = Duration::from_secs(2);

/// What each address says of itself, or why it does not.
pub(super) type Answers = BTreeMap<String, Result<Introduction, String>>;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum Caller {
    Empty,
    /// Its group counts on the address, so whoever is there must not found another.
    Member,
}

#[derive(Serialize, Deserialize)]
enum Request {
    Introduce(Caller),
    /// Refused by any other member, such as one at the same address with a new disk.
    To(GroupId, MemberId, Box<Message>),
}

#[derive(Serialize, Deserialize)]
enum Message {
    Append(AppendEntriesRequest<Types>),
    PreVote(VoteRequest<Types>),
    Vote(VoteRequest<Types>),
    Snapshot(Vote, Image),
    TransferLeader(TransferLeaderRequest<Types>),
    /// From the leader: the receiver lacks entries that it had acknowledged.
    RolledBack,
}

pub(super) async fn ask(
    dialer: &Dialer,
    addresses: impl Iterator<Item = String>,
    caller: Caller,
) -> Answers {
    let introduce = |address: String| async move {
        let connection = Connection::to(dialer, &address);
        let answer = connection.call(Request::Introduce(caller), INTRODUCTION_DEADLINE).await;
        (address, answer.map_err(|status| root_cause(&status)))
    };
    join_all(BTreeSet::from_iter(addresses).into_iter().map(introduce)).await.into_iter().collect()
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
        // Of the errors, this is the one that makes openraft back off.
        answer.map_err(|status| Unreachable::new(&status).into())
    }
}

impl RaftNetworkV2<Types> for Peer {
    type SnapshotData = Arc<State>;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Result<AppendEntriesResponse<Types>, RPCError<Types>> {
        let vote = request.vote;
        let previous = request.prev_log_id.map(|id| id.index);
        let last = request.entries.last().map(|entry| entry.log_id.index).or(previous);
        let must_match =
            previous.is_some_and(|index| self.acknowledged.covers(self.id, vote, index));
        let response = self.send(Message::Append(request)).await?;
        match (&response, last) {
            (AppendEntriesResponse::Success, Some(last)) => {
                self.acknowledged.note(self.id, vote, last);
            }
            // openraft relies on this never happening, so it does not get to see it.
            (AppendEntriesResponse::Conflict, _) if must_match && !planted!(IgnoredDamage) => {
                self.send::<()>(Message::RolledBack).await?;
                let status = Status::data_loss("the follower has lost entries");
                return Err(Unreachable::new(&status).into());
            }
            _ => {}
        }
        Ok(response)
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.send(Message::PreVote(request)).await
    }

    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.send(Message::Vote(request)).await
    }

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: Snapshot,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let image = Image { meta: snapshot.meta, state: snapshot.snapshot };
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

/// Answers the other members.
#[derive(Clone)]
pub struct Service(Arc<Local>);

impl Service {
    pub(super) fn server(local: Arc<Local>) -> RaftServiceServer<Self> {
        RaftServiceServer::new(Self(local))
            .max_encoding_message_size(MESSAGE_BYTES_MAX)
            .max_decoding_message_size(MESSAGE_BYTES_MAX)
    }

    async fn answer(&self, request: Request) -> Result<Vec<u8>, Status> {
        let local = &self.0;
        if !matches!(request, Request::Introduce(Caller::Empty)) {
            *local.called_at.lock() = Instant::now();
        }
        match request {
            Request::Introduce(_) => reply(local.introduce().await),
            Request::To(_, id, _) if id != local.id() => Err(Status::failed_precondition(format!(
                "{} is not member {id}: its data directory was emptied or replaced",
                local.seat.address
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
        let _first_entry = self.0.first_entry.lock().await;
        if self.0.group().await.map_err(unavailable)?.is_some_and(|own| own != group) {
            return Err(Status::failed_precondition("it is a member of another cluster"));
        }
        self.deliver(message).await
    }

    async fn deliver(&self, message: Message) -> Result<Vec<u8>, Status> {
        let raft = &self.0.raft;
        if matches!(message, Message::Append(_) | Message::Snapshot(..)) {
            *self.0.led_at.lock() = Some(Instant::now());
        }
        match message {
            Message::Append(request) => reply(raft.append_entries(request).await),
            Message::PreVote(request) => reply(raft.pre_vote(request).await),
            Message::Vote(request) => reply(raft.vote(request).await),
            Message::Snapshot(vote, image) => {
                reply(raft.install_full_snapshot(vote, image.into()).await)
            }
            Message::TransferLeader(request) => {
                if *request.to_node_id() == self.0.id() {
                    tracing::info!("the leader is handing over to this coordinator");
                }
                reply(raft.handle_transfer_leader(request).await)
            }
            Message::RolledBack => {
                self.0.stop_as_rolled_back(Witness::Leader).await;
                Ok(format::encode(&())?)
            }
        }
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
        let local = &self.0;
        if !local.raft.is_leader() {
            return Err(local.not_leader().into());
        }
        let seen = request.into_inner().seen.unwrap_or_default();
        let is_known = || rollback::has_had(&local.state.borrow(), seen);
        if !is_known() && !planted!(IgnoredDamage) {
            // Our state may only be behind.
            local.confirm().await?;
            if !is_known() {
                local.stop_as_rolled_back(Witness::Node).await;
                return Err(Status::unavailable("its data directory is from an older copy"));
            }
        }
        let state = local.state.borrow();
        let current =
            pb::CounterValue { cluster: state.topology.cluster, counter: state.counter.0 };
        Ok(pb::WitnessResponse { current: Some(current) }.into())
    }
}
