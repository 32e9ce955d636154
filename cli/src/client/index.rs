//! `watchd index`.

use std::collections::BTreeMap;
use std::io::{self, Write};

use anyhow::ensure;
use clap::{Args, Subcommand};
use watchd_gateway::report::fetch;
use watchd_gateway::scope::parse_column;
use watchd_proto::pb::operate_request::Operation;
use watchd_proto::{TableName, Topology, pb};
use watchd_sdk::{Client, Selection};

use super::Connection;
use super::operate::complete;

#[derive(Subcommand)]
pub enum Index {
    /// Have the nodes find a table's rows by a column. Returns once they have built the index
    Add(Column),
    /// Remove an index. Scans give the same rows, and read the whole table for them
    Drop(Column),
    /// Print each index's table and column
    List(Connection),
}

#[derive(Args)]
pub struct Column {
    /// Spelled as in SQL
    table: TableName,
    /// As the table has it
    #[arg(value_parser = parse_column)]
    column: String,
    #[command(flatten)]
    connection: Connection,
}

/// As a shell takes it.
pub fn add_command(table: &TableName, column: &str) -> String {
    let is_plain =
        parse_column(column).is_ok_and(|parsed| parsed == column) && !column.starts_with('-');
    let column =
        if is_plain { column.into() } else { format!("\"{}\"", column.replace('"', "\"\"")) };
    let command = shlex::try_join(["watchd", "index", "add", &table.to_string(), &column]);
    command.expect("PostgreSQL's names have no NUL")
}

impl Index {
    pub async fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Add(column) => column.add().await,
            Self::Drop(column) => column.drop().await,
            Self::List(connection) => list(&connection).await,
        }
    }
}

impl Column {
    async fn add(self) -> anyhow::Result<()> {
        let Self { table, column, connection } = self;
        let client = connection.connect().await?;
        // The same check as a view's, which also finds a column that has only just been added.
        client.check(&Selection::table(&table.to_string()).index(&column)).await?;
        let index = pb::TableColumn { table: table.to_string(), column };
        complete(&client, connection.timeout, Operation::AddIndex(index)).await
    }

    async fn drop(self) -> anyhow::Result<()> {
        let Self { table, column, connection } = self;
        let client = connection.connect().await?;
        ensure!(
            indexes(&client, &connection)
                .await?
                .get(&table)
                .is_some_and(|it| it.contains_key(&column)),
            "{table} has no index on {column:?}: see `watchd index list`"
        );
        let index = pb::TableColumn { table: table.to_string(), column };
        complete(&client, connection.timeout, Operation::DropIndex(index)).await
    }
}

/// From the leader, since a node may not have heard of the last change.
async fn indexes(
    client: &Client,
    connection: &Connection,
) -> anyhow::Result<BTreeMap<TableName, BTreeMap<String, u64>>> {
    let topology = fetch(client, connection.timeout).await?.topology.unwrap_or_default();
    Ok(Topology::try_from(topology)?.indexes)
}

async fn list(connection: &Connection) -> anyhow::Result<()> {
    let client = connection.connect().await?;
    let indexes = indexes(&client, connection).await?;
    let topology = client.link().topology();
    let mut out = io::stdout().lock();
    for (name, columns) in &indexes {
        for column in columns.keys() {
            let note = match topology.tables.get(name).map(|table| table.schema.find(column)) {
                None => "  (unused: the table is not served)",
                Some(Err(_)) => "  (unused: the table has no such column)",
                Some(Ok(_)) => "",
            };
            writeln!(out, "{name} {column}{note}")?;
        }
    }
    Ok(())
}
