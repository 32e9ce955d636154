//! Fenced: once an epoch has risen, nothing of an older one takes effect where the newer is known.
//!
//! It is known to a member whose map shows it, and to a store that has taken a write under it.

use std::collections::BTreeMap;

use super::{Judged, each_key, violated};
use crate::history::{History, SinkWrite};

pub fn check(history: &History) -> Judged {
    Ok(check_caches(history)? + check_sinks(&history.sink_writes)?)
}

fn check_sinks(writes: &[SinkWrite]) -> Judged {
    let mut latest = BTreeMap::<_, &SinkWrite>::new();
    for write in writes {
        let overlaps = |other: &SinkWrite| {
            other.sink == write.sink
                && other.keys.start < write.keys.end
                && write.keys.start < other.keys.end
        };
        if let Some(newer) =
            latest.values().find(|other| overlaps(other) && other.epoch > write.epoch)
        {
            return violated(
                "a sink's target took a write under an older epoch",
                [newer.shown(), write.shown()],
            );
        }
        latest.insert((&write.sink, write.keys.start, write.keys.end), write);
    }
    Ok(writes.len())
}

fn check_caches(history: &History) -> Judged {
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
            None => Ok(answers.len() + writes().count()),
        }
    })
}
