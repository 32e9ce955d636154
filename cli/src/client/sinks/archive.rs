//! `watchd archive`.

use std::path::Path;

use clap::Args;
use clap::builder::BoolishValueParser;
use watchd_sinks::DatabaseUrl;
use watchd_sinks::archive::ArchiveSink;

use super::{Instance, Prepared, SinkIdentity, names};
use crate::client::Filter;

#[derive(Args)]
pub struct Archive {
    /// Spelled as in SQL
    #[arg(required = true, value_name = "TABLE")]
    tables: Vec<String>,
    /// postgres://..., sqlite:PATH, or file: and the path of either
    #[arg(long, env = "WATCHD_INTO", hide_env_values = true, value_name = "URL")]
    into: String,
    #[command(flatten)]
    filter: Filter,
    /// Also store the row that each update or delete found
    #[arg(long, env = "WATCHD_OLD", value_parser = BoolishValueParser::new())]
    old: bool,
    #[command(flatten)]
    instance: Instance,
}

impl Archive {
    pub async fn run(self) -> anyhow::Result<()> {
        let url = DatabaseUrl::parse(&self.into)?;
        // Run from another folder, a relative path must be this archive with its file missing.
        let target = match self.into.strip_prefix("sqlite:").map(Path::new) {
            Some(path) if path.is_relative() => {
                format!("sqlite:{}", path.strip_prefix(".").unwrap_or(path).display())
            }
            _ => url.to_string(),
        };
        let identity = SinkIdentity {
            command: "archive",
            variant: "",
            place: &target,
            target: &target,
            keeps_history: true,
        };
        let prepared =
            self.instance.prepare(identity, self.filter.scope().select(&self.tables)?).await?;
        let Some(Prepared { name, tables, sink, .. }) = prepared else { return Ok(()) };
        let is_named = self.instance.name.is_some();
        let sink = if self.old { sink.old() } else { sink }.patch();
        Ok(sink.run(move || ArchiveSink::new(&url, &name, is_named, names(&tables))).await?)
    }
}
