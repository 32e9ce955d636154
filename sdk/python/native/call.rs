//! Waiting for a call: on a thread, or in an event loop. No waker takes the GIL.

use std::io::{Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::task::{Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::values::{OrRaise, to_python};

/// How soon a waiting thread notices Ctrl-C.
const SIGNAL_CHECK_INTERVAL: Duration = Duration::from_millis(50);

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

thread_local! {
    static UNPARK: Waker = Arc::new(Unpark(thread::current())).into();
}

#[pyclass(frozen, module = "watchd._native")]
pub struct Call(Mutex<Option<watchd_binding::Call>>);

impl Call {
    pub fn of(started: watchd_binding::Result<watchd_binding::Call>) -> PyResult<Self> {
        Ok(Self(Mutex::new(Some(started.or_raise()?))))
    }

    /// Whoever takes the call drops it however the wait ends, which cancels it.
    fn take(&self) -> watchd_binding::Call {
        self.0.lock().take().expect("a call is awaited once")
    }
}

#[pymethods]
impl Call {
    fn wait<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let mut call = self.take();
        loop {
            if let Poll::Ready(outcome) = UNPARK.with(|waker| call.poll(waker)) {
                return to_python(py, outcome.or_raise()?);
            }
            py.detach(|| thread::park_timeout(SIGNAL_CHECK_INTERVAL));
            py.check_signals()?;
        }
    }

    /// Gives `wakeups` itself if it must wait. Those then list `number` when it is worth polling again.
    fn poll<'py>(&self, wakeups: Bound<'py, Wakeups>, number: u64) -> PyResult<Bound<'py, PyAny>> {
        let mut call = self.take();
        let waker = Arc::new(Wakeup { queue: wakeups.get().queue.clone(), number }).into();
        match call.poll(&waker) {
            Poll::Ready(outcome) => to_python(wakeups.py(), outcome.or_raise()?),
            Poll::Pending => {
                *self.0.lock() = Some(call);
                Ok(wakeups.into_any())
            }
        }
    }

    fn cancel(&self) {
        self.0.lock().take();
    }
}

struct Queue {
    numbers: Mutex<Vec<u64>>,
    /// A byte is written whenever `numbers` ceases to be empty.
    writer: UnixStream,
    reader: UnixStream,
}

struct Wakeup {
    queue: Arc<Queue>,
    number: u64,
}

impl Wake for Wakeup {
    fn wake(self: Arc<Self>) {
        let mut numbers = self.queue.numbers.lock();
        numbers.push(self.number);
        if numbers.len() == 1 {
            _ = (&self.queue.writer).write(&[0]);
        }
    }
}

/// The calls of one event loop that have been woken. Its file is readable while there are any.
#[pyclass(frozen, module = "watchd._native")]
pub struct Wakeups {
    queue: Arc<Queue>,
}

#[pymethods]
impl Wakeups {
    #[new]
    fn new() -> PyResult<Self> {
        let (reader, writer) = UnixStream::pair()?;
        reader.set_nonblocking(true)?;
        Ok(Self { queue: Arc::new(Queue { numbers: Mutex::default(), writer, reader }) })
    }

    fn fileno(&self) -> RawFd {
        self.queue.reader.as_raw_fd()
    }

    fn take(&self) -> Vec<u64> {
        let mut numbers = self.queue.numbers.lock();
        _ = (&self.queue.reader).read(&mut [0]);
        std::mem::take(&mut *numbers)
    }
}
