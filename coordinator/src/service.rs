//! The coordinator's gRPC services.

use std::sync::Arc;
use std::time::Duration;

use futures::stream::{self, BoxStream, StreamExt};
use tonic::{Request, Response, Status};
use watchd_net::Dialer;
use watchd_net::server::Grant;
use watchd_proto::faults::wall_clock;
use watchd_proto::pb::cluster_service_server::ClusterService;
use watchd_proto::pb::coordinator_service_server::CoordinatorService;
use watchd_proto::pb::open_session_request::Role;
use watchd_proto::pb::operate_request::Operation;
use watchd_proto::transport::LEADER_HEADER;
use watchd_proto::{SessionId, micros_of, pb};

use crate::driver::Driver;
use crate::leader::Step;
use crate::protocol::require_protocol_2;
use crate::raft::NotLeader;
use crate::state::{Command, Holder, Outcome, State};

const NAME_BYTES_MAX: usize = 255;
const CUTS_MAX: usize = 255;
const TABLES_MAX: usize = 64;
/// Revisions start at the founder's clock. None is further ahead of ours, so no caller can use them up.
const CLOCK_LEAD_MAX: Duration = Duration::from_secs(100 * 365 * 86_400);

type Reply<T> = Result<Response<T>, Status>;
type Updates<T> = BoxStream<'static, Result<T, Status>>;

#[derive(Clone)]
pub struct Service {
    pub driver: Arc<Driver>,
    pub address: String,
    pub dialer: Dialer,
}

impl From<NotLeader> for Status {
    fn from(NotLeader { leader }: NotLeader) -> Self {
        let mut status =
            Status::unavailable("no coordinator is leading: a majority must be running");
        if let Some(leader) = leader.and_then(|address| address.parse().ok()) {
            status.metadata_mut().insert(LEADER_HEADER, leader);
        }
        status
    }
}

fn session_ended() -> Status {
    Status::not_found("the session has ended")
}

fn check_name(what: &str, name: &str) -> Result<(), Status> {
    if name.is_empty() || name.len() > NAME_BYTES_MAX || name.contains(char::is_control) {
        let rule =
            format!("{what} must have 1 to {NAME_BYTES_MAX} bytes, and no control characters");
        return Err(Status::invalid_argument(rule));
    }
    Ok(())
}

/// Bounds what a caller can put in the log.
fn check_open_request(request: &pb::OpenSessionRequest) -> Result<(), Status> {
    check_name("an advertised address", &request.address)?;
    match &request.role {
        Some(Role::Node(node)) => {
            check_name("a node's name", &node.name)?;
            if !node.zone.is_empty() {
                check_name("a zone", &node.zone)?;
            }
        }
        Some(Role::Member(member)) if member.cuts.len() > CUTS_MAX => {
            return Err(Status::invalid_argument(format!("offer at most {CUTS_MAX} cuts")));
        }
        Some(Role::Member(member)) if member.tables.len() > TABLES_MAX => {
            return Err(Status::invalid_argument(format!("name at most {TABLES_MAX} tables")));
        }
        Some(Role::Member(member)) => {
            check_name("a group's name", &member.group)?;
            member.tables.iter().try_for_each(|table| check_name("a table's name", table))?;
        }
        None => {}
    }
    if request.highest_seen > micros_of(wall_clock() + CLOCK_LEAD_MAX) as u64 {
        return Err(Status::invalid_argument("no cluster has reached that revision"));
    }
    Ok(())
}

impl Driver {
    /// All but the leader's own address.
    pub fn status(&self, term: u64) -> Result<pb::StatusResponse, NotLeader> {
        Ok(pb::StatusResponse {
            coordinators: self.consensus.coordinators(),
            time_micros: micros_of(wall_clock()),
            ..self.as_leader(term, |leader, state, now| leader.status(state, now))?
        })
    }
}

impl Service {
    /// Session ids are no secret, so a caller may act only for those of its own groups.
    async fn check_session<T>(&self, request: &Request<T>, session: u64) -> Result<(), Status> {
        let grant = Grant::of(request)?;
        let id = SessionId(session);
        if grant.check_member().is_err() && !self.driver.state().sessions.contains_key(&id) {
            // Our state may be behind.
            self.driver.consensus.confirm().await?;
        }
        match self.driver.state().sessions.get(&id).map(|session| &session.holder) {
            Some(Holder::Member { group }) => grant.check_group(group),
            Some(Holder::Node(_)) => grant.check_member(),
            None => grant.check_member().map_err(|_| session_ended()),
        }
    }

    async fn propose(&self, command: Command) -> Result<Outcome, Status> {
        match self.driver.consensus.propose(command).await? {
            Outcome::SessionEnded => Err(session_ended()),
            Outcome::Later(why) => Err(Status::aborted(why)),
            Outcome::Refused(why) => Err(Status::failed_precondition(why)),
            outcome => Ok(outcome),
        }
    }

    /// Sends `render` of the state and the last one sent, whenever its `revision` rises, for as long as we lead.
    async fn updates<T: Send + 'static>(
        &self,
        revision: impl Fn(&State) -> u64 + Send + Sync + 'static,
        render: impl Fn(&State, Option<&State>) -> Vec<T> + Send + Sync + 'static,
    ) -> Reply<Updates<T>> {
        self.driver.consensus.confirm().await?;
        let mut confirmed = self.driver.confirmed.subscribe();
        let deposed = async move { _ = confirmed.wait_for(|confirmed| !confirmed).await };
        let start = (self.driver.consensus.state(), revision, render, None::<Arc<State>>);
        let updates = stream::unfold(start, |(mut states, revision, render, sent)| async move {
            let last = sent.as_deref().map_or(0, &revision);
            let state = states.wait_for(|state| revision(state) > last).await.ok()?.clone();
            let messages = stream::iter(render(&state, sent.as_deref())).map(Ok);
            Some((messages, (states, revision, render, Some(state))))
        });
        Ok(Response::new(updates.flatten().take_until(deposed).boxed()))
    }
}

