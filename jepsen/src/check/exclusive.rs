//! Exclusive: at no instant do two members serve one key as its owner.
//!
//! A member owns a key from its first answer under an epoch to its last. So in the order of the
//! instants at which answers were served, those periods must not overlap.

use std::collections::BTreeSet;

use super::{CheckResult, each_key, violated};
use crate::history::History;

/// Counts the times that a key's answers passed from one process to another.
pub fn check(history: &History) -> CheckResult {
    each_key(history, |group, key| {
        let mut answers = group.owned(key);
        let mut ended = BTreeSet::new();
        answers.sort_by_key(|(_, read)| read.served);
        for [(epoch_before, before), (epoch, read)] in answers.array_windows() {
            let is_other = before.process != read.process;
            if is_other {
                ended.insert(*epoch_before);
            }
            if ended.contains(epoch) || (is_other && epoch < epoch_before) {
                return violated(
                    "two processes were its owner at once",
                    [before.shown(), read.shown()],
                );
            }
        }
        Ok(answers.array_windows().filter(|[(_, a), (_, b)]| a.process != b.process).count())
    })
}
