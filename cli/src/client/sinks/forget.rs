//! `watchd sink forget`.

use anyhow::bail;
use clap::Subcommand;
use tonic::Code;
use watchd_net::cluster::{CALL_TIMEOUT, Retry};
use watchd_proto::pb;
use watchd_proto::pb::sink_service_client::SinkServiceClient;

use crate::client::{AttemptError, Connection};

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
        let mut retry = Retry::new(connection.timeout);
        while let Err(status) = client.link().call_leader_on(CALL_TIMEOUT, forget).await {
            if status.code() == Code::NotFound {
                bail!("{}", status.message());
            }
            retry.pause_after(client.link(), AttemptError::leader(&status)).await?;
        }
        Ok(())
    }
}
