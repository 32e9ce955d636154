//! Values that the host takes one at a time.

use std::sync::Arc;

use futures::StreamExt;
use futures::stream::BoxStream;
use tokio::sync::Mutex;

use crate::handle::{Handle, Parent};
use crate::{Call, Result, Value};

pub struct Stream(Handle<Arc<Mutex<BoxStream<'static, Result<Value>>>>>);

impl Stream {
    pub(crate) fn new(
        parent: &Parent,
        values: impl futures::Stream<Item = Result<Value>> + Send + 'static,
    ) -> Self {
        Self(parent.open(Arc::new(Mutex::new(values.fuse().boxed()))))
    }

    /// Null at the end. A failure does not end it, and a call that is cancelled takes nothing.
    pub fn next(&self) -> Result<Call> {
        self.0.call(async |values| values.lock().await.next().await.unwrap_or(Ok(Value::Null)))
    }

    pub fn close(&self) {
        self.0.close();
    }
}
