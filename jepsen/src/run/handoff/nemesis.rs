//! The faults that make caches hand off. Each round hits one member of each group.

use std::time::Duration;

use anyhow::ensure;
use rand::RngExt;
use tokio::process::Child;
use watchd_proto::SessionId;

use super::cache::{ASIDE, ROWS};
use super::roster::{members, members_of};
use crate::history::Injected;
use crate::injector::Skew;
use crate::run::faults::Fault;
use crate::run::nemesis::{Nemesis, recover};
use crate::run::network::{Cut, Direction, Party, Peers};
use crate::run::settings::MEMBERS;
use crate::run::status::Status;
use crate::run::step::CacheStep;
use crate::run::testbed::Testbed;
use crate::run::workload::KEYS;

/// How long successors serve before the member that they replaced is back.
const OVERLAP: Duration = Duration::from_millis(400);
/// On each link, so that a split lasts long enough to be hit.
const SLOW_LOAD: Duration = Duration::from_millis(80);
/// Longer than the staleness that readers allow.
const BLOCKED_FOR: Duration = Duration::from_millis(1000);
/// Much longer than a handoff takes.
const SUCCESSORS_LAG: Duration = Duration::from_millis(400);
const CHANGES: Cut = Cut { peers: Peers::Feeds, direction: Direction::Received };

fn sessions_of<'a>(status: &'a Status, victims: &'a [Party]) -> impl Iterator<Item = SessionId> {
    let members = status.groups.iter().flat_map(|group| &group.members);
    members
        .filter(|(_, member)| victims.iter().any(|victim| victim.to_string() == member.address))
        .map(|(id, _)| *id)
}

impl Nemesis<'_> {
    pub async fn run_cache_step(&mut self, step: CacheStep, before: &Status) -> anyhow::Result<()> {
        let pick = self.random.random_range(0..MEMBERS);
        let mut victims = members(pick);
        // The user's programs are what such a run tests.
        if let programs @ 1.. = self.bed.programs.len() {
            victims[0] = self.caches()[self.random.random_range(0..programs)];
        }
        let cut_off = |direction| Fault::Partition(Cut { peers: Peers::Coordinators, direction });
        match step {
            CacheStep::Kill => self.expire(&victims, &[Fault::Kill], before).await?,
            CacheStep::Pause => {
                self.expire(&victims, &[cut_off(Direction::Both), Fault::Pause], before).await?;
                self.heal_last(victims.len()).await?;
                tokio::time::sleep(OVERLAP).await;
            }
            CacheStep::Cut(direction) => {
                self.expire(&victims, &[cut_off(direction)], before).await?
            }
            CacheStep::Drift(rate) => {
                self.expire(
                    &victims,
                    &[Fault::Clocks(Skew { rate, ..Skew::NONE }), cut_off(Direction::Both)],
                    before,
                )
                .await?
            }
            CacheStep::Restart => {
                let mut successors = self.caches();
                successors.retain(|cache| !victims.contains(cache));
                self.inject(&successors, Fault::Delay(CHANGES, SUCCESSORS_LAG)).await?;
                self.inject(&victims, Fault::Drain).await?;
                tokio::time::sleep(OVERLAP).await;
            }
            CacheStep::EvictWhileBlocked => self.evict_while_blocked(victims, before).await?,
            CacheStep::Reshape => return self.reshape(before).await,
        }
        self.heal().await
    }

    /// The user's programs come first.
    fn caches(&self) -> Vec<Party> {
        let names = [ROWS, ASIDE].map(|group| members_of(group, self.bed.programs.len()));
        names.concat().into_iter().map(Party::Client).collect()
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

    async fn evict_while_blocked(
        &mut self,
        victims: [Party; 2],
        before: &Status,
    ) -> anyhow::Result<()> {
        self.inject(&victims, Fault::Partition(CHANGES)).await?;
        tokio::time::sleep(BLOCKED_FOR).await;
        let [holds_rows, looks_aside] = victims;
        let evict = |&group: &&str| {
            let victim = if group == ASIDE { looks_aside } else { holds_rows };
            self.operate(&["evict", group, &victim.to_string()])
        };
        let evictions = self.bed.groups().iter().map(evict).collect::<Result<_, _>>()?;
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
        let caches = self.caches();
        self.inject(&caches, Fault::Delay(Cut::ALL, SLOW_LOAD)).await?;
        let mut splits = self.operate_on_groups("split")?;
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
        let merges = self.operate_on_groups("merge")?;
        self.complete(merges).await
    }

    async fn await_departure(
        &mut self,
        victims: &[Party; 2],
        before: &Status,
    ) -> anyhow::Result<()> {
        let old = Vec::from_iter(sessions_of(before, victims));
        let [a, b] = victims;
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

    fn operate_on_groups(&mut self, verb: &str) -> anyhow::Result<Vec<(Injected, Child)>> {
        let key = self.random.random_range(KEYS).to_string();
        self.bed.groups().iter().map(|group| self.operate(&[verb, group, &key])).collect()
    }
}
