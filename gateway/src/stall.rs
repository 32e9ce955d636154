//! Letting go of a stream whose client has stopped reading, and with it the megabytes that it holds.

use std::time::Duration;

use futures::stream::{self, BoxStream, Stream, StreamExt};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;
use tonic::Status;

const STALL_MAX: Duration = Duration::from_secs(60);

/// Nothing polls a stalled answer, so a task of its own pulls `items` and keeps the time.
pub fn guard<T: Send + 'static>(
    items: impl Stream<Item = Result<T, Status>> + Send + 'static,
) -> BoxStream<'static, Result<T, Status>> {
    let (sender, receiver) = mpsc::channel(1);
    let pulling = AbortOnDropHandle::new(tokio::spawn(async move {
        let mut items = std::pin::pin!(items);
        while let Ok(Ok(room)) = tokio::time::timeout(STALL_MAX, sender.reserve()).await {
            let Some(item) = items.next().await.transpose()? else { return Ok(()) };
            room.send(item);
        }
        Err(Status::unavailable(format!("the client has read nothing for {STALL_MAX:?}")))
    }));
    let passed = stream::try_unfold((receiver, pulling), |(mut receiver, pulling)| async move {
        match receiver.recv().await {
            Some(item) => Ok(Some((item, (receiver, pulling)))),
            None => pulling
                .await
                .unwrap_or_else(|_| Err(Status::unavailable("the stream has failed")))
                .map(|()| None),
        }
    });
    passed.boxed()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_stalled_stream_is_dropped_and_never_ends_cleanly() {
        let captured = Arc::new(());
        let mut slow = guard(stream::iter([Ok(1), Ok(2)]));
        let mut stalled = guard(stream::repeat(captured.clone()).map(|_| Ok(0)));
        for expected in [Some(1), Some(2), None] {
            tokio::time::sleep(STALL_MAX / 2).await;
            assert_eq!(slow.next().await.transpose().unwrap(), expected);
        }
        assert_eq!(Arc::strong_count(&captured), 1);
        assert!(stalled.next().await.unwrap().is_ok() && stalled.next().await.unwrap().is_err());
    }
}
