//! The calls on sinks' records. A token that may join a sink's group may write its record.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use tonic::{Request, Response, Status};
use watchd_net::server::Grant;
use watchd_net::{Dialer, PROTOCOL_HEADER};
use watchd_proto::pb::coordinator_service_client::CoordinatorServiceClient;
use watchd_proto::pb::sink_service_server::{SinkService, SinkServiceServer};
use watchd_proto::pb::{self, SinkState};
use watchd_proto::transport::endpoint;

use crate::driver::Driver;
use crate::state::{Command, Outcome, SinkCommand, printable};

/// The first protocol in which coordinators can apply a [`SinkCommand`].
const SINKS_PROTOCOL: u32 = 2;
const PROBE_TIMEOUT: Duration = Duration::from_millis(750);
/// That of a group's name, and of a member's address.
const NAME_BYTES_MAX: usize = 255;

type Reply<T> = Result<Response<T>, Status>;

pub struct Service {
    driver: Arc<Driver>,
    dialer: Dialer,
}

pub fn server(driver: Arc<Driver>, dialer: Dialer) -> SinkServiceServer<Service> {
    SinkServiceServer::new(Service { driver, dialer })
}

impl Service {
    /// `None` if the coordinator does not answer.
    async fn newest_protocol(&self, address: &str) -> Option<u32> {
        let mut peer =
            CoordinatorServiceClient::new(self.dialer.channel(address, endpoint(address)?));
        let call = peer.status(pb::StatusRequest {});
        // Every release has this call. A follower refuses it, and every answer has the header.
        let refusal = tokio::time::timeout(PROBE_TIMEOUT, call).await.ok()?.err()?;
        let protocols = refusal.metadata().get(PROTOCOL_HEADER)?.to_str().ok()?;
        protocols.split_once('-')?.1.parse().ok()
    }

    /// Every sink asks for its record before it joins, and a [`SinkCommand`] is proposed only for a
    /// sink that has joined. So refusing the first sink prevents all of those commands.
    async fn check_coordinators(&self) -> Result<(), Status> {
        let coordinators = self.driver.consensus.coordinators();
        let others = coordinators.iter().filter(|one| one.role() != pb::CoordinatorRole::Leader);
        let check = async |other: &pb::Coordinator| match self.newest_protocol(&other.address).await
        {
            Some(newest) if newest < SINKS_PROTOCOL => Err(Status::aborted(format!(
                "coordinator {} runs an older release, which keeps no records of sinks: upgrade it",
                other.address
            ))),
            _ => Ok(()),
        };
        join_all(others.map(check)).await.into_iter().collect()
    }

    async fn recall(&self, name: &str) -> Result<pb::RecallSinkResponse, Status> {
        let term = self.driver.consensus.confirm().await?;
        Ok(self.driver.as_leader(term, |leader, state, _| {
            let caches = &leader.caches;
            let sink = state.sinks.get(name);
            let claimed = state.groups.get(name).map(|group| caches.claimed_epochs(group));
            // The `groups` of a token need not come with `read`, and an error can quote a row.
            let record =
                |sink| pb::SinkRecord { error: String::new(), ..caches.sinks.record(sink) };
            pb::RecallSinkResponse {
                record: sink.map(record),
                claimed_epochs: claimed.unwrap_or_default(),
                work: sink.map_or(0, |sink| sink.role.work),
            }
        })?)
    }

    /// Nothing is logged for a sink that has no record.
    async fn propose(&self, name: &str, command: SinkCommand) -> Result<(), Status> {
        if self.recall(name).await?.record.is_none() {
            return Err(Status::not_found(format!(
                "no sink is named {name:?}: see `watchd status`"
            )));
        }
        match self.driver.consensus.propose(Command::Sink(command)).await? {
            Outcome::Later(why) => Err(Status::aborted(why)),
            _ => Ok(()),
        }
    }
}

#[tonic::async_trait]
impl SinkService for Service {
    async fn recall_sink(
        &self,
        request: Request<pb::RecallSinkRequest>,
    ) -> Reply<pb::RecallSinkResponse> {
        let name = &request.get_ref().name;
        Grant::of(&request)?.check_group(name)?;
        let recalled = self.recall(name).await?;
        if self.driver.state().sinks.is_empty() {
            self.check_coordinators().await?;
        }
        Ok(Response::new(recalled))
    }

    async fn begin_sink(
        &self,
        request: Request<pb::BeginSinkRequest>,
    ) -> Reply<pb::BeginSinkResponse> {
        let name = request.get_ref().name.clone();
        Grant::of(&request)?.check_group(&name)?;
        self.propose(&name, SinkCommand::Begin(request.into_inner())).await?;
        Ok(Response::new(pb::BeginSinkResponse { record: self.recall(&name).await?.record }))
    }

    async fn end_sink(&self, request: Request<pb::EndSinkRequest>) -> Reply<pb::EndSinkResponse> {
        let name = request.get_ref().name.clone();
        Grant::of(&request)?.check_group(&name)?;
        let mut ending = request.into_inner();
        if !matches!(ending.state(), SinkState::Failed | SinkState::Stopped | SinkState::Finished) {
            return Err(Status::invalid_argument("a sink ends as failed, stopped or finished"));
        }
        if ending.address.len() > NAME_BYTES_MAX {
            let rule = format!("an address has at most {NAME_BYTES_MAX} bytes");
            return Err(Status::invalid_argument(rule));
        }
        ending.error = printable(&ending.error);
        self.propose(&name, SinkCommand::End(ending)).await?;
        Ok(Response::new(pb::EndSinkResponse {}))
    }

    async fn forget_sink(
        &self,
        request: Request<pb::ForgetSinkRequest>,
    ) -> Reply<pb::ForgetSinkResponse> {
        let name = request.into_inner().name;
        self.propose(&name, SinkCommand::Forget(name.clone())).await?;
        Ok(Response::new(pb::ForgetSinkResponse {}))
    }
}
