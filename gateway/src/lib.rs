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
pub mod scope;
mod stall;

use std::sync::Arc;

use tonic::service::Routes;
use watchd_net::Dialer;
use watchd_net::cluster::Link;
use watchd_proto::pb::gateway_service_server::GatewayServiceServer;
use watchd_proto::transport::endpoint;
use watchd_sdk::Client;

use self::reads::Reads;

/// What each node may send ahead for one stream. It is small, since a stalled stream keeps all of it.
const STREAM_WINDOW_BYTES: u32 = 256 << 10;

/// `dialer` has a member's rights. Each request is limited to its own caller's.
pub fn routes(link: &Link, dialer: Dialer) -> Routes {
    let dial = move |address: &str| {
        let endpoint = endpoint(address)?.initial_stream_window_size(STREAM_WINDOW_BYTES);
        Some(dialer.channel(address, endpoint))
    };
    let reads = Reads::new(Client::from_link(link.apart(Arc::new(dial))));
    let routes = Routes::new(GatewayServiceServer::new(reads.clone()));
    routes.into_axum_router().merge(http::routes(reads)).merge(dashboard::routes()).into()
}
