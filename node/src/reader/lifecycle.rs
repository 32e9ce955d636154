//! Taking the reader's role, and getting from there to a stream of the right history.
//!
//! ```text
//! Idle -> Connecting -> (CheckingSwitch) -> (RecordingSource) -> Attaching -> (Confirming) -> Streaming
//!             ^--- CheckingBacklog <--- BackingOff <--- any failure
//! ```
//!
//! A lost history ends at the coordinators before the slot is touched, so no crash can hide the loss.
//! A reader whose lease has lapsed goes on streaming, since what it streams is true whoever has the
//! role. But it ends, drops and creates nothing. Nor does it follow the source into a new run: that may
//! be a restore, and another reader may have moved the slot past the commits that would show it.
//! The role can also pass while the lease holds, so the coordinators confirm it once the slot's position is known.

use std::sync::Arc;
use std::time::Duration;

use watchd_proto::pb::update_source_request::Update;
use watchd_proto::pb::{Attachment, Reason};
use watchd_proto::{Epoch, History, Lease, Lsn, Moment, SessionId, Topology, Version, pb};
use watchd_source::{Backlog, Catalog, Continuity, DecodeFingerprint, SourceError};

use super::events::{Effect, Event, Problem, StreamingEvent};
use super::promotion::{Succession, decide};
use super::streaming::Streaming;

/// So that a backlog is not given up for one lost connection.
const STALL_MIN: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug)]
pub struct ReaderSettings {
    /// Wait for an operator when the history is lost, instead of beginning a new one.
    pub halt_on_history_loss: bool,
}

/// Every node has one, which is idle until the coordinators give that node the role.
///
/// Call [`Self::handle`] with each event, and perform its effects in order before the next.
pub struct Reader {
    settings: ReaderSettings,
    decode: DecodeFingerprint,
    topology: Arc<Topology>,
    session: Option<(SessionId, Arc<Lease>)>,
    /// `None` exactly while the state is `Idle`.
    role: Option<(Epoch, Arc<Lease>)>,
    state: State,
    /// Why a history cannot go on, if its last stream showed that.
    lost: Option<(History, pb::Cause)>,
    /// The most that this node has streamed, and in which history.
    streamed: (History, pb::Sighting),
    /// A server whose standby has been seen promoted. The coordinators may not know that yet.
    superseded: Option<pb::SourceIdentity>,
    /// Where the slot stood when a failure first found it over budget, and when that was.
    /// It outlives the role, since a role that fails on every node is passed on every few seconds.
    stall: Option<(Lsn, Moment)>,
    effects: Vec<Effect>,
}

enum State {
    Idle,
    /// To the source that this topology knows.
    Connecting(Arc<Topology>),
    /// A standby has been promoted, and the nodes are being asked what they have.
    CheckingSwitch(Arc<Topology>, Box<Continuity>),
    /// The coordinators are logging a new history, or this server as the one that continues the old.
    RecordingSource {
        identity: pb::SourceIdentity,
        reset_slot: bool,
    },
    Attaching {
        history: History,
        reset_slot: bool,
    },
    /// In a new run of the source.
    Confirming(Box<Streaming>),
    Streaming(Box<Streaming>),
    BackingOff,
    CheckingBacklog,
    Detaching,
    /// So that no later reader connects to see whether the slot is gone.
    RecordingDetachment,
    Detached,
}

impl Reader {
    pub fn new(settings: ReaderSettings, decode: DecodeFingerprint) -> Self {
        Self {
            settings,
            decode,
            topology: Arc::default(),
            session: None,
            role: None,
            state: State::Idle,
            lost: None,
            streamed: Default::default(),
            superseded: None,
            stall: None,
            effects: Vec::new(),
        }
    }

    /// When it needs [`Event::Timer`].
    pub fn deadline(&self) -> Option<Moment> {
        self.streaming()?.deadline()
    }

    pub fn wants_stream(&self) -> bool {
        self.streaming().is_some_and(Streaming::wants_stream)
    }

    pub fn wants_barrier(&self) -> bool {
        self.streaming().is_some_and(Streaming::wants_barrier)
    }

    /// Whether the last check found the same tables, so that there is little to decide.
    pub fn has_judged(&self, catalog: &Catalog) -> bool {
        self.streaming().is_some_and(|streaming| streaming.has_judged(catalog))
    }

