//! `watchd replay`.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, ensure};
use clap::Args;
use clap::builder::BoolishValueParser;
use futures::StreamExt;
use watchd_gateway::arguments::parse_since;
use watchd_sdk::sink::replay;
use watchd_sdk::{Cursor, TableName, Version};
use watchd_sinks::DatabaseUrl;
use watchd_sinks::archive::{Archive, Delivery, Request, Start};
use watchd_sinks::relay::{Origin, RelaySink};
use watchd_sinks::sync::SyncSink;

use super::relay::Messages;
use super::sync::TableOptions;
use super::{default_name, names};
use crate::client::output::{Format, Lines};
use crate::client::parse_duration;

#[derive(Args)]
pub struct Replay {
    /// Spelled as in SQL [default: all that the archive is kept for]
    #[arg(value_name = "TABLE")]
    tables: Vec<TableName>,
    /// The database that `watchd archive` writes to
    #[arg(long, env = "WATCHD_ARCHIVE", hide_env_values = true, value_name = "URL")]
    archive: String,
    /// The archive's name, if the database has several
    #[arg(long, env = "WATCHD_SINK_NAME", value_name = "NAME")]
    name: Option<String>,
    /// Start strictly after this version or cursor [default: with the first snapshot]
    #[arg(long, env = "WATCHD_AFTER", value_name = "VERSION", value_parser = parse_after)]
    after: Option<Version>,
    /// Start with the first commit at or after this time, or this long ago
    #[arg(long, env = "WATCHD_SINCE", value_name = "TIME|DURATION", conflicts_with = "after", value_parser = parse_since)]
    since: Option<SystemTime>,
    /// End exactly at this version [default: at the archive's end]
    #[arg(long, env = "WATCHD_UNTIL", value_name = "VERSION")]
    until: Option<Version>,
    /// Print `alter` and `repair` lines, and not a resync in their place
    #[arg(long, env = "WATCHD_PATCH", value_parser = BoolishValueParser::new())]
    patch: bool,
    /// Print the old row with each update and delete. `archive --old` must have stored it
    #[arg(long, env = "WATCHD_OLD", value_parser = BoolishValueParser::new())]
    old: bool,
    #[command(flatten)]
    format: Format,
    /// Print nothing, and feed a database as `sync` does, or a broker or a webhook as `relay` does
    #[arg(long, env = "WATCHD_INTO", hide_env_values = true, value_name = "URL")]
    into: Option<String>,
    /// How long to bear a target that takes nothing
    #[arg(long, env = "WATCHD_TIMEOUT", value_name = "DURATION", default_value = "30s", value_parser = parse_duration)]
    timeout: Duration,
    /// The --name under which `watchd sync` can go on from there [default: that command's own]
    #[arg(
        long,
        env = "WATCHD_SYNC_NAME",
        value_name = "NAME",
        requires = "into",
        help_heading = "Into a database"
    )]
    sync_name: Option<String>,
    #[command(flatten, next_help_heading = "Into a database")]
    table_options: TableOptions,
    #[command(flatten, next_help_heading = "Into a broker or a webhook")]
    messages: Messages,
}

fn parse_after(text: &str) -> Result<Version, watchd_sdk::BadVersion> {
    text.parse().map(|cursor: Cursor| cursor.version()).or_else(|_| text.parse())
}

impl Replay {
    pub async fn run(self) -> anyhow::Result<()> {
        let url = DatabaseUrl::parse(&self.archive).context("--archive")?;
        let archive = Archive::open(url, self.name, self.tables).await?;
        let start = self.after.map(Start::After).or(self.since.map(Start::Since));
        let tables = archive.tables.clone();
        let origin = Origin::Archive { end: archive.end().clone() };
        let destination =
            self.into.as_ref().map(|into| self.messages.destination(into)).transpose()?;
        ensure!(
            !self.table_options.is_given() || matches!(destination, Some(None)),
            "--mapping, --rebuild and --overwrite need --into with a database's URL"
        );
        let request = Request {
            start: start.unwrap_or(Start::Beginning),
            until: self.until,
            delivery: match destination {
                Some(Some(_)) => Delivery::Events,
                Some(None) => Delivery::PatchesAfterCursor,
                None if self.patch => Delivery::Patches,
                None => Delivery::Resyncs,
            },
            wants_old: self.old && destination.is_none(),
        };
        let open = move |cursor: Option<&Cursor>| archive.signals(request, cursor.cloned());
        let Some(into) = &self.into else {
            let mut signals = open(None);
            let mut lines = Lines::default();
            let mut encoder = self.format.encoder();
            while let Some(signal) = signals.next().await {
                let signal = signal.inspect_err(|_| _ = lines.flush())?;
                lines.print(|line| encoder.write(&signal, line))?;
            }
            return Ok(lines.flush()?);
        };
        let names = names(&tables);
        if let Some(destination) = destination.flatten() {
            let [table] =
                tables.try_into().ok().context("name the one table that is the outbox")?;
            let settings = self.messages.settings("replay".into(), table, origin, destination)?;
            return Ok(replay(RelaySink::new(settings), names, self.timeout, open).await?);
        }
        ensure!(
            start.is_none(),
            "a table needs every change, so it goes on from its own cursor or else from the first \
             snapshot: leave out --after and --since"
        );
        let name = self.sync_name.unwrap_or_else(|| default_name("sync", &tables[0]));
        let settings = self.table_options.settings(
            DatabaseUrl::parse(into).context("--into")?,
            name,
            tables,
        )?;
        settings.check(None).await?;
        Ok(replay(SyncSink::new(Arc::new(settings)), names, self.timeout, open).await?)
    }
}
