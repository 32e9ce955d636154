//! One memory budget for all the streams whose clients are not reading.
//!
//! Such a stream holds whatever was on its way to the client. Past the budget, the one that has waited
//! longest is cut off. That ends the task that sends it, which alone frees the HTTP library's buffers.

use std::collections::HashMap;
use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};
use std::task::{Context, Poll};
use std::time::Duration;

use axum::body::{Body, Bytes};
use futures::future::{AbortHandle, abortable};
use http_body::Frame;
use parking_lot::Mutex;
use prometheus::IntCounter;

const BUDGET_MIB: usize = 256;
const BRIEF_BYTES_MAX: u64 = 16 << 10;
const INTERVAL: Duration = Duration::from_millis(250);
/// A stream has stalled once its client has taken nothing for this many intervals.
const STALLED_TICKS: u32 = 2;

tokio::task_local! {
    static SENDING_TASK: AbortHandle;
}

/// For each task that sends an answer: a connection of HTTP/1, or a stream of HTTP/2.
pub async fn cuttable<F: Future>(task: F) -> Option<F::Output> {
    let (task, handle) = abortable(task);
    SENDING_TASK.scope(handle, task).await.ok()
}

#[derive(Clone)]
pub struct Executor;

impl<F: Future<Output: Send> + Send + 'static> hyper::rt::Executor<F> for Executor {
    fn execute(&self, task: F) {
        tokio::spawn(cuttable(task));
    }
}

/// About what a stalled stream of this path holds. Zero for those that have a limit of their own.
fn held_mib(path: &str) -> usize {
    match path {
        "/v1/watch" | "/v1/scan" | "/v1/get" | "/v1/get-many" => 3,
        "/watchd.v1.GatewayService/Watch" | "/watchd.v1.GatewayService/Scan" => 3,
        "/watchd.v1.DataService/Watch" => 1,
        _ => 0,
    }
}

/// Whether it is all there and leaves in one write, so that it cannot stall or outlive a token.
pub fn is_brief(body: &Body) -> bool {
    http_body::Body::size_hint(body).exact().is_some_and(|bytes| bytes <= BRIEF_BYTES_MAX)
}

pub struct Stalls {
    /// By address.
    streams: Mutex<HashMap<usize, Arc<Stream>>>,
    pub cut_off: IntCounter,
}

struct Stream {
    held_mib: usize,
    /// Of the last frame. A large row is one frame, and the next may be ready, in two forms.
    frame_mib: AtomicUsize,
    /// Zero while the stream waits for us. Otherwise one more than the intervals that it has waited for its client.
    ticks: AtomicU32,
    task: AbortHandle,
}

impl Default for Stalls {
    fn default() -> Self {
        let help = "Streams that were cut off because too many clients were not reading";
        let cut_off = IntCounter::new("watchd_streams_cut_off_total", help);
        Self { streams: Mutex::default(), cut_off: cut_off.expect("the name is valid") }
    }
}

impl Stalls {
    /// Returns what to wrap the answer's body in. That must run in a [`cuttable`] task.
    pub fn tracker(self: &Arc<Self>, path: &str) -> impl FnOnce(Body) -> Body + use<> {
        let held_mib = held_mib(path);
        let stalls = self.clone();
        move |body| {
            if held_mib == 0 || is_brief(&body) {
                return body;
            }
            let task = SENDING_TASK.get();
            let stream = Arc::new(Stream {
                held_mib,
                frame_mib: AtomicUsize::new(0),
                ticks: AtomicU32::new(1),
                task,
            });
            stalls.streams.lock().insert(Arc::as_ptr(&stream).addr(), stream.clone());
            Body::new(Tracked { body, stream, stalls })
        }
    }

    pub async fn enforce(&self) -> Infallible {
        loop {
            tokio::time::sleep(INTERVAL).await;
            let mut stalled = Vec::new();
            for stream in self.streams.lock().values() {
                let count = |ticks: u32| (ticks > 0).then(|| ticks.saturating_add(1));
                let ticks = stream.ticks.fetch_update(Ordering::Relaxed, Ordering::Relaxed, count);
                let ticks = ticks.ok().filter(|ticks| *ticks > STALLED_TICKS);
                stalled.extend(ticks.map(|ticks| (ticks, stream.clone())));
            }
            stalled.sort_by_key(|(ticks, _)| *ticks);
            let mut held_mib = 0;
            for (_, stream) in stalled {
                let is_first = held_mib == 0;
                held_mib += stream.held_mib + 3 * stream.frame_mib.load(Ordering::Relaxed);
                // On a busy machine, one that has been cut off can still be here at the next tick.
                if held_mib > BUDGET_MIB && !is_first && !stream.task.is_aborted() {
                    stream.task.abort();
                    self.cut_off.inc();
                }
            }
        }
    }
}

struct Tracked {
    body: Body,
    stream: Arc<Stream>,
    stalls: Arc<Stalls>,
}

impl Drop for Tracked {
    fn drop(&mut self) {
        self.stalls.streams.lock().remove(&Arc::as_ptr(&self.stream).addr());
    }
}

impl http_body::Body for Tracked {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let frame = Pin::new(&mut self.body).poll_frame(context);
        if let Poll::Ready(Some(Ok(frame))) = &frame {
            let mib = frame.data_ref().map_or(0, |data| data.len() / (2 << 20) * 2);
            self.stream.frame_mib.store(mib, Ordering::Relaxed);
        }
        // The library asks for the next as soon as the client has room for it.
        self.stream.ticks.store(frame.is_ready().into(), Ordering::Relaxed);
        frame
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> http_body::SizeHint {
        self.body.size_hint()
    }
}
