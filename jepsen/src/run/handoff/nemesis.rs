//! The faults that make caches hand off. Each round strikes one member of each group.

use std::time::Duration;

use anyhow::{Context, ensure};
use rand::RngExt;
use tokio::process::Child;
use watchd_proto::SessionId;

use super::{GROUPS, members};
use crate::history::Injected;
use crate::injector::Skew;
use crate::run::faults::Fault;
use crate::run::nemesis::{Nemesis, recover};
use crate::run::network::{Cut, Party, Peers, Way};
use crate::run::status::Status;
use crate::run::testbed::{MEMBERS, Testbed};
use crate::run::workload::KEYS;

/// How long heirs serve before the member that they replaced is back.
const OVERLAP: Duration = Duration::from_millis(400);
/// On each link, so that a split lasts long enough to be struck.
const SLOW_LOAD: Duration = Duration::from_millis(80);
/// Longer than the staleness that readers allow.
const HOLD: Duration = Duration::from_millis(1000);
/// Much longer than a handoff takes.
const HEIRS_LAG: Duration = Duration::from_millis(400);
const CHANGES: Cut = Cut { peers: Peers::Feeds, way: Way::Received };

#[derive(Clone, Copy)]
pub enum CacheStep {
    /// Until its session has expired.
    Kill,
    /// The same, and it wakes before it can hear of that.
    Pause,
    /// From the coordinators, until its session has expired.
    Cut(Way),
    /// The same both ways, while it counts its lease at this rate.
    Drift(f64),
    /// It leaves and joins again, while its heirs get their changes late.
    Restart,
    /// It is evicted while its invalidations are held, and gets them afterwards.
    Hold,
    /// The leading coordinator or the reader is killed in the middle of a split. Then a merge.
    Reshape,
}

fn sessions_of<'a>(status: &'a Status, victims: &'a [Party]) -> impl Iterator<Item = SessionId> {
    let members = status.groups.iter().flat_map(|group| &group.members);
    members
        .filter(|(_, member)| victims.iter().any(|victim| victim.to_string() == member.address))
        .map(|(id, _)| *id)
}

impl Nemesis<'_> {
    pub async fn strike_caches(&mut self, step: CacheStep, before: &Status) -> anyhow::Result<()> {
        let pick = self.random.random_range(0..MEMBERS);
        let victims = members(pick);
        let cut_off = |way| Fault::Partition(Cut { peers: Peers::Coordinators, way });
        match step {
            CacheStep::Kill => self.expire(&victims, &[Fault::Kill], before).await?,
            CacheStep::Pause => {
                self.expire(&victims, &[cut_off(Way::Both), Fault::Pause], before).await?;
                self.heal_last(victims.len()).await?;
                tokio::time::sleep(OVERLAP).await;
            }
            CacheStep::Cut(way) => self.expire(&victims, &[cut_off(way)], before).await?,
            CacheStep::Drift(rate) => {
                self.expire(
                    &victims,
                    &[Fault::Clocks(Skew { rate, ..Skew::NONE }), cut_off(Way::Both)],
                    before,
                )
                .await?
            }
            CacheStep::Restart => {
                let heirs = [members(pick + 1), members(pick + 2)].concat();
                self.inject(&heirs, Fault::Delay(CHANGES, HEIRS_LAG)).await?;
                self.inject(&victims, Fault::Drain).await?;
                tokio::time::sleep(OVERLAP).await;
            }
            CacheStep::Hold => self.evict_while_held(victims, before).await?,
            CacheStep::Reshape => return self.reshape(before).await,
        }
        self.heal().await
    }

    async fn expire(
        &mut self,
        victims: &[Party; 2],
        faults: &[Fault],
        before: &Status,
    ) -> anyhow::Result<()> {
        for fault in faults {
            self.inject(victims, *fault).await?;
        }
        self.await_departure(victims, before).await
    }

    async fn evict_while_held(
        &mut self,
        victims: [Party; 2],
        before: &Status,
    ) -> anyhow::Result<()> {
        self.inject(&victims, Fault::Partition(CHANGES)).await?;
        tokio::time::sleep(HOLD).await;
        let evict =
            |(group, victim): (_, Party)| self.operate(&["evict", group, &victim.to_string()]);
        let evictions = GROUPS.into_iter().zip(victims).map(evict).collect::<Result<_, _>>()?;
        self.complete(evictions).await?;
        self.await_departure(&victims, before).await?;
        self.heal().await?;
        tokio::time::sleep(OVERLAP).await;
        self.inject(&victims, Fault::Drain).await
    }

    async fn reshape(&mut self, before: &Status) -> anyhow::Result<()> {
        let reader = (0..MEMBERS).map(Party::Node).find(|node| before.is_reader(*node));
        let victim =
            reader.filter(|_| self.random.random()).unwrap_or(Party::Coordinator(before.leader));
        let caches = Vec::from_iter((0..MEMBERS).flat_map(members));
        self.inject(&caches, Fault::Delay(Cut::ALL, SLOW_LOAD)).await?;
        let mut splits = self.operate_on_both("split")?;
        let under_way = async |bed: &Testbed| {
            let has_ended =
                splits.iter_mut().all(|(_, command)| matches!(command.try_wait(), Ok(Some(_))));
            ensure!(
                has_ended || bed.status().await?.groups.iter().any(|group| group.reshape.is_some()),
                "no split has begun"
            );
            Ok(())
        };
        recover(self.bed, under_way).await?;
        self.inject(&[victim], Fault::Kill).await?;
        self.heal().await?;
        self.complete(splits).await?;
        let merges = self.operate_on_both("merge")?;
        self.complete(merges).await
    }

    async fn await_departure(
        &mut self,
        victims: &[Party; 2],
        before: &Status,
    ) -> anyhow::Result<()> {
        let (old, [a, b]) = (Vec::from_iter(sessions_of(before, victims)), victims);
        let replaced = async |bed: &Testbed| {
            let now = bed.status().await?;
            ensure!(
                sessions_of(&now, victims).all(|id| !old.contains(&id)),
                "{a} or {b} is still a member"
            );
            let mut ranges = now.groups.iter().flat_map(|group| group.ranges.values());
            ensure!(
                ranges.all(|range| range.owner.is_some()),
                "nobody has taken over from {a} or {b}"
            );
            Ok(())
        };
        recover(self.bed, replaced).await?;
        tokio::time::sleep(OVERLAP).await;
        Ok(())
    }

    /// Starts `watchd group`, which succeeds only once the group's map shows the change.
    pub fn operate(&self, words: &[&str]) -> anyhow::Result<(Injected, Child)> {
        self.bed.say(words.join(" "));
        let arguments = Vec::from_iter(["group"].iter().chain(words).map(ToString::to_string));
        Ok((
            Injected::operation(words.join(" "), self.bed.stopwatch.now()),
            self.bed.operate(&arguments)?,
        ))
    }

    fn operate_on_both(&mut self, verb: &str) -> anyhow::Result<Vec<(Injected, Child)>> {
        let key = self.random.random_range(KEYS).to_string();
        GROUPS.into_iter().map(|group| self.operate(&[verb, group, &key])).collect()
    }

    pub async fn complete(&mut self, commands: Vec<(Injected, Child)>) -> anyhow::Result<()> {
        for (mut operation, mut command) in commands {
            let running = || format!("`watchd group {}` has not ended", operation.what);
            let status =
                recover(self.bed, async |_| command.try_wait()?.with_context(running)).await?;
            (operation.landed, operation.during.end) = (status.success(), self.bed.stopwatch.now());
            self.round.faults.push(operation);
        }
        Ok(())
    }
}
