//! The coordinator: a Raft group that keeps sessions, leases, epochs and range maps.
//! It sees row data only where a sink's error quotes it. This crate is internal to the `watchd` binary.

mod driver;
mod leader;
mod leases;
mod membership_service;
mod metrics;
mod placement;
mod policy;
mod protocol;
mod raft;
mod service;
mod sink_service;
mod state;

use std::path::PathBuf;
use std::sync::Arc;

use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;
use watchd_net::server::Security;
use watchd_proto::pb::cluster_service_server::ClusterServiceServer;
use watchd_proto::pb::coordinator_service_server::CoordinatorServiceServer;

use crate::driver::Driver;
pub use crate::policy::Policy;
use crate::raft::Consensus;
use crate::service::Service;

/// The parts that take no clock and do no I/O, for the simulator.
pub mod pure {
    pub use crate::leader::{Leader, Step};
    pub use crate::state::{Command, Outcome, Placement, State};
}

pub struct Config {
    pub data_dir: PathBuf,
    /// Where others reach this member.
    pub advertise: String,
    /// Whom it founds a group with, or asks for one, while it is empty. None: it founds its own.
    pub peers: Vec<String>,
    pub policy: Policy,
    pub security: Security,
}

/// Serves on `listener` until `stop` is cancelled.
pub async fn run(
    config: Config,
    listener: TcpListener,
    stop: CancellationToken,
) -> anyhow::Result<()> {
    let Config { data_dir, advertise, peers, policy, security } = config;
    policy.check()?;
    let consensus =
        Consensus::start(&data_dir, advertise.clone(), peers, security.dialer()).await?;
    let driver = Arc::new(Driver::new(consensus.clone(), policy));
    let service = Service { driver: driver.clone(), address: advertise, dialer: security.dialer() };
    let routes = Routes::new(membership_service::server(consensus.clone()))
        .add_service(consensus.service())
        .add_service(sink_service::server(driver.clone(), security.dialer()))
        .add_service(ClusterServiceServer::new(service.clone()))
        .add_service(CoordinatorServiceServer::new(service));

    let server = watchd_net::server::serve(listener, security, (driver.clone(), &data_dir), routes);
    let result = tokio::select! {
        never = server => match never {},
        error = consensus.failed() => Err(error),
        never = driver.run() => match never {},
        () = stop.cancelled() => Ok(()),
    };
    consensus.shutdown().await;
    result
}
