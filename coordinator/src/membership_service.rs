//! The gRPC service by which an operator changes the coordinators.

use tonic::{Request, Response, Status};
use watchd_proto::pb;
use watchd_proto::pb::membership_service_server::{MembershipService, MembershipServiceServer};
use watchd_proto::transport::endpoint;

use crate::raft::{ChangeError, Consensus};

pub struct Service(Consensus);

pub fn server(consensus: Consensus) -> MembershipServiceServer<Service> {
    MembershipServiceServer::new(Service(consensus))
}

#[tonic::async_trait]
impl MembershipService for Service {
    async fn change_coordinators(
        &self,
        request: Request<pb::ChangeCoordinatorsRequest>,
    ) -> Result<Response<pb::ChangeCoordinatorsResponse>, Status> {
        let pb::ChangeCoordinatorsRequest { add, remove } = request.into_inner();
        if add.iter().chain(&remove).any(|address| endpoint(address).is_none()) {
            return Err(Status::invalid_argument("a coordinator's address is HOST:PORT"));
        }
        match self.0.change(add.as_deref(), remove.as_deref()).await {
            Ok(()) => Ok(Response::new(pb::ChangeCoordinatorsResponse {})),
            Err(ChangeError::NotLeader(error)) => Err(error.into()),
            Err(ChangeError::Refused(why)) => Err(Status::failed_precondition(why)),
            Err(busy @ ChangeError::Busy) => Err(Status::aborted(busy.to_string())),
        }
    }
}
