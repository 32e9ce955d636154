//! The faults around a sink's commit. Each round strikes an active instance of each sink.

use std::time::Duration;

use anyhow::{Context, ensure};
use rand::RngExt;
use watchd_proto::faults::{Side, Step};

use super::{SINKS, WINDOW, is_process};
use crate::run::faults::Fault;
use crate::run::nemesis::{Nemesis, recover};
use crate::run::network::{Cut, Party, Peers, Way};
use crate::run::source::{Ddl, Upset};
use crate::run::status::Status;
use crate::run::testbed::Testbed;
use crate::run::workload::{KEYS, TABLES};

/// How long a target is watched with its writer dead, or with a deposed one awake.
const MOMENT: Duration = Duration::from_millis(700);
const COORDINATORS: Fault = Fault::Partition(Cut { peers: Peers::Coordinators, way: Way::Both });

#[derive(Clone, Copy)]
pub enum SinkStep {
    Kill(Side),
    /// Until its heir has taken over. It wakes before it can hear of that.
    Pause(Side),
    /// It goes on writing, and only the target can tell it that it is deposed.
    Cut,
    /// The sharded sink splits a range and merges it again, and then a table is truncated and one rewritten.
    Reshape,
}

fn owns_a_range(status: &Status, pid: u32) -> bool {
    let mut owners = (status.groups.iter())
        .flat_map(|group| group.ranges.values().filter_map(|range| group.address_of(range.owner)));
    owners.any(|address| is_process(address, pid))
}

impl Nemesis<'_> {
    pub async fn strike_sinks(&mut self, step: SinkStep, before: &Status) -> anyhow::Result<()> {
        let (mut victims, mut pids) = (Vec::new(), Vec::new());
        for (sink, instances) in SINKS {
            let mut running = instances
                .map(Party::Client)
                .into_iter()
                .filter_map(|party| Some((party, self.bed.process(party).ok()?.pid()?)));
            let active = running.find(|(_, pid)| owns_a_range(before, *pid));
            let (victim, pid) =
                active.with_context(|| format!("no instance of {sink} is active"))?;
            victims.push(victim);
            pids.push(pid);
        }
        match step {
            SinkStep::Kill(side) => {
                self.inject(&victims, Fault::CrashAt(side, Step::Commit)).await?;
                self.await_bites().await;
            }
            SinkStep::Pause(side) => {
                self.inject(&victims, Fault::PauseAt(side, Step::Commit)).await?;
                self.await_bites().await;
                self.await_heirs(&pids).await?;
                self.inject(&victims, COORDINATORS).await?;
                tokio::time::sleep(MOMENT).await;
                for victim in &victims {
                    self.bed.process(*victim)?.signal(rustix::process::Signal::CONT)?;
                }
            }
            SinkStep::Cut => {
                self.inject(&victims, COORDINATORS).await?;
                self.await_heirs(&pids).await?;
            }
            SinkStep::Reshape => {
                let key = self.random.random_range(1..KEYS.end / WINDOW) * WINDOW;
                for verb in ["split", "merge"] {
                    let command = self.operate(&[verb, "sharded", &key.to_string()])?;
                    self.complete(vec![command]).await?;
                    tokio::time::sleep(MOMENT).await;
                }
                for ddl in [Ddl::Truncate, Ddl::Rewrite] {
                    let table = self.random.random_range(0..TABLES.len());
                    self.inject(&[Party::Postgres], Fault::Source(Upset::Alter(table, ddl)))
                        .await?;
                }
            }
        }
        tokio::time::sleep(MOMENT).await;
        self.heal().await
    }

    async fn await_heirs(&mut self, deposed: &[u32]) -> anyhow::Result<()> {
        let replaced = async |bed: &Testbed| {
            let now = bed.status().await?;
            let mut ranges = now.groups.iter().flat_map(|group| group.ranges.values());
            ensure!(
                !deposed.iter().any(|pid| owns_a_range(&now, *pid))
                    && ranges.all(|range| range.owner.is_some()),
                "nobody has taken over from a sink"
            );
            Ok(())
        };
        Ok(recover(self.bed, replaced).await?)
    }
}
