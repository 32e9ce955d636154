//! Delivered: each insert into an outbox reaches the destination, under one id of its own, and
//! first in commit order. A relay's cursor passes only inserts that have. Kafka gets each once.
//!
//! A message is known by its payload, so this holds whatever form ids have. One for an insert that a
//! promotion has lost may arrive or not, but no other insert may have its id.

use std::collections::{HashMap, HashSet};

use super::{CheckResult, violated};
use crate::history::sinks::{Message, OutboxInsert, RelayLog};
use crate::history::{History, Operation};

pub fn check(history: &History) -> CheckResult {
    let lost = history.abandoned.iter().flat_map(|branch| &branch.lost_inserts);
    let lost = lost.map(|insert| &*insert.payload).collect();
    history.relays.iter().map(|relay| check_relay(&history.outbox, &lost, relay)).sum()
}

fn check_relay(inserts: &[OutboxInsert], lost: &HashSet<&str>, relay: &RelayLog) -> CheckResult {
    let name = &relay.name;
    let positions: HashMap<&str, usize> =
        inserts.iter().enumerate().map(|(position, insert)| (&*insert.payload, position)).collect();
    let mut by_id = HashMap::<&str, &Message>::new();
    // The first delivery of each insert so far.
    let mut firsts = Vec::<&Message>::new();
    for message in &relay.messages {
        let same_id = *by_id.entry(&message.id).or_insert(message);
        if same_id.payload != message.payload {
            let summary = format!("{name} delivered two inserts under one id");
            return violated(summary, [relay.shown(same_id), relay.shown(message)]);
        }
        let Some(&position) = positions.get(&*message.payload) else {
            if lost.contains(&*message.payload) {
                continue;
            }
            let summary = format!("{name} delivered a message that no commit inserted");
            return violated(summary, [relay.shown(message)]);
        };
        match firsts.get(position) {
            Some(first) if relay.is_exactly_once => {
                let summary = format!("{name} delivered one insert twice");
                return violated(summary, [relay.shown(first), relay.shown(message)]);
            }
            Some(first) if first.id == message.id => {}
            Some(first) => {
                let summary = format!("{name} delivered one insert under two ids");
                return violated(summary, [relay.shown(first), relay.shown(message)]);
            }
            None if position == firsts.len() => firsts.push(message),
            None => {
                let summary = format!("{name} passed over {} inserts", position - firsts.len());
                let shown = [
                    inserts[firsts.len()].shown(),
                    inserts[position].shown(),
                    relay.shown(message),
                ];
                return violated(summary, shown);
            }
        }
    }
    match inserts.get(firsts.len()).filter(|insert| insert.lsn <= relay.cursor.lsn) {
        Some(missing) => {
            let stored = Operation::untimed(name, format!("stores the cursor {}", relay.cursor));
            let summary = format!("the cursor of {name} is past an insert that never arrived");
            violated(summary, [missing.shown(), stored])
        }
        None => Ok(firsts.len()),
    }
}
