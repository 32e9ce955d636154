//! A token's open streams: counting them, and ending them when it is revoked.

use std::collections::HashMap;
use std::pin::Pin;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Waker};

use axum::body::{Body, Bytes};
use http_body::Frame;
use hyper::HeaderMap;
use parking_lot::Mutex;
use tonic::Status;

use super::Grant;
use super::stalls::is_brief;

/// One token, for as long as its grant stays the same.
pub struct Account {
    pub grant: Arc<Grant>,
    pub open: Arc<AtomicUsize>,
    why_closed: OnceLock<Status>,
    /// By address. `close` drops their bodies itself, since nothing polls a stream whose client has
    /// stopped reading.
    streams: Mutex<HashMap<usize, Arc<Mutex<OpenStream>>>>,
}

#[derive(Default)]
struct OpenStream {
    body: Option<Body>,
    waker: Option<Waker>,
}

/// One of the streams that an account may have.
pub struct StreamPermit(Arc<Account>);

impl Account {
    pub fn new(grant: Grant, open: Arc<AtomicUsize>) -> Arc<Self> {
        Arc::new(Self {
            grant: Arc::new(grant),
            open,
            why_closed: OnceLock::new(),
            streams: Mutex::default(),
        })
    }

    pub fn open_streams(&self) -> usize {
        self.open.load(Ordering::Relaxed)
    }

    pub fn open_stream(self: &Arc<Self>) -> Result<StreamPermit, Status> {
        let Grant { name, streams_max, .. } = &*self.grant;
        let one_more = |open: usize| (open < *streams_max).then_some(open + 1);
        match self.open.fetch_update(Ordering::Relaxed, Ordering::Relaxed, one_more) {
            Ok(_) => Ok(StreamPermit(self.clone())),
            Err(_) => Err(Status::resource_exhausted(format!(
                "token {name:?} has its limit of {streams_max} streams open here: \
                 close some, or raise its `streams`"
            ))),
        }
    }

    /// Ends the account's streams with `why`, and frees their resources at once.
    pub fn close(&self, why: Status) {
        _ = self.why_closed.set(why);
        for stream in std::mem::take(&mut *self.streams.lock()).into_values() {
            std::mem::take(&mut *stream.lock()).waker.into_iter().for_each(Waker::wake);
        }
    }
}

impl Drop for StreamPermit {
    fn drop(&mut self) {
        self.0.open.fetch_sub(1, Ordering::Relaxed);
    }
}

impl StreamPermit {
    pub fn wrap(self, body: Body, is_grpc: bool) -> Body {
        if is_brief(&body) && self.0.why_closed.get().is_none() {
            return body;
        }
        let stream = Arc::new(Mutex::new(OpenStream { body: Some(body), waker: None }));
        self.0.streams.lock().insert(Arc::as_ptr(&stream).addr(), stream.clone());
        Body::new(Revocable { stream, permit: self, is_grpc, has_ended: false })
    }
}

struct Revocable {
    stream: Arc<Mutex<OpenStream>>,
    permit: StreamPermit,
    is_grpc: bool,
    has_ended: bool,
}

impl Drop for Revocable {
    fn drop(&mut self) {
        self.permit.0.streams.lock().remove(&Arc::as_ptr(&self.stream).addr());
    }
}

impl http_body::Body for Revocable {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let this = &mut *self;
        let mut stream = this.stream.lock();
        let why = match (this.permit.0.why_closed.get(), &mut *stream) {
            (None, OpenStream { body: Some(body), waker }) => {
                *waker = Some(context.waker().clone());
                return Pin::new(body).poll_frame(context);
            }
            (Some(why), _) if !this.has_ended => why.clone(),
            _ => return Poll::Ready(None),
        };
        this.has_ended = true;
        let mut trailers = HeaderMap::new();
        // Never a plain end, which would pass for a complete answer.
        Poll::Ready(Some(match this.is_grpc && why.add_header(&mut trailers).is_ok() {
            true => Ok(Frame::trailers(trailers)),
            false => Err(axum::Error::new(why)),
        }))
    }
}
