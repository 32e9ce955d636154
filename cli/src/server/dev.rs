//! `watchd dev`: a coordinator and some nodes in one process, on real sockets and disks.

use std::io::Write;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use clap::Args;
use tempfile::TempDir;
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use watchd_coordinator::Policy;
use watchd_net::server::Security;
use watchd_postgres::PostgresSource;
use watchd_postgres::scratch::ScratchPostgres;
use watchd_postgres::wire::quote_ident;
use watchd_source::Occasion;

use super::source::Database;
use super::{Member, NodeSettings, advertised, link_and_gateway, on_signal};
use crate::client::DEFAULT_ENDPOINT;

/// All nodes start together, so one that stays away was left out by a smaller `--nodes`.
const REPLACE_AFTER: Duration = Duration::from_secs(10);
const DROP_SLOT_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Args)]
pub struct Dev {
    /// How many nodes to run
    #[arg(long, env = "WATCHD_NODES", value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..=16))]
    nodes: u8,
    /// Keep the cluster here, and resume from it [default: keep nothing, and drop the slot on exit]
    #[arg(long, env = "WATCHD_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// The first node's address. The other members take free ports beside it
    #[arg(long, env = "WATCHD_LISTEN", value_name = "HOST:PORT", default_value = DEFAULT_ENDPOINT)]
    listen: String,
    #[command(flatten)]
    settings: NodeSettings,
    #[command(flatten)]
    pub member: Member,
}

fn node_name(number: u8) -> String {
    format!("node-{number}")
}

impl Dev {
    /// A temporary directory is left in `scratch_dir`, for the caller to remove once all has stopped.
    pub async fn run(self, scratch_dir: &mut Option<TempDir>) -> anyhow::Result<()> {
        let stop = on_signal()?;
        let (listener, security) = self.member.listen(&self.listen).await?;
        let Some(started) =
            stop.run_until_cancelled(self.start_source(listener.local_addr()?.port())).await
        else {
            return Ok(());
        };
        let (source, mut throwaway) = started?;
        let data_dir = match &self.data_dir {
            Some(dir) => dir,
            None => scratch_dir.insert(TempDir::with_prefix("watchd-dev-")?).path(),
        };

        let ran = self
            .run_cluster(&source, throwaway.as_ref(), data_dir, (listener, security), stop)
            .await;
        if let Some(postgres) = &mut throwaway {
            postgres.stop().await?;
        } else if let Database::Postgres(source) = &source {
            self.leave(source).await;
        }
        ran
    }

    async fn leave(&self, source: &PostgresSource) {
        if self.data_dir.is_some() {
            tracing::warn!(
                "PostgreSQL keeps WAL for the replication slot until watchd runs again: drop the slot if it will not"
            );
        } else if !matches!(
            tokio::time::timeout(DROP_SLOT_TIMEOUT, source.drop_slot()).await,
            Ok(Ok(()))
        ) {
            tracing::warn!(
                "the replication slot was not dropped: if pg_replication_slots shows it, drop it"
            );
        }
    }

    async fn start_source(&self, port: u16) -> anyhow::Result<(Database, Option<ScratchPostgres>)> {
        let database = self.settings.reading.database()?;
        if let Some(Database::Mysql(source)) = database {
            crate::doctor::advise(source.diagnose(Occasion::Start, &[]).await)?;
            return Ok((Database::Mysql(source), None));
        } else if let Some(Database::Postgres(mut source)) = database {
            if self.data_dir.is_none() {
                source.slot_tag = format!("dev{port}_");
                // Only a `dev` that was killed leaves a slot so named, and none can resume from it.
                source.take_over_slot |= source.slot.is_none();
            }
            crate::doctor::advise(source.diagnose(Occasion::Start).await)?;
            // Now, or it would drop on exit the slot that its reader had refused.
            let first_node = self.data_dir.as_ref().map(|dir| dir.join(node_name(1)));
            if !first_node.is_some_and(|dir| watchd_node::has_joined(&dir)) {
                source.check_new_cluster().await?;
            }
            return Ok((Database::Postgres(source), None));
        }
        tracing::info!(
            "starting a throwaway PostgreSQL with sample tables. For your own database, give --postgres or --mysql, or set one under [dev] in the configuration file"
        );
        let postgres = ScratchPostgres::start(&[("max_slot_wal_keep_size", "8GB")])
            .await
            .context("cannot start a throwaway PostgreSQL")?;
        let schema = include_str!("permissions.sql");
        let publication = quote_ident(&self.settings.reading.publication);
        postgres
            .client()
            .await?
            .batch_execute(&format!("{schema} CREATE PUBLICATION {publication} FOR ALL TABLES"))
            .await?;
        let source = self.settings.reading.postgres(&postgres.url())?;
        Ok((Database::Postgres(Box::new(source)), Some(postgres)))
    }

