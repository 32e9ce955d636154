//! The simulated coordinator. It takes the real one's handoff steps, with no Raft and no balancing.

use tokio::time::Instant;
use tonic::{Request, Response, Status};
use watchd_proto::pb::cluster_service_server::ClusterService;
use watchd_proto::pb::coordinator_service_server::CoordinatorService;
use watchd_proto::pb::open_session_request::Role;
use watchd_proto::{GroupMap, SessionId, pb};

use super::world::{HISTORY, LEASE, Reply, Service, Updates};

const TICKS_PER_LEASE: u32 = 30;
const RENEWALS_PER_LEASE: u32 = 6;

pub fn not_simulated<T>() -> Reply<T> {
    Err(Status::failed_precondition("the in-memory source does not do this"))
}

fn session_ended() -> Status {
    Status::not_found("the session has ended")
}

impl Service {
    pub async fn expire_leases(&self) {
        let tick = LEASE / TICKS_PER_LEASE;
        loop {
            tokio::time::sleep(tick).await;
            let is_over = |(id, (_, renewed)): (&SessionId, &(String, Instant))| {
                (renewed.elapsed() > LEASE + tick).then_some(*id)
            };
            let expired: Vec<_> = self.0.borrow().sessions.iter().filter_map(is_over).collect();
            expired.into_iter().for_each(|session| self.change(|world| world.end_session(session)));
        }
    }
}

#[tonic::async_trait]
impl ClusterService for Service {
    type WatchTopologyStream = Updates<pb::WatchTopologyResponse>;

    async fn watch_topology(
        &self,
        _: Request<pb::WatchTopologyRequest>,
    ) -> Reply<Self::WatchTopologyStream> {
        self.updates(|world| pb::WatchTopologyResponse {
            topology: Some((&world.topology).into()),
            ..Default::default()
        })
    }
}

#[tonic::async_trait]
impl CoordinatorService for Service {
    type WatchGroupStream = Updates<pb::WatchGroupResponse>;

    async fn open_session(
        &self,
        request: Request<pb::OpenSessionRequest>,
    ) -> Reply<pb::OpenSessionResponse> {
        let pb::OpenSessionRequest { address, role: Some(Role::Member(role)), .. } =
            request.into_inner()
        else {
            return not_simulated();
        };
        self.change(|world| {
            let name = role.group.clone();
            let session = SessionId(world.ids.draw());
            let map = world
                .groups
                .entry(name.clone())
                .or_insert_with(|| GroupMap::new(&role, &mut world.ids));
            map.join(session, address, role, &mut world.ids)
                .map_err(Status::failed_precondition)?;
            world.change_group(&name, |_, _| {});
            world.sessions.insert(session, (name, Instant::now()));
            Ok(Response::new(pb::OpenSessionResponse {
                session: session.0,
                lease_millis: LEASE.as_millis() as u32,
                renew_millis: (LEASE / RENEWALS_PER_LEASE).as_millis() as u32,
            }))
        })
    }

    async fn renew(&self, request: Request<pb::RenewRequest>) -> Reply<pb::RenewResponse> {
        let session = SessionId(request.get_ref().session);
        self.change(|world| {
            let (_, renewed) = world.sessions.get_mut(&session).ok_or_else(session_ended)?;
            if world.cut_off.contains(&session) {
                return Err(Status::unavailable("the test has cut this member off"));
            }
            *renewed = Instant::now();
            Ok(Response::new(pb::RenewResponse {}))
        })
    }

    async fn close_session(
        &self,
        request: Request<pb::CloseSessionRequest>,
    ) -> Reply<pb::CloseSessionResponse> {
        self.change(|world| world.end_session(SessionId(request.get_ref().session)));
        Ok(Response::new(pb::CloseSessionResponse {}))
    }

    async fn watch_group(
        &self,
        request: Request<pb::WatchGroupRequest>,
    ) -> Reply<Self::WatchGroupStream> {
        let name = request.into_inner().group;
        self.updates(move |world| pb::WatchGroupResponse {
            group: world.groups.get(&name).map(Into::into),
        })
    }

    async fn handoff(&self, request: Request<pb::HandoffRequest>) -> Reply<pb::HandoffResponse> {
        let session = SessionId(request.get_ref().session);
        let step = request.get_ref().step;
        self.change(|world| {
            let (group, _) = world.sessions.get(&session).cloned().ok_or_else(session_ended)?;
            world.change_group(&group, |map, ids| {
                step.into_iter().for_each(|step| map.step(session, step, HISTORY, ids))
            });
            Ok(Response::new(pb::HandoffResponse {}))
        })
    }

    async fn update_source(
        &self,
        _: Request<pb::UpdateSourceRequest>,
    ) -> Reply<pb::UpdateSourceResponse> {
        not_simulated()
    }

    async fn status(&self, _: Request<pb::StatusRequest>) -> Reply<pb::StatusResponse> {
        not_simulated()
    }

    async fn operate(&self, _: Request<pb::OperateRequest>) -> Reply<pb::OperateResponse> {
        not_simulated()
    }
}
