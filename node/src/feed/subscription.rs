//! One node's place in the feed.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tonic::Status;
use watchd_proto::{Batch, BatchBuilder, Frame, Lsn, Op, Span, SpanIndex, TableId, pb, planted};

use super::buffer::{Chunk, Feed, FeedError};

/// Lets a node, and through it every watch, tell a quiet source from a lost one.
pub const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);

/// The latest repair that any subscriber has heard of. One that has not gets nothing further.
///
/// A repair's seed begins after its node has subscribed. So a void replica stays below the seed's
/// version, and every cursor from it falls below the new log and gets a resync.
#[derive(Default)]
pub struct RepairFence(AtomicU64);

impl RepairFence {
    pub fn admit(&self, subscribe: &pb::Subscribe) -> Result<(), Status> {
        let repaired = self.0.fetch_max(subscribe.repaired, Ordering::SeqCst);
        let unheard = || Status::unavailable("this node has not heard of a repair");
        (subscribe.revision >= repaired).then_some(()).ok_or_else(unheard)
    }
}

pub struct Subscription {
    spans: SpanIndex<()>,
    /// Inclusive: every change through it has been sent.
    through: Lsn,
    next_chunk: u64,
    /// Where the last preview that was looked at began.
    previewed_after: Option<Lsn>,
    /// As last announced.
    tables: Arc<pb::FeedTables>,
    reads_layouts: bool,
}

impl Subscription {
    /// Starts after the node's position if the feed `continues` that, and otherwise at the feed's head.
    /// Also returns the first message.
    pub fn start(
        feed: &Feed,
        subscribe: &pb::Subscribe,
        continues: bool,
    ) -> (Self, pb::FeedResponse) {
        let position = Lsn(subscribe.after.unwrap_or_default().lsn);
        let state = feed.state();
        let after = match continues {
            true if planted!(NoDedup) => Some(state.floor),
            true => Some(position),
            false if planted!(SlotGap) && position != Lsn(0) => Some(state.floor),
            false => None,
        };
        let through = after.unwrap_or(state.head);
        let subscription = Self {
            spans: subscribe.spans.iter().map(|span| (Span::from(span.clone()), ())).collect(),
            through,
            previewed_after: None,
            next_chunk: state.chunk_after(through),
            tables: state.tables.clone(),
            reads_layouts: subscribe.reads_layouts,
        };
        let first = pb::FeedResponse {
            start: Some(pb::FeedStart {
                feed: feed.id,
                gap: after.is_none(),
                run: feed.run,
                writes_layouts: true,
            }),
            tables: Some(subscription.announcement()),
            through: through.0,
            last_commit: after.is_none().then_some(state.last_commit),
            ..Default::default()
        };
        (subscription, first)
    }

    /// About a batch of what is new. With nothing new there is no message, unless a heartbeat is due.
    pub fn poll(
        &mut self,
        feed: &Feed,
        is_heartbeat_due: bool,
    ) -> Result<Vec<pb::FeedResponse>, FeedError> {
        let slice = feed.slice(self.next_chunk, self.through)?;
        let has_new_tables = !Arc::ptr_eq(&self.tables, &slice.tables);
        let is_quiet = slice.chunks.is_empty() && slice.through <= self.through && !has_new_tables;
        if is_quiet && !is_heartbeat_due {
            return Ok(Vec::from_iter(self.preview(feed)));
        }
        let mut events = BatchBuilder::with_capacity(slice.chunks.iter().map(Chunk::size).sum());
        for chunk in &slice.chunks {
            for frame in chunk.load()?.frames() {
                if frame.op() != Op::Commit
                    && frame.position().lsn > self.through
                    && !self.spans.concerned(frame).is_empty()
                {
                    events.copy(frame);
                }
            }
        }
        self.next_chunk += slice.chunks.len() as u64;
        self.through = self.through.max(slice.through);
        self.tables = slice.tables;

        let message = |piece| pb::FeedResponse { events: Some(piece), ..Default::default() };
        let mut messages = Vec::from_iter(events.finish().pieces().map(message));
        let last = messages.last_mut().expect("even an empty batch has a piece");
        last.through = slice.through.0;
        last.last_commit = Some(slice.last_commit);
        last.callers = slice.callers;
        messages[0].tables = has_new_tables.then(|| self.announcement());
        Ok(messages)
    }

    fn preview(&mut self, feed: &Feed) -> Option<pb::FeedResponse> {
        let preview = feed.state().preview.clone().filter(|it| it.after == self.through.0)?;
        if self.previewed_after.replace(self.through) == Some(self.through) {
            return None;
        }
        let is_wanted =
            |frame: Frame<'_>| frame.op() != Op::Commit && !self.spans.concerned(frame).is_empty();
        let events = Batch::parse(preview.events).ok()?.filter(is_wanted);
        let preview = Some(pb::Preview { events: events.bytes().clone(), ..preview });
        (!events.is_empty()).then_some(pb::FeedResponse { preview, ..Default::default() })
    }

    fn announcement(&self) -> pb::FeedTables {
        let is_wanted = |table: u64| !self.spans.of_table(TableId(table)).is_empty();
        let mut tables = pb::FeedTables::clone(&self.tables);
        tables.layouts.retain(|table, _| is_wanted(*table));
        let is_readable = |table| self.reads_layouts || !tables.layouts.contains_key(&table);
        tables.tracked.retain(|tracked| is_wanted(tracked.table) && is_readable(tracked.table));
        tables.held.retain(|table, _| is_wanted(*table));
        tables.unobserved.retain(|table, _| is_wanted(*table));
        tables
    }
}