    fn streaming(&self) -> Option<&Streaming> {
        match &self.state {
            State::Streaming(streaming) => Some(streaming),
            _ => None,
        }
    }

    pub fn handle(&mut self, now: Moment, event: Event) -> Vec<Effect> {
        match (event, &self.state) {
            (Event::Topology(topology), _) => self.follow(now, topology),
            (Event::Session(session, lease), _) => {
                self.session = Some((session, lease));
                self.follow_role();
            }
            (Event::Timer, _) => self.stream(now, None),
            (Event::Streaming(event), State::Streaming(_)) => self.stream(now, Some(event)),
            (Event::Failed(error), _) => self.fail(error),
            (Event::BackedOff, State::BackingOff) if self.topology.is_attached() => {
                self.enter(State::CheckingBacklog, Effect::MeasureBacklog);
            }
            (Event::BackedOff, State::BackingOff) => self.start(),
            (Event::Backlog(backlog), State::CheckingBacklog) => self.keep_budget(now, backlog),
            (Event::Connected(found), State::Connecting(known)) => {
                self.examine(now, known.clone(), found);
            }
            (Event::SwitchChecked(nodes), State::CheckingSwitch(known, found)) => {
                self.follow_promotion(now, &known.clone(), *found.clone(), &nodes);
            }
            (Event::Updated(topology), State::RecordingSource { identity, reset_slot }) => {
                match topology.source_identity().is_some_and(|it| it.timeline == identity.timeline)
                {
                    true => self.attach(now, topology.history(), *reset_slot),
                    false => self.fail(SourceError::unavailable(
                        "the coordinators have not logged the failover: upgrade them",
                    )),
                }
                self.follow(now, topology);
            }
            (Event::Attached { floor, run }, &State::Attaching { history, reset_slot }) => {
                let topology = self.topology.clone();
                let streaming =
                    Streaming::new(history, (floor, run), reset_slot, topology, self.decode);
                if streaming.is_run_new() && !self.has_lease(now) {
                    self.fail(SourceError::lease_lapsed("read a source that may have restarted"));
                } else if streaming.is_run_new() && !reset_slot {
                    self.enter(State::Confirming(Box::new(streaming)), Effect::Confirm(history));
                } else {
                    self.state = State::Streaming(Box::new(streaming));
                    self.stream(now, None);
                }
            }
            (Event::Updated(topology), State::Confirming(_)) => {
                if let State::Confirming(mut streaming) =
                    std::mem::replace(&mut self.state, State::Idle)
                {
                    streaming.follow(self.topology.clone());
                    self.state = State::Streaming(streaming);
                }
                self.follow(now, topology);
                self.stream(now, None);
            }
            (Event::Detached, State::Detaching) => {
                let update = Effect::Update(self.topology.history(), Update::Detached(true));
                self.enter(State::RecordingDetachment, update);
            }
            (Event::Updated(topology), State::RecordingDetachment) => {
                self.follow(now, topology);
                if matches!(self.state, State::RecordingDetachment) {
                    self.start();
                }
            }
            (event, _) => panic!("the reader did not ask for {event:?}"),
        }
        assert_eq!(self.role.is_none(), matches!(self.state, State::Idle));
        std::mem::take(&mut self.effects)
    }

    fn enter(&mut self, state: State, effect: Effect) {
        self.state = state;
        self.effects.push(effect);
    }

    fn follow(&mut self, now: Moment, topology: Arc<Topology>) {
        if topology.revision < self.topology.revision || Arc::ptr_eq(&topology, &self.topology) {
            return;
        }
        let was_attached = self.topology.is_attached();
        self.topology = topology;
        if self.follow_role() {
            return;
        }
        match &mut self.state {
            State::Idle | State::Detaching | State::RecordingDetachment => {}
            State::Detached if self.topology.attachment == Attachment::Detached => {}
            State::Detached => self.start(),
            state if was_attached && !self.topology.is_attached() => {
                let was_streaming = matches!(state, State::Streaming(_));
                self.effects.push(Effect::Disconnect);
                self.effects.extend(was_streaming.then_some(Effect::Report(Problem::Detaching)));
                self.lost = None;
                self.start();
            }
            State::Streaming(streaming) => {
                streaming.follow(self.topology.clone());
                self.stream(now, None);
            }
            _ => {}
        }
    }

