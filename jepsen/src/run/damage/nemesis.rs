//! Damage to coordinators, just after they have acknowledged splits and issued an epoch.

use anyhow::ensure;
use rand::RngExt;

use crate::history::damage::Recovery;
use crate::run::faults::Fault;
use crate::run::nemesis::{Nemesis, NoRecovery, recover};
use crate::run::network::Party;
use crate::run::reshape::{Reshape, ReshapeKind};
use crate::run::settings::MEMBERS;
use crate::run::status::Status;
use crate::run::step::{DamageStep, Role};
use crate::run::testbed::Testbed;
use crate::run::workload::KEYS;

/// Whose ranges are split.
const TABLE: usize = 0;

impl Nemesis<'_> {
    pub async fn run_damage_step(
        &mut self,
        step: DamageStep,
        before: &Status,
    ) -> anyhow::Result<()> {
        let split = self.split().await?;
        let epoch_before = self.stop_sinks_after_handoff(before).await?;
        let losses_before = self.history.losses.len();
        let first = self.random.random_range(0..MEMBERS);
        let coordinators = [0, 1, 2].map(|index| Party::Coordinator((first + index) % MEMBERS));
        let (victims, fault) = match step {
            DamageStep::OneCoordinator(damage) => (&coordinators[..1], Fault::Damage(damage)),
            DamageStep::AllCoordinators(damage) => {
                self.note_loss(Role::Coordinators, Fault::Damage(damage));
                (&coordinators[..], Fault::Damage(damage))
            }
        };
        self.inject(victims, fault).await?;
        self.heal_last(victims.len()).await?;

        let led = recover(self.bed, Testbed::status).await?;
        let is_same_cluster = led.topology.cluster == before.topology.cluster;
        let is_kept = split.is_boundary_in(&led);
        let recovery = self.history.recoveries.len();
        self.history.recoveries.push(Recovery {
            at: self.bed.stopwatch.now(),
            is_same_cluster,
            splits: vec![split.key],
            splits_kept: Vec::from_iter(is_kept.then_some(split.key)),
            epoch_before,
            epoch_after: None,
        });
        if is_same_cluster && !is_kept {
            return Err(NoRecovery("the cluster has gone back to an earlier state".into()).into());
        }
        let whole = async |bed: &Testbed| bed.status().await?.check_healthy();
        recover(self.bed, whole).await?;
        self.heal().await?;
        let after = recover(self.bed, Testbed::healthy_status).await?;
        self.end_losses(losses_before, &after).await?;
        self.catch_up().await?;
        self.history.recoveries[recovery].epoch_after = Some(self.sinks.stored_epoch());

        if let DamageStep::OneCoordinator(_) = step {
            self.inject(&coordinators[1..2], Fault::Kill).await?;
            self.split().await?;
            self.heal().await?;
        }
        Ok(())
    }

    /// Returns once the operator has been told that it is done.
    async fn split(&mut self) -> anyhow::Result<Reshape> {
        let before = recover(self.bed, Testbed::status).await?;
        let key = self.random.random_range(KEYS);
        let mut splitting = Reshape { shape: ReshapeKind::Split, table: TABLE, key }.begin(
            self.bed,
            &before,
            &[],
        )?;
        recover(self.bed, async |_| splitting.check_ended()).await?;
        let split = splitting.reshape;
        let after = recover(self.bed, Testbed::status).await?;
        let outcome = splitting.outcome(self.bed.stopwatch, &after).await?;
        self.bed.log(&outcome.what);
        ensure!(outcome.landed, "the operator could not {}", outcome.what);
        self.round.faults.push(outcome);
        Ok(split)
    }

    /// Returns the successor's epoch, which is then among the last things in the coordinators' logs.
    async fn stop_sinks_after_handoff(&mut self, before: &Status) -> anyhow::Result<u64> {
        let active = Vec::from_iter(self.active_instances(before)?.iter().map(|(party, _)| *party));
        let instances = self.bed.sinks.iter().flat_map(|sink| sink.instances.map(Party::Client));
        let successors = Vec::from_iter(instances.filter(|instance| !active.contains(instance)));
        self.inject(&active, Fault::Drain).await?;
        self.catch_up().await?;
        self.inject(&successors, Fault::Drain).await?;
        Ok(self.sinks.stored_epoch())
    }
}
