//! watchd for programs that have no Rust SDK, and for people: HTTP, merged gRPC streams and the
//! dashboard. Each node serves them through an SDK client of its own, so they keep its guarantees.
//!
//! The command line shares their text forms.
//!
//! This crate is internal to the `watchd` binary and has no stable API: use `watchd-sdk`.

pub mod arguments;
mod batches;
mod dashboard;
pub mod following;
mod grpc;
mod http;
pub mod lines;
mod reads;
pub mod report;
mod stall;

use tonic::service::Routes;
use watchd_proto::pb::gateway_service_server::GatewayServiceServer;
use watchd_sdk::Client;

use self::reads::Reads;

/// `client` has a member's rights. Each request is limited to its own caller's.
pub fn routes(client: Client) -> Routes {
    let reads = Reads::new(client);
    let routes = Routes::new(GatewayServiceServer::new(reads.clone()));
    routes.into_axum_router().merge(http::routes(reads)).merge(dashboard::routes()).into()
}