    /// Takes the role when our session is given it, and keeps it until a newer epoch is known.
    /// Says whether it has just taken it.
    fn follow_role(&mut self) -> bool {
        let reader = self.topology.reader.clone().unwrap_or_default();
        let epoch = Epoch(reader.epoch);
        if self.role.take_if(|(ours, _)| *ours != epoch).is_some() {
            self.lost = None;
            self.effects.push(Effect::Disconnect);
            self.enter(State::Idle, Effect::Resign);
        }
        let chosen = self.session.clone().filter(|(session, _)| session.0 == reader.session);
        let Some((_, lease)) = chosen.filter(|_| self.role.is_none()) else { return false };
        self.role = Some((epoch, lease.clone()));
        self.effects.push(Effect::TakeRole(epoch, lease));
        self.start();
        true
    }

    fn has_lease(&self, now: Moment) -> bool {
        self.role.as_ref().is_some_and(|(_, lease)| lease.is_valid(now))
    }

    fn start(&mut self) {
        let topology = self.topology.clone();
        match topology.attachment {
            Attachment::Detaching => self.enter(State::Detaching, Effect::Detach),
            Attachment::Detached => self.enter(State::Detached, Effect::Report(Problem::Detached)),
            Attachment::Unspecified => {
                self.enter(State::Connecting(topology.clone()), Effect::Connect(topology));
            }
        }
    }

    fn examine(&mut self, now: Moment, topology: Arc<Topology>, mut found: Continuity) {
        let source = topology.source.as_ref();
        self.lost.take_if(|(lost, _)| *lost != topology.history());
        self.superseded.take_if(|old| Some(&*old) != topology.source_identity());
        if found.is_old_primary || self.superseded.as_ref() == Some(&found.identity) {
            if !source.is_some_and(|it| it.may_end) {
                return self.back_off(Problem::OldPrimary);
            }
            self.superseded = None;
            found.loss =
                Some(Reason::HistoryForked.because("an operator went back to an old primary"));
        } else if let Some(promotion) = found.promotion {
            self.superseded = topology.source_identity().cloned();
            let kept = Version { history: topology.history(), lsn: promotion.switch_point };
            found.loss.iter_mut().for_each(|cause| cause.lost_after = Some(kept.into()));
            if self.lost.is_none() && source.is_some_and(|it| it.listed) {
                let ask = Effect::CheckSwitch(topology.clone(), promotion.switch_point);
                return self.enter(State::CheckingSwitch(topology, Box::new(found)), ask);
            }
        }
        self.choose_history(now, &topology, found, None);
    }

    fn follow_promotion(
        &mut self,
        now: Moment,
        topology: &Topology,
        found: Continuity,
        nodes: &[Option<pb::CheckSwitchResponse>],
    ) {
        let history = topology.history();
        // Its checkpoint and its tables may be newer than when the connection began.
        if (self.topology.history(), self.topology.source_identity())
            != (history, topology.source_identity())
        {
            return self
                .fail(SourceError::unavailable("an earlier connection's update has arrived late"));
        }
        let promotion = found.promotion.expect("only a promotion has a switch point");
        let (streamed_in, streamed) = self.streamed;
        let streamed = if streamed_in == history { streamed } else { pb::Sighting::default() };
        let branch = match decide(&self.topology, promotion, streamed, nodes) {
            Succession::SameHistory => {
                tracing::info!(switch_point = %promotion.switch_point, "a standby was promoted, and the history goes on");
                return self.go_on_at(history, found.identity);
            }
            Succession::Branch(run) => {
                let cause = found.loss.clone();
                Some(pb::Branch { history: history.0, lsn: promotion.switch_point.0, run, cause })
            }
            Succession::NewHistory => None,
        };
        self.choose_history(now, topology, found, branch);
    }

