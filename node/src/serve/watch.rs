//! One watch: a cursor over the replicas' logs, which pulls at its client's pace.
//!
//! The frontier is read before the logs, and a batch is in its log before the frontier passes it.
//! So when a log has nothing more, it has nothing more through that frontier. Events and progress
//! then leave through the same merge, and one cannot overtake the other.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use tokio::sync::{OwnedSemaphorePermit, watch};
use tokio::time::Instant;
use tonic::Status;
use watchd_proto::faults::wall_clock;
use watchd_proto::{
    Batch, BatchBuilder, Frame, History, Lsn, Merge, Position, Span, Step, TableId, pb, planted,
};

use super::lanes::{LanePlan, Refusal, Wanted};
use super::replicas::{LocalReplicas, discarded, with_headway};
use super::watched_table::{Buffers, Style, WatchedTable};
use crate::demand::Waiter;
use crate::feed::HEARTBEAT_INTERVAL;
use crate::progress::{ProgressNotifier, Registration};
use crate::store::{Continuity, Frontier, Interest, LogRead, Piece, Preview, Subscription};

/// What one watch reads ahead, shared among its spans.
const READ_AHEAD_BYTES: usize = 512 << 10;
/// How long a watch waits at a break, so that its client can take in the other nodes' events. It then
/// ends, since another replica may be ready.
const BREAK_WAIT: Duration = Duration::from_millis(250);

pub struct Watcher {
    pub replicas: Arc<LocalReplicas>,
    style: Style,
    history: History,
    lanes: Vec<Lane>,
    /// It has one more lane than `lanes`, with no events: the frontier.
    merge: Merge,
    /// By id.
    tables: Vec<WatchedTable>,
    /// Inclusive: where the first of its lanes is broken, and that one's table unless no repair will come.
    end: (Lsn, Option<TableId>),
    /// The node's, as last sent, and those of the watched tables in one.
    unobserved: (Arc<BTreeMap<u64, pb::Unobserved>>, pb::Unobserved),
    sighting_sent: Option<pb::Sighting>,
    /// Inclusive: the last event that was sent from a preview. `None` if the client wants none.
    previewed: Option<Position>,
    frontiers: watch::Receiver<Arc<Frontier>>,
    wakeups: Registration,
    /// The frontier that the logs are being read up to. `None` once they have been.
    goal: Option<Arc<Frontier>>,
    /// What one reading of the logs has given, and the client has not taken yet.
    due: VecDeque<pb::WatchResponse>,
    has_reached_end: bool,
    has_ended: bool,
    progress: Lsn,
    sent_at: Instant,
    /// When it last sent events, if it has not waited since.
    events_sent_at: Option<Instant>,
    _permit: OwnedSemaphorePermit,
    _waiter: Waiter,
}

struct Lane {
    piece: Piece,
    continuity: Arc<Continuity>,
    subscription: Subscription,
    needs_old: bool,
    /// Inclusive: the log has been read through here.
    read: Position,
}

impl Watcher {
    pub fn new(
        replicas: Arc<LocalReplicas>,
        notifier: Arc<ProgressNotifier>,
        permit: OwnedSemaphorePermit,
        request: pb::WatchRequest,
    ) -> Result<Self, Status> {
        replicas.require_revision(request.revision)?;
        let mut plans = Vec::with_capacity(request.spans.len());
        let mut resyncs = Vec::new();
        for pb::WatchedSpan { span, after, repair } in &request.spans {
            // A copy, or the keys would keep the whole request's buffer alive.
            let span = Span::from(span.clone().unwrap_or_default());
            let span = Span { keys: span.keys.detached(), ..span };
            let after = after.unwrap_or_default().into();
            let wanted = Wanted { request: &request, span, after, repair: *repair };
            match wanted.plan(&replicas) {
                Ok(lanes) => plans.extend(lanes.into_iter().map(|lane| (lane, after))),
                Err(Refusal::Resync(cause)) => {
                    resyncs.push(pb::Resync { span: Some(wanted.span.into()), cause: Some(cause) })
                }
                Err(Refusal::Later(status)) => return Err(status),
            }
        }
        let wakeups = notifier.register(&request);
        wakeups.woken.notify_one();
        let mut watcher = Self {
            style: Style { mode: request.mode(), wants_old: request.old },
            history: History(request.history),
            merge: Merge::new(plans.len() + 1),
            tables: Vec::new(),
            end: (Lsn::END, None),
            lanes: Vec::with_capacity(plans.len()),
            unobserved: Default::default(),
            sighting_sent: None,
            previewed: (request.previews && request.filters.is_empty()).then(Position::default),
            frontiers: replicas.store.frontiers(),
            wakeups,
            goal: None,
            due: VecDeque::new(),
            has_reached_end: false,
            has_ended: false,
            progress: Lsn(0),
            sent_at: Instant::now(),
            events_sent_at: None,
            _waiter: replicas.demand.add(),
            replicas,
            _permit: permit,
        };
        match resyncs.is_empty() {
            true => watcher.add_lanes(plans, &request.filters)?,
            false => watcher.end_with(resyncs),
        }
        Ok(watcher)
    }

