//! Benchmarks, each against a peer on the same servers in the same run.

mod relay;
mod sync;

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tokio_postgres::Client;
use watchd_node::source::scratch::ScratchPostgres;

use crate::run::{PART_VARIABLE, Part};
use crate::{Process, eventually, free_address};

const POLL: Duration = Duration::from_millis(5);
const TIME_MAX: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Benchmark {
    /// `watchd sync` into PostgreSQL, against a native subscription
    Sync,
    /// `watchd relay` into JetStream, against polling the outbox with one acknowledgement a row
    Relay,
}

/// Rows a second.
struct Comparison {
    workload: &'static str,
    watchd: f64,
    peer: f64,
    ratio_min: f64,
}

impl Benchmark {
    /// Prints each comparison. False if any ratio is below its aim.
    pub async fn run(self, rows: u32) -> anyhow::Result<bool> {
        let comparisons = match self {
            Self::Sync => sync::compare(rows).await?,
            Self::Relay => relay::compare(rows).await?,
        };
        println!(
            "{:<28} {:>12} {:>12} {:>7} {:>6}",
            "rows a second", "watchd", "peer", "ratio", "aim"
        );
        for Comparison { workload, watchd, peer, ratio_min } in &comparisons {
            println!(
                "{workload:<28} {watchd:>12.0} {peer:>12.0} {:>7.2} {ratio_min:>6}",
                watchd / peer
            );
        }
        Ok(comparisons.iter().all(|it| it.watchd / it.peer >= it.ratio_min))
    }
}

/// A cluster of one node, as one process.
struct Watchd {
    dev: Process,
    root: TempDir,
}

fn start(root: &Path, name: &str, address: String, arguments: &[&str]) -> anyhow::Result<Process> {
    let arguments = arguments.iter().map(ToString::to_string).collect();
    let mut process =
        Process::new(&std::env::current_exe()?, root, name, address, arguments).plain();
    process.set_variable(PART_VARIABLE, &serde_json::to_string(&Part::default())?);
    process.start()?;
    Ok(process)
}

impl Watchd {
    /// Returns once it has seeded `table`, and grants ranges.
    async fn start(source: &ScratchPostgres, table: &str) -> anyhow::Result<Self> {
        let (root, address, url) =
            (TempDir::with_prefix("watchd-bench-")?, free_address(), source.url());
        let data = root.path().join("data").to_string_lossy().into_owned();
        let flags =
            ["dev", "--nodes", "1", "--postgres", &url, "--listen", &address, "--data-dir", &data];
        let dev = start(root.path(), "dev", address.clone(), &flags)?;
        let client = watchd_sdk::connect(&address).await?;
        let group = client.group("warm").table::<serde::de::IgnoredAny>(table).look_aside(|_| ());
        let group = group.advertise("bench").join().await?;
        group.ready().await?;
        group.leave().await?;
        Ok(Self { dev, root })
    }

    fn sink(&self, arguments: &[&str]) -> anyhow::Result<Process> {
        start(
            self.root.path(),
            "sink",
            String::new(),
            &[arguments, &["--endpoint", &self.dev.address]].concat(),
        )
    }
}

/// The rate at which `rows` pass, from now until `is_done`.
async fn rate(
    rows: u32,
    mut is_done: impl AsyncFnMut() -> anyhow::Result<bool>,
) -> anyhow::Result<f64> {
    let began = Instant::now();
    while !is_done().await? {
        ensure!(began.elapsed() < TIME_MAX, "the rows did not arrive in {TIME_MAX:?}");
        tokio::time::sleep(POLL).await;
    }
    Ok(f64::from(rows) / began.elapsed().as_secs_f64())
}

/// Runs `sql` while the source's one walsender is stopped, so that no writer sets a consumer's pace.
async fn write_backlog(source: &Client, sql: &str) -> anyhow::Result<()> {
    let only = async || source.query_one("SELECT pid FROM pg_stat_replication", &[]).await.ok();
    let sender = Pid::from_raw(eventually("there is one walsender", only).await?.get(0))
        .context("it has a pid")?;
    kill_process(sender, Signal::STOP)?;
    let written = source.batch_execute(sql).await;
    kill_process(sender, Signal::CONT)?;
    Ok(written?)
}

/// Runs `statement` for `n` from 0 to below `count`, each in a transaction of its own.
fn transactions(count: u32, statement: &str) -> String {
    // Only the last waits for the disk, and so flushes them all.
    format!(
        "DO $$ BEGIN FOR n IN 0..{count} - 1 LOOP {statement}; \
         IF n < {count} - 1 THEN SET LOCAL synchronous_commit = off; END IF; COMMIT; END LOOP; END $$"
    )
}
