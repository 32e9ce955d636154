//! The reader's decisions during one connection.
//!
//! While the catalog is being read, the stream is not, and the feed stands still. So a check covers
//! every commit that the reader has seen, and its verdicts reach the nodes before any later one does.
//! Writing a barrier counts as a check: a changed table has stopped before the barrier is reached.

use std::sync::Arc;
use std::time::Duration;

use watchd_proto::{History, Lsn, Moment, TableId, Topology, Version, pb};
use watchd_source::{Catalog, DecodeFingerprint, SourceError, StreamEvent, Transactions};

use super::acknowledgement::Acknowledgement;
use super::events::{ComparisonOutcome, StreamingEffect as Effect, StreamingEvent as Event};
use super::schema_checks::{CheckSchedule, RECHECK_INTERVAL};
use super::schema_tracker::SchemaTracker;
use crate::feed::Append;

/// How often to look for DDL that the stream shows and the catalog does not show yet.
const MISFIT_CHECKS_MAX: u32 = 10;
const REGISTRATION_RETRY: Duration = Duration::from_millis(500);
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(2);

pub struct Streaming {
    pub history: History,
    topology: Arc<Topology>,
    phase: Phase,
    /// Inclusive: every change through it is in the feed.
    head: Lsn,
    last_commit: pb::Commit,
    budget_floor: Lsn,
    tracker: SchemaTracker,
    schedule: CheckSchedule,
    check: Option<Check>,
    /// Why the stream is not read, besides a check.
    pause: Option<Pause>,
    /// They take effect with the next check, whose catalog is sure to be newer than they are.
    outcomes: Vec<(TableId, ComparisonOutcome)>,
    barrier: Option<Barrier>,
    barriers_written: u64,
    acknowledgement: Acknowledgement,
    registration: Call,
    /// The revision that showed our last registration. A plan from before would seed its tables twice.
    registered: u64,
    checkpointing: Call,
    /// The last commit of the checkpoint that is logged, or on its way there.
    checkpointed: Option<pb::Commit>,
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
    /// Once it is written: its id, and what the check beside it found.
    written: Option<(u64, pb::BarrierResponse)>,
}

/// A call to the coordinators, of which one at a time is made.
enum Call {
    NotBefore(Moment),
    UnderWay,
}

impl Streaming {
    pub fn new(
        history: History,
        floor: Lsn,
        topology: Arc<Topology>,
        check_interval: Duration,
        decode: DecodeFingerprint,
    ) -> Self {
        let checkpoint = topology.source.as_ref().and_then(|source| source.checkpoint);
        let checkpoint = checkpoint.unwrap_or_default();
        Self {
            history,
            phase: Phase::FirstCheck(checkpoint),
            head: floor,
            last_commit: pb::Commit::unknown(floor),
            budget_floor: Lsn(0),
            tracker: SchemaTracker::new(decode, Lsn(checkpoint.judged_through)),
            schedule: CheckSchedule::new(check_interval),
            check: None,
            pause: None,
            outcomes: Vec::new(),
            barrier: None,
            barriers_written: 0,
            acknowledgement: Acknowledgement::new(floor, &topology),
            registration: Call::NotBefore(Moment::default()),
            registered: 0,
            checkpointing: Call::NotBefore(Moment::default()),
            checkpointed: None,
            deadline: None,
            effects: Vec::new(),
            topology,
        }
    }

    pub fn deadline(&self) -> Option<Moment> {
        self.deadline
    }

    pub fn wants_stream(&self) -> bool {
        self.check.is_none() && self.pause.is_none()
    }

    pub fn wants_barrier(&self) -> bool {
        self.barrier.is_none()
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
        if self.check.is_none() {
            self.start_check(now);
        }
        self.register_tables(now);
        self.save_checkpoint(now);
        let positions = self.acknowledgement.advance(self.head, self.budget_floor);
        self.effects.extend(positions.map(Effect::Acknowledge));
        Ok(std::mem::take(&mut self.effects))
    }

    fn take_in(&mut self, now: Moment, event: Event) -> Result<(), SourceError> {
        match event {
            Event::Stream(event) => self.read_stream(now, event),
            Event::BarrierRequested { callers } => {
                assert!(self.wants_barrier(), "barriers are written one at a time");
                self.barrier = Some(Barrier { callers, written: None });
            }
            Event::CatalogRead(catalog) => self.end_check(now, Some(catalog))?,
            Event::BarrierWritten(catalog) => {
                self.end_check(now, catalog)?;
                let plan = self.tracker.plan();
                let response = pb::BarrierResponse {
                    revision: plan.revision,
                    listing: plan.is_needed,
                    ..Default::default()
                };
                let barrier = self.barrier.as_mut().expect("a barrier was requested");
                barrier.written = Some((self.barriers_written, response));
            }
            Event::CheckpointAgrees => {
                self.phase = Phase::Continuing;
                self.checkpointing = Call::NotBefore(now.plus(CHECKPOINT_INTERVAL));
            }
            Event::NodeAgrees { node, durable } => self.acknowledgement.note_durable(node, durable),
            Event::Compared(table, outcome) => {
                self.outcomes.push((table, outcome));
                self.schedule.request();
            }
            Event::TablesRegistered(Some(revision)) => {
                self.registered = revision;
                self.registration = Call::NotBefore(now);
            }
            Event::TablesRegistered(None) => {
                self.registration = Call::NotBefore(now.plus(REGISTRATION_RETRY));
            }
            Event::CheckpointSaved { is_saved } => {
                self.checkpointed.take_if(|_| !is_saved);
                self.checkpointing = Call::NotBefore(now.plus(CHECKPOINT_INTERVAL));
            }
        }
        Ok(())
    }

