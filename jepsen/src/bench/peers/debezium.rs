//! Debezium's embedded engine, in the program of `jepsen/debezium`.

use std::path::Path;

use anyhow::{Context, ensure};
use tempfile::TempDir;
use tokio_postgres::Client;
use watchd_postgres::scratch::ScratchPostgres;

use crate::Process;
use crate::bench::items::Tally;
use crate::bench::rig::seconds_until;

pub const SLOT: &str = "debezium";

pub struct Debezium {
    process: Process,
    _root: TempDir,
}

impl Debezium {
    /// Returns once it has its slot. It tallies the inserts into `t` from id 1 to `last_id`.
    pub async fn start(
        source: &ScratchPostgres,
        sql: &Client,
        last_id: u64,
    ) -> anyhow::Result<Self> {
        let root = TempDir::with_prefix("watchd-debezium-")?;
        let arguments = ["Drain", &source.port().to_string(), SLOT, &last_id.to_string()];
        let arguments = arguments.map(String::from).into();
        let mut process =
            Process::new(Path::new("java"), root.path(), "debezium", String::new(), arguments)
                .plain();
        process.start().context("run this under scripts/with-debezium")?;
        let mut this = Self { process, _root: root };
        let streams = format!(
            "SELECT FROM pg_stat_replication JOIN pg_replication_slots ON active_pid = pid \
             WHERE slot_name = '{SLOT}' AND state = 'streaming'"
        );
        seconds_until(async || {
            this.log()?;
            Ok(sql.query_opt(&streams, &[]).await?.is_some())
        })
        .await?;
        Ok(this)
    }

    fn log(&mut self) -> anyhow::Result<String> {
        let log = self.process.log();
        ensure!(
            !self.process.has_ended(),
            "Debezium has ended. It needs scripts/with-debezium: {log}"
        );
        Ok(log)
    }

    /// For the row with id 0.
    pub async fn await_first(&mut self) -> anyhow::Result<()> {
        seconds_until(async || Ok(self.log()?.contains("streaming"))).await.map(drop)
    }

    /// The seconds until it has the last row, and its tally then.
    pub async fn await_last(&mut self) -> anyhow::Result<(f64, Tally)> {
        let seconds = seconds_until(async || Ok(self.log()?.ends_with(" end\n"))).await?;
        let log = self.log()?;
        let mut numbers = log.split_whitespace().rev().skip(1).map(str::parse);
        let mut next = || anyhow::Ok(numbers.next().context("Debezium printed no tally")??);
        Ok((seconds, Tally { sum: next()?, rows: next()? }))
    }
}
