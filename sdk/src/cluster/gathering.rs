//! Holding a barrier back for a moment, for the callers that the last one has just served.
//!
//! Callers that read in a loop otherwise fall into two halves, each of which just misses the other's
//! barrier, so that every read takes two. Where waiting brings nobody, it is only tried now and then.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

const WAIT_MAX: Duration = Duration::from_millis(1);
/// How many barriers go at once, after a wait in vain.
const REST_BARRIERS: u32 = 8;

#[derive(Default)]
pub struct Gathering {
    present: AtomicUsize,
    /// When the last barrier came.
    came_at: Mutex<Option<Instant>>,
    /// How many were present then.
    awaited: AtomicUsize,
    /// Those who have asked for the next one. A caller that stays asks again.
    entered: AtomicUsize,
    resting: AtomicU32,
    all_here: Notify,
}

/// A caller that is waiting for some barrier.
pub struct Presence<'a>(&'a Gathering);

impl Drop for Presence<'_> {
    fn drop(&mut self) {
        self.0.present.fetch_sub(1, Relaxed);
    }
}

impl Gathering {
    pub fn enter(&self) -> Presence<'_> {
        self.present.fetch_add(1, Relaxed);
        if self.entered.fetch_add(1, Relaxed) + 1 == self.awaited.load(Relaxed) {
            self.all_here.notify_waiters();
        }
        Presence(self)
    }

    /// Call it before the barrier's callers are woken.
    pub fn note_barrier(&self) {
        *self.came_at.lock() = Some(Instant::now());
        self.awaited.store(self.present.load(Relaxed), Relaxed);
        self.entered.store(0, Relaxed);
    }

    pub async fn wait(&self) {
        let Some(at) = self.came_at.lock().take().filter(|at| at.elapsed() < WAIT_MAX) else {
            return;
        };
        let all_here = self.all_here.notified();
        let is_resting =
            self.resting.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok();
        let is_short = self.entered.load(Relaxed) < self.awaited.load(Relaxed);
        if !is_resting && is_short && timeout_at(at + WAIT_MAX, all_here).await.is_err() {
            self.resting.store(REST_BARRIERS, Relaxed);
        }
    }
}
