//! The reader's end of one node's feed.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures::stream::{BoxStream, Stream, StreamExt, TryStreamExt};
use tokio::time::Instant;
use tonic::Status;
use watchd_proto::pb::feed_request::Request;
use watchd_proto::{BatchBuilder, Lsn, Op, Span, SpanIndex, Version, pb, planted};

use super::{Chunk, Feed, closed};
use crate::node::Node;
use crate::serve::{Outbox, stream_from};

/// Lets a node, and through it every watch, tell a quiet source from a lost one.
pub const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);

/// The latest repair that any subscriber has heard of. One that has not gets nothing further.
///
/// A repair's seed begins after its node has subscribed. So a void replica stays below the seed's
/// version, and every cursor from it falls below the new log and gets a resync.
#[derive(Default)]
pub struct RepairFence(AtomicU64);

impl RepairFence {
    fn admit(&self, subscribe: &pb::Subscribe) -> Result<(), Status> {
        let repaired = self.0.fetch_max(subscribe.repaired, Ordering::SeqCst);
        let unheard = || Status::unavailable("this node has not heard of a repair");
        (subscribe.revision >= repaired).then_some(()).ok_or_else(unheard)
    }
}

/// The reader's feed, for a peer or for this node itself.
pub async fn open(
    node: &Node,
    mut requests: impl Stream<Item = Result<pb::FeedRequest, Status>> + Send + Unpin + 'static,
) -> Result<BoxStream<'static, Result<pb::FeedResponse, Status>>, Status> {
    let first = requests.next().await.transpose()?.and_then(|request| request.request);
    let Some(Request::Subscribe(subscribe)) = first else {
        return Err(Status::invalid_argument("a feed starts with a subscription"));
    };
    let reader = node.reader()?;
    if reader.epoch.0 != subscribe.reader_epoch {
        return Err(Status::unavailable("it is the reader under another epoch"));
    }
    let (feed, checkpoint) = reader.feed()?;
    Ok(stream_from(|outbox| async move {
        serve(feed, &reader.repairs, checkpoint, subscribe, requests, outbox).await
    }))
}

async fn serve(
    feed: Arc<Feed>,
    fence: &RepairFence,
    checkpoint: pb::Checkpoint,
    subscribe: pb::Subscribe,
    mut requests: impl Stream<Item = Result<pb::FeedRequest, Status>> + Unpin,
    outbox: Outbox<pb::FeedResponse>,
) -> Result<(), Status> {
    let after = Version::from(subscribe.after.unwrap_or_default());
    if after.history != feed.history {
        return Err(Status::unavailable("the reader is in another history"));
    }
    fence.admit(&subscribe)?;
    feed.compare_checkpoint(checkpoint).await?;
    let floor = || Some(feed.state.lock().floor);
    let from = match feed.continues(after.lsn, subscribe.last_commit.unwrap_or_default()).await? {
        true if planted!(NoDedup) => floor(),
        true => Some(after.lsn),
        false if planted!(SlotGap) && after.lsn != Lsn(0) => floor(),
        false => None,
    };
    let hold = |lsn: Lsn| {
        feed.holds.send_modify(|holds| {
            let hold = holds.entry(subscribe.node.clone()).or_default();
            *hold = lsn.max(*hold);
        });
    };
    hold(Lsn(0));
    let note_holds = async {
        while let Some(pb::FeedRequest { request: Some(Request::Durable(lsn)) }) =
            requests.try_next().await?
        {
            hold(Lsn(lsn));
        }
        Ok(())
    };
    let spans = subscribe.spans.iter().map(|span| (Span::from(span.clone()), ())).collect();
    tokio::select! {
        ended = note_holds => ended,
        ended = send(&feed, from, &spans, || fence.admit(&subscribe), &outbox) => ended,
    }
}

async fn send(
    feed: &Feed,
    after: Option<Lsn>,
    spans: &SpanIndex<()>,
    admit: impl Fn() -> Result<(), Status>,
    outbox: &Outbox<pb::FeedResponse>,
) -> Result<(), Status> {
    let mut changed = feed.changed.subscribe();
    let (mut through, last_commit, mut tables) = {
        let state = feed.state.lock();
        (after.unwrap_or(state.head), state.last_commit, state.tables.clone())
    };
    let mut number = feed.chunk_after(through);
    let start = Some(pb::FeedStart { feed: feed.id, gap: after.is_none() });
    let last_commit = after.is_none().then_some(last_commit);
    let first = pb::FeedResponse {
        start,
        tables: Some(subscribed(&tables, spans)),
        events: None,
        through: through.0,
        last_commit,
        callers: Vec::new(),
    };
    outbox.send(first).await?;

    let mut sent_at = Instant::now();
    loop {
        changed.mark_unchanged();
        let mut slice = feed.slice(number, through).ok_or_else(closed)?;
        admit()?;
        let retabled = !Arc::ptr_eq(&tables, &slice.tables);
        if slice.chunks.is_empty()
            && slice.through <= through
            && !retabled
            && sent_at.elapsed() < HEARTBEAT_INTERVAL
        {
            _ = tokio::time::timeout_at(sent_at + HEARTBEAT_INTERVAL, changed.changed()).await;
            continue;
        }
        let mut events = BatchBuilder::with_capacity(slice.chunks.iter().map(Chunk::size).sum());
        for chunk in &slice.chunks {
            for frame in chunk.load()?.frames() {
                if frame.op() != Op::Commit
                    && frame.position().lsn > through
                    && !spans.concerned(frame).is_empty()
                {
                    events.copy(frame);
                }
            }
        }
        let mut announcement = retabled.then(|| subscribed(&slice.tables, spans));
        for piece in events.finish().pieces() {
            let (through, last_commit) =
                if piece.more { (0, None) } else { (slice.through.0, Some(slice.last_commit)) };
            let message = pb::FeedResponse {
                start: None,
                tables: announcement.take(),
                events: Some(piece),
                through,
                last_commit,
                callers: if through == 0 { Vec::new() } else { std::mem::take(&mut slice.callers) },
            };
            outbox.send(message).await?;
        }
        number += slice.chunks.len() as u64;
        (through, tables, sent_at) = (through.max(slice.through), slice.tables, Instant::now());
    }
}

fn subscribed(tables: &pb::FeedTables, spans: &SpanIndex<()>) -> pb::FeedTables {
    let wanted = |table: u64| !spans.of_table(watchd_proto::TableId(table)).is_empty();
    let mut held = tables.held.clone();
    held.retain(|table, _| wanted(*table));
    pb::FeedTables {
        tracked: tables.tracked.iter().filter(|tracked| wanted(tracked.table)).cloned().collect(),
        held,
    }
}
