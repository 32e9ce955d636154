//! What the cluster remembers of sinks, and what sinks do when a table or a target is not as it was.

mod access;
mod endings;
mod refusals;
mod targets;

use std::path::Path;

use watchd_jepsen::{Cluster, Layout, Process, eventually};
use watchd_proto::pb::{SinkRecord, SinkState};
use watchd_sdk::Client;

use crate::support::{WATCHD, postgres_with, settled};

const TABLES: &str = "
    CREATE TABLE a (id int PRIMARY KEY, v text);
    CREATE TABLE b (id int PRIMARY KEY, v text);
    INSERT INTO a VALUES (1, 'one');
    CREATE PUBLICATION watchd FOR TABLE a, b";

async fn small_cluster(coordinators: usize) -> Cluster {
    let layout = Layout { coordinators, nodes: 1, ..Layout::default() };
    settled(postgres_with(&[], TABLES).await, layout).await
}

/// The flag for a SQLite file in the cluster's directory.
fn into(cluster: &Cluster, file: &str) -> String {
    format!("--into sqlite:{}", cluster.root().join(file).display())
}

/// A command, not yet started, whose output goes to a log of this name.
fn process(cluster: &Cluster, log: &str, line: &str) -> Process {
    let arguments = line.split(' ').map(str::to_owned).collect();
    let mut process =
        Process::new(Path::new(WATCHD), cluster.root(), log, String::new(), arguments).plain();
    process.set_variable("WATCHD_ENDPOINT", &cluster.endpoints());
    process
}

fn start(cluster: &Cluster, log: &str, line: &str) -> Process {
    let mut process = process(cluster, log, line);
    process.start().unwrap();
    process
}

async fn record_where(
    client: &Client,
    name: &str,
    is_wanted: impl Fn(&SinkRecord) -> bool,
) -> SinkRecord {
    let mut last = None;
    let probe = async || {
        let sinks = client.link().status().await.ok()?.sinks;
        last = sinks.into_iter().find(|record| record.name == name);
        last.clone().filter(&is_wanted)
    };
    let found = eventually("the record is as expected", probe).await;
    found.unwrap_or_else(|error| panic!("{error}: {name} is {last:?}"))
}

async fn ended(client: &Client, name: &str, state: SinkState) -> SinkRecord {
    record_where(client, name, |record| record.state() == state && record.ended_micros > 0).await
}

/// Waits until the sink runs with no problem, and has reported every commit made so far.
async fn caught_up(client: &Client, name: &str) -> SinkRecord {
    let now = client.barrier().await.unwrap();
    let is_there = |record: &SinkRecord| {
        let has_all = record.version.is_some_and(|at| watchd_sdk::Version::from(at) >= now);
        has_all && record.state() == SinkState::Running && record.error.is_empty()
    };
    record_where(client, name, is_there).await
}

async fn waiting(client: &Client, name: &str, reason: &str) {
    let waits =
        |record: &SinkRecord| record.state() == SinkState::Running && record.error.contains(reason);
    record_where(client, name, waits).await;
}

async fn logged(process: &Process, text: &str) {
    let found = eventually(text, async || process.log().contains(text).then_some(())).await;
    found.unwrap_or_else(|error| panic!("{error}: {}", process.log()));
}

/// Its log.
async fn failed(process: &mut Process) -> String {
    let status = eventually("the command exits", async || process.exit_status()).await.unwrap();
    assert!(!status.success(), "{}", process.log());
    process.log()
}
