//! Fenced: once an epoch has risen, nothing of an older one takes effect where the newer is known.
//!
//! It is known to a member whose map shows it, and to a store that has taken a write under it.

use std::collections::BTreeMap;

use super::{CheckResult, each_key, violated};
use crate::history::History;
use crate::history::sinks::SinkWrite;

/// Counts the times that a store or a target had its epoch raised, and the writes that a store refused.
pub fn check(history: &History) -> CheckResult {
    Ok(check_caches(history)? + check_sinks(&history.sink_writes)?)
}

fn check_sinks(writes: &[SinkWrite]) -> CheckResult {
    let mut latest = BTreeMap::<_, &SinkWrite>::new();
    let mut takeovers = 0;
    for write in writes {
        let overlaps = |other: &&SinkWrite| {
            other.sink == write.sink
                && other.keys.start < write.keys.end
                && write.keys.start < other.keys.end
        };
        match latest.values().copied().filter(overlaps).max_by_key(|other| other.epoch) {
            Some(newer) if newer.epoch > write.epoch => {
                let summary = "a sink's target took a write under an older epoch";
                return violated(summary, [newer.shown(), write.shown()]);
            }
            Some(older) if older.epoch < write.epoch => takeovers += 1,
            _ => {}
        }
        latest.insert((&write.sink, write.keys.start, write.keys.end), write);
    }
    Ok(takeovers)
}

fn check_caches(history: &History) -> CheckResult {
    each_key(history, |group, key| {
        let mut answers = group.owned(key);
        if let Some((_, read)) = answers.iter().find(|(epoch, read)| *epoch < read.known_epoch) {
            let summary = format!(
                "a member that knew of epoch {} answered under an older one",
                read.known_epoch
            );
            return violated(summary, [read.shown()]);
        }
        answers.sort_by_key(|(_, read)| (read.process, read.served));
        for [(epoch_before, before), (epoch, read)] in answers.array_windows() {
            if before.process == read.process && epoch < epoch_before {
                return violated("a member's epoch fell", [before.shown(), read.shown()]);
            }
        }
        let writes = || group.writes.iter().filter(|write| write.key == key);
        let taken = Vec::from_iter(writes().filter(|write| write.taken));
        let mut shared = None;
        for (index, [before, write]) in taken.array_windows().enumerate() {
            let is_deposed = || {
                taken[..index]
                    .iter()
                    .any(|old| (old.epoch, old.process) == (write.epoch, write.process))
            };
            let summary = if write.epoch < before.epoch {
                "the store took a write under an older epoch"
            } else if write.epoch == before.epoch && write.process != before.process {
                if !is_deposed() {
                    // Wrong already, but the harm that follows makes the better story.
                    shared.get_or_insert_with(|| [before.shown(), write.shown()]);
                    continue;
                }
                "the store took a deposed owner's write after its heir's, since both had one epoch"
            } else {
                continue;
            };
            return violated(summary, [before.shown(), write.shown()]);
        }
        match shared {
            Some(writes) => {
                violated("the store took writes of two processes under one epoch", writes)
            }
            None => {
                let takeovers = taken.array_windows().filter(|[a, b]| a.epoch < b.epoch).count();
                Ok(takeovers + writes().count() - taken.len())
            }
        }
    })
}