    async fn run_cluster(
        &self,
        source: &Database,
        throwaway: Option<&ScratchPostgres>,
        data_dir: &Path,
        (first, security): (TcpListener, Security),
        stop: CancellationToken,
    ) -> anyhow::Result<()> {
        let endpoint = first.local_addr()?;
        let beside = SocketAddr::new(first.local_addr()?.ip(), 0);
        let listener = TcpListener::bind(beside).await?;
        let address = advertised(&listener, None)?;
        let config = watchd_coordinator::Config {
            data_dir: data_dir.join("coordinator"),
            advertise: address.clone(),
            peers: Vec::new(),
            policy: Policy {
                replace_after: REPLACE_AFTER,
                copies: Policy::default().copies.min(self.nodes.into()),
                ..Policy::default()
            },
            security: security.clone(),
        };
        let mut members = JoinSet::new();
        let stop_coordinator = CancellationToken::new();
        members.spawn(watchd_coordinator::run(config, listener, stop_coordinator.clone()));

        let mut first = Some(first);
        for name in (1..=self.nodes).map(node_name) {
            let listener = match first.take() {
                Some(listener) => listener,
                None => TcpListener::bind(beside).await?,
            };
            let (link, routes) = link_and_gateway(vec![address.clone()], &security)?;
            let config = watchd_node::Config {
                data_dir: data_dir.join(&name),
                name: Some(name),
                advertise: advertised(&listener, None)?,
                link,
                routes,
                source: source.source(),
                reader: self.settings.reader(),
                retention: self.settings.retention(),
                indexes: self.settings.indexes.clone(),
                zone: String::new(),
                // They all stop together, so there is nobody to take over.
                stop_timeout: Duration::ZERO,
                security: security.clone(),
            };
            members.spawn(watchd_node::run(config, listener, stop.clone()));
        }
        // Nobody may be reading, which is no reason to stop.
        _ = writeln!(std::io::stdout(), "{}", self.greeting(endpoint, throwaway));

        let mut result = Ok(());
        while let Some(ended) = members.join_next().await {
            result = result.and(ended?);
            stop.cancel();
            // It goes last, so that the nodes can close their sessions.
            if members.len() <= 1 {
                stop_coordinator.cancel();
            }
        }
        result
    }

    fn greeting(&self, endpoint: SocketAddr, throwaway: Option<&ScratchPostgres>) -> String {
        let flag = if endpoint.to_string() == DEFAULT_ENDPOINT {
            String::new()
        } else {
            format!(" --endpoint {endpoint}")
        };
        let scheme = if self.member.has_tls() { "https" } else { "http" };
        let watchd = std::env::args().next().unwrap_or_else(|| "watchd".into());
        let commands = match throwaway.map(ScratchPostgres::url) {
            Some(url) => format!(
                "  {watchd} scan users --where tenant_id=1{flag}\n  {watchd} get tenants 1{flag}\n  {watchd} watch users --where tenant_id=1{flag}\n\n\
                 and, while that watches, change a row in the throwaway database:\n\n  \
                 psql {url} -c \"UPDATE users SET tenant_id = 1 WHERE id = 3\""
            ),
            None => format!("  {watchd} scan YOUR_TABLE{flag}\n  {watchd} watch YOUR_TABLE{flag}"),
        };
        format!(
            "\nwatchd is listening on {endpoint}, and its dashboard is at {scheme}://{endpoint}/\n\n\
             In another terminal, try:\n\n  {watchd} status{flag}\n{commands}\n\nCtrl-C stops it.\n"
        )
    }
}
