//! The reader's decisions during one connection.
//!
//! Nothing goes into the feed until a check of the catalog has covered it. So a verdict reaches the
//! nodes before any progress that is past its DDL. Only a preview, which has no progress, goes ahead.
//! While the catalog is being read, the stream is not, and the feed stands still. Writing a barrier
//! counts as a check.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use watchd_proto::{History, Lsn, Moment, TableId, Topology, Version, pb};
use watchd_source::{
    BarrierKind, Catalog, DecodeFingerprint, Disputes, Scope, SourceError, StreamEvent,
    Transactions,
};

use super::acknowledgement::Acknowledgement;
use super::events::{ComparisonOutcome, StreamingEffect as Effect, StreamingEvent as Event};
use super::schema_checks::{CheckSchedule, Need, RECHECK_INTERVAL};
use super::schema_tracker::SchemaTracker;
use crate::feed::Append;

/// How often to look for DDL that the stream shows and the catalog does not show yet.
const MISFIT_CHECKS_MAX: u32 = 10;
/// More takes longer to pass on than the catalog takes to check.
const PREVIEW_BYTES_MAX: usize = 16 << 10;
const REGISTRATION_RETRY: Duration = Duration::from_millis(500);
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(2);

pub struct Streaming {
    pub history: History,
    topology: Arc<Topology>,
    phase: Phase,
    /// Inclusive: every change through it is in the feed.
    head: Lsn,
    /// Inclusive: the most that the stream has brought, which a preview may have shown.
    streamed: Lsn,
    last_commit: pb::Commit,
    budget_floor: Lsn,
    tracker: SchemaTracker,
    schedule: CheckSchedule,
    check: Option<Check>,
    /// Why the stream is not read, besides a check.
    pause: Option<Pause>,
    /// A position with no commit. It waits for a check, unless the stream brings more first.
    unchecked_progress: Option<Transactions>,
    /// They take effect with the next check, whose catalog is sure to be newer than they are.
    outcomes: Vec<(TableId, ComparisonOutcome)>,
    barrier: Option<Barrier>,
    barriers_written: u64,
    acknowledgement: Acknowledgement,
    idle_nodes: BTreeSet<String>,
    registration: Call,
    has_registration_failed: bool,
    /// The revision that showed our last registration. A plan from before would seed its tables twice.
    registered: u64,
    checkpointing: Call,
    /// The last commit of the checkpoint that is logged, or on its way there.
    checkpointed: Option<pb::Commit>,
    /// What was acknowledged when that one was made.
    checkpointed_floor: Lsn,
    /// As in the last checkpoint.
    judged_through: Lsn,
    run: u64,
    /// No checkpoint names this run yet. So none says how much the source kept of the run before.
    is_run_new: bool,
    /// This connection made the slot, so it has no log of an earlier run.
    is_slot_new: bool,
    deadline: Option<Moment>,
    effects: Vec<Effect>,
}

enum Phase {
    /// Nodes can subscribe only once they can be told which tables flow.
    FirstCheck(pb::Checkpoint),
    /// The source may have been restored to before what the nodes and their consumers have seen.
    /// Until that is ruled out, a barrier could lie below it, and a checkpoint would replace the evidence.
    ComparingCheckpoint,
    Continuing,
}

/// A reading of the catalog that is under way.
struct Check {
    began: Moment,
    scope: Scope,
    /// From before it began, so that the catalog is the newer of the two.
    topology: Arc<Topology>,
}

enum Pause {
    /// These go into the feed after a check.
    Unchecked(Transactions),
    /// The stream goes on after a check that begins at this time or later.
    Misfit(Moment),
}

struct Barrier {
    callers: Arc<[u64]>,
    kind: BarrierKind,
    /// Its id, once it is written.
    written: Option<u64>,
}

/// A call to the coordinators, of which one at a time is made.
enum Call {
    NotBefore(Moment),
    UnderWay,
}

impl Streaming {
    pub fn new(
        history: History,
        (floor, run): (Lsn, u64),
        is_slot_new: bool,
        topology: Arc<Topology>,
        decode: DecodeFingerprint,
    ) -> Self {
        let checkpoint = topology.source.as_ref().and_then(|source| source.checkpoint.clone());
        let checkpoint = checkpoint.unwrap_or_default();
        Self {
            history,
            head: floor,
            streamed: Lsn(0),
            last_commit: pb::Commit::unknown(floor),
            budget_floor: Lsn(0),
            tracker: SchemaTracker::new(decode, Lsn(checkpoint.judged_through)),
            schedule: CheckSchedule::new(),
            check: None,
            pause: None,
            unchecked_progress: None,
            outcomes: Vec::new(),
            barrier: None,
            barriers_written: 0,
            acknowledgement: Acknowledgement::new(floor, &topology),
            registration: Call::NotBefore(Moment::default()),
            idle_nodes: BTreeSet::new(),
            has_registration_failed: false,
            registered: 0,
            checkpointing: Call::NotBefore(Moment::default()),
            checkpointed: None,
            checkpointed_floor: floor,
            judged_through: Lsn(checkpoint.judged_through),
            run,
            is_run_new: checkpoint.run != run,
            is_slot_new,
            phase: Phase::FirstCheck(checkpoint),
            deadline: None,
            effects: Vec::new(),
            topology,
        }
    }

