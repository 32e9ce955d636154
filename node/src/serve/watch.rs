//! One watch: a cursor over the replicas' logs, which pulls at its client's pace.
//!
//! The frontier is read before the logs, and a batch is in its log before the frontier passes it.
//! So when a log has nothing more, it has nothing more through that frontier. Events and progress
//! then leave through the same merge, and one cannot overtake the other.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use tokio::sync::{Notify, OwnedSemaphorePermit, watch};
use tokio::time::Instant;
use tonic::Status;
use watchd_proto::{Frame, History, Lsn, Merge, Position, Span, Step, TableId, pb, planted};

use super::replicas::{LocalReplicas, discarded};
use crate::feed::HEARTBEAT_INTERVAL;
use crate::progress::ProgressNotifier;
use crate::store::{Frontier, LogRead, Piece, Preview, Store, WatchedKeys};

/// What one watch reads ahead, shared among its spans.
const READ_AHEAD_BYTES: usize = 512 << 10;

pub struct Watcher {
    store: Arc<Store>,
    notifier: Arc<ProgressNotifier>,
    history: History,
    caller: u64,
    lanes: Vec<Lane>,
    /// It has one more lane than `lanes`, with no events: the frontier.
    merge: Merge,
    /// How many columns each table's schema had when it was last sent.
    columns_sent: Vec<(TableId, usize)>,
    /// The node's, as last sent, and those of the watched tables in one.
    unobserved: (Arc<BTreeMap<u64, pb::Unobserved>>, pb::Unobserved),
    sighting_sent: Option<pb::Sighting>,
    /// Inclusive: the last event that was sent from a preview. `None` if the client wants none.
    previewed: Option<Position>,
    frontiers: watch::Receiver<Frontier>,
    /// What wakes it besides `touched`. With none, every move of the frontier does.
    ticks: Option<watch::Receiver<()>>,
    touched: Arc<Notify>,
    /// The frontier that the logs are being read up to. `None` once they have been.
    goal: Option<Frontier>,
    /// What one reading of the logs has given, and the client has not taken yet.
    due: VecDeque<pb::WatchResponse>,
    has_ended: bool,
    progress: Lsn,
    sent_at: Instant,
    _permit: OwnedSemaphorePermit,
}

struct Lane {
    piece: Piece,
    watched: Arc<WatchedKeys>,
    /// Inclusive: the log has been read through here.
    read: Position,
}

impl Watcher {
    pub fn new(
        replicas: &LocalReplicas,
        notifier: Arc<ProgressNotifier>,
        permit: OwnedSemaphorePermit,
        request: pb::WatchRequest,
    ) -> Result<Self, Status> {
        replicas.require_revision(request.revision)?;
        let touched = Arc::new(Notify::new());
        let mut lanes = Vec::with_capacity(request.spans.len());
        for pb::WatchedSpan { span, after } in request.spans {
            // A copy, or the keys would keep the whole request's buffer alive.
            let span = Span::from(span.unwrap_or_default());
            let span = Span { keys: span.keys.detached(), ..span };
            for piece in replicas.pieces_of(&span, Lsn(0))? {
                let watched = piece.replica.add_watcher(&piece.keys, &touched);
                lanes.push(Lane { piece, watched, read: after.unwrap_or_default().into() });
            }
        }
        let mut columns_sent =
            Vec::from_iter(lanes.iter().map(|lane| (lane.piece.replica.span.table, 0)));
        columns_sent.sort_unstable();
        columns_sent.dedup();
        notifier.add(request.caller, &touched);
        touched.notify_one();
        Ok(Self {
            history: History(request.history),
            caller: request.caller,
            merge: Merge::new(lanes.len() + 1),
            columns_sent,
            lanes,
            unobserved: Default::default(),
            sighting_sent: None,
            previewed: request.previews.then(Position::default),
            frontiers: replicas.store.frontiers(),
            ticks: (!request.eager_progress).then(|| notifier.ticks()),
            touched,
            goal: None,
            due: VecDeque::new(),
            has_ended: false,
            progress: Lsn(0),
            sent_at: Instant::now(),
            store: replicas.store.clone(),
            notifier,
            _permit: permit,
        })
    }

