//! The commands that change a running cluster.

use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use clap::{Args, Subcommand};
use tonic::Code;
use watchd_net::cluster::{Retry, operate};
use watchd_proto::pb::operate_request::Operation;
use watchd_proto::{Key, KeyCodec, RangeMap, pb};
use watchd_sdk::Client;

use super::{AttemptError, Connection, KeyArgument, parse_key};

const POLL: Duration = Duration::from_millis(50);
const NOTICE_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Args)]
pub struct Drain {
    /// Its name, as `status` shows it
    node: String,
    /// Let the node take ranges again
    #[arg(long, env = "WATCHD_UNDO", value_parser = clap::builder::BoolishValueParser::new())]
    undo: bool,
    /// Then take the node off the list, so that it no longer shows as down. It must be stopped
    #[arg(long, env = "WATCHD_FORGET", conflicts_with = "undo", value_parser = clap::builder::BoolishValueParser::new())]
    forget: bool,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Args)]
pub struct At {
    /// Spelled as in SQL
    table: String,
    /// One value, or a JSON array of values for the leading key columns
    #[arg(allow_negative_numbers = true, value_parser = parse_key)]
    key: KeyArgument,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Subcommand)]
pub enum Range {
    /// Start a new range at KEY
    Split(At),
    /// Join the range that holds KEY to the one before it, or the first to the second
    Merge(At),
    /// Make NODE the owner of the range that holds KEY
    Move {
        #[command(flatten)]
        at: At,
        /// Its name, as `status` shows it
        node: String,
    },
}

#[derive(Subcommand)]
pub enum Source {
    /// Stop reading the source, and drop any replication slot. Fresh reads fail until `attach`
    Detach(Connection),
    /// Come back after `detach`, or after a halt on a lost history. If changes were missed, every consumer gets a repair or a resync
    Attach(Connection),
}

/// Repeats `operation` until it is done. One that moves rows goes on for as long as a leader answers.
pub async fn complete(
    client: &Client,
    timeout: Duration,
    operation: Operation,
) -> anyhow::Result<()> {
    let mut retry = Retry::new(timeout);
    let mut noticed_at = Instant::now();
    let waits_for_source = matches!(operation, Operation::Attach(_) | Operation::Detach(_));
    let began = Instant::now();
    loop {
        match operate(client.link(), operation.clone()).await {
            Ok(None) => return Ok(()),
            Ok(Some(awaited)) if waits_for_source && began.elapsed() >= timeout => {
                bail!("after {timeout:?}, still waiting for {awaited}. The cluster goes on trying")
            }
            Ok(Some(awaited)) => {
                retry.note_headway();
                if noticed_at.elapsed() >= NOTICE_INTERVAL {
                    eprintln!("waiting for {awaited}");
                    noticed_at = Instant::now();
                }
                tokio::time::sleep(POLL).await;
            }
            Err(refusal) if refusal.code() == Code::FailedPrecondition => {
                bail!("{}", refusal.message())
            }
            Err(failure) => {
                retry.pause_after(client.link(), AttemptError::leader(&failure)).await?
            }
        }
    }
}

impl Drain {
    pub async fn run(self) -> anyhow::Result<()> {
        let client = self.connection.connect().await?;
        let timeout = self.connection.timeout;
        if self.undo {
            return complete(&client, timeout, Operation::Undrain(self.node)).await;
        }
        complete(&client, timeout, Operation::Drain(self.node.clone())).await?;
        if self.forget {
            complete(&client, timeout, Operation::ForgetNode(self.node)).await?;
        }
        Ok(())
    }
}

impl Source {
    pub async fn run(self) -> anyhow::Result<()> {
        let (connection, operation, state) = match self {
            Self::Detach(connection) => (connection, Operation::Detach(true), "detached"),
            Self::Attach(connection) => (connection, Operation::Attach(true), "attached"),
        };
        complete(&connection.connect().await?, connection.timeout, operation).await?;
        eprintln!("the source is {state}");
        Ok(())
    }
}

impl Range {
    pub async fn run(self) -> anyhow::Result<()> {
        let (Self::Split(at) | Self::Merge(at) | Self::Move { at, .. }) = &self;
        let client = at.connection.connect().await?;
        let (_, table) = client.table(&at.table).await?;
        let key = KeyCodec::new(&table.schema)?.prefix(&at.key.0)?;
        let in_table = |key: Key| pb::TableKey { table: table.id.0, key: key.0 };
        let operation = match &self {
            Self::Split(_) => Operation::Split(in_table(key)),
            Self::Merge(_) => Operation::Merge(in_table(
                boundary_near(&table.ranges, &key).context("the table is one range already")?,
            )),
            Self::Move { node, .. } => {
                Operation::Move(pb::Move { range: Some(in_table(key)), node: node.clone() })
            }
        };
        complete(&client, at.connection.timeout, operation).await
    }
}

pub fn boundary_near<T>(ranges: &RangeMap<T>, key: &Key) -> Option<Key> {
    let (keys, _) = ranges.locate(&key.0);
    if keys.start.0.is_empty() { keys.end } else { Some(keys.start) }
}
