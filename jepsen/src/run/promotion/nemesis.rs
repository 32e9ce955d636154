//! One promotion, from the end of the primary until it is the standby.

use anyhow::{Context, ensure};

use crate::history::{Branch, Injected, Switch};
use crate::run::faults::Fault;
use crate::run::nemesis::{Nemesis, parties_with, recover};
use crate::run::network::Party;
use crate::run::source::LOST_WRITES_DURATION;
use crate::run::status::Status;
use crate::run::step::{Promotion, Role};
use crate::run::testbed::Testbed;

impl Promotion {
    fn loses_commits(self) -> bool {
        matches!(self, Promotion::LaggingCrash | Promotion::SplitBrain)
    }

    fn description(self) -> &'static str {
        match self {
            Promotion::Switchover => "stop the primary, and promote its standby",
            Promotion::Crash => "crash the primary, and promote its standby",
            Promotion::LaggingCrash => "crash the primary, and promote a standby that was cut off",
            Promotion::SplitBrain => "promote a standby that was cut off, and leave the primary up",
        }
    }
}

impl Nemesis<'_> {
    /// The node that is `away` is killed just before, and starts again once watchd has moved.
    pub async fn run_promotion(
        &mut self,
        promotion: Promotion,
        away: Option<Role>,
        before: &Status,
    ) -> anyhow::Result<()> {
        self.bed.source.pair()?.prepare_standby().await?;
        let began = self.bed.stopwatch.now();
        self.bed.log(promotion.description());
        if promotion.loses_commits() {
            self.bed.source.pair()?.servers.cut_off_standby().await?;
            tokio::time::sleep(LOST_WRITES_DURATION).await;
            self.catch_up().await?;
        }
        if let Some(role) = away {
            self.inject(&parties_with(role, before)?, Fault::Kill).await?;
        }
        let switch = Switch { at: self.bed.stopwatch.now(), lsn: self.promote(promotion).await? };
        let has_moved = async |bed: &Testbed| {
            let now = bed.status().await?;
            ensure!(now.timeline() > before.timeline(), "watchd has not moved to the new primary");
            Ok(now.topology.history())
        };
        let moved = recover(self.bed, has_moved).await;
        let is_same_history = moved.as_ref().is_ok_and(|now| *now == before.topology.history());
        if promotion == Promotion::SplitBrain {
            // Only from now on is a commit of the new primary owed to a linearizable read.
            self.bed.source.pair()?.redirect_application();
            tokio::time::sleep(LOST_WRITES_DURATION).await;
        }
        let mut lost = 0;
        // A switchover is owed its history, so the checkers learn of no branch.
        if promotion != Promotion::Switchover {
            let branch = self.read_branch(switch, before).await?;
            lost = branch.commits.iter().filter(|commit| commit.lsn > switch.lsn).count();
            // A history that goes on is compared, all of it, with the commits that remain.
            self.history.abandoned.extend((!is_same_history).then_some(branch));
        }
        self.round.faults.push(Injected {
            what: promotion.description().into(),
            victim: Party::Postgres.to_string(),
            during: began..self.bed.stopwatch.now(),
            landed: lost > 0 || !promotion.loses_commits(),
        });
        moved?;
        let outcome = if is_same_history { "the history goes on" } else { "a new history begins" };
        self.bed.log(format_args!("{lost} commits are lost, and {outcome}"));
        self.heal().await?;
        // An old primary that is up stays so until watchd has recovered beside it.
        self.settled_status().await?;
        let servers = &mut self.bed.source.pair()?.servers;
        match promotion {
            Promotion::Switchover => servers.rejoin().await,
            _ => servers.rebuild_standby().await,
        }
    }

    /// Returns the switch point.
    async fn promote(&mut self, promotion: Promotion) -> anyhow::Result<u64> {
        let pair = self.bed.source.pair()?;
        match promotion {
            Promotion::Switchover => pair.servers.primary.stop().await?,
            Promotion::Crash | Promotion::LaggingCrash => pair.servers.primary.crash().await?,
            Promotion::SplitBrain => pair.reads.redirect(None),
        }
        pair.promote().await?;
        if promotion != Promotion::SplitBrain {
            pair.redirect_application();
        }
        self.bed.source.switch_point().await
    }

    /// What the old primary had committed.
    async fn read_branch(&mut self, switch: Switch, before: &Status) -> anyhow::Result<Branch> {
        let read = self.bed.source.pair()?.read_old_primary().await;
        let (commits, mut lost_inserts) = read.context("the old primary could not be read")?;
        lost_inserts.retain(|insert| insert.lsn > switch.lsn);
        let last_history = before.topology.history().0;
        Ok(Branch { last_history, commits, lost_inserts, switch: Some(switch) })
    }
}
