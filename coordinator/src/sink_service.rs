//! The calls on sinks' records. A token that may join a sink's group may write its record.

use std::sync::Arc;

use tonic::{Request, Response, Status};
use watchd_net::Dialer;
use watchd_net::server::Grant;
use watchd_proto::pb::sink_service_server::{SinkService, SinkServiceServer};
use watchd_proto::pb::{self, SinkState};

use crate::driver::Driver;
use crate::protocol::require_protocol_2;
use crate::state::{Command, Outcome, SinkCommand, printable};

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
                "no sink is named {name:?}: use its full name, as `watchd status` shows it"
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
            // Every sink asks for its record before it joins, and a command is proposed only for a
            // sink that has joined. So refusing the first sink prevents all of those commands.
            require_protocol_2(&self.driver, &self.dialer, "records of sinks").await?;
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
