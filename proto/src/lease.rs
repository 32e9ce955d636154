//! A session's lease, as its holder counts it.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use crate::{Moment, planted};

/// Until when, on this process's clock, nobody else can be given what a session has.
#[derive(Debug, Default)]
pub struct Lease {
    /// Exclusive.
    until: AtomicU64,
}

impl Lease {
    /// `sent` is from before the request left: the leader starts counting later than that.
    pub fn extend(&self, sent: Moment, length: Duration) {
        self.until.fetch_max(sent.plus(length).0, Ordering::SeqCst);
    }

    pub fn end(&self) {
        self.until.store(0, Ordering::SeqCst);
    }

    pub fn is_valid(&self, now: Moment) -> bool {
        now.0 < self.until.load(Ordering::SeqCst) || planted!(PausedOwner)
    }

    /// How long it stays valid if it is not renewed.
    pub fn remaining(&self, now: Moment) -> Duration {
        Moment(self.until.load(Ordering::SeqCst)).since(now)
    }

    pub fn used_percent(&self, now: Moment, length: Duration) -> u32 {
        (100.0 - 100.0 * self.remaining(now).div_duration_f64(length)) as u32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lease_counts_from_the_request_and_a_late_answer_cannot_shorten_it() {
        let lease = Lease::default();
        let length = Duration::from_nanos(100);
        assert!(!lease.is_valid(Moment(1)));
        lease.extend(Moment(50), length);
        lease.extend(Moment(10), length);
        assert!(lease.is_valid(Moment(149)));
        assert!(!lease.is_valid(Moment(150)));
    }
}
