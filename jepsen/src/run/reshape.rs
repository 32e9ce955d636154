//! Forced splits, merges and moves, through the operator's commands.

use std::time::Duration;

use anyhow::Context;
use tokio::process::Child;
use watchd_proto::{KeyCodec, Table};

use super::network::Party;
use super::settings::MEMBERS;
use super::status::Status;
use super::testbed::Testbed;
use super::workload::TABLES;
use crate::history::{Injected, Stopwatch};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ReshapeKind {
    Split,
    Merge,
    Move,
}

#[derive(Clone, Copy, Debug)]
pub struct Reshape {
    pub shape: ReshapeKind,
    pub table: usize,
    pub key: i64,
}

/// A command that runs beside a round's faults.
pub struct Reshaping {
    /// As it was begun, which may be at a later key.
    pub reshape: Reshape,
    arguments: Vec<String>,
    ranges_before: usize,
    began: Duration,
    command: Child,
}

impl Reshape {
    /// `victims` are about to fail, so nothing is moved to them.
    pub fn begin(
        mut self,
        bed: &Testbed,
        status: &Status,
        victims: &[Party],
    ) -> anyhow::Result<Reshaping> {
        let table = self.table(status)?;
        let ranges_before = table.ranges.values().count();
        if self.shape == ReshapeKind::Merge && ranges_before == 1 {
            self.shape = ReshapeKind::Split;
        }
        while self.shape == ReshapeKind::Split && table.ranges.around(&self.key(table)?).is_some() {
            self.key += 1;
        }
        let verb = format!("{:?}", self.shape).to_lowercase();
        let mut arguments =
            vec!["range".into(), verb, TABLES[self.table].into(), self.key.to_string()];
        if self.shape == ReshapeKind::Move {
            let owner = self.owner(table)?;
            let spared = (0..MEMBERS).map(Party::Node).filter(|node| !victims.contains(node));
            arguments.extend(spared.map(|node| node.to_string()).find(|node| Some(node) != owner));
        }
        let began = bed.stopwatch.now();
        let command = bed.operate(&arguments)?;
        Ok(Reshaping { reshape: self, arguments, ranges_before, began, command })
    }

    /// Whether a range starts at its key.
    pub fn is_boundary_in(&self, status: &Status) -> bool {
        let starts_there =
            |table: &Table| self.key(table).is_ok_and(|key| table.ranges.around(&key).is_some());
        self.table(status).is_ok_and(starts_there)
    }

    fn table<'a>(&self, status: &'a Status) -> anyhow::Result<&'a Table> {
        status.topology.tables.get(&TABLES[self.table].parse()?).context("a table has gone")
    }

    fn key(&self, table: &Table) -> anyhow::Result<watchd_proto::Key> {
        Ok(KeyCodec::new(&table.schema)?.prefix(&[self.key.to_string()])?)
    }

    fn owner<'a>(&self, table: &'a Table) -> anyhow::Result<Option<&'a String>> {
        Ok(table.ranges.get(&self.key(table)?.0).replicas.first())
    }
}

impl Reshaping {
    /// An error says that it is still running.
    pub fn check_ended(&mut self) -> anyhow::Result<()> {
        let running = || format!("`watchd {}` has not ended", self.arguments.join(" "));
        self.command.try_wait()?.with_context(running).map(drop)
    }

    /// `status` is from after it ended.
    pub async fn outcome(self, stopwatch: Stopwatch, status: &Status) -> anyhow::Result<Injected> {
        let output = self.command.wait_with_output().await?;
        let mut what = self.arguments[1..].join(" ");
        if !output.status.success() {
            what += &format!(" ({})", String::from_utf8_lossy(&output.stderr).trim());
        }
        let table = self.reshape.table(status)?;
        let landed = match self.reshape.shape {
            ReshapeKind::Split => table.ranges.values().count() > self.ranges_before,
            ReshapeKind::Merge => table.ranges.values().count() < self.ranges_before,
            ReshapeKind::Move => self.reshape.owner(table)? == self.arguments.last(),
        };
        Ok(Injected {
            landed,
            during: self.began..stopwatch.now(),
            ..Injected::operation(what, self.began)
        })
    }
}
