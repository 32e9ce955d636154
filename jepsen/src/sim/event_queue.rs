//! Simulated time: what is due when, and a record of what has happened.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::ops::Range;
use std::time::Duration;

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// The guarantee's name, and how it was broken.
pub type Broken = (&'static str, String);

pub struct Trace {
    is_printed: bool,
    pub events: u64,
    /// Of when each event was planned and when it happened, which any divergence soon changes.
    pub digest: u64,
}

impl Trace {
    pub fn new(is_printed: bool) -> Self {
        Self { is_printed, events: 0, digest: 0 }
    }
}

pub struct EventQueue<E> {
    pub now: Duration,
    /// The only source of chance. Its numbers are the same on every platform.
    pub random: Xoshiro256PlusPlus,
    due: BTreeMap<(Duration, u64), E>,
    planned: u64,
}

impl<E: Debug> EventQueue<E> {
    pub fn new(seed: u64) -> Self {
        Self {
            now: Duration::ZERO,
            random: SeedableRng::seed_from_u64(seed),
            due: BTreeMap::new(),
            planned: 0,
        }
    }

    pub fn millis(&mut self, range: Range<u64>) -> Duration {
        Duration::from_micros(self.random.random_range(range.start * 1000..range.end * 1000))
    }

    pub fn after(&mut self, delay: Duration, event: E) {
        self.planned += 1;
        self.due.insert((self.now + delay, self.planned), event);
    }

    pub fn within(&mut self, millis: Range<u64>, event: E) {
        let delay = self.millis(millis);
        self.after(delay, event);
    }

    /// Moves the clock to the next event.
    pub fn next(&mut self, trace: &mut Trace) -> Option<E> {
        let ((at, number), event) = self.due.pop_first()?;
        self.now = at;
        trace.events += 1;
        trace.digest = xxh3_64_with_seed(&at.as_micros().to_le_bytes(), trace.digest ^ number);
        if trace.is_printed {
            println!("{:10.6}  {event:?}", at.as_secs_f64());
        }
        Some(event)
    }
}
