//! `watchd sink forget`.

use anyhow::bail;
use clap::Subcommand;
use tonic::Code;
use watchd_net::cluster::CALL_TIMEOUT;
use watchd_proto::pb;
use watchd_proto::pb::sink_service_client::SinkServiceClient;
use watchd_sdk::internal::{Patience, Setback};

use crate::client::Connection;

#[derive(Subcommand)]
pub enum Sink {
    /// Drop the record of a sink that is not running. Its target stays as it is
    Forget {
        /// As `status` shows it
        name: String,
        #[command(flatten)]
        connection: Connection,
    },
}

impl Sink {
    pub async fn run(self) -> anyhow::Result<()> {
        let Self::Forget { name, connection } = self;
        let client = connection.connect().await?;
        let request = &pb::ForgetSinkRequest { name };
        let forget = |leader| async move {
            SinkServiceClient::new(leader).forget_sink(request.clone()).await
        };
        let mut patience = Patience::new(connection.timeout);
        while let Err(status) = client.link().call_leader_on(CALL_TIMEOUT, forget).await {
            if status.code() == Code::NotFound {
                bail!("{}", status.message());
            }
            patience.endure(client.link(), Setback::leader(&status)).await?;
        }
        Ok(())
    }
}
