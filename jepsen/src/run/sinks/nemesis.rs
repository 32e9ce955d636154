//! The faults around a sink's commit. Each round hits an active instance of each sink.

use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use rand::RngExt;
use watchd_proto::faults::Step;

use super::copy::WINDOW;
use super::running::FENCED_OFF;
use super::sink::{Sink, is_process};
use crate::POLL;
use crate::run::faults::Fault;
use crate::run::nemesis::{Nemesis, recover};
use crate::run::network::{Cut, Direction, Party, Peers};
use crate::run::status::Status;
use crate::run::step::SinkStep;
use crate::run::testbed::Testbed;
use crate::run::workload::KEYS;

/// How long a target is watched with its writer dead, or with a deposed one awake.
const MOMENT: Duration = Duration::from_millis(700);
const REFUSAL_WAIT_MAX: Duration = Duration::from_secs(5);
const COORDINATORS: Fault =
    Fault::Partition(Cut { peers: Peers::Coordinators, direction: Direction::Both });

fn owns_a_range(status: &Status, pid: u32) -> bool {
    let mut owners = (status.groups.iter())
        .flat_map(|group| group.ranges.values().filter_map(|range| group.address_of(range.owner)));
    owners.any(|address| is_process(address, pid))
}

impl Nemesis<'_> {
    /// One of each sink that owns a range, with its process id.
    pub fn active_instances(&mut self, status: &Status) -> anyhow::Result<Vec<(Party, u32)>> {
        let sinks = self.bed.sinks.clone();
        let active = |sink: Sink| {
            let parties = sink.instances.map(Party::Client).into_iter();
            let mut running =
                parties.filter_map(|party| Some((party, self.bed.process(party).ok()?.pid()?)));
            let active = running.find(|(_, pid)| owns_a_range(status, *pid));
            active.with_context(|| format!("no instance of {} is active", sink.name))
        };
        sinks.into_iter().map(active).collect()
    }

    pub async fn run_sink_step(&mut self, step: SinkStep, before: &Status) -> anyhow::Result<()> {
        let (victims, pids): (Vec<_>, Vec<_>) = self.active_instances(before)?.into_iter().unzip();
        match step {
            SinkStep::Kill(side) => {
                self.inject(&victims, Fault::CrashAt(side, Step::Commit)).await?;
                self.await_hits().await;
            }
            SinkStep::Pause(side) => {
                self.inject(&victims, Fault::PauseAt(side, Step::Commit)).await?;
                self.await_hits().await;
                self.await_successors(&pids).await?;
                self.inject(&victims, COORDINATORS).await?;
                tokio::time::sleep(MOMENT).await;
                for victim in &victims {
                    self.bed.process(*victim)?.signal(rustix::process::Signal::CONT)?;
                }
            }
            SinkStep::Cut => {
                let refusals = self.refusals(&victims)?;
                self.inject(&victims, COORDINATORS).await?;
                self.await_successors(&pids).await?;
                self.await_refusals(&victims, &refusals).await?;
            }
            SinkStep::Reshape => {
                let key = self.random.random_range(1..KEYS.end / WINDOW) * WINDOW;
                for verb in ["split", "merge"] {
                    let command = self.operate(&[verb, Sink::SHARDED.name, &key.to_string()])?;
                    self.complete(vec![command]).await?;
                    tokio::time::sleep(MOMENT).await;
                }
            }
            SinkStep::KillUnanswered => {
                let answers = Cut { peers: Peers::Everyone, direction: Direction::Sent };
                self.inject(&[Party::Broker], Fault::Partition(answers)).await?;
                self.await_hits().await;
                tokio::time::sleep(MOMENT).await;
                self.inject(&victims, Fault::Kill).await?;
            }
        }
        tokio::time::sleep(MOMENT).await;
        self.heal().await
    }

    /// How often its target has fenced each instance off.
    fn refusals(&mut self, instances: &[Party]) -> anyhow::Result<Vec<usize>> {
        let count = |party: &Party| Ok(self.bed.process(*party)?.log().matches(FENCED_OFF).count());
        instances.iter().map(count).collect()
    }

    /// A target that fences nobody is the checker's to find, so this wait may run out.
    async fn await_refusals(&mut self, deposed: &[Party], before: &[usize]) -> anyhow::Result<()> {
        let began = Instant::now();
        while began.elapsed() < REFUSAL_WAIT_MAX
            && self.refusals(deposed)?.iter().zip(before).any(|(now, before)| now == before)
        {
            tokio::time::sleep(POLL).await;
        }
        Ok(())
    }

    async fn await_successors(&mut self, deposed: &[u32]) -> anyhow::Result<()> {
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