    /// `None` after a resync.
    pub async fn next(&mut self) -> Result<Option<pb::WatchResponse>, Status> {
        while self.due.is_empty() && !self.has_ended {
            match self.goal.take() {
                Some(frontier) => self.read_towards(frontier)?,
                None => {
                    self.wait().await?;
                    self.set_goal()?;
                }
            }
            tokio::task::coop::consume_budget().await;
        }
        Ok(self.due.pop_front())
    }

    fn visible(&self, frontier: &Frontier) -> Position {
        let each = self.columns_sent.iter().map(|(table, _)| frontier.visible(*table));
        Position::end_of(each.min().unwrap_or_default())
    }

    fn set_goal(&mut self) -> Result<(), Status> {
        let frontier = self.frontiers.borrow_and_update().clone();
        if frontier.history != self.history {
            return Err(Status::unavailable("it is in another history"));
        }
        // A table that starts over is no longer held, and what we read past its hold is void.
        if self.lanes.iter().any(|lane| !lane.piece.replica.covers(&lane.piece.keys)) {
            return Err(discarded());
        }
        let visible = self.visible(&frontier);
        self.merge.advance(self.lanes.len(), visible);
        if planted!(EarlyProgress) && self.progress != Lsn(0) {
            self.due.push_back(pb::WatchResponse { progress: visible.lsn.0, ..Default::default() });
        }
        self.note_unobserved(&frontier);
        self.goal = Some(frontier);
        Ok(())
    }

    fn note_unobserved(&mut self, frontier: &Frontier) {
        let (sent, merged) = &mut self.unobserved;
        if Arc::ptr_eq(sent, &frontier.unobserved) {
            return;
        }
        let mut unobserved = BTreeMap::new();
        for (TableId(table), _) in &self.columns_sent {
            let now = frontier.unobserved.get(table).filter(|now| sent.get(table) != Some(now));
            unobserved.extend(now.map(|now| (*table, now.clone())));
        }
        *sent = frontier.unobserved.clone();
        for interval in unobserved.values().flat_map(|table| &table.intervals) {
            merged.add(Lsn(interval.after), Lsn(interval.before));
        }
        merged.intervals.retain(|interval| interval.before > self.progress.0);
        if !unobserved.is_empty() {
            self.due.push_back(pb::WatchResponse { unobserved, ..Default::default() });
        }
    }

    fn read_towards(&mut self, frontier: Frontier) -> Result<(), Status> {
        let visible = self.visible(&frontier);
        let (has_more, resyncs) = self.read_logs(visible)?;
        if !resyncs.is_empty() {
            self.due.push_back(pb::WatchResponse { resyncs, ..Default::default() });
            self.has_ended = true;
            return Ok(());
        }
        let mut is_short = false;
        while let Some(step) = self.merge.pop() {
            is_short = step.through < visible;
            self.pass_on(step, &frontier);
        }
        let sighting = frontier.sighting();
        let is_caught_up = !has_more && !is_short;
        let run = frontier.run;
        if !is_caught_up {
            self.goal = Some(frontier);
        } else if self.sent_at.elapsed() >= HEARTBEAT_INTERVAL / 2 {
            self.due
                .push_back(pb::WatchResponse { progress: self.progress.0, ..Default::default() });
            self.sent_at = Instant::now();
        }
        if let Some(first) = self.due.front_mut().filter(|_| sighting != self.sighting_sent) {
            first.sighting = sighting;
            self.sighting_sent = sighting;
        }
        if is_caught_up && self.previewed.is_some() {
            self.store
                .preview_after(visible.lsn, run)
                .inspect(|preview| self.send_preview(preview));
        }
        Ok(())
    }

