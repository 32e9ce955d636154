//! This process's answers to the hooks in the servers and the SDK.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use rustix::process::{Signal, getpid, kill_process};
use serde::{Deserialize, Serialize};
use watchd_proto::faults::{self, Bug, Side, Step};

/// What a process prints before it dies or stops at a crash point.
pub const CRASH_POINT_MARKER: &str = "watchd-jepsen: at the crash point";

/// What stays the same for as long as a process lives.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Setup {
    /// What to dial for each advertised address.
    pub routes: BTreeMap<String, String>,
    pub bug: Option<Bug>,
    pub loses_unsynced_writes: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Order {
    Arm(Side, Step),
    /// It stops there once, until it is sent SIGCONT.
    ArmPause(Side, Step),
    Disarm,
    Clocks(Skew),
}

/// How a process's clocks are wrong.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Skew {
    /// Added to the time of day.
    pub wall_seconds: i64,
    /// Of the clock on which it counts its lease.
    pub rate: f64,
    /// That clock jumps ahead by this once, as after a suspend.
    pub leap: Duration,
}

impl Skew {
    pub const NONE: Self = Self { wall_seconds: 0, rate: 1.0, leap: Duration::ZERO };
}

struct Clocks {
    skew: Skew,
    /// The lease clock as last read, and the real one then.
    last: Option<(u64, u64)>,
}

pub struct Injector {
    setup: Setup,
    armed: Mutex<Option<(Side, Step, Signal)>>,
    clocks: Mutex<Clocks>,
}

thread_local! {
    static SIMULATED_BUG: Cell<Option<Bug>> = const { Cell::new(None) };
}

impl Injector {
    fn new(setup: Setup) -> Self {
        Self {
            setup,
            armed: Mutex::default(),
            clocks: Mutex::new(Clocks { skew: Skew::NONE, last: None }),
        }
    }

    /// Only the first call in a process counts.
    pub fn install(setup: Setup) -> &'static Self {
        let injector = Box::leak(Box::new(Self::new(setup)));
        faults::install(injector);
        injector
    }

    /// Plants `bug` for this thread alone, until the next call.
    pub fn plant_in_thread(bug: Option<Bug>) {
        static PLAIN: LazyLock<Injector> = LazyLock::new(|| Injector::new(Setup::default()));
        faults::install(&*PLAIN);
        SIMULATED_BUG.set(bug);
    }

    pub fn execute(&self, order: Order) {
        match order {
            Order::Arm(side, step) => *self.armed.lock() = Some((side, step, Signal::KILL)),
            Order::ArmPause(side, step) => *self.armed.lock() = Some((side, step, Signal::STOP)),
            Order::Disarm => *self.armed.lock() = None,
            Order::Clocks(skew) => self.clocks.lock().skew = skew,
        }
    }
}

impl faults::Injector for Injector {
    fn is_planted(&self, bug: Bug) -> bool {
        self.setup.bug.or(SIMULATED_BUG.get()) == Some(bug)
    }

    fn reach(&self, side: Side, step: Step) {
        // The lock is kept, so that a process that confirms `Disarm` is not about to die.
        let mut armed = self.armed.lock();
        if let Some((.., signal)) = armed.take_if(|point| (point.0, point.1) == (side, step)) {
            eprintln!("{CRASH_POINT_MARKER} {side:?} {step:?}");
            _ = kill_process(getpid(), signal);
        }
    }

    fn route<'a>(&'a self, address: &'a str) -> &'a str {
        self.setup.routes.get(address).map_or(address, String::as_str)
    }

    fn loses_unsynced_writes(&self) -> bool {
        self.setup.loses_unsynced_writes
    }

    fn wall_clock(&self, real: SystemTime) -> SystemTime {
        let seconds = self.clocks.lock().skew.wall_seconds;
        let by = Duration::from_secs(seconds.unsigned_abs());
        if seconds < 0 { real - by } else { real + by }
    }

    fn lease_clock(&self, real: u64) -> u64 {
        let Clocks { skew, last } = &mut *self.clocks.lock();
        let (shown, read_at) = last.get_or_insert((real, real));
        // Another thread may have read the real clock later, and come here first.
        let passed = real.saturating_sub(*read_at);
        *shown +=
            (passed as f64 * skew.rate) as u64 + std::mem::take(&mut skew.leap).as_nanos() as u64;
        *read_at += passed;
        *shown
    }
}

#[cfg(test)]
mod tests {
    use faults::Injector as _;

    use super::*;

    #[test]
    fn the_lease_clock_drifts_and_leaps_and_never_goes_back() {
        let injector = Injector::new(Setup::default());
        assert_eq!([1000, 2000].map(|real| injector.lease_clock(real)), [1000, 2000]);
        injector.execute(Order::Clocks(Skew {
            rate: 0.5,
            leap: Duration::from_nanos(70),
            ..Skew::NONE
        }));
        assert_eq!([3000, 2900, 4000].map(|real| injector.lease_clock(real)), [2570, 2570, 3070]);
        injector.execute(Order::Clocks(Skew::NONE));
        assert_eq!(injector.lease_clock(5000), 4070);
    }
}