#[tonic::async_trait]
impl ClusterService for Service {
    type WatchTopologyStream = Updates<pb::WatchTopologyResponse>;

    async fn watch_topology(
        &self,
        request: Request<pb::WatchTopologyRequest>,
    ) -> Reply<Self::WatchTopologyStream> {
        let grant = Grant::of(&request)?;
        let request = request.into_inner();
        let render = move |state: &State, sent: Option<&State>| {
            state.topology.messages(sent.map(|it| &it.topology), request, |it| grant.visible(it))
        };
        self.updates(|state| state.topology.revision, render).await
    }
}

#[tonic::async_trait]
impl CoordinatorService for Service {
    type WatchGroupStream = Updates<pb::WatchGroupResponse>;

    async fn open_session(
        &self,
        request: Request<pb::OpenSessionRequest>,
    ) -> Reply<pb::OpenSessionResponse> {
        let grant = Grant::of(&request)?;
        let request = request.into_inner();
        match &request.role {
            Some(Role::Member(member)) => grant.check_group(&member.group)?,
            _ => grant.check_member()?,
        }
        check_open_request(&request)?;
        let lease_millis = self.driver.policy.lease.as_millis() as u32;
        let renew_millis = self.driver.policy.renewal().as_millis() as u32;
        match self.propose(Command::OpenSession { request, lease_millis }).await? {
            Outcome::Opened(id) => Ok(Response::new(pb::OpenSessionResponse {
                session: id.0,
                lease_millis,
                renew_millis,
            })),
            other => Err(Status::internal(format!("opening a session gave {other:?}"))),
        }
    }

    async fn renew(&self, request: Request<pb::RenewRequest>) -> Reply<pb::RenewResponse> {
        self.check_session(&request, request.get_ref().session).await?;
        let renewed = self.driver.renew(request.into_inner()).await?;
        if renewed { Ok(Response::new(pb::RenewResponse {})) } else { Err(session_ended()) }
    }

    async fn close_session(
        &self,
        request: Request<pb::CloseSessionRequest>,
    ) -> Reply<pb::CloseSessionResponse> {
        self.check_session(&request, request.get_ref().session).await?;
        self.propose(Command::CloseSession(SessionId(request.get_ref().session))).await?;
        Ok(Response::new(pb::CloseSessionResponse {}))
    }

    async fn update_source(
        &self,
        request: Request<pb::UpdateSourceRequest>,
    ) -> Reply<pb::UpdateSourceResponse> {
        match self.propose(Command::UpdateSource(request.into_inner())).await? {
            Outcome::Revised(revision) => Ok(Response::new(pb::UpdateSourceResponse { revision })),
            other => Err(Status::internal(format!("updating the source gave {other:?}"))),
        }
    }

    async fn watch_group(
        &self,
        request: Request<pb::WatchGroupRequest>,
    ) -> Reply<Self::WatchGroupStream> {
        Grant::of(&request)?.check_group(&request.get_ref().group)?;
        let name = request.into_inner().group;
        let wanted = name.clone();
        self.updates(
            move |state| {
                state.groups.get(&wanted).map_or(state.group_ended.max(1), |group| group.revision)
            },
            move |state, _| {
                vec![pb::WatchGroupResponse { group: state.groups.get(&name).map(Into::into) }]
            },
        )
        .await
    }

    async fn handoff(&self, request: Request<pb::HandoffRequest>) -> Reply<pb::HandoffResponse> {
        self.check_session(&request, request.get_ref().session).await?;
        self.propose(Command::Handoff(request.into_inner())).await?;
        Ok(Response::new(pb::HandoffResponse {}))
    }

    async fn operate(&self, request: Request<pb::OperateRequest>) -> Reply<pb::OperateResponse> {
        if let Some(Operation::Stop(_)) = request.get_ref().operation {
            Grant::of(&request)?.check_member()?;
        }
        let operation = request
            .into_inner()
            .operation
            .ok_or_else(|| Status::invalid_argument("name an operation"))?;
        let term = self.driver.consensus.confirm().await?;
        let step = self
            .driver
            .as_leader(term, |leader, state, now| leader.operate(state, operation, now))?;
        if let Step::Begin(Command::AddIndex(..)) = step {
            require_protocol_2(&self.driver, &self.dialer, "indexes").await?;
        }
        let waiting_for = match step {
            Step::Done => String::new(),
            Step::Finish(command) => self.propose(command).await.map(|_| String::new())?,
            Step::Begin(command) => {
                self.propose(command).await.map(|_| "the cluster to hear of it".into())?
            }
            Step::Wait(awaited) => awaited,
            Step::Refuse(why) => return Err(Status::failed_precondition(why)),
        };
        Ok(Response::new(pb::OperateResponse { waiting_for }))
    }

    async fn status(&self, request: Request<pb::StatusRequest>) -> Reply<pb::StatusResponse> {
        let grant = Grant::of(&request)?;
        let term = self.driver.consensus.confirm().await?;
        let mut status =
            pb::StatusResponse { leader: self.address.clone(), ..self.driver.status(term)? };
        if !grant.reads_all() {
            status.hide_sink_errors();
        }
        Ok(Response::new(status))
    }
}
