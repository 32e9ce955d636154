//! One round: from a healthy cluster, through a step's faults, to consumers that have caught up.

use super::nemesis::{Nemesis, NoRecovery, parties_with, recover};
use super::step::Step;
use super::testbed::Testbed;

/// Returns false if the cluster did not recover, which the history then records.
pub async fn perform(nemesis: &mut Nemesis<'_>, step: Step) -> anyhow::Result<bool> {
    let performed = async {
        let before = recover(nemesis.bed, Testbed::healthy_status).await?;
        nemesis.round.began = nemesis.bed.stopwatch.now();
        match step {
            Step::Timed { name, victim, fault } => {
                nemesis.round.timed_as = Some(name.into());
                nemesis.timed(parties_with(victim, &before)?[0], fault, &before).await?;
            }
            Step::Mixed(mixed) => nemesis.mixed(mixed, &before).await?,
            Step::Sink(step) => nemesis.run_sink_step(step, &before).await?,
            Step::Cache(step) => nemesis.run_cache_step(step, &before).await?,
            Step::Access(step) => nemesis.run_access_step(step, &before).await?,
            Step::Damage(step) => nemesis.run_damage_step(step, &before).await?,
            Step::Promotion(promotion, away) => {
                nemesis.run_promotion(promotion, away, &before).await?
            }
        }
        nemesis.catch_up().await
    };
    if let Err(error) = performed.await {
        let NoRecovery(stall) = error.downcast()?;
        nemesis.bed.log(&stall);
        nemesis.history.stalls.push(stall);
        nemesis.heal().await?;
    }
    nemesis.history.rounds.push(std::mem::take(&mut nemesis.round));
    Ok(nemesis.history.stalls.is_empty())
}