    pub fn deadline(&self) -> Option<Moment> {
        self.deadline
    }

    /// It covers all that anybody can have had from this connection.
    pub fn sighting(&self) -> pb::Sighting {
        pb::Sighting { run: self.run, through: self.streamed.0, last_commit: None }
    }

    pub fn is_run_new(&self) -> bool {
        self.is_run_new
    }

    /// Whether the WAL budget is spent, and only a checkpoint would let the log go.
    pub fn awaits_checkpoint_over_budget(&self) -> bool {
        self.is_budget_suspended() && self.budget_floor > self.acknowledgement.acknowledged()
    }

    /// The log that the budget would let go may be all that shows a restore.
    fn is_budget_suspended(&self) -> bool {
        self.is_run_new && !self.is_slot_new
    }

    pub fn wants_stream(&self) -> bool {
        self.check.is_none() && self.pause.is_none()
    }

    pub fn wants_barrier(&self) -> bool {
        self.barrier.is_none()
    }

    pub fn has_judged(&self, catalog: &Catalog) -> bool {
        self.tracker.has_judged(catalog, self.topology.revision)
    }

    pub fn follow(&mut self, topology: Arc<Topology>) {
        self.acknowledgement.follow(&topology);
        self.topology = topology;
        self.schedule.request();
    }

    /// Takes in an event, and then starts whatever is due.
    pub fn handle(
        &mut self,
        now: Moment,
        event: Option<Event>,
    ) -> Result<Vec<Effect>, SourceError> {
        if self.topology.history() != self.history {
            return Err(SourceError::unavailable("a new history has begun"));
        }
        if let Some(event) = event {
            self.take_in(now, event)?;
        }
        self.deadline = None;
        self.acknowledge();
        if self.check.is_none() {
            self.start_check(now);
        }
        self.register_tables(now);
        self.save_checkpoint(now);
        Ok(std::mem::take(&mut self.effects))
    }

    fn take_in(&mut self, now: Moment, event: Event) -> Result<(), SourceError> {
        match event {
            Event::Stream(event) => self.read_stream(now, event),
            Event::BarrierRequested { callers, kind } => {
                assert!(self.wants_barrier(), "barriers are written one at a time");
                self.barrier = Some(Barrier { callers, kind, written: None });
            }
            Event::CatalogRead(catalog) => self.end_check(now, catalog)?,
            Event::BarrierWritten(catalog) => {
                self.end_check(now, catalog)?;
                let barrier = self.barrier.as_mut().expect("a barrier was requested");
                barrier.written = Some(self.barriers_written);
            }
            Event::Disputed(disputes) => self.dispute(disputes, self.head),
            Event::CheckpointAgrees => {
                self.phase = Phase::Continuing;
                self.checkpointing = Call::NotBefore(now.plus(CHECKPOINT_INTERVAL));
            }
            Event::NodeAgrees { node, durable } => self.acknowledgement.note_durable(node, durable),
            Event::NodeDemand { node, is_idle: true } => _ = self.idle_nodes.insert(node),
            Event::NodeDemand { node, is_idle: false } => _ = self.idle_nodes.remove(&node),
            Event::Compared(table, outcome) => {
                self.outcomes.push((table, outcome));
                self.schedule.request();
            }
            Event::TablesRegistered(Some(revision)) => {
                self.registered = revision;
                self.has_registration_failed = false;
                self.registration = Call::NotBefore(now);
            }
            Event::TablesRegistered(None) => {
                self.has_registration_failed = true;
                self.registration = Call::NotBefore(now.plus(REGISTRATION_RETRY));
            }
            Event::CheckpointSaved { is_saved } => {
                self.checkpointed.take_if(|_| !is_saved);
                self.is_run_new &= !is_saved;
                self.checkpointing = Call::NotBefore(now.plus(CHECKPOINT_INTERVAL));
            }
        }
        Ok(())
    }