    fn read_stream(&mut self, now: Moment, event: StreamEvent) {
        assert!(self.wants_stream(), "the stream must wait for the check");
        match event {
            StreamEvent::Heartbeat => {}
            StreamEvent::Partial(frames) => self.effects.push(Effect::Spill(frames)),
            StreamEvent::Misfit { repeats: 0 } => self.pause = Some(Pause::Misfit(now)),
            StreamEvent::Misfit { repeats }
                if repeats < MISFIT_CHECKS_MAX && self.tracker.is_changing() =>
            {
                self.pause = Some(Pause::Misfit(now.plus(RECHECK_INTERVAL)));
            }
            StreamEvent::Misfit { .. } => self.effects.push(Effect::SkipMisfit),
            StreamEvent::Transactions(read) => {
                let disputes =
                    read.disputed.iter().map(|table| (*table, ComparisonOutcome::Disputed));
                // Ahead of any comparison that has just ended, which a dispute overrules.
                self.outcomes.splice(..0, disputes);
                if read.suggest_ddl || !read.disputed.is_empty() || self.schedule.is_overdue(now) {
                    self.pause = Some(Pause::Unchecked(read));
                    self.schedule.request();
                } else {
                    self.append(read);
                }
            }
        }
    }

    fn append(&mut self, read: Transactions) {
        assert!(self.check.is_none(), "the feed must stand still during a check");
        assert!(read.through >= self.head, "the stream must not go back");
        let mut callers = None;
        let mut answer = None;
        if let Some(seen) = read.barrier
            && let Some(Barrier { callers: waiting, written: Some((_, response)) }) = (self.barrier)
                .take_if(|barrier| barrier.written.as_ref().is_some_and(|(id, _)| *id == seen.id))
        {
            callers = Some((seen.position, waiting));
            let version = Some(Version { history: self.history, lsn: seen.position }.into());
            answer = Some(pb::BarrierResponse { version, unseen: seen.invisible, ..response });
        }
        if read.through > self.head {
            self.head = read.through;
            self.last_commit = read.last_commit.unwrap_or(self.last_commit);
            self.budget_floor = read.budget_floor;
            self.schedule.note_advance();
            self.effects.push(Effect::Append(Append {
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

    fn start_check(&mut self, now: Moment) {
        let is_barrier_due = self.pause.is_none()
            && self.barrier.as_ref().is_some_and(|barrier| barrier.written.is_none())
            && self.is_confirmed(now);
        let misfit = match self.pause {
            Some(Pause::Misfit(check_at)) => Some(check_at),
            _ => None,
        };
        let due =
            self.schedule.next_due(self.tracker.is_changing()).into_iter().chain(misfit).min();
        if is_barrier_due {
            self.barriers_written += 1;
            self.effects.push(Effect::WriteBarrier(self.barriers_written));
        } else if due.is_some_and(|at| self.is_due(now, at)) {
            self.schedule.note_start();
            for (table, outcome) in std::mem::take(&mut self.outcomes) {
                self.effects.extend(self.tracker.settle(table, outcome));
            }
            self.effects.push(Effect::ReadCatalog);
        } else {
            return;
        }
        self.check = Some(Check { began: now, topology: self.topology.clone() });
    }

    /// With no catalog, a barrier has proved that the last one is still right.
    fn end_check(&mut self, now: Moment, catalog: Option<Catalog>) -> Result<(), SourceError> {
        let Check { began, topology } = self.check.take().expect("a check was started");
        let Some(catalog) = catalog else { return Ok(()) };
        self.effects.extend(self.tracker.judge(&topology, catalog, self.head)?);
        self.schedule.note_end(began, now);
        if let Phase::FirstCheck(checkpoint) = self.phase {
            self.phase = Phase::ComparingCheckpoint;
            self.effects.push(Effect::OpenFeed(checkpoint));
        }
        let is_over = |pause: &mut Pause| !matches!(pause, Pause::Misfit(at) if began < *at);
        if let Some(Pause::Unchecked(read)) = self.pause.take_if(is_over) {
            self.append(read);
        }
        Ok(())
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
        if self.checkpointed == Some(self.last_commit) {
            let next = now.plus(CHECKPOINT_INTERVAL);
            self.checkpointing = Call::NotBefore(next);
            self.wake_at(next);
        } else {
            self.checkpointing = Call::UnderWay;
            self.checkpointed = Some(self.last_commit);
            self.effects.push(Effect::SaveCheckpoint(pb::Checkpoint {
                through: self.head.0,
                last_commit: self.checkpointed,
                judged_through: self.tracker.judged_through().0,
            }));
        }
    }
}
