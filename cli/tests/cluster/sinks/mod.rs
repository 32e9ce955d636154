//! The sinks, against real targets. Each test takes one small cluster through many steps.

mod archive;
mod gaps;
mod relay;
mod sync;

use std::process::Stdio;

use tokio::process::Child;
use watchd_jepsen::{Cluster, Layout};

use crate::support::{assert_refused, postgres_with, settled};

/// For a moment, inserts are not published.
pub const GAP: &str = "ALTER PUBLICATION watchd SET (publish = 'update');
    ALTER PUBLICATION watchd SET (publish = 'insert, update, delete, truncate')";

async fn small_cluster(setup: &str, nodes: usize) -> Cluster {
    let layout = Layout { nodes, coordinator_flags: &["--lease", "2s"], ..Layout::default() };
    settled(postgres_with(&[], setup).await, layout).await
}

/// Another database on the source's server: its URL, and a session.
pub async fn database(
    cluster: &Cluster,
    name: &str,
    options: &str,
) -> (String, tokio_postgres::Client) {
    cluster.sql(&format!("CREATE DATABASE {name} {options}")).await.unwrap();
    let url = format!("postgres://postgres@127.0.0.1:{}/{name}", cluster.postgres.port());
    let (client, connection) = tokio_postgres::connect(&url, tokio_postgres::NoTls).await.unwrap();
    tokio::spawn(connection);
    (url, client)
}

fn words(line: &str) -> Vec<&str> {
    line.split(' ').collect()
}

/// Runs a command until it has every commit so far.
pub async fn catch_up(cluster: &Cluster, line: &str) {
    cluster.lines(&words(&format!("{line} --until now"))).await.unwrap();
}

/// Like `catch_up`, and gives what it logged.
async fn logged(cluster: &Cluster, line: &str) -> String {
    let output = cluster.run(&words(&format!("{line} --until now"))).await.unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{log}");
    log
}

pub async fn refused(cluster: &Cluster, line: &str, expected: &[&str]) -> String {
    assert_refused(cluster.run(&words(line)).await.unwrap(), expected)
}

fn spawn(cluster: &Cluster, line: &str) -> Child {
    cluster.command(&words(line)).stdin(Stdio::null()).spawn().unwrap()
}

/// Each row's first column.
pub fn sqlite(path: &std::path::Path, sql: &str) -> Vec<String> {
    let connection = rusqlite::Connection::open(path).unwrap();
    let mut statement = connection.prepare(sql).unwrap();
    statement.query_map([], |row| row.get(0)).unwrap().map(Result::unwrap).collect()
}
