//! The reader's end of each node's feed.

use futures::stream::{BoxStream, Stream, StreamExt, TryStreamExt};
use tokio::sync::Semaphore;
use tokio::task::block_in_place;
use tokio::time::Instant;
use tonic::Status;
use watchd_proto::pb::feed_request::Request;
use watchd_proto::{Lsn, Version, pb};
use watchd_source::SourceError;

use super::events::{Event, StreamingEvent};
use super::role::{CurrentRole, OpenFeed, Role};
use crate::feed::{FeedError, HEARTBEAT_INTERVAL, Subscription};
use crate::outbox::{Outbox, stream_from};

/// Of lagging tables' messages: one for the node to store, and one on its way.
const UNRECEIPTED_MAX: usize = 2;

/// The reader's feed, for a peer or for this node itself.
pub async fn open(
    role: &CurrentRole,
    mut requests: impl Stream<Item = Result<pb::FeedRequest, Status>> + Send + Unpin + 'static,
) -> Result<BoxStream<'static, Result<pb::FeedResponse, Status>>, Status> {
    let first = requests.next().await.transpose()?.and_then(|request| request.request);
    let Some(Request::Subscribe(subscribe)) = first else {
        return Err(Status::invalid_argument("a feed starts with a subscription"));
    };
    let role = role.get()?;
    if role.epoch.0 != subscribe.reader_epoch {
        return Err(Status::unavailable("it is the reader under another epoch"));
    }
    let open = role.feed()?;
    Ok(stream_from(|outbox| async move { serve(&role, &open, subscribe, requests, outbox).await }))
}

/// Answers a consumer that has met two runs of the source.
pub async fn check_sighting(
    role: &Role,
    request: pb::CheckSightingRequest,
) -> Result<pb::CheckSightingResponse, Status> {
    let open = role.feed()?;
    let OpenFeed { feed, checkpoint, events, .. } = &open;
    if request.history != feed.history.0 {
        return Err(Status::unavailable("the reader is in another history"));
    }
    feed.compare_checkpoint(checkpoint).await?;
    let sighting = request.sighting.unwrap_or_default();
    let loss = match feed.check_sighting(sighting).await {
        // Any client can make up a sighting. So it ends the history only if a restore may well have
        // gone unnoticed: the source has just restarted, and a node that may have seen more is away.
        Err(FeedError::Forked(cause)) if checkpoint.run != feed.run && role.lacks_a_node(&open) => {
            _ = events.send(Event::Failed(SourceError::HistoryLost(cause))).await;
            return Err(Status::unavailable("the source has forked"));
        }
        Err(FeedError::Forked(cause)) => Some(cause),
        checked => checked?,
    };
    Ok(pb::CheckSightingResponse { run: feed.run, loss })
}

async fn serve(
    role: &Role,
    open: &OpenFeed,
    subscribe: pb::Subscribe,
    mut requests: impl Stream<Item = Result<pb::FeedRequest, Status>> + Unpin,
    outbox: Outbox<pb::FeedResponse>,
) -> Result<(), Status> {
    let OpenFeed { feed, checkpoint, events, .. } = open;
    let after = Version::from(subscribe.after.unwrap_or_default());
    if after.history != feed.history {
        return Err(Status::unavailable("the reader is in another history"));
    }
    role.repairs.admit(&subscribe)?;
    let furthest = subscribe.applied.as_ref().map_or(after.lsn, |applied| Lsn(applied.through));
    let check = async {
        feed.compare_checkpoint(checkpoint).await?;
        let seen = subscribe.last_commit.unwrap_or_default();
        let agrees = feed.await_resume(furthest, seen).await?
            && !feed.floor_may_hide_restore(subscribe.run, seen);
        Ok(agrees && feed.reaches_back_to(after.lsn))
    };
    let continues = match check.await {
        Err(FeedError::Forked(cause)) => {
            _ = events.send(Event::Failed(SourceError::HistoryLost(cause))).await;
            return Err(Status::unavailable("the source has forked"));
        }
        checked => checked?,
    };
    if continues {
        feed.note_proved(subscribe.run, furthest);
        open.compared.lock().insert(subscribe.node.clone());
    }
    let note_durable = async |durable| {
        let agrees = StreamingEvent::NodeAgrees { node: subscribe.node.clone(), durable };
        events.send(Event::Streaming(agrees)).await.map_err(|_| FeedError::Ended)
    };
    let window = Semaphore::new(UNRECEIPTED_MAX);
    let receive = async {
        note_durable(Lsn(0)).await?;
        loop {
            let pb::FeedRequest { request, is_idle } =
                requests.try_next().await?.unwrap_or_default();
            if let Some(is_idle) = is_idle {
                let demand = StreamingEvent::NodeDemand { node: subscribe.node.clone(), is_idle };
                events.send(Event::Streaming(demand)).await.map_err(|_| FeedError::Ended)?;
            }
            match request {
                Some(Request::Durable(lsn)) => note_durable(Lsn(lsn)).await?,
                Some(Request::Receipt(_)) => window.add_permits(1),
                _ => return Ok(()),
            }
        }
    };
    let send = async {
        let mut changes = feed.changes();
        let (mut subscription, first) = Subscription::start(feed, &subscribe, continues);
        outbox.send(first).await?;
        let mut heartbeat_at = Instant::now() + HEARTBEAT_INTERVAL;
        loop {
            changes.mark_unchanged();
            let mut messages = subscription.poll(feed, Instant::now() >= heartbeat_at)?;
            if subscription.has_lags() && window.forget_permits(1) == 1 {
                messages.extend(block_in_place(|| subscription.poll_lag(feed))?);
            }
            role.repairs.admit(&subscribe)?;
            if messages.is_empty() {
                tokio::select! {
                    _ = tokio::time::timeout_at(heartbeat_at, changes.changed()) => {}
                    _ = window.acquire(), if subscription.has_lags() => {}
                }
            }
            for message in messages {
                outbox.send(message).await?;
                heartbeat_at = Instant::now() + HEARTBEAT_INTERVAL;
            }
        }
    };
    tokio::select! {
        ended = receive => ended,
        ended = send => ended,
    }
}
