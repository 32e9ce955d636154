//! Delays a barrier for a moment, so that the callers of the last one can share it.
//!
//! Callers that read in a loop otherwise fall into two halves, each of which just misses the other's
//! barrier, so that every read takes two. If a delay times out, the next few are skipped.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

const WAIT_MAX: Duration = Duration::from_millis(1);
/// How many barriers are sent with no delay, after a delay that timed out.
const SKIPS_AFTER_TIMEOUT: u32 = 8;

#[derive(Default)]
pub struct BarrierBatcher {
    /// How many callers are waiting for some barrier.
    waiting: AtomicUsize,
    /// When the last barrier came.
    last_barrier_at: Mutex<Option<Instant>>,
    /// How many callers were waiting then.
    expected: AtomicUsize,
    /// How many have asked for the next barrier. A caller that needs a newer one asks again.
    joined: AtomicUsize,
    skips_left: AtomicU32,
    all_joined: Notify,
}

/// A caller that is waiting for some barrier.
pub struct Waiter<'a>(&'a BarrierBatcher);

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.0.waiting.fetch_sub(1, Relaxed);
    }
}

impl BarrierBatcher {
    pub fn join(&self) -> Waiter<'_> {
        self.waiting.fetch_add(1, Relaxed);
        if self.joined.fetch_add(1, Relaxed) + 1 == self.expected.load(Relaxed) {
            self.all_joined.notify_waiters();
        }
        Waiter(self)
    }

    /// Call it before the barrier's callers are woken.
    pub fn note_barrier(&self) {
        *self.last_barrier_at.lock() = Some(Instant::now());
        self.expected.store(self.waiting.load(Relaxed), Relaxed);
        self.joined.store(0, Relaxed);
    }

    pub async fn wait(&self) {
        let Some(at) = self.last_barrier_at.lock().take().filter(|at| at.elapsed() < WAIT_MAX)
        else {
            return;
        };
        let all_joined = self.all_joined.notified();
        let is_skipped =
            self.skips_left.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok();
        let some_are_missing = self.joined.load(Relaxed) < self.expected.load(Relaxed);
        if !is_skipped && some_are_missing && timeout_at(at + WAIT_MAX, all_joined).await.is_err() {
            self.skips_left.store(SKIPS_AFTER_TIMEOUT, Relaxed);
        }
    }
}
