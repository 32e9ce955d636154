//! Monotonic: an owner's answer is no older than any that had ended before it began.
//!
//! So what owners write to a fenced store never goes back as the epoch rises.

use super::{CheckResult, each_key, violated};
use crate::history::History;
use crate::history::caches::CacheRead;

/// Counts the answers that had to be as new as another process's.
pub fn check(history: &History) -> CheckResult {
    each_key(history, |group, key| {
        let mut by_start = group.owned(key);
        let mut by_end = group.owned(key);
        by_start.sort_by_key(|(_, read)| read.began);
        by_end.sort_by_key(|(_, read)| read.ended);
        let mut over = by_end.into_iter().peekable();
        let mut newest = None::<&CacheRead>;
        let mut handoffs = 0;
        for (_, read) in &by_start {
            while let Some((_, earlier)) = over.next_if(|(_, earlier)| earlier.ended < read.began) {
                newest = newest.filter(|newest| newest.version > earlier.version).or(Some(earlier));
            }
            if let Some(newest) = newest.filter(|newest| newest.version > read.version) {
                return violated("an owner's answer went back", [newest.shown(), read.shown()]);
            }
            handoffs += usize::from(newest.is_some_and(|newest| newest.process != read.process));
        }
        let taken =
            Vec::from_iter(group.writes.iter().filter(|write| write.key == key && write.taken));
        for [before, write] in taken.array_windows() {
            if write.epoch > before.epoch && write.version < before.version {
                let summary = "the store took older rows under a newer epoch";
                return violated(summary, [before.shown(), write.shown()]);
            }
        }
        Ok(handoffs)
    })
}
