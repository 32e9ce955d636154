//! `watchd watch`.

use std::time::SystemTime;

use clap::Args;
use clap::builder::BoolishValueParser;
use futures::{FutureExt, StreamExt};
use watchd_gateway::arguments::{Extras, Until, parse_since, parse_until};
use watchd_gateway::following::{EarlyRefusal, End, Item, Start, follow};
use watchd_gateway::scope::check_prefix;
use watchd_net::TextFile;
use watchd_sdk::Cursor;

use super::output::{Format, Lines, reader_gone};
use super::{Connection, Keys};

#[derive(Args)]
pub struct Watch {
    /// Spelled as in SQL
    #[arg(required = true, value_name = "TABLE")]
    tables: Vec<String>,
    #[command(flatten)]
    connection: Connection,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    keys: Keys,
    /// Print an alter or a repair in place of a resync, where that can be done
    #[arg(long, env = "WATCHD_PATCH", value_parser = BoolishValueParser::new())]
    patch: bool,
    /// Give each update and delete the row as it was before
    #[arg(long, env = "WATCHD_OLD", value_parser = BoolishValueParser::new())]
    old: bool,
    /// Resume after the `cursor` of a progress line, with no snapshot if that can be done. Or file:PATH
    #[arg(long, env = "WATCHD_AFTER", value_name = "CURSOR", value_parser = parse_after)]
    after: Option<Cursor>,
    /// Start with the first commit at or after this time, or this long ago, and with no snapshot
    #[arg(long, env = "WATCHD_SINCE", value_name = "TIME|DURATION", conflicts_with = "after", value_parser = parse_since)]
    since: Option<SystemTime>,
    /// Exit after the first progress at or past this version, or past every commit made so far
    #[arg(long, env = "WATCHD_UNTIL", value_name = "VERSION|now", value_parser = parse_until)]
    until: Option<Until>,
}

fn parse_after(text: &str) -> anyhow::Result<Cursor> {
    match text.strip_prefix("file:") {
        Some(path) => Ok(TextFile::read(path.as_ref())?.text.parse()?),
        None => Ok(text.parse()?),
    }
}

impl Watch {
    pub async fn run(self) -> anyhow::Result<()> {
        tokio::select! {
            ended = self.print_until_done() => ended,
            () = reader_gone() => Ok(()),
        }
    }

    async fn print_until_done(&self) -> anyhow::Result<()> {
        let scope = self.keys.scope();
        let selections = scope.select(&self.tables)?;
        let client = self.connection.connect().await?;
        check_prefix(&client, &selections, scope.prefix_columns()).await?;
        let extras = Extras { patch: self.patch, old: self.old };
        let selections = selections.into_iter().map(|it| extras.add_to(it)).collect();
        let start = self.after.clone().map(Start::After).or(self.since.map(Start::Since));
        let start = start.unwrap_or(Start::Snapshot);
        let end = self.until.map(|until| End { until, timeout: self.connection.timeout });
        let mut items = follow(client, selections, start, end, EarlyRefusal::Wait).await?;
        let mut lines = Lines::default();
        let mut encoder = self.format.encoder();
        loop {
            let next = match items.next().now_or_never() {
                Some(item @ Some(Ok(_))) => item,
                ready => {
                    lines.flush()?;
                    if let Some(ended) = ready { ended } else { items.next().await }
                }
            };
            match next.transpose()? {
                Some(Item::Signal(signal)) => lines.print(|line| encoder.write(&signal, line))?,
                // The SDK logs it.
                Some(Item::Waiting(_)) => {}
                None => return Ok(()),
            }
        }
    }
}
