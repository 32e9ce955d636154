//! The scenarios: who takes part in each, and its faults as a function of the seed.

mod decks;
mod mixer;

use rand::rngs::StdRng;

use self::mixer::Mixer;
use super::LOG_MIN_AGE;
use super::sinks::Sink;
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
    /// The same for a sync into SQLite
    Sqlite,
    /// The same for archives, whose entries and replays must be the source's commits
    Archive,
    /// The same for relays, while their broker fails too, and no message is lost or invented
    Relay,
    /// Over TLS, tokens are revoked by edits that break their file, and nobody is served without one
    Access,
    /// Members come back to flipped bits and cut logs, and none goes on with what is left
    Damage,
    /// Faults on nodes, coordinators, caches, clocks and the source at once
    Chaos,
}

impl Scenario {
    /// The guarantees that a run must exercise to pass.
    pub fn aims(self) -> &'static [&'static str] {
        use Scenario::*;
        match self {
            Failover | Chaos => &["Ordered", "Complete", "Fresh", "Consistent", "Live"],
            Handoff | Contrast => {
                &["Fenced", "Exclusive", "Monotonic", "Fresh", "Consistent", "Live"]
            }
            Crashes => &["Ordered", "Complete", "Exclusive", "Consistent", "Live"],
            History | Schema => &["Honest", "Consistent", "Live"],
            Coordinators => &["Ordered", "Complete", "Fenced", "Live"],
            Clocks => &["Fenced", "Exclusive", "Fresh", "Live"],
            Slow => &["Honest", "Ordered", "Complete", "Live"],
            Sink | Sqlite => &["Fenced", "Atomic cursor", "Live"],
            Archive => &["Fenced", "Archived", "Live"],
            Relay => &["Fenced", "Delivered", "Live"],
            Access => &["Authorized", "Ordered", "Complete", "Live"],
            Damage => &["Durable", "Honest", "Live"],
        }
    }

    fn sinks(self) -> &'static [Sink] {
        match self {
            Scenario::Sink => &[Sink::WHOLE, Sink::SHARDED],
            Scenario::Sqlite => &[Sink::SQLITE],
            Scenario::Archive => &Sink::ARCHIVES,
            Scenario::Relay => &Sink::RELAYS,
            Scenario::Damage => &[Sink::WHOLE],
            _ => &[],
        }
    }
}

/// Who takes part, and how the nodes are set.
#[derive(Clone, Copy)]
pub struct Cast {
    pub watches: bool,
    pub caches: bool,
    pub sinks: &'static [Sink],
    /// The members want TLS and tokens.
    pub tokens: bool,
    /// All the coordinators may lose their disks, and the next cluster must take over the slot.
    pub new_clusters: bool,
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
        let sinks = match plant {
            // These are in code that all sinks share.
            Some(Plant::SplitCommit | Plant::UnfencedSink) if !scenario.sinks().is_empty() => {
                scenario.sinks()
            }
            Some(plant) if !plant.scenario().sinks().is_empty() => plant.scenario().sinks(),
            _ => scenario.sinks(),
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
                Access,
                Damage,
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
            sinks,
            tokens: is_one_of(&[Access]),
            new_clusters: is_one_of(&[Coordinators, Clocks, Damage, Chaos]),
            contrast: is_one_of(&[Contrast]),
            short_logs: is_one_of(&[Crashes, Clocks, Slow, Chaos]),
            silent_ddl: is_one_of(&[Schema, Sink, Sqlite, Archive, Chaos]),
        }
    }

    pub fn node_flags(&self) -> Vec<String> {
        let mut flags = Vec::new();
        if self.short_logs {
            flags.push("--retention-size=1B".into());
            flags.push(format!("--retention-min-age={LOG_MIN_AGE:?}"));
        }
        flags.extend(self.silent_ddl.then(|| "--schema-check-interval=0s".into()));
        flags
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
            SeamGap | IgnoredRewrite => Scenario::Schema,
            SlotGap => Scenario::History,
            TrimmedDelete => Scenario::Slow,
            SplitCommit | UnfencedSink => Scenario::Sink,
            SkippedDelete => Scenario::Sqlite,
            LostEntry => Scenario::Archive,
            EarlyCursor => Scenario::Relay,
            KeptToken => Scenario::Access,
            IgnoredDamage => Scenario::Damage,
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

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use clap::ValueEnum;

    use super::*;
    use crate::check::GUARANTEES;

    #[test]
    fn every_guarantee_has_a_scenario_and_a_bug_that_is_planted_there() {
        let guarantees = BTreeSet::from(GUARANTEES.map(|(name, _)| name));
        let aims = Scenario::value_variants().iter().flat_map(|scenario| scenario.aims());
        assert_eq!(BTreeSet::from_iter(aims.copied()), guarantees);
        let plants = Plant::value_variants();
        assert_eq!(BTreeSet::from_iter(plants.iter().map(|plant| plant.breaks())), guarantees);
        for plant in plants {
            assert!(plant.scenario().aims().contains(&plant.breaks()), "{plant:?}");
        }
    }
}
