//! The commands that run sinks, and what they share.

pub mod archive;
pub mod forget;
pub mod ingest;
pub mod relay;
pub mod replay;
pub mod sync;

use clap::{Args, ValueEnum};
use tokio::signal::unix::{SignalKind, signal};
use watchd_gateway::arguments::{Until, parse_until};
use watchd_sdk::sink::SinkBuilder;
use watchd_sdk::{Client, Selection, Table, TableName};

use super::Connection;

#[derive(Args)]
pub struct Instance {
    /// Names the cursor in the target, the group that the instances form, and the cluster's record of them
    /// [default: from the command and its first table]
    #[arg(long, env = "WATCHD_SINK_NAME", value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    name: Option<String>,
    /// Exit once the target is at or past this version, or past every commit made so far
    #[arg(long, env = "WATCHD_UNTIL", value_name = "VERSION|now", value_parser = parse_until)]
    until: Option<Until>,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum OnGap {
    /// Name what is missing, and exit
    Stop,
    /// Go on without it
    Continue,
}

/// What tells one sink from another of the same tables.
struct SinkIdentity<'a> {
    command: &'a str,
    /// Of the command's options, those on which all instances must agree.
    variant: &'a str,
    /// Sinks in different places get different default names.
    place: &'a str,
    /// A sink with no cursor and a remembered name must have the same as before.
    target: &'a str,
    keeps_history: bool,
}

/// A sink whose tables can all be watched.
struct Prepared {
    client: Client,
    /// Of its cursor in the target.
    name: String,
    /// With the columns that they have now.
    tables: Vec<Table>,
    sink: SinkBuilder,
}

fn default_name(command: &str, first: &Table) -> String {
    name_after(command, first.name())
}

fn name_after(command: &str, first: &TableName) -> String {
    let table = first.to_string();
    format!("{command}-{}", table.strip_prefix("public.").unwrap_or(&table))
}

fn names(tables: &[Table]) -> Vec<TableName> {
    tables.iter().map(|table| table.name().clone()).collect()
}

fn told_to_stop() -> std::io::Result<impl Future<Output = ()>> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    Ok(async move {
        tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
    })
}

impl Instance {
    /// The name of its cursor, and that of its group.
    fn names(&self, default: String, place: &str) -> (String, String) {
        match &self.name {
            Some(name) => (name.clone(), name.clone()),
            // The group is its target's alone: a sink into another must not stand by for it.
            None => (default.clone(), format!("{default}-{}", &watchd_sinks::digest(place)[..8])),
        }
    }

    /// Waits while a table is refused. `None` if it was told to stop meanwhile.
    async fn prepare(
        &self,
        SinkIdentity { command, variant, place, target, keeps_history }: SinkIdentity<'_>,
        tables: Vec<Selection>,
    ) -> anyhow::Result<Option<Prepared>> {
        let client = self.connection.connect().await?;
        let (name, group) = self.names(name_after(command, &tables[0].name()?), place);
        let sink = client
            .sink(&group, tables)
            .labelled(&format!("{command}{variant}"), target)
            .shutdown(told_to_stop()?);
        let sink = if keeps_history { sink.keeps_history() } else { sink };
        let mut sink = match self.until {
            Some(Until::Now) => sink.until_now(),
            Some(Until::Version(version)) => sink.until(version),
            None => sink,
        };
        Ok(sink.tables().await?.map(|tables| Prepared { client, name, tables, sink }))
    }
}