    fn read_stream(&mut self, now: Moment, event: StreamEvent) {
        assert!(self.wants_stream(), "the stream must wait for the check");
        match event {
            StreamEvent::Heartbeat => {}
            StreamEvent::Misfit { repeats: 0 } => self.pause = Some(Pause::Misfit(now)),
            StreamEvent::Misfit { repeats }
                if repeats < MISFIT_CHECKS_MAX && self.tracker.is_changing() =>
            {
                self.pause = Some(Pause::Misfit(now.plus(RECHECK_INTERVAL)));
            }
            StreamEvent::Misfit { .. } => self.effects.push(Effect::SkipMisfit),
            StreamEvent::Transactions(mut read) => {
                self.streamed = read.through;
                read.follow_no_ddl &= read.disputed.is_empty() && read.large.is_none();
                self.dispute(std::mem::take(&mut read.disputed), read.through);
                self.tracker.note_reshapes(std::mem::take(&mut read.reshapes));
                self.unchecked_progress = None;
                if self.tracker.covers(read.through) {
                    self.append(read);
                } else if read.last_commit.is_none() && read.barrier.is_none() {
                    self.unchecked_progress = Some(read);
                } else {
                    self.effects.extend(self.preview(&read).map(Effect::Preview));
                    self.pause = Some(Pause::Unchecked(read));
                }
            }
        }
    }

    /// Whatever the check finds, these are their tables' events.
    fn preview(&self, read: &Transactions) -> Option<pb::Preview> {
        let events = read.changes.bytes();
        let sighting =
            pb::Sighting { run: self.run, through: read.through.0, last_commit: read.last_commit };
        (read.follow_no_ddl && events.len() <= PREVIEW_BYTES_MAX).then(|| pb::Preview {
            after: self.head.0,
            events: events.clone(),
            sighting: Some(sighting),
        })
    }

    fn append(&mut self, read: Transactions) {
        assert!(self.check.is_none(), "the feed must stand still during a check");
        assert!(read.through >= self.head, "the stream must not go back");
        let mut callers = None;
        let mut answer = None;
        if let Some(seen) = read.barrier
            && let Some(barrier) = self.barrier.take_if(|it| it.written == Some(seen.id))
        {
            callers = Some((seen.position, barrier.callers));
            let version = Some(Version { history: self.history, lsn: seen.position }.into());
            // As of now, since the stream may have met DDL on its way to the barrier.
            let plan = self.tracker.plan();
            answer = Some(pb::BarrierResponse {
                version,
                unseen: seen.invisible,
                revision: plan.revision,
                listing: plan.is_needed,
                run: self.run,
            });
        }
        let has_advanced = read.through > self.head;
        if has_advanced {
            self.head = read.through;
            self.last_commit = read.last_commit.unwrap_or(self.last_commit);
            self.budget_floor = read.budget_floor;
            self.schedule.note_advance();
        }
        // A barrier that wrote nothing can be at the head, of which its callers may not have heard yet.
        if has_advanced || callers.is_some() {
            self.effects.push(Effect::Append(Append {
                large: read.large.map(|large| *large),
                changes: read.changes,
                through: self.head,
                last_commit: self.last_commit,
                barrier: callers,
            }));
        }
        self.effects.extend(answer.map(Effect::AnswerBarrier));
    }

    /// Whether `at` has come. If not, the reader is woken then.
    fn is_due(&mut self, now: Moment, at: Moment) -> bool {
        if at > now {
            self.wake_at(at);
        }
        at <= now
    }

    fn wake_at(&mut self, at: Moment) {
        self.deadline = Some(self.deadline.map_or(at, |earlier| earlier.min(at)));
    }

    /// Whether the checkpoint and the live nodes have shown that the feed continues the history.
    fn is_confirmed(&mut self, now: Moment) -> bool {
        matches!(self.phase, Phase::Continuing)
            && (self.acknowledgement.awaited_until(now, &self.topology))
                .is_none_or(|end| self.is_due(now, end))
    }

    /// What is waiting for a check, the most urgent first.
    fn need(&self) -> Option<Need> {
        let has_changes = matches!(self.pause, Some(Pause::Unchecked(_)));
        let is_awaited =
            || self.barrier.is_some() || !self.acknowledgement.nodes().is_subset(&self.idle_nodes);
        if (has_changes && is_awaited()) || self.tracker.has_reached_ddl(self.head) {
            Some(Need::Changes)
        } else if has_changes || self.unchecked_progress.is_some() {
            Some(Need::Progress)
        } else {
            self.tracker.is_changing().then_some(Need::Ddl)
        }
    }

