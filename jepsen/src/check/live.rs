//! Live: after faults heal, every consumer converges with no operator action.

use super::segment::reached;
use super::{CheckResult, violated};
use crate::history::{ClientMode, History, Operation};

/// Counts the consumers, if there were faults to get over.
pub fn check(history: &History) -> CheckResult {
    let last_faults = || {
        let faults = history.rounds.last().into_iter().flat_map(|round| &round.faults);
        faults.map(|fault| Operation::new(fault.during.start, "nemesis", &fault.what))
    };
    if let Some(stall) = history.stalls.first() {
        return violated(stall, last_faults());
    }
    let goal = history.goal();
    let behind = |who: String| {
        violated(format!("{who} the last commit, at {:016x}", goal.lsn), last_faults())
    };
    for group in &history.groups {
        if let Some(key) = group.keys_behind(goal).next() {
            return behind(format!("no owner in group {} served key {key} at", group.name));
        }
    }
    let watches = history.watches.iter().filter(|log| log.mode != ClientMode::Probes);
    let watches = watches.chain(history.archives.iter().map(|archive| &archive.stored));
    let watches = watches.map(|log| (&log.client, reached(log)));
    let relays = history.relays.iter().map(|relay| (&relay.name, Some(relay.cursor)));
    let copies = history.views.iter().chain(&history.sinks);
    let copies = copies.map(|log| (&log.client, log.entries.last().map(|(_, read)| read.version)));
    let clients = Vec::from_iter(watches.chain(copies).chain(relays));
    match clients.iter().find(|(_, reached)| !reached.is_some_and(|version| version.has(goal))) {
        Some((client, _)) => behind(format!("{client} never reached")),
        None if !history.faults().any(|fault| fault.landed) => Ok(0),
        None => Ok(clients.len() + history.groups.len()),
    }
}
