//! The sinks, against real targets. Each test takes one small cluster through many steps.

mod archive;
mod gaps;
mod ingest;
mod kafka;
mod redis;
pub mod relay;
mod sync;

use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Child;
use watchd_jepsen::{Cluster, Layout, eventually};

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

/// Two instances of a command: the active one, and the one that stands by.
async fn active_and_standby(cluster: &Cluster, line: &str, name: &str) -> [Child; 2] {
    let line = format!("{line} --name {name}");
    let active = spawn(cluster, &line);
    await_state(cluster, name, "running").await;
    let mut standby = cluster.command(&words(&line)).stderr(Stdio::piped()).spawn().unwrap();
    let mut log = BufReader::new(standby.stderr.take().unwrap()).lines();
    while !log.next_line().await.unwrap().unwrap().contains("standing by") {}
    tokio::spawn(async move {
        while let Ok(Some(line)) = log.next_line().await {
            eprintln!("{line}");
        }
    });
    [active, standby]
}

/// Until `watchd status` shows the sink in that state.
async fn await_state(cluster: &Cluster, name: &str, state: &str) {
    let is_shown = async || {
        let status = cluster.status().await.ok()?;
        let sink = status["sinks"].as_array()?.iter().find(|sink| sink["name"] == name)?.clone();
        (sink["state"] == state).then_some(())
    };
    eventually(&format!("{name} is {state}"), is_shown).await.unwrap();
}

/// The paths of an authority, and of a certificate from it for 127.0.0.1 with its key.
struct Certificates {
    ca: String,
    cert: String,
    key: String,
}

impl Certificates {
    fn write(folder: &std::path::Path) -> Self {
        let mut authority = rcgen::CertificateParams::default();
        authority.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
        authority.distinguished_name.push(rcgen::DnType::CommonName, "authority");
        let authority =
            rcgen::CertifiedIssuer::self_signed(authority, rcgen::KeyPair::generate().unwrap())
                .unwrap();
        let key = rcgen::KeyPair::generate().unwrap();
        let cert = rcgen::CertificateParams::new(["127.0.0.1".into()])
            .unwrap()
            .signed_by(&key, &authority)
            .unwrap();
        let save = |name: &str, pem: String| {
            std::fs::write(folder.join(name), pem).unwrap();
            folder.join(name).display().to_string()
        };
        Self {
            ca: save("ca.pem", authority.pem()),
            cert: save("cert.pem", cert.pem()),
            key: save("key.pem", key.serialize_pem()),
        }
    }
}

/// A query's rows as PostgreSQL's own JSON has them.
async fn json_rows(sql: &tokio_postgres::Client, query: &str) -> Vec<serde_json::Value> {
    let rows = sql.query(&format!("SELECT to_json(t)::text FROM ({query}) t"), &[]).await.unwrap();
    rows.iter().map(|row| serde_json::from_str(row.get(0)).unwrap()).collect()
}

fn signal(child: &Child, signal: Signal) {
    kill_process(Pid::from_raw(child.id().unwrap() as i32).unwrap(), signal).unwrap();
}

/// Each row's first column.
pub fn sqlite(path: &std::path::Path, sql: &str) -> Vec<String> {
    let connection = rusqlite::Connection::open(path).unwrap();
    let mut statement = connection.prepare(sql).unwrap();
    statement.query_map([], |row| row.get(0)).unwrap().map(Result::unwrap).collect()
}

/// The NATS server that `scripts/client-tools` builds.
async fn current_nats() -> std::path::PathBuf {
    let mut tools =
        tokio::process::Command::new(crate::support::in_repository("scripts/client-tools"));
    let output = tools.args(["sh", "-c", "command -v nats-server"]).output().await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().into()
}
