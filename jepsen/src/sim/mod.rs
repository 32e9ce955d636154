//! The production state machines on a simulated clock and network. A seed replays a run exactly.
//!
//! Each seed runs three worlds: a cache group with its coordinator, a watch that merges nodes'
//! streams, and readers with their feeds. Each has a phase of faults, and then one without, in which it must converge.

mod event_queue;
mod frontiers;
mod group;
mod reader;

use std::time::Instant;

use anyhow::ensure;

use self::event_queue::{Broken, Trace};
use crate::injector::Injector;
use crate::report::Verdict;
use crate::{Plant, name_of};

/// Those whose safeguard is in the simulated code.
const PLANTS: [Plant; 6] = [
    Plant::NoFencing,
    Plant::IgnoredFloor,
    Plant::PausedOwner,
    Plant::NoExpiry,
    Plant::NoDedup,
    Plant::IgnoredRewrite,
];

fn simulate(seed: u64, trace: &mut Trace) -> Result<(), Broken> {
    group::simulate(seed, trace)?;
    frontiers::simulate(seed, trace)?;
    reader::simulate(seed, trace)
}

/// Runs `count` seeds from `first` on, up to the first violation.
pub fn sweep(
    first: u64,
    count: u64,
    plant: Option<Plant>,
    is_traced: bool,
) -> anyhow::Result<Verdict> {
    let simulated = || PLANTS.each_ref().map(name_of);
    ensure!(
        plant.is_none_or(|plant| PLANTS.contains(&plant)),
        "that bug is not in the simulated code: plant one of {}",
        simulated().join(", ")
    );
    Injector::plant_in_thread(plant.map(Plant::bug));
    let (began, mut trace) = (Instant::now(), Trace::new(is_traced));
    for seed in (0..count).map(|index| first.wrapping_add(index)) {
        if let Err((guarantee, how)) = simulate(seed, &mut trace) {
            let plant =
                plant.map(|plant| format!(" --plant {}", name_of(&plant))).unwrap_or_default();
            println!(
                "{guarantee} FAILS: {how}\nto replay it: watchd-jepsen simulate --seed {seed} --seeds 1{plant} --trace"
            );
            return Ok(Verdict::Violated(guarantee));
        }
    }
    let (events, digest, took) = (trace.events, trace.digest, began.elapsed());
    println!(
        "{count} seeds from {first} in {took:.1?}: {events} events, with digest {digest:016x}"
    );
    Ok(Verdict::Pass)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_seeds_keep_every_guarantee() {
        assert_eq!(sweep(0, 100, None, false).unwrap(), Verdict::Pass);
    }

    #[test]
    fn a_seed_replays_exactly() {
        let digest = |seed| {
            let mut trace = Trace::new(false);
            simulate(seed, &mut trace).unwrap();
            (trace.events, trace.digest)
        };
        assert_eq!([1, 2, 3].map(digest), [1, 2, 3].map(digest));
        assert_ne!(digest(1), digest(2));
    }

    #[test]
    fn each_planted_bug_is_found_as_its_guarantee() {
        for plant in PLANTS {
            let guarantee = match plant {
                // The reader's world has no consumer that could miss a resync, only the nodes' rows.
                Plant::IgnoredRewrite => "Consistent",
                _ => plant.breaks(),
            };
            assert_eq!(
                sweep(0, 100, Some(plant), false).unwrap(),
                Verdict::Violated(guarantee),
                "{plant:?}"
            );
        }
    }
}
