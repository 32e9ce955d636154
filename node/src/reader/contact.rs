//! Whether the reader is cut off from the source, so that another node may do better.

use std::time::{Duration, Instant};

/// The reader and the source are each heard from every second.
pub const CUT_OFF_AFTER: Duration = Duration::from_millis(2500);
/// Connecting takes dozens of round trips, which the next reader would have to make again.
const CUT_OFF_WHILE_CONNECTING_AFTER: Duration = Duration::from_secs(10);
/// Attempts that each log in and then hang must not keep the role for ever.
const CONNECTING_MAX: Duration = Duration::from_secs(30);

pub(super) struct SourceContact {
    answered_at: Instant,
    /// The first answer since the reader last had a working session.
    connecting_since: Option<Instant>,
}

impl SourceContact {
    /// The role has just begun, or its session has just worked.
    pub fn new(now: Instant) -> Self {
        Self { answered_at: now, connecting_since: None }
    }

    /// The source has answered outside a session.
    pub fn note_answer(&mut self, now: Instant) {
        self.answered_at = now;
        self.connecting_since.get_or_insert(now);
    }

    pub fn is_cut_off(&self, now: Instant) -> bool {
        let is_connecting = self.connecting_since.is_some_and(|since| now - since < CONNECTING_MAX);
        let limit = if is_connecting { CUT_OFF_WHILE_CONNECTING_AFTER } else { CUT_OFF_AFTER };
        now - self.answered_at > limit
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first second in which it is cut off, if the source answers in those of `answers`.
    fn cut_off_at(answers: &[u64]) -> Option<u64> {
        let start = Instant::now();
        let mut contact = SourceContact::new(start);
        (0..60).find(|second| {
            let now = start + Duration::from_secs(*second);
            if answers.contains(second) {
                contact.note_answer(now);
            }
            contact.is_cut_off(now)
        })
    }

    #[test]
    fn a_source_that_has_answered_gets_longer_but_not_for_ever() {
        assert_eq!(cut_off_at(&[]), Some(3));
        assert_eq!(cut_off_at(&[1]), Some(12));
        assert_eq!(cut_off_at(&[1, 10, 19, 28, 37, 46, 55]), Some(31));
    }
}
