//! Reads the clock on which leases and staleness are counted.

use rustix::time::{ClockId, clock_gettime};
use watchd_proto::Moment;

// `Instant` stops while a machine is suspended, which would stretch a lease.
#[cfg(any(target_os = "linux", target_os = "android"))]
const THROUGH_SUSPEND: ClockId = ClockId::Boottime;
#[cfg(not(any(target_os = "linux", target_os = "android")))]
const THROUGH_SUSPEND: ClockId = ClockId::Monotonic;

#[inline]
pub fn now() -> Moment {
    #[cfg(feature = "testing")]
    if let Some(simulated) = simulated::now() {
        return simulated;
    }
    let time = clock_gettime(THROUGH_SUSPEND);
    let nanos = time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64;
    Moment(watchd_proto::injected!(lease_clock(nanos) else nanos))
}

#[cfg(feature = "testing")]
pub use self::simulated::Simulated;

#[cfg(feature = "testing")]
mod simulated {
    use std::cell::Cell;

    use tokio::time::Instant;
    use watchd_proto::Moment;

    /// Far from zero, so that an age can be taken from it.
    const ORIGIN: u64 = 1 << 60;

    thread_local! {
        static BEGAN: Cell<Option<Instant>> = const { Cell::new(None) };
        static READINGS: Cell<u64> = const { Cell::new(0) };
    }

    /// Each reading is a nanosecond later than the last, so that they keep their order on a paused clock.
    pub fn now() -> Option<Moment> {
        let began = BEGAN.get()?;
        Some(Moment(ORIGIN + READINGS.replace(READINGS.get() + 1)).plus(began.elapsed()))
    }

    /// While one exists, its thread's clock follows tokio's.
    pub struct Simulated(Option<Instant>);

    impl Simulated {
        pub fn start() -> Self {
            Self(BEGAN.replace(BEGAN.get().or_else(|| Some(Instant::now()))))
        }
    }

    impl Drop for Simulated {
        fn drop(&mut self) {
            BEGAN.set(self.0);
        }
    }
}
