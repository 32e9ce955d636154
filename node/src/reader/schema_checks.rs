//! When to read the catalog. Some DDL changes rows and streams nothing, so only a check can find it.

use std::time::Duration;

use watchd_proto::Moment;

/// How soon the catalog is read again while it lags behind the log.
pub const RECHECK_INTERVAL: Duration = Duration::from_millis(50);
/// However slow the catalog is to read, the stream gets this many times as long.
const REST_PER_CHECK: u32 = 3;

pub struct CheckSchedule {
    interval: Duration,
    last_began: Moment,
    /// No check is begun by the timer before this.
    rest_until: Moment,
    /// One is due at once, whatever the timer says.
    is_requested: bool,
    /// The feed has advanced since the last check. DDL always moves the stream, so an idle source needs none.
    has_advanced: bool,
}

impl CheckSchedule {
    /// The first check is due at once.
    pub fn new(interval: Duration) -> Self {
        let never = Moment::default();
        Self {
            interval,
            last_began: never,
            rest_until: never,
            is_requested: true,
            has_advanced: false,
        }
    }

    pub fn request(&mut self) {
        self.is_requested = true;
    }

    pub fn note_advance(&mut self) {
        self.has_advanced = true;
    }

    /// Whether the feed must wait for a check before it advances.
    pub fn is_overdue(&self, now: Moment) -> bool {
        now.since(self.last_began) >= self.interval
    }

    /// `is_changing`: the last check found DDL under way.
    pub fn next_due(&self, is_changing: bool) -> Option<Moment> {
        if self.is_requested {
            return Some(Moment::default());
        }
        let interval = if is_changing { RECHECK_INTERVAL } else { self.interval };
        let by_timer = self.last_began.plus(interval).max(self.rest_until);
        (is_changing || self.has_advanced).then_some(by_timer)
    }

    pub fn note_start(&mut self) {
        self.is_requested = false;
    }

    pub fn note_end(&mut self, began: Moment, now: Moment) {
        self.last_began = began;
        self.rest_until = now.plus(now.since(began) * REST_PER_CHECK);
        self.has_advanced = false;
    }
}
