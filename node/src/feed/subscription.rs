//! One node's place in the feed.
//!
//! A large transaction takes a node long to store. So its tables leave the main line there, and *lag*:
//! they get that transaction and all their later changes from a cursor of their own, in small messages,
//! until it has caught up. Each table still gets its changes in order, and every message says how far
//! each lagging table is. The other tables go on at once.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tonic::Status;
use watchd_proto::{
    BATCH_BYTES_TARGET, Batch, BatchBuilder, Frame, Lsn, Op, Position, Span, SpanIndex, TableId,
    pb, planted,
};

use super::buffer::{Chunk, Data, Feed, FeedError};

/// Lets a node, and through it every watch, tell a quiet source from a lost one.
pub const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);

/// A node stores a lagging table's message in a few milliseconds, which the other tables may wait.
const LAGGING_BYTES_TARGET: usize = 256 << 10;
/// Nodes take turns at a chunk with so large a row, since each reading of it takes twice its size.
const HUGE_BYTES: usize = 8 << 20;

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

/// Tables that one large transaction has left behind.
struct Lag {
    tables: BTreeSet<TableId>,
    /// Inclusive: every change of theirs through it has been sent.
    through: Lsn,
    next_chunk: u64,
}

pub struct Subscription {
    spans: SpanIndex<()>,
    /// They take turns.
    lags: VecDeque<Lag>,
    /// What the node had when it subscribed. `None` for a node whose tables cannot lag.
    applied: Option<pb::Applied>,
    /// Inclusive: every change through it has been sent, but for the lagging tables'.
    through: Lsn,
    next_chunk: u64,
    /// Where the last preview that was looked at began.
    previewed_after: Option<Lsn>,
    /// How many of the feed's barriers the node has been told of.
    barrier_count: u64,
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
            lags: VecDeque::new(),
            applied: subscribe.applied.clone(),
            through,
            previewed_after: None,
            barrier_count: state.barrier_count,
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
        let mut room = Room::of(BATCH_BYTES_TARGET);
        let is_deferred = |chunk: &Chunk| self.deferred_tables(chunk).is_some();
        let takes = |chunk: &Chunk| room.takes(if is_deferred(chunk) { 0 } else { chunk.size() });
        let slice = feed.slice(self.next_chunk, self.through, takes)?;
        let has_new_tables = !Arc::ptr_eq(&self.tables, &slice.tables);
        let is_quiet = slice.chunks.is_empty() && slice.through <= self.through && !has_new_tables;
        let callers = feed.callers(&mut self.barrier_count, slice.through);
        if is_quiet && callers.is_empty() && !is_heartbeat_due {
            return Ok(Vec::from_iter(self.preview(feed)));
        }
        let mut events = BatchBuilder::default();
        let mut changed = BTreeSet::new();
        for chunk in &slice.chunks {
            match self.deferred_tables(chunk) {
                Some(tables) => {
                    changed.extend(tables);
                    self.leave_behind(tables, chunk.through);
                }
                None => {
                    let is_wanted = |table| {
                        changed.insert(table);
                        !self.is_lagging(table)
                    };
                    self.copy(chunk, self.through, is_wanted, &mut events)?;
                }
            }
            self.next_chunk += 1;
        }
        self.through = self.through.max(slice.through);
        self.tables = slice.tables;
        let mut messages = self.messages(events.finish());
        let last = messages.last_mut().expect("even an empty batch has a piece");
        last.last_commit = Some(slice.last_commit);
        last.callers = callers;
        // New tables may end a hold, and so let earlier changes through.
        last.changed = (!has_new_tables).then(|| changed_tables(&changed));
        messages[0].tables = has_new_tables.then(|| self.announcement());
        Ok(messages)
    }

    pub fn has_lags(&self) -> bool {
        !self.lags.is_empty()
    }

    /// The next changes of some lagging tables. The node answers the last message once it has stored them.
    pub fn poll_lag(&mut self, feed: &Feed) -> Result<Vec<pb::FeedResponse>, FeedError> {
        let Some(mut lag) = self.lags.pop_front() else { return Ok(Vec::new()) };
        let mut room = Room::of(LAGGING_BYTES_TARGET);
        let mut numbers = lag.next_chunk..self.next_chunk;
        let mut is_whole = false;
        let slice = feed.slice(lag.next_chunk, lag.through, |chunk| {
            let is_needed = self.needs(&lag, chunk);
            let is_part = matches!(chunk.data, Data::Part(..));
            // The node must stand between two large transactions once, or nobody could read its rows.
            let begins_another = is_whole && is_part && is_needed;
            is_whole |= !is_part;
            numbers.next().is_some()
                && !begins_another
                && room.takes(if is_needed { chunk.size() } else { 0 })
        })?;
        let is_huge = slice.chunks.iter().any(|chunk| chunk.size() > HUGE_BYTES);
        let _turn = is_huge.then(|| feed.huge_reads.lock());
        let mut events = BatchBuilder::default();
        for chunk in slice.chunks.iter().filter(|chunk| self.needs(&lag, chunk)) {
            self.copy(chunk, lag.through, |table| lag.tables.contains(&table), &mut events)?;
        }
        lag.next_chunk += slice.chunks.len() as u64;
        lag.through = slice.chunks.iter().map(|chunk| chunk.through).fold(lag.through, Lsn::max);
        if planted!(PartialTransaction) {
            lag.through = slice.chunks.iter().map(Chunk::end).fold(lag.through, Lsn::max);
        }
        let changed = changed_tables(&lag.tables);
        self.lags.extend((lag.next_chunk < self.next_chunk).then_some(lag));
        let mut messages = self.messages(events.finish());
        let last = messages.last_mut().expect("even an empty batch has a piece");
        last.wants_receipt = true;
        last.changed = Some(changed);
        Ok(messages)
    }

    /// For a chunk that the main line passes over.
    fn deferred_tables<'a>(&self, chunk: &'a Chunk) -> Option<&'a BTreeSet<TableId>> {
        match &chunk.data {
            Data::Part(_, tables) if self.applied.is_some() => Some(tables),
            _ => None,
        }
    }

    fn is_lagging(&self, table: TableId) -> bool {
        self.lags.iter().any(|lag| lag.tables.contains(&table))
    }

    /// They have been sent every change through `through`.
    fn leave_behind(&mut self, tables: &BTreeSet<TableId>, through: Lsn) {
        let is_new = |it: &TableId| !self.spans.of_table(*it).is_empty() && !self.is_lagging(*it);
        let tables = BTreeSet::from_iter(tables.iter().copied().filter(is_new));
        if !tables.is_empty() {
            let through = through.max(self.through);
            self.lags.push_back(Lag { tables, through, next_chunk: self.next_chunk });
        }
    }

    /// False for a part of other tables, or one before the node's last change, which it compares.
    fn needs(&self, lag: &Lag, chunk: &Chunk) -> bool {
        let (Data::Part(part, tables), Some(applied)) = (&chunk.data, &self.applied) else {
            return true;
        };
        let last = Position { lsn: chunk.end(), ordinal: part.last_ordinal() };
        let lacks = |table: &TableId| {
            let position = applied.lagging.get(&table.0).copied().map(Position::from);
            position.unwrap_or(Position::end_of(Lsn(applied.through))) <= last
        };
        lag.tables.intersection(tables.as_ref()).any(lacks)
    }

    fn copy(
        &self,
        chunk: &Chunk,
        after: Lsn,
        mut is_wanted: impl FnMut(TableId) -> bool,
        events: &mut BatchBuilder,
    ) -> Result<(), FeedError> {
        for frame in chunk.load()?.frames() {
            if frame.op() != Op::Commit
                && frame.position().lsn > after
                && is_wanted(frame.table())
                && !self.spans.concerned(frame).is_empty()
            {
                events.copy(frame);
            }
        }
        Ok(())
    }

    /// The last says how far each table is.
    fn messages(&self, events: Batch) -> Vec<pb::FeedResponse> {
        let message = |piece: pb::Frames| match piece.more {
            true => pb::FeedResponse { events: Some(piece), ..Default::default() },
            false => pb::FeedResponse {
                events: Some(piece),
                through: self.through.0,
                lagging: self.lagging(),
                ..Default::default()
            },
        };
        events.pieces().map(message).collect()
    }

    fn lagging(&self) -> BTreeMap<u64, u64> {
        let each = self.lags.iter().map(|lag| lag.tables.iter().map(|it| (it.0, lag.through.0)));
        each.flatten().collect()
    }

    fn preview(&mut self, feed: &Feed) -> Option<pb::FeedResponse> {
        let preview = feed.state().preview.clone().filter(|it| it.after == self.through.0)?;
        if self.previewed_after.replace(self.through) == Some(self.through) {
            return None;
        }
        let is_wanted = |frame: Frame<'_>| {
            frame.op() != Op::Commit
                && !self.is_lagging(frame.table())
                && !self.spans.concerned(frame).is_empty()
        };
        let events = Batch::parse(preview.events).ok()?.filter(is_wanted);
        let preview = Some(pb::Preview { events: events.bytes().clone(), ..preview });
        (!events.is_empty()).then_some(pb::FeedResponse { preview, ..Default::default() })
    }

    fn announcement(&self) -> pb::FeedTables {
        let is_wanted = |table: u64| !self.spans.of_table(TableId(table)).is_empty();
        let mut tables = pb::FeedTables::clone(&self.tables);
        tables.unrouted.retain(|table, _| is_wanted(*table));
        tables.layouts.retain(|table, _| is_wanted(*table));
        let is_readable = |table| self.reads_layouts || !tables.layouts.contains_key(&table);
        tables.tracked.retain(|tracked| is_wanted(tracked.table) && is_readable(tracked.table));
        tables.held.retain(|table, _| is_wanted(*table));
        tables.unobserved.retain(|table, _| is_wanted(*table));
        tables
    }
}

fn changed_tables(tables: &BTreeSet<TableId>) -> pb::ChangedTables {
    pb::ChangedTables { tables: tables.iter().map(|table| table.0).collect() }
}

/// What is left of a message. The first chunk always fits.
struct Room {
    bytes: usize,
    is_used: bool,
}

impl Room {
    fn of(bytes: usize) -> Self {
        Self { bytes, is_used: false }
    }

    fn takes(&mut self, bytes: usize) -> bool {
        let fits = bytes <= self.bytes || !self.is_used;
        self.bytes = self.bytes.saturating_sub(bytes);
        self.is_used |= bytes > 0;
        fits
    }
}