    fn add_lanes(
        &mut self,
        mut plans: Vec<(LanePlan, Position)>,
        filters: &BTreeMap<u64, pb::Filter>,
    ) -> Result<(), Status> {
        // A table's columns are told from its earliest position on.
        plans.sort_by_key(|(plan, after)| (plan.piece.replica.span.table, *after));
        let frontier = self.frontiers.borrow().clone();
        let mut unobserved = BTreeMap::<u64, pb::Unobserved>::new();
        let mut all_repairs = Vec::new();
        for (LanePlan { piece, continuity, repairs }, after) in plans {
            let id = piece.replica.span.table;
            let past = continuity.past.as_ref();
            let layout = past
                .map(|past| &past.layout)
                .or(frontier.layouts.get(&id))
                .ok_or_else(discarded)?;
            if self.tables.last().is_none_or(|last| last.id != id) {
                let mut table = WatchedTable::new(id, layout.clone(), after);
                match filters.get(&id.0).map(|filter| table.bind(filter)) {
                    Some(Err(_)) if past.is_none() && frontier.visible(id) < after.lsn => {
                        return Err(Status::unavailable("it has not reached the cursor yet"));
                    }
                    Some(Err(cause)) => {
                        self.end_with(vec![resync_of(id, cause)]);
                        return Ok(());
                    }
                    _ => self.tables.push(table),
                }
            }
            let table = self.tables.last_mut().expect("it has just been added");
            // A former replica's also has the alter that leads into the next history.
            if layout.shapes().len() > table.layout().shapes().len() {
                table.set_layout(layout);
            }
            let end = continuity.broken.as_ref().map_or(Lsn::END, |broken| Lsn(broken.after));
            table.past_end = past.and(table.past_end.max(Some(end)));
            let span =
                |repair: &pb::RepairWindow| Span::from(repair.span.clone().unwrap_or_default());
            table.repairs.extend(repairs.iter().map(|repair| (span(repair), repair.clone())));

            let unobserved = unobserved.entry(id.0).or_default();
            unobserved.add_all(&continuity.unobserved);
            // The client stops at the base of a final one, and goes on in this history.
            repairs
                .iter()
                .filter(|it| !it.is_final)
                .for_each(|repair| unobserved.add(Lsn(repair.after), Lsn(repair.before)));
            all_repairs.extend(repairs);
            if let Some(broken) = &continuity.broken {
                let at = if past.is_some_and(|past| past.is_forked) {
                    after.lsn.0.min(broken.after)
                } else {
                    broken.after
                };
                self.end = self.end.min((Lsn(at), (!continuity.is_former()).then_some(id)));
            }
            if table.conditions().is_some() {
                table.doubtful.add_all(&continuity.unobserved);
            }
            let test = table.conditions().map(|selector| &selector.tests[0]);
            let needs_old = self.style.wants_old || test.is_some();
            let interest = Interest { keys: &piece.keys, test, needs_old };
            let subscription = piece.replica.add_watcher(interest, &self.wakeups.woken);
            self.lanes.push(Lane { piece, continuity, subscription, needs_old, read: after });
        }
        self.send_unobserved(unobserved);
        if !all_repairs.is_empty() {
            self.due.push_back(pb::WatchResponse { repairs: all_repairs, ..Default::default() });
        }
        Ok(())
    }

    fn end_with(&mut self, resyncs: Vec<pb::Resync>) {
        self.due.push_back(pb::WatchResponse { resyncs, ..Default::default() });
        self.has_ended = true;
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
        let each = self.tables.iter().filter(|it| !it.is_past()).map(|it| frontier.visible(it.id));
        Position::end_of(each.fold(self.end.0, Lsn::min))
    }

