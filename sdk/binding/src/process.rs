//! The runtime of this process, and what belongs to it.
//!
//! A forked child has its parent's memory and none of its threads. What it inherits would never be
//! updated again, and a member would answer beside its parent. So the child may not use it, and
//! starts a runtime of its own.

use std::sync::Once;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use tokio::runtime::{Builder, Runtime};

use crate::{Failure, Result};

/// With two, a load leaves a thread for the lease. A server may have a process for each core.
const THREADS_MIN: usize = 2;
const THREADS_MAX: usize = 4;

/// How many forks lie between the first process and this one. Asking for the process id instead
/// would be a system call in every read.
static FORKS: AtomicU64 = AtomicU64::new(0);

fn count_forks() {
    extern "C" fn in_child() {
        FORKS.fetch_add(1, Ordering::Relaxed);
    }
    // SAFETY: the handler only changes an atomic, which a child may do.
    #[allow(unsafe_code)]
    let failure = unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    assert_eq!(failure, 0, "there is memory for a fork handler");
}

pub struct Process {
    forks: u64,
    pub runtime: Runtime,
}

impl Process {
    pub fn current() -> Result<&'static Self> {
        static LATEST: Mutex<Option<&'static Process>> = Mutex::new(None);
        static COUNTING: Once = Once::new();
        COUNTING.call_once(count_forks);
        let mut latest = LATEST.lock();
        if let Some(process) = latest.filter(|process| process.is_current()) {
            return Ok(process);
        }
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let mut builder = Builder::new_multi_thread();
        builder.worker_threads(cores.clamp(THREADS_MIN, THREADS_MAX)).thread_name("watchd");
        let runtime = builder.enable_all().build().map_err(|error| {
            Failure::new("Unavailable", format!("cannot start watchd's threads: {error}"))
        })?;
        let forks = FORKS.load(Ordering::Relaxed);
        Ok(latest.insert(Box::leak(Box::new(Self { forks, runtime }))))
    }

    fn is_current(&self) -> bool {
        self.forks == FORKS.load(Ordering::Relaxed)
    }
}

/// A value that only the process that made it may use.
pub struct Owned<T> {
    pub process: &'static Process,
    /// `None` only while it is dropped.
    value: Option<T>,
}

impl<T> Owned<T> {
    pub fn new(process: &'static Process, value: T) -> Self {
        Self { process, value: Some(value) }
    }

    pub fn get(&self) -> Result<&T> {
        self.value.as_ref().filter(|_| self.process.is_current()).ok_or_else(Failure::forked)
    }

    pub fn get_mut(&mut self) -> Result<&mut T> {
        self.value.as_mut().filter(|_| self.process.is_current()).ok_or_else(Failure::forked)
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if !self.process.is_current() {
            // Its locks may be held by threads that are gone, and its sockets are the parent's.
            std::mem::forget(self.value.take());
        }
    }
}
