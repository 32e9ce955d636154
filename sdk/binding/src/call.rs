//! Work that the host polls.

use std::task::{Context, Poll, Waker};

use futures::FutureExt;
use futures::future::BoxFuture;

use crate::process::{Owned, Process};
use crate::{Result, Value};

/// Dropping it cancels it.
pub struct Call(Owned<BoxFuture<'static, Result<Value>>>);

impl Call {
    pub(crate) fn new(
        process: &'static Process,
        work: impl Future<Output = Result<Value>> + Send + 'static,
    ) -> Self {
        Self(Owned::new(process, work.fuse().boxed()))
    }

    /// It never blocks. `waker` may be called on any thread.
    pub fn poll(&mut self, waker: &Waker) -> Poll<Result<Value>> {
        let _runtime = self.0.process.runtime.enter();
        self.0.get_mut()?.poll_unpin(&mut Context::from_waker(waker))
    }
}
