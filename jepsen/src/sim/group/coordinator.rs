//! The real `Leader` and `State`. Raft is one log, to which each term's proposals come late or never.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rand::RngExt;
use watchd_coordinator::Policy;
use watchd_coordinator::pure::{Command, Leader, Outcome, State, Step};
use watchd_proto::pb::open_session_request::Role;
use watchd_proto::pb::operate_request::Operation;
use watchd_proto::{Moment, SessionId, pb};

use super::{Channel, Environment, Event, GROUP, LEASE, Map, Process, Reply, Request};

/// How often the group's map is sent though it has not changed, as on a new stream.
const MAP_REPEATS: f64 = 0.2;

pub struct Coordinator {
    state: State,
    term: u64,
    /// `None` during an election.
    leader: Option<Leader>,
    /// When the last proposal commits. A term's log keeps their order.
    busy_until: Duration,
    /// Only differences from it are ever used.
    origin: Instant,
}

impl Coordinator {
    pub fn start(environment: &mut Environment) -> Self {
        environment.queue.after(Duration::ZERO, Event::Elected { term: 0 });
        environment.queue.after(Duration::ZERO, Event::LeaderTimer);
        Self {
            state: State::default(),
            term: 0,
            leader: None,
            busy_until: Duration::ZERO,
            origin: Instant::now(),
        }
    }

    pub fn start_election(
        &mut self,
        environment: &mut Environment,
        election: Duration,
        loses_disks: bool,
    ) {
        self.term += 1;
        self.leader = None;
        if loses_disks {
            self.state = State::default();
        }
        environment.queue.after(election, Event::Elected { term: self.term });
    }

    pub fn operate(&mut self, environment: &mut Environment, operation: Operation) {
        let now = self.origin + environment.queue.now;
        if let Some(Step::Begin(command)) =
            self.leader.as_mut().map(|leader| leader.operate(&self.state, operation, now))
        {
            self.propose(environment, command, None);
        }
    }

    pub fn handle(
        &mut self,
        event: Event,
        environment: &mut Environment,
        processes: impl Iterator<Item = Process>,
    ) {
        let revision = |state: &State| state.groups.get(GROUP).map(|group| group.revision);
        let before = revision(&self.state);
        let mut repeats_map = false;
        match event {
            Event::Elected { term } if term == self.term => {
                self.leader = Some(Leader::new(term, Policy { lease: LEASE, ..Policy::default() }));
                self.state.apply(
                    Command::Found { unix_micros: 1 + environment.queue.now.as_micros() as u64 },
                    term,
                );
            }
            Event::LeaderTimer => {
                self.lead(environment);
                repeats_map = environment.queue.random.random_bool(MAP_REPEATS);
                environment.queue.within(10..200, Event::LeaderTimer);
            }
            Event::ToLeader(process, request) => self.serve(environment, process, request),
            Event::Commit { term, command, requester } => {
                self.commit(environment, term, *command, requester)
            }
            _ => {}
        }
        let is_due = self.leader.is_some() && (repeats_map || revision(&self.state) != before);
        if let Some(map) = self.state.groups.get(GROUP).filter(|_| is_due).cloned().map(Arc::new) {
            processes.for_each(|process| {
                environment.reply(process, Channel::FromLeader, Reply::Map(Map(map.clone())))
            });
        }
    }

    fn lead(&mut self, environment: &mut Environment) {
        let now = self.origin + environment.queue.now;
        // The real loop waits for its proposals too.
        let Some(leader) =
            self.leader.as_mut().filter(|_| environment.queue.now >= self.busy_until)
        else {
            return;
        };
        let mut commands = leader.on_timer(&self.state, now);
        if commands.is_empty() {
            commands = leader.plan(&self.state, now);
        }
        commands.into_iter().for_each(|command| self.propose(environment, command, None));
    }

    fn serve(&mut self, environment: &mut Environment, process: Process, request: Request) {
        let Some(leader) = &mut self.leader else { return };
        match request {
            Request::Renew { request, sent } => {
                let session = SessionId(request.session);
                let renewed =
                    leader.renew(&self.state, *request, self.origin + environment.queue.now);
                environment.reply(
                    process,
                    Channel::FromLeader,
                    if renewed { Reply::Renewed { session, sent } } else { Reply::Ended(session) },
                );
            }
            Request::Open { highest_seen, sent } => {
                let cuts = vec![vec![2].into(), vec![4].into()];
                let role = Some(Role::Member(pb::MemberRole {
                    group: GROUP.into(),
                    cuts,
                    ..Default::default()
                }));
                let request =
                    pb::OpenSessionRequest { address: process.to_string(), highest_seen, role };
                self.propose(
                    environment,
                    Command::OpenSession { request, lease_millis: LEASE.as_millis() as u32 },
                    Some((process, sent)),
                );
            }
            Request::Handoff(request) => self.propose(environment, Command::Handoff(request), None),
            Request::Close(session) => {
                self.propose(environment, Command::CloseSession(session), None)
            }
        }
    }

    fn propose(
        &mut self,
        environment: &mut Environment,
        command: Command,
        requester: Option<(Process, Moment)>,
    ) {
        let is_slow = !environment.faults_have_ended()
            && environment.queue.random.random_bool(environment.fault_rate);
        let takes = environment.queue.millis(if is_slow { 100..1500 } else { 1..10 });
        self.busy_until = self.busy_until.max(environment.queue.now + takes);
        let commit = Event::Commit { term: self.term, command: Box::new(command), requester };
        environment.queue.after(self.busy_until - environment.queue.now, commit);
    }

    fn commit(
        &mut self,
        environment: &mut Environment,
        proposed_in: u64,
        command: Command,
        requester: Option<(Process, Moment)>,
    ) {
        // An entry of an ended term may still commit, before the next leader serves. And what a
        // member decided may be logged only when it leads again, under that later term.
        if proposed_in != self.term && environment.queue.random.random() {
            return;
        }
        let term = if self.leader.is_some() { self.term } else { proposed_in };
        if let (Outcome::Opened(session), Some((process, sent))) =
            (self.state.apply(command, term), requester)
        {
            environment.reply(process, Channel::FromLeader, Reply::Opened { session, sent });
        }
    }
}