    fn require_same_replicas(&self) -> Result<(), Status> {
        let is_same = |lane: &Lane| lane.piece.replica.is_still(&lane.piece.keys, &lane.continuity);
        self.lanes.iter().all(is_same).then_some(()).ok_or_else(discarded)
    }

    fn set_goal(&mut self) -> Result<(), Status> {
        let frontier = self.frontiers.borrow_and_update().clone();
        // A table that starts over or breaks is no longer held, and what we read past its hold is void.
        self.require_same_replicas()?;
        let visible = self.visible(&frontier);
        for table in &mut self.tables {
            if !table.is_past() {
                let layout =
                    frontier.layouts.get(&table.id).filter(|_| frontier.history == self.history);
                table.set_layout(layout.ok_or_else(discarded)?);
            }
            if table.is_behind(&frontier) {
                continue;
            } else if table.is_misbound() {
                return Err(Status::unavailable("it had not reached the cursor yet"));
            }
            if let Err(cause) = table.tell_columns(visible, self.style.mode, &mut self.due) {
                let resync = resync_of(table.id, cause);
                self.end_with(vec![resync]);
                return Ok(());
            }
        }
        self.merge.advance(self.lanes.len(), visible);
        if planted!(EarlyProgress) && self.progress != Lsn(0) {
            self.due.push_back(pb::WatchResponse { progress: visible.lsn.0, ..Default::default() });
        }
        self.note_unobserved(&frontier);
        self.goal = Some(frontier);
        Ok(())
    }

    fn note_unobserved(&mut self, frontier: &Frontier) {
        let (sent, _) = &mut self.unobserved;
        if Arc::ptr_eq(sent, &frontier.unobserved) {
            return;
        }
        let mut unobserved = BTreeMap::new();
        for WatchedTable { id: TableId(table), .. } in self.tables.iter().filter(|it| !it.is_past())
        {
            let now = frontier.unobserved.get(table).filter(|now| sent.get(table) != Some(now));
            unobserved.extend(now.map(|now| (*table, now.clone())));
        }
        *sent = frontier.unobserved.clone();
        self.send_unobserved(unobserved);
    }

    fn send_unobserved(&mut self, mut unobserved: BTreeMap<u64, pb::Unobserved>) {
        unobserved.retain(|_, table| !table.intervals.is_empty());
        let (_, merged) = &mut self.unobserved;
        unobserved.values().for_each(|table| merged.add_all(table));
        merged.intervals.retain(|interval| interval.before > self.progress.0);
        if !unobserved.is_empty() {
            self.due.push_back(pb::WatchResponse { unobserved, ..Default::default() });
        }
    }

