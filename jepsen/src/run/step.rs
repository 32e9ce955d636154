//! One round of faults, before it is known who holds which role.

use std::time::Duration;

use super::access::nemesis::AccessStep;
use super::damage::nemesis::DamageStep;
use super::faults::Fault;
use super::handoff::nemesis::CacheStep;
use super::reshape::Reshape;
use super::sinks::nemesis::SinkStep;

/// Victims by their role, which is looked up when the round begins. A number picks among several.
#[derive(Clone, Copy, Debug)]
pub enum Role {
    Reader,
    /// A node that owns a range and is not the reader.
    Owner(usize),
    Nodes,
    Leader,
    Follower(usize),
    Coordinators,
    /// One member of each group.
    Cache(usize),
    Client(&'static str),
    Postgres,
    Broker,
}

#[derive(Clone)]
pub enum Step {
    /// One fault, kept until the cluster has got over it, so that the pause is its alone.
    Timed {
        name: &'static str,
        victim: Role,
        fault: Fault,
    },
    Mixed(Mixed),
    Cache(CacheStep),
    Sink(SinkStep),
    Access(AccessStep),
    Damage(DamageStep),
}

/// Faults in turn, each followed by a wait. They are healed together, once each has been met.
#[derive(Clone, Default)]
pub struct Mixed {
    pub faults: Vec<(Role, Fault, Duration)>,
    /// Runs beside them, from when any leading crash points are armed.
    pub reshape: Option<Reshape>,
    /// The standing watches must catch up before the healing.
    pub must_flow: bool,
}

impl Mixed {
    pub fn of(faults: impl IntoIterator<Item = (Role, Fault)>) -> Self {
        let faults =
            faults.into_iter().map(|(role, fault)| (role, fault, Duration::ZERO)).collect();
        Self { faults, ..Self::default() }
    }

    /// Waits this long after the last fault.
    pub fn held(mut self, hold: Duration) -> Self {
        self.faults.last_mut().into_iter().for_each(|(.., wait)| *wait = hold);
        self
    }

    pub fn then(mut self, role: Role, fault: Fault) -> Self {
        self.faults.push((role, fault, Duration::ZERO));
        self
    }

    pub fn flowing(self) -> Self {
        Self { must_flow: true, ..self }
    }
}

impl From<Mixed> for Step {
    fn from(mixed: Mixed) -> Self {
        Step::Mixed(mixed)
    }
}
