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

/// One token, for as long as its grant stays the same.
pub struct Account {
    pub grant: Arc<Grant>,
    pub open: Arc<AtomicUsize>,
    why_closed: OnceLock<Status>,
    /// By their addresses. Nothing polls one whose client has stopped reading.
    flows: Mutex<HashMap<usize, Arc<Mutex<Flow>>>>,
}

#[derive(Default)]
struct Flow {
    body: Option<Body>,
    waker: Option<Waker>,
}

/// One of the streams that an account may have.
pub struct Place(Arc<Account>);

impl Account {
    pub fn new(grant: Grant, open: Arc<AtomicUsize>) -> Arc<Self> {
        let (why_closed, flows) = Default::default();
        Arc::new(Self { grant: Arc::new(grant), open, why_closed, flows })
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

    /// Its streams end with `why`, and at once let go of what they hold.
    pub fn close(&self, why: Status) {
        _ = self.why_closed.set(why);
        for flow in std::mem::take(&mut *self.flows.lock()).into_values() {
            std::mem::take(&mut *flow.lock()).waker.into_iter().for_each(Waker::wake);
        }
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.0.open.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Place {
    pub fn hold(self, body: Body, is_grpc: bool) -> Body {
        let flow = Arc::new(Mutex::new(Flow { body: Some(body), waker: None }));
        self.0.flows.lock().insert(Arc::as_ptr(&flow).addr(), flow.clone());
        Body::new(Revocable { flow, place: self, is_grpc, has_ended: false })
    }
}

struct Revocable {
    flow: Arc<Mutex<Flow>>,
    place: Place,
    is_grpc: bool,
    has_ended: bool,
}

impl Drop for Revocable {
    fn drop(&mut self) {
        self.place.0.flows.lock().remove(&Arc::as_ptr(&self.flow).addr());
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
        let mut flow = this.flow.lock();
        let why = match (this.place.0.why_closed.get(), &mut *flow) {
            (None, Flow { body: Some(body), waker }) => {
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
