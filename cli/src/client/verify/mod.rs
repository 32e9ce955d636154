//! `watchd verify`.

mod target;

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::time::Duration;

use anyhow::{bail, ensure};
use clap::Args;
use tonic::Status;
use watchd_net::cluster::{Retry, within};
use watchd_proto::pb::operate_request::Operation;
use watchd_proto::pb::verify_response::Part;
use watchd_proto::{KeyCodec, Table, TableName, Version, pb};
use watchd_sdk::Client;

use self::target::Target;
use super::operate::complete;
use super::{AttemptError, Connection};

const ATTEMPTS_MIN: u32 = 3;
/// The node says what it is doing every second.
const SILENCE_MAX: Duration = Duration::from_secs(10);

#[derive(Args)]
pub struct Verify {
    /// Spelled as in SQL [default: all that are served, or with --into all that are kept there]
    #[arg(value_name = "TABLE")]
    tables: Vec<String>,
    /// Seed the ranges that differ again. Their consumers get a resync
    #[arg(long, env = "WATCHD_REPAIR", value_parser = clap::builder::BoolishValueParser::new())]
    repair: bool,
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    connection: Connection,
}

impl Verify {
    pub async fn run(self) -> anyhow::Result<()> {
        let client = self.connection.connect().await?;
        // A target is compared with the cluster, and the cluster with the source.
        let reports = self.target.verify(&client, &self.tables, self.connection.timeout).await?;
        let copied = reports.iter().flat_map(|report| &report.tables);
        let copied = BTreeSet::from_iter(copied.map(|table| table.source.to_string()));
        let tables = match (&*self.tables, self.target.is_given()) {
            ([], true) => Vec::from_iter(copied),
            ([], false) => served_tables(&client).await?,
            (named, _) => named.to_vec(),
        };
        let mut differing = Vec::new();
        for table in &tables {
            let mut ranges = self.verify(&client, table).await?;
            if self.repair && !ranges.is_empty() {
                writeln!(io::stdout(), "{table}: seeding {} of its ranges again", ranges.len())?;
                complete(
                    &client,
                    self.connection.timeout,
                    Operation::Repair(pb::Repair { ranges: ranges.clone() }),
                )
                .await?;
                let replaced = |topology: &std::sync::Arc<watchd_proto::Topology>| {
                    topology.assignments().all(|range| !ranges.contains(&range.id.0))
                };
                _ = client.link().topologies().wait_for(replaced).await.map(drop);
                ranges = self.verify(&client, table).await?;
            }
            differing.extend((!ranges.is_empty()).then_some(table.as_str()));
        }
        match (&differing[..], self.repair) {
            ([], _) => target::check_equal(&reports),
            (tables, false) => bail!(
                "the cluster differs from the source in {}: run again with --repair",
                tables.join(", ")
            ),
            (tables, true) => {
                bail!("the cluster still differs from the source in {}", tables.join(", "))
            }
        }
    }

    /// Prints what it finds, and returns the ids of the ranges that differ.
    async fn verify(&self, client: &Client, table: &str) -> anyhow::Result<Vec<u64>> {
        let mut retry = Retry::new(self.connection.timeout);
        let mut attempts = 0;
        loop {
            // It waits through a seed, and through the check of a schema change.
            client.scan(table).await?;
            let (name, entry) = client.table(table).await?;
            let topology = client.link().topology();
            let failure = match retry.choose_replica(&topology, &entry.ranges.get(&[]).replicas) {
                None => AttemptError::Wait("a range has no node yet".into()),
                Some(node) => match ask(client, node, &name, &entry).await {
                    Ok(verdict) => {
                        print(&name, &entry, &verdict)?;
                        return Ok(verdict.ranges);
                    }
                    Err(status) => AttemptError::node(node, status),
                },
            };
            // One attempt on a large table outlasts the timeout, and a moving range can spoil it.
            attempts += 1;
            if attempts < ATTEMPTS_MIN {
                retry.note_headway();
            }
            retry.pause_after(client.link(), failure).await?;
        }
    }
}

async fn served_tables(client: &Client) -> anyhow::Result<Vec<String>> {
    client.barrier().await?;
    let topology = client.link().topology();
    ensure!(!topology.tables.is_empty(), "no table is served: see `watchd status`");
    for (table, problem) in &topology.refused {
        writeln!(io::stdout(), "{table}: not checked, since it is not served: {problem}")?;
    }
    Ok(topology.tables.keys().map(ToString::to_string).collect())
}

async fn ask(
    client: &Client,
    node: &str,
    name: &TableName,
    table: &Table,
) -> Result<pb::Verdict, Status> {
    let mut data = client.link().data(&client.link().topology(), node)?;
    let mut parts = within(SILENCE_MAX, data.verify(pb::VerifyRequest { table: table.id.0 }))
        .await?
        .into_inner();
    loop {
        match within(SILENCE_MAX, parts.message()).await?.and_then(|message| message.part) {
            Some(Part::Activity(activity)) => eprintln!("{name}: {activity}"),
            Some(Part::Verdict(verdict)) => return Ok(verdict),
            None => return Err(Status::unavailable("it gave no verdict")),
        }
    }
}

fn print(name: &TableName, table: &Table, verdict: &pb::Verdict) -> anyhow::Result<()> {
    let mut out = io::stdout().lock();
    let codec = KeyCodec::new(&table.schema)?;
    let version = Version::from(verdict.version.unwrap_or_default());
    let rows = verdict.rows;
    let replicas = verdict.replicas_compared;
    let outcome = match verdict.ranges.len() {
        0 => "equal".to_owned(),
        count => format!("DIFFERENT in {count} of {} ranges", table.ranges.values().len()),
    };
    writeln!(
        out,
        "{name}: {outcome} at version {version} ({rows} rows, {replicas} replicas compared)"
    )?;
    for difference in &verdict.differences {
        // A damaged key may be no key at all.
        let key = codec
            .describe(&difference.key)
            .map_or_else(|_| format!("{:?}", difference.key), |key| format!("{key:?}"));
        let what = match (difference.in_source, difference.in_replica) {
            (true, true) => "has other values",
            (true, false) => "is missing",
            (false, _) => "is not in the source, but is",
        };
        writeln!(out, "  key {key} {what} on node {}", difference.node)?;
    }
    if !verdict.unchecked.is_empty() {
        writeln!(
            out,
            "  not checked, being down or still loading: replicas on {}",
            verdict.unchecked.join(", ")
        )?;
    }
    Ok(())
}
