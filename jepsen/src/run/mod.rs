//! A run: a cluster under writes and faults, and the record of it.

mod access;
mod child;
mod clients;
mod damage;
mod faults;
mod handoff;
mod nemesis;
mod network;
mod oracle;
mod outbox;
mod reshape;
mod sampler;
mod scenario;
mod session;
mod sinks;
mod source;
mod status;
mod step;
mod testbed;
mod workload;

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use self::access::Credentials;
pub use self::child::act_as_child;
use self::clients::Clients;
use self::handoff::Groups;
use self::nemesis::{Nemesis, recover};
use self::sampler::Sampler;
pub use self::scenario::Scenario;
use self::scenario::{Cast, Dealer};
use self::sinks::Sinks;
use self::testbed::Testbed;
use self::workload::Writers;
pub use self::workload::{KEYS, LARGE_ROWS};
use crate::history::{History, Version};
use crate::injector::{Injector, Setup};
use crate::{Plant, name_of};

/// What short logs keep. They are allowed one byte, so this alone decides.
const LOG_MIN_AGE: Duration = Duration::from_secs(4);

#[derive(Clone, Copy)]
pub struct Run {
    pub scenario: Scenario,
    pub seed: u64,
    /// For how long new rounds of faults begin.
    pub seconds: u64,
    pub plant: Option<Plant>,
}

impl Run {
    pub fn command(&self) -> String {
        let Self { scenario, seed, seconds, plant } = self;
        let plant = plant.map(|plant| format!(" --plant {}", name_of(&plant))).unwrap_or_default();
        format!("watchd-jepsen run {} --seconds {seconds} --seed {seed}{plant}", name_of(scenario))
    }

    /// The members' disks and all logs go under `root`. Dropping it ends every process.
    pub async fn record(&self, root: &Path) -> anyhow::Result<History> {
        let (seeds, cast) =
            (&mut StdRng::seed_from_u64(self.seed), Cast::of(self.scenario, self.plant));
        ensure!(
            !cast.tokens || (!cast.caches && cast.sinks.is_empty()),
            "only watches are given tokens: plant that bug in the scenario `access`"
        );
        let loses_unsynced_writes = seeds.random::<bool>() || self.plant == Some(Plant::EarlyAck);
        let setup =
            Setup { bug: self.plant.map(Plant::bug), loses_unsynced_writes, ..Setup::default() };
        if self.plant.is_some() {
            Injector::install(setup.clone());
        }
        let mut bed = Testbed::start(root, setup, cast).await?;
        bed.say(if loses_unsynced_writes {
            "a kill loses unsynced writes"
        } else {
            "a kill keeps unsynced writes"
        });
        let history = self.drive(&mut bed, cast, seeds, root).await;
        std::fs::write(root.join("postgres.log"), bed.source.postgres.log())?;
        history
    }

    async fn drive(
        &self,
        bed: &mut Testbed,
        cast: Cast,
        seeds: &mut StdRng,
        root: &Path,
    ) -> anyhow::Result<History> {
        let log_min_age = cast.short_logs.then_some(LOG_MIN_AGE);
        let aims_at_handoff = matches!(self.scenario, Scenario::Handoff | Scenario::Contrast);
        let aims = self.scenario.aims().iter().map(ToString::to_string).collect();
        let mut history = History {
            command: self.command(),
            aims,
            log_min_age,
            aims_at_handoff,
            ..History::default()
        };
        history.access.tokens.extend(bed.credentials.iter().flat_map(Credentials::lasting_tokens));
        recover(bed, Testbed::whole).await.context("the cluster did not start")?;
        let sampler = Sampler::start(bed);
        let mut groups =
            if cast.caches { Some(Groups::start(bed, root, cast.contrast).await?) } else { None };
        let sinks = Sinks::start(bed, cast.sinks, root).await?;
        let clients = if cast.watches {
            Clients::start(bed, seeds, cast.short_logs).await?
        } else {
            Clients::default()
        };
        let mut converge = async |bed: &mut Testbed, goal: Version| {
            let converged = async |bed: &Testbed| {
                bed.whole().await?;
                clients.check_all_have(goal)?;
                sinks.check_all_have(goal)?;
                groups.iter_mut().try_for_each(|groups| groups.check_all_have(goal))
            };
            recover(bed, converged).await
        };
        converge(bed, Version { history: 0, lsn: 1 }).await.context("the clients did not start")?;

        let writers = Writers::start(&bed.source, seeds, bed.stopwatch);
        let mut dealer = Dealer::new(self.scenario, self.plant, StdRng::from_rng(seeds));
        let (mut nemesis, began) = (
            Nemesis::new(bed, &clients, &sinks, &mut history, StdRng::from_rng(seeds)),
            Instant::now(),
        );
        while let Some(step) = dealer.next(began.elapsed().as_secs() < self.seconds)
            && nemesis.perform(step).await?
        {}

        history.acknowledged = writers.stop().await?;
        history.damaged_starts = std::mem::take(&mut bed.damaged_starts);
        (history.oracle, history.outbox) =
            oracle::read(&bed.source.postgres.client().await?).await?;
        if history.stalls.is_empty() {
            let stall = converge(bed, history.goal()).await.err();
            history.stalls.extend(stall.map(|stall| stall.0));
        }
        clients.stop(&mut history).await?;
        sampler.stop(&mut history).await?;
        sinks.stop(bed, &mut history).await?;
        bed.stop_caches();
        if let Some(groups) = groups {
            history.groups = groups.logs().await?;
        }
        Ok(history)
    }
}
