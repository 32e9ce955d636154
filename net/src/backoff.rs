//! The pauses between attempts at anything.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

/// Pauses that double up to a limit. Each is cut by up to a half at random, so that
/// processes which failed together do not try again together.
#[derive(Debug)]
pub struct Backoff {
    schedule: ExponentialBuilder,
    pauses: ExponentialBackoff,
}

impl Backoff {
    pub fn new(first: Duration, longest: Duration) -> Self {
        // The library's jitter adds up to as much again.
        let schedule = ExponentialBuilder::new()
            .with_min_delay(first / 2)
            .with_max_delay(longest / 2)
            .with_jitter()
            .without_max_times();
        Self { schedule, pauses: schedule.build() }
    }

    pub fn next_pause(&mut self) -> Duration {
        self.pauses.next().expect("the schedule has no end")
    }

    pub async fn pause(&mut self) {
        tokio::time::sleep(self.next_pause()).await;
    }

    pub fn reset(&mut self) {
        self.pauses = self.schedule.build();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_up_to_the_limit_and_begin_again_after_a_reset() {
        let mut backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(8));
        for _ in 0..2 {
            for longest in [2, 4, 8, 8].map(Duration::from_secs) {
                assert!((longest / 2..=longest).contains(&backoff.next_pause()));
            }
            backoff.reset();
        }
    }
}
