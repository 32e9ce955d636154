//! `watchd sync`.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, ensure};
use clap::Args;
use clap::builder::BoolishValueParser;
use watchd_gateway::arguments::Until;
use watchd_sdk::Table;
use watchd_sinks::DatabaseUrl;
use watchd_sinks::keyed::{self, KeyedSink};
use watchd_sinks::sync::{Mapping, Settings, SyncSink};
use watchd_sinks::targets::{self, Target};

use super::{Instance, Prepared, SinkIdentity, names};
use crate::client::Filter;

#[derive(Args)]
pub struct SyncTables {
    /// Spelled as in SQL
    #[arg(required = true, value_name = "TABLE")]
    tables: Vec<String>,
    /// postgres://..., sqlite:PATH, kafka://HOST:PORT, redis://HOST:PORT, or file: and the path of one
    #[arg(long, env = "WATCHD_INTO", hide_env_values = true, value_name = "URL")]
    into: String,
    #[command(flatten)]
    filter: Filter,
    #[command(flatten)]
    table_options: TableOptions,
    /// Share the keys among all instances. Each range then commits alone, at a version of its own
    #[arg(long, env = "WATCHD_SHARDED", conflicts_with = "rebuild", value_parser = BoolishValueParser::new())]
    sharded: bool,
    #[command(flatten)]
    instance: Instance,
    #[command(flatten)]
    target_options: targets::Options,
}

/// How tables are filled.
#[derive(Args)]
pub struct TableOptions {
    /// A TOML file that chooses, renames and computes columns
    #[arg(long, env = "WATCHD_MAPPING", value_name = "FILE")]
    mapping: Option<PathBuf>,
    /// Compute every table again from a snapshot, as a changed mapping needs, in one transaction
    #[arg(long, env = "WATCHD_REBUILD", value_parser = BoolishValueParser::new())]
    rebuild: bool,
    /// Replace the rows, records or keys in the target that this sink did not write
    #[arg(long, env = "WATCHD_OVERWRITE", value_parser = BoolishValueParser::new())]
    overwrite: bool,
}

impl TableOptions {
    pub fn is_given(&self) -> bool {
        self.mapping.is_some() || self.rebuild || self.overwrite
    }

    pub fn settings(
        &self,
        url: DatabaseUrl,
        name: String,
        tables: Vec<Table>,
    ) -> anyhow::Result<Settings> {
        let mapping = self.mapping.as_ref().map(|path| Mapping::read(path, &names(&tables)));
        let mapping = mapping.transpose()?.unwrap_or_default();
        let overwrite = self.overwrite;
        let rebuild = self.rebuild.into();
        Ok(Settings {
            url,
            name,
            tables,
            mapping,
            sharded: false,
            overwrite,
            has_fixed_goal: false,
            rebuild,
        })
    }
}

impl SyncTables {
    pub async fn run(self) -> anyhow::Result<()> {
        match targets::parse(&self.into, &self.target_options)? {
            Some(target) => self.fill_store(target).await,
            None => self.fill_database().await,
        }
    }

    async fn prepare(&self, target: &str) -> anyhow::Result<Option<Prepared>> {
        let identity = SinkIdentity {
            command: "sync",
            variant: "",
            place: target,
            target,
            keeps_history: false,
        };
        self.instance.prepare(identity, self.filter.scope().select(&self.tables)?).await
    }

    async fn fill_store(self, Target { kind, shown, store, .. }: Target) -> anyhow::Result<()> {
        let store = store.with_context(|| {
            format!("{kind} keeps no tables: `watchd relay` sends messages there")
        })?;
        self.target_options.check(kind)?;
        ensure!(
            !self.sharded && self.table_options.mapping.is_none(),
            "--sharded and --mapping are for a sync into a database: leave them out. --where and \
             --columns choose what goes into {kind}"
        );
        let Some(Prepared { client, name, tables, sink }) = self.prepare(&shown).await? else {
            return Ok(());
        };
        let source = client.link().topology().source.clone();
        let settings = Arc::new(keyed::Settings {
            name,
            tables,
            database: source.unwrap_or_default().database,
            overwrite: self.table_options.overwrite,
            rebuild: self.table_options.rebuild.into(),
        });
        let new_writer = store.prepare(settings.clone())?;
        let sink = if store.takes_patches() { sink.patch() } else { sink }.old();
        Ok(sink.run(move || KeyedSink { settings: settings.clone(), writer: new_writer() }).await?)
    }

    async fn fill_database(self) -> anyhow::Result<()> {
        self.target_options.check("a database")?;
        let url = DatabaseUrl::parse(&self.into).context(
            "cannot use --into, which takes a postgres://, sqlite:, kafka:// or redis:// URL",
        )?;
        let prepared = self.prepare(&url.to_string()).await?;
        let Some(Prepared { client, name, tables, sink }) = prepared else { return Ok(()) };
        let has_fixed_goal = matches!(self.instance.until, Some(Until::Version(_)));
        let settings = Arc::new(Settings {
            sharded: self.sharded,
            has_fixed_goal,
            ..self.table_options.settings(url, name, tables)?
        });
        let topology = client.link().topology();
        settings
            .check(topology.source.as_ref().and_then(|source| source.identity.as_ref()))
            .await?;
        let sink = if self.sharded { sink.sharded() } else { sink }.patch();
        Ok(sink.run(move || SyncSink::new(settings.clone())).await?)
    }
}
