//! A token's open streams: counting them, and ending them when it is revoked.

use std::pin::Pin;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};

use axum::body::{Body, Bytes};
use http_body::Frame;
use hyper::HeaderMap;
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};
use tonic::Status;

use super::Grant;

/// One token, for as long as its grant stays the same.
pub struct Account {
    pub grant: Arc<Grant>,
    pub open: Arc<AtomicUsize>,
    closed: CancellationToken,
    why_closed: OnceLock<Status>,
}

/// One of the streams that an account may have.
pub struct Place(Arc<Account>);

impl Account {
    pub fn new(grant: Grant, open: Arc<AtomicUsize>) -> Arc<Self> {
        let (closed, why_closed) = Default::default();
        Arc::new(Self { grant: Arc::new(grant), open, closed, why_closed })
    }

    pub fn open_streams(&self) -> usize {
        self.open.load(Ordering::Relaxed)
    }

    pub fn open_stream(self: &Arc<Self>) -> Result<Place, Status> {
        let Grant { name, streams_max, .. } = &*self.grant;
        let one_more = |open: usize| (open < *streams_max).then_some(open + 1);
        match self.open.fetch_update(Ordering::Relaxed, Ordering::Relaxed, one_more) {
            Ok(_) => Ok(Place(self.clone())),
            Err(_) => Err(Status::resource_exhausted(format!(
                "token {name:?} has its limit of {streams_max} streams open here: \
                 close some, or raise its `streams`"
            ))),
        }
    }

    /// Its streams end with `why`, and send nothing before that.
    pub fn close(&self, why: Status) {
        _ = self.why_closed.set(why);
        self.closed.cancel();
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.0.open.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Place {
    pub fn hold(self, body: Body, is_grpc: bool) -> Body {
        let closed = Box::pin(self.0.closed.child_token().cancelled_owned());
        Body::new(Revocable { body: Some(body), closed, place: self, is_grpc })
    }
}

struct Revocable {
    body: Option<Body>,
    closed: Pin<Box<WaitForCancellationFutureOwned>>,
    place: Place,
    is_grpc: bool,
}

impl http_body::Body for Revocable {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let this = &mut *self;
        let Some(body) = &mut this.body else { return Poll::Ready(None) };
        if this.closed.as_mut().poll(context).is_pending() {
            return Pin::new(body).poll_frame(context);
        }
        this.body = None;
        let why = this.place.0.why_closed.get().expect("it is set first").clone();
        let mut trailers = HeaderMap::new();
        // Never a plain end, which would pass for a complete answer.
        Poll::Ready(Some(match this.is_grpc && why.add_header(&mut trailers).is_ok() {
            true => Ok(Frame::trailers(trailers)),
            false => Err(axum::Error::new(why)),
        }))
    }
}
