//! Collecting the items of a stream that are ready, so that each write carries many.

use std::time::Duration;

use futures::FutureExt;
use futures::stream::{BoxStream, Fuse, StreamExt};
use tonic::Status;

/// So that a client can tell a quiet stream from a dead one, and no proxy closes it.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(2);
/// A batch ends with the item that takes it past this.
const BATCH_BYTES: usize = 64 << 10;

pub struct Batches<T> {
    items: Fuse<BoxStream<'static, Result<T, Status>>>,
    /// Taken from `items`, and not passed on yet.
    ahead: Option<Result<T, Status>>,
}

#[derive(PartialEq)]
pub enum Collected {
    Items,
    /// Nothing came for a heartbeat's interval.
    Silence,
    End,
}

impl<T> Batches<T> {
    /// Waits for the first item, so that a refusal comes before the answer has begun.
    pub async fn begin(items: BoxStream<'static, Result<T, Status>>) -> Result<Self, Status> {
        let mut items = items.fuse();
        Ok(Self { ahead: items.next().await.transpose()?.map(Ok), items })
    }

    /// Passes items to `add`, which gives the batch's size so far. An error never hides an item before it.
    pub async fn collect(
        &mut self,
        mut add: impl FnMut(T) -> Result<usize, Status>,
    ) -> Result<Collected, Status> {
        let first = match self.ahead.take() {
            Some(item) => item,
            None => match tokio::time::timeout(HEARTBEAT_INTERVAL, self.items.next()).await {
                Ok(Some(item)) => item,
                Ok(None) => return Ok(Collected::End),
                Err(_) => return Ok(Collected::Silence),
            },
        };
        let mut bytes = add(first?)?;
        while bytes < BATCH_BYTES && self.ahead.is_none() {
            match self.items.next().now_or_never().flatten() {
                Some(Ok(item)) => bytes = add(item)?,
                None => break,
                failed => self.ahead = failed,
            }
        }
        Ok(Collected::Items)
    }
}