    fn read_towards(&mut self, frontier: Arc<Frontier>) -> Result<(), Status> {
        let visible = self.visible(&frontier);
        let (has_more, resyncs) = self.read_logs(visible)?;
        // A rollback may have cut the logs below this frontier.
        self.require_same_replicas()?;
        if !resyncs.is_empty() {
            self.end_with(resyncs);
            return Ok(());
        }
        let mut is_short = false;
        while let Some(step) = self.merge.pop() {
            is_short = step.through < visible;
            if let Err((table, cause)) = self.pass_on(step) {
                self.end_with(vec![resync_of(table, cause)]);
                return Ok(());
            }
        }
        let sighting = frontier.sighting().filter(|_| frontier.history == self.history);
        let is_caught_up = !has_more && !is_short;
        let run = frontier.run;
        if !is_caught_up {
            self.goal = Some(frontier);
        }
        // Also while it passes over a long stretch of other rows' events.
        if self.sent_at.elapsed() >= HEARTBEAT_INTERVAL / 2 {
            self.due
                .push_back(pb::WatchResponse { progress: self.progress.0, ..Default::default() });
            self.sent_at = Instant::now();
        }
        if let Some(first) = self.due.front_mut().filter(|_| sighting != self.sighting_sent) {
            first.sighting = sighting;
            self.sighting_sent = sighting;
        }
        let has_columns = || self.tables.iter().all(WatchedTable::has_told_columns);
        if is_caught_up && self.previewed.is_some() && self.end.0 == Lsn::END && has_columns() {
            let preview = self.replicas.store.preview_after(visible.lsn, run);
            preview.inspect(|preview| self.send_preview(preview));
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
        let Some(last) = events.last().map(|last| last.position()) else { return };
        let Ok(events) = self.show(events) else { return };
        self.previewed = Some(last);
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
            let reading = match replica.next_for(keys, &lane.subscription, lane.read) {
                None => LogRead::Events { batches: Vec::new(), are_all: true },
                Some(after) => {
                    lane.read = after;
                    let read = replica.read_after(keys, after, share, lane.needs_old);
                    self.replicas.store.checked(replica, read)?
                }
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

    fn table_of(&self, event: Frame<'_>) -> &WatchedTable {
        &self.tables[self.tables.partition_point(|it| it.id < event.table())]
    }

    fn show(&self, mut events: Batch) -> Result<Batch, (TableId, pb::Cause)> {
        let Some(first) = events.first().map(|first| first.position()) else { return Ok(events) };
        let mut buffers = Buffers::default();
        if self.tables.iter().any(|table| table.conditions().is_some()) {
            let mut selected = BatchBuilder::default();
            for event in events.frames() {
                let table = self.table_of(event);
                table.select(event, &mut buffers, &mut selected).map_err(|it| (table.id, it))?;
            }
            events = selected.finish();
        } else if !self.style.wants_old && self.tables.iter().all(|it| it.is_plain_from(first)) {
            return Ok(events);
        }
        let mut shown = BatchBuilder::with_capacity(events.bytes().len());
        for event in events.frames() {
            let table = self.table_of(event);
            table.show(event, self.style, &mut buffers, &mut shown).map_err(|it| (table.id, it))?;
        }
        Ok(shown.finish())
    }

    fn pass_on(&mut self, mut step: Step) -> Result<(), (TableId, pb::Cause)> {
        self.previewed.inspect(|sent| _ = step.events.split_through(*sent));
        // A client that names a mode leaves out unobserved versions itself, and must learn of the end.
        let is_end = |lsn| lsn == self.end.0 && self.style.mode != pb::WatchMode::Unspecified;
        let observed =
            |lsn| if is_end(lsn) { lsn } else { self.unobserved.1.floor(lsn).max(self.progress) };
        let progress = step.progress().map(observed);
        self.has_reached_end = step.progress() == Some(self.end.0);
        let events = self.show(step.events)?;
        if events.is_empty() && progress.is_none() {
            return Ok(());
        }
        self.sent_at = Instant::now();
        if !events.is_empty() {
            self.events_sent_at = Some(self.sent_at);
        }
        for piece in events.pieces() {
            let progress = progress.filter(|_| !piece.more).unwrap_or_default().0;
            self.due.push_back(pb::WatchResponse {
                events: Some(piece),
                progress,
                ..Default::default()
            });
        }
        self.progress = progress.unwrap_or(self.progress);
        Ok(())
    }

    async fn wait(&mut self) -> Result<(), Status> {
        if let Some(sent_at) = self.events_sent_at.take()
            && let Some(watchers) =
                self.lanes.iter().map(|it| it.subscription.watcher_count()).max()
            && let Some(interval) = self.wakeups.event_interval(watchers)
        {
            tokio::time::sleep_until(sent_at + interval).await;
        }
        let is_awaited = self.wakeups.requested() > self.progress;
        let advanced = async {
            match self.wakeups.ticks.as_mut().filter(|_| !is_awaited) {
                Some(ticks) => ticks.changed().await,
                None => self.frontiers.changed().await,
            }
        };
        if let Some(table) = self.end.1.filter(|_| self.has_reached_end) {
            _ = tokio::time::timeout(BREAK_WAIT, self.wakeups.woken.notified()).await;
            // As under a hold, a watch waits for as long as the repair does.
            let seconds = wall_clock().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
            return Err(with_headway(self.replicas.not_ready(table, Lsn(0)), seconds));
        }
        tokio::select! {
            () = self.wakeups.woken.notified() => Ok(()),
            advanced = advanced => advanced.map_err(|_| Status::unavailable("it is stopping")),
        }
    }
}

fn resync_of(table: TableId, cause: pb::Cause) -> pb::Resync {
    pb::Resync { span: Some(Span { table, ..Span::default() }.into()), cause: Some(cause) }
}
