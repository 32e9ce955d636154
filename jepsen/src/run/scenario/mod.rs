//! The scenarios: who takes part in each, and its faults as a function of the seed.

mod decks;
mod mixer;

use rand::rngs::StdRng;

use self::mixer::Mixer;
use super::step::Step;
use crate::Plant;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Scenario {
    /// Any one node and one coordinator fail, and no consumer needs a resync
    Failover,
    /// Caches join, leave, die and stall, and no key has two owners or a wrong answer
    Handoff,
    /// The same, beside a cache that notifications invalidate, whose stale reads are counted
    Contrast,
    /// Processes die just before and after each durable step, and all nodes at once
    Crashes,
    /// The slot is dropped or advanced, a disk is restored, and a standby is promoted
    History,
    /// Routine DDL costs no resync, and DDL that changes rows is never missed
    Schema,
    /// All the coordinators are killed, paused, cut off and wiped
    Coordinators,
    /// Clocks jump, and run at the edge of the drift margin
    Clocks,
    /// A consumer stops reading under a flood, and others resume at the edge of retention
    Slow,
    /// Sinks are killed and paused on both sides of their commit, and rows and cursor never part
    Sink,
    /// Faults on nodes, coordinators, caches, clocks and the source at once
    Chaos,
}

/// Who takes part, and how the nodes are set.
#[derive(Clone, Copy)]
pub struct Cast {
    pub watches: bool,
    pub caches: bool,
    pub sinks: bool,
    pub contrast: bool,
    pub short_logs: bool,
    /// Progress must then always wait for a check of the catalog.
    pub silent_ddl: bool,
}

impl Cast {
    /// A plant adds whatever its script needs.
    pub fn of(scenario: Scenario, plant: Option<Plant>) -> Self {
        use Scenario::*;
        let is_one_of = |some: &[Scenario]| {
            some.contains(&scenario) || plant.is_some_and(|plant| some.contains(&plant.scenario()))
        };
        Self {
            watches: is_one_of(&[
                Failover,
                Crashes,
                History,
                Schema,
                Coordinators,
                Clocks,
                Slow,
                Chaos,
            ]),
            caches: is_one_of(&[
                Handoff,
                Contrast,
                Crashes,
                History,
                Schema,
                Coordinators,
                Clocks,
                Chaos,
            ]),
            sinks: is_one_of(&[Sink]),
            contrast: is_one_of(&[Contrast]),
            short_logs: is_one_of(&[Crashes, Clocks, Slow, Chaos]),
            silent_ddl: is_one_of(&[Schema, Sink, Chaos]),
        }
    }
}

impl Plant {
    /// The scenario that deals its script too, and passes it when nothing is planted.
    pub fn scenario(self) -> Scenario {
        use Plant::*;
        match self {
            NoFencing | IgnoredFloor | PausedOwner | StaleFill | StaleBarrier | NoExpiry => {
                Scenario::Handoff
            }
            EarlyProgress => Scenario::Failover,
            EarlyAck | NoDedup => Scenario::Crashes,
            SeamGap => Scenario::Schema,
            SlotGap => Scenario::History,
            TrimmedDelete => Scenario::Slow,
            SplitCommit | UnfencedSink => Scenario::Sink,
        }
    }
}

/// Deals a scenario's steps like cards: the first deck whole, and more while there is time.
pub struct Dealer {
    scenario: Scenario,
    plant: Option<Plant>,
    mixer: Mixer,
    /// Last step first.
    steps: Vec<Step>,
    decks_begun: usize,
}

impl Dealer {
    pub fn new(scenario: Scenario, plant: Option<Plant>, random: StdRng) -> Self {
        Self { scenario, plant, mixer: Mixer::new(random), steps: Vec::new(), decks_begun: 0 }
    }

    pub fn next(&mut self, has_time: bool) -> Option<Step> {
        if self.steps.is_empty() {
            self.decks_begun += 1;
            self.steps = match self.plant {
                Some(plant) => vec![decks::script(plant, &mut self.mixer)],
                None => decks::deck(self.scenario, &mut self.mixer),
            };
            self.steps.reverse();
        }
        self.steps.pop().filter(|_| has_time || self.decks_begun == 1)
    }
}