    fn start_check(&mut self, now: Moment) {
        let unwritten = self.barrier.as_ref().filter(|barrier| barrier.written.is_none());
        let may_begin = |kind: &BarrierKind| match self.pause {
            None => true,
            // A sample is as quick as the check that these changes wait for.
            Some(Pause::Unchecked(_)) => *kind == BarrierKind::Sample,
            Some(Pause::Misfit(_)) => false,
        };
        let barrier = unwritten.map(|barrier| barrier.kind).filter(may_begin);
        let barrier = barrier.filter(|_| self.is_confirmed(now));
        let is_barrier_due = barrier.is_some();
        let misfit = match self.pause {
            Some(Pause::Misfit(check_at)) => Some(check_at),
            _ => None,
        };
        let due = self.schedule.next_due(self.need()).into_iter().chain(misfit).min();
        if !is_barrier_due && !due.is_some_and(|at| self.is_due(now, at)) {
            return;
        }
        if barrier == Some(BarrierKind::Commit) || misfit.is_some() {
            self.schedule.request();
        }
        let scope = self.schedule.start(now);
        for (table, outcome) in std::mem::take(&mut self.outcomes) {
            self.tracker.end_comparison(table, outcome);
        }
        self.barriers_written += u64::from(is_barrier_due);
        self.effects.push(match barrier {
            Some(kind) => Effect::WriteBarrier(self.barriers_written, kind, scope),
            None => Effect::ReadCatalog(scope),
        });
        self.check = Some(Check { began: now, scope, topology: self.topology.clone() });
    }

    fn end_check(&mut self, now: Moment, catalog: Catalog) -> Result<(), SourceError> {
        let Check { began, scope, topology } = self.check.take().expect("a check was started");
        let is_over = |pause: &mut Pause| !matches!(pause, Pause::Misfit(at) if began < *at);
        let unchecked = match self.pause.take_if(is_over) {
            Some(Pause::Unchecked(read)) => Some(read),
            _ => self.unchecked_progress.take(),
        };
        let head = unchecked.as_ref().map_or(self.head, |read| read.through);
        self.effects.extend(self.tracker.judge(&topology, catalog, head)?);
        self.schedule.note_end(scope, now);
        if let Phase::FirstCheck(checkpoint) = &self.phase {
            self.effects.push(Effect::OpenFeed(checkpoint.clone()));
            self.phase = Phase::ComparingCheckpoint;
        }
        unchecked.into_iter().for_each(|read| self.append(read));
        Ok(())
    }

    /// The feed does not advance until a check has announced their holds.
    fn dispute(&mut self, disputes: Disputes, through: Lsn) {
        for (table, broken) in disputes {
            if self.tracker.dispute(table, broken, self.head, through) {
                self.schedule.request();
            }
        }
    }

    /// The source must keep its log from wherever the coordinators could not tell a new reader enough.
    fn acknowledge(&mut self) {
        let budget_floor = if self.is_budget_suspended() { Lsn(0) } else { self.budget_floor };
        let for_verdicts = self.tracker.unregistered_after();
        let kept = for_verdicts.map(|after| after.max(self.acknowledgement.acknowledged()));
        if kept.is_some_and(|kept| kept < budget_floor) {
            if self.has_registration_failed || self.tracker.may_wait_long() {
                self.tracker.end_unregistered();
                self.schedule.request();
            }
            return;
        }
        let limit = if self.is_run_new { Lsn(0) } else { for_verdicts.unwrap_or(self.head) };
        let positions = self.acknowledgement.advance(self.head, limit, budget_floor);
        self.effects.extend(positions.map(Effect::Acknowledge));
    }

    fn register_tables(&mut self, now: Moment) {
        let plan = self.tracker.plan();
        if let Call::NotBefore(at) = self.registration
            && plan.is_needed
            && plan.revision >= self.registered
            && self.is_due(now, at)
        {
            self.registration = Call::UnderWay;
            self.effects.push(Effect::RegisterTables(self.tracker.plan().clone()));
        }
    }

    /// At each interval, records how far the stream has come, if there has been a commit.
    fn save_checkpoint(&mut self, now: Moment) {
        let Call::NotBefore(at) = self.checkpointing else { return };
        if !self.is_due(now, at) || !self.is_confirmed(now) {
            return;
        }
        // A resume token goes with it. One that stayed behind would need a log that expires.
        let has_token = self.topology.source.as_ref().is_some_and(|it| !it.resume_token.is_empty());
        let floor = self.acknowledgement.acknowledged();
        let is_token_behind = std::mem::replace(&mut self.checkpointed_floor, floor) < floor;
        if self.checkpointed == Some(self.last_commit) && !(has_token && is_token_behind) {
            let next = now.plus(CHECKPOINT_INTERVAL);
            self.checkpointing = Call::NotBefore(next);
            self.wake_at(next);
        } else {
            self.checkpointing = Call::UnderWay;
            self.checkpointed = Some(self.last_commit);
            let judged = self.tracker.judged_through().unwrap_or_default();
            self.judged_through = self.judged_through.max(judged.min(self.head));
            self.effects.push(Effect::SaveCheckpoint(pb::Checkpoint {
                through: self.head.0,
                last_commit: self.checkpointed,
                judged_through: self.judged_through.0,
                run: self.run,
                ..Default::default()
            }));
        }
    }
}
