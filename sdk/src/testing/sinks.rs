//! The simulated coordinator keeps no records of sinks.

use tonic::{Request, Response};
use watchd_proto::pb;
use watchd_proto::pb::sink_service_server::SinkService;

use super::coordinator::not_simulated;
use super::world::{Reply, Service};

#[tonic::async_trait]
impl SinkService for Service {
    async fn recall_sink(
        &self,
        _: Request<pb::RecallSinkRequest>,
    ) -> Reply<pb::RecallSinkResponse> {
        Ok(Response::new(pb::RecallSinkResponse::default()))
    }

    async fn begin_sink(
        &self,
        request: Request<pb::BeginSinkRequest>,
    ) -> Reply<pb::BeginSinkResponse> {
        let record = pb::SinkRecord { origin: request.get_ref().origin, ..Default::default() };
        Ok(Response::new(pb::BeginSinkResponse { record: Some(record) }))
    }

    async fn end_sink(&self, _: Request<pb::EndSinkRequest>) -> Reply<pb::EndSinkResponse> {
        Ok(Response::new(pb::EndSinkResponse {}))
    }

    async fn forget_sink(
        &self,
        _: Request<pb::ForgetSinkRequest>,
    ) -> Reply<pb::ForgetSinkResponse> {
        not_simulated()
    }
}