    fn choose_history(
        &mut self,
        now: Moment,
        topology: &Topology,
        found: Continuity,
        branch: Option<pb::Branch>,
    ) {
        let history = topology.history();
        let known = topology.source.as_ref();
        let is_same = known.is_some_and(|known| known.identity.as_ref() == Some(&found.identity));
        let cause = match known {
            None => Some(Reason::Initial.because("the cluster is new")),
            Some(_) => found.loss.or_else(|| self.lost.clone().map(|(_, cause)| cause)),
        };
        let Some(cause) = cause else {
            assert!(is_same, "another source cannot continue a history");
            if known.is_some_and(|it| it.may_end) {
                // Logging that the history goes on withdraws the permission, which a later loss must not use.
                return self.go_on_at(history, found.identity);
            }
            return self.attach(now, history, false);
        };
        if !self.has_lease(now) {
            return self.fail(SourceError::lease_lapsed("begin a new history"));
        }
        // A history in which no table was listed yet has nothing in it, and can be kept.
        if is_same && known.is_some_and(|it| !it.listed && it.slot.as_ref() == Some(&found.slot)) {
            return self.attach(now, history, true);
        }
        if self.settings.halt_on_history_loss
            && known.is_some_and(|it| !it.may_end && (it.listed || !is_same))
        {
            return self.back_off(Problem::Halted(cause));
        }
        let reset_slot = branch.is_none() || !found.promotion.is_some_and(|it| it.has_slot);
        if !reset_slot {
            tracing::warn!("a new history begins, and consumers undo what was lost: {cause}");
        } else if known.is_some() {
            tracing::error!(
                "the history is broken, so every consumer gets a repair or a resync: {cause}"
            );
        }
        let state = State::RecordingSource { identity: found.identity.clone(), reset_slot };
        let begun = pb::NewHistory {
            identity: Some(found.identity),
            keeps_tables: matches!(cause.reason(), Reason::SlotLost | Reason::HistoryForked),
            cause: Some(cause),
            slot: Some(found.slot),
            database: found.database,
            branch,
        };
        self.enter(state, Effect::Update(history, Update::NewHistory(begun)));
    }

    fn go_on_at(&mut self, history: History, identity: pb::SourceIdentity) {
        let state = State::RecordingSource { identity: identity.clone(), reset_slot: false };
        self.enter(state, Effect::Update(history, Update::Promoted(identity)));
    }

    fn attach(&mut self, now: Moment, history: History, reset_slot: bool) {
        if reset_slot && !self.has_lease(now) {
            return self.fail(SourceError::lease_lapsed("create the slot"));
        }
        self.enter(
            State::Attaching { history, reset_slot },
            Effect::Attach { history, reset_slot },
        );
    }

    fn stream(&mut self, now: Moment, event: Option<StreamingEvent>) {
        let has_lease = self.has_lease(now);
        let State::Streaming(streaming) = &mut self.state else { return };
        let effects = streaming.handle(now, event);
        let (history, known) = self.streamed;
        if history != streaming.history || known.through <= streaming.sighting().through {
            self.streamed = (streaming.history, streaming.sighting());
        }
        match effects {
            // The feed would grow for as long as the coordinators are down.
            Ok(_) if !has_lease && streaming.awaits_checkpoint_over_budget() => {
                self.fail(SourceError::lease_lapsed("read a source that may have restarted"));
            }
            Ok(effects) => self.effects.extend(effects.into_iter().map(Effect::Streaming)),
            Err(error) => self.fail(error),
        }
    }

    fn fail(&mut self, error: SourceError) {
        if let State::Streaming(streaming) = &self.state {
            self.lost = match &error {
                SourceError::HistoryLost(cause) => Some((streaming.history, cause.clone())),
                _ => None,
            };
            if matches!(error, SourceError::Superseded(_)) {
                self.superseded = self.topology.source_identity().cloned();
            }
        }
        self.back_off(Problem::Failed(error.to_string()));
    }

    fn back_off(&mut self, problem: Problem) {
        self.effects.extend([Effect::Disconnect, Effect::Report(problem)]);
        self.enter(State::BackingOff, Effect::BackOff);
    }

    /// A reader that cannot stream acknowledges nothing, so it keeps the budget by dropping the slot.
    fn keep_budget(&mut self, now: Moment, backlog: Option<Backlog>) {
        if !self.has_lease(now) {
            // The lease may be all that it lacks, so it must try again with one first.
            self.stall = None;
        } else if let Some(position) = backlog.and_then(|backlog| backlog.over_budget_at) {
            self.stall.take_if(|(stalled_at, _)| *stalled_at != position);
            let (_, since) = *self.stall.get_or_insert((position, now));
            if now.since(since) >= STALL_MIN {
                return self.effects.push(Effect::DiscardBacklog);
            }
        }
        self.start();
    }
}