    fn send_preview(&mut self, preview: &Preview) {
        let is_wanted = |event: Frame<'_>| {
            let is_its = |Lane { piece, read, .. }: &Lane| {
                piece.replica.span.table == event.table()
                    && piece.keys.contains(event.key())
                    && *read < event.position()
            };
            self.previewed < Some(event.position()) && self.lanes.iter().any(is_its)
        };
        let events = preview.events.filter(is_wanted);
        let Some(last) = events.last() else { return };
        self.previewed = Some(last.position());
        self.sighting_sent = Some(preview.sighting);
        self.due.extend(events.pieces().map(|piece| pb::WatchResponse {
            events: Some(piece),
            sighting: Some(preview.sighting),
            ..Default::default()
        }));
    }

    /// Feeds each empty lane once. Says whether any has more to read, and which cannot go on.
    fn read_logs(&mut self, visible: Position) -> Result<(bool, Vec<pb::Resync>), Status> {
        let mut more = false;
        let mut resyncs = Vec::new();
        let share = READ_AHEAD_BYTES.div_ceil(self.lanes.len());
        for (index, lane) in self.lanes.iter_mut().enumerate() {
            if !self.merge.needs_input(index) {
                continue;
            }
            let Piece { replica, keys } = &lane.piece;
            let reading = match replica.has_nothing_for(keys, &lane.watched, lane.read) {
                true => LogRead::Events { batches: Vec::new(), are_all: true },
                false => self.store.checked(replica, replica.read_after(keys, lane.read, share))?,
            };
            match reading {
                LogRead::Events { batches, are_all } => {
                    self.merge.advance(index, lane.read);

                    for batch in batches {
                        lane.read = batch.last().map_or(lane.read, |last| last.position());
                        self.merge.push(index, lane.piece.select(batch));
                    }
                    if are_all {
                        lane.read = lane.read.max(visible);
                    }
                    self.merge.advance(index, lane.read);
                    more |= lane.read < visible;
                }
                LogRead::BelowFloor(cause) => {
                    let span = Span { table: replica.span.table, keys: keys.clone() };
                    resyncs.push(pb::Resync { span: Some(span.into()), cause: Some(cause) });
                }
                LogRead::Retired => {
                    return Err(discarded());
                }
            }
        }
        Ok((more, resyncs))
    }

    fn pass_on(&mut self, mut step: Step, frontier: &Frontier) {
        self.previewed.inspect(|sent| _ = step.events.split_through(*sent));
        for (table, sent) in &mut self.columns_sent {
            if let Some(schema) =
                frontier.schemas.get(table).filter(|schema| schema.columns.len() > *sent)
            {
                *sent = schema.columns.len();
                let schemas =
                    vec![pb::TableSchema { table: table.0, schema: Some((**schema).clone()) }];
                self.due.push_back(pb::WatchResponse { schemas, ..Default::default() });
            }
        }
        let observed = |lsn| self.unobserved.1.floor(lsn).max(self.progress);
        let progress = step.progress().map(observed);
        if step.events.is_empty() && progress.is_none() {
            return;
        }
        for piece in step.events.pieces() {
            let progress = progress.filter(|_| !piece.more).unwrap_or_default().0;
            self.due.push_back(pb::WatchResponse {
                events: Some(piece),
                progress,
                ..Default::default()
            });
        }
        self.progress = progress.unwrap_or(self.progress);
        self.sent_at = Instant::now();
    }

    async fn wait(&mut self) -> Result<(), Status> {
        let advanced = async {
            match &mut self.ticks {
                Some(ticks) => ticks.changed().await,
                None => self.frontiers.changed().await,
            }
        };
        tokio::select! {
            () = self.touched.notified() => Ok(()),
            advanced = advanced => advanced.map_err(|_| Status::unavailable("it is stopping")),
        }
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        self.notifier.remove(self.caller, &self.touched);
    }
}
