//! When to read the catalog. Some DDL changes rows and streams nothing, so only a check can find it.
//!
//! Every advance of the feed needs a check first. That one is cheap, and looks only at the tables
//! that are known. A fuller one finds new tables, and follows on a timer.

use std::time::Duration;

use watchd_proto::Moment;
use watchd_source::Scope;

/// How soon the catalog is read again while it lags behind the log.
pub const RECHECK_INTERVAL: Duration = Duration::from_millis(50);
/// How long progress waits that has no change with it, or that nobody is waiting for, so that it costs few checks.
const QUIET_INTERVAL: Duration = Duration::from_millis(20);
const LISTING_INTERVAL: Duration = Duration::from_millis(250);

pub struct CheckSchedule {
    last_ended: Moment,
    listed_at: Moment,
    /// A full check is due at once, whatever the timer says.
    is_requested: bool,
    /// The feed has advanced since the last full check. DDL always moves the stream, so an idle
    /// source needs none.
    has_advanced: bool,
}

/// What is waiting for a check.
#[derive(Clone, Copy)]
pub enum Need {
    Changes,
    Progress,
    /// The last check found DDL under way.
    Ddl,
}

impl CheckSchedule {
    /// The first check is due at once.
    pub fn new() -> Self {
        let never = Moment::default();
        Self { last_ended: never, listed_at: never, is_requested: true, has_advanced: false }
    }

    pub fn request(&mut self) {
        self.is_requested = true;
    }

    pub fn note_advance(&mut self) {
        self.has_advanced = true;
    }

    fn listing_due(&self) -> Option<Moment> {
        match self.is_requested {
            true => Some(Moment::default()),
            false => self.has_advanced.then(|| self.listed_at.plus(LISTING_INTERVAL)),
        }
    }

    pub fn next_due(&self, need: Option<Need>) -> Option<Moment> {
        let needed = need.map(|need| match need {
            Need::Changes => Moment::default(),
            Need::Progress => self.last_ended.plus(QUIET_INTERVAL),
            Need::Ddl => self.last_ended.plus(RECHECK_INTERVAL),
        });
        needed.into_iter().chain(self.listing_due()).min()
    }

    /// Returns how much the check that starts must read.
    pub fn start(&mut self, now: Moment) -> Scope {
        let is_full = self.listing_due().is_some_and(|at| at <= now);
        self.is_requested = false;
        if is_full { Scope::All } else { Scope::Rows }
    }

    pub fn note_end(&mut self, scope: Scope, now: Moment) {
        self.last_ended = now;
        if scope == Scope::All {
            self.listed_at = now;
            self.has_advanced = false;
        }
    }
}
