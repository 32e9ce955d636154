//! A cache group and its coordinator. Messages are lost, late, repeated and reordered, members
//! crash, pause and drift, and the leader changes or loses its disks.

mod checker;
mod coordinator;
mod member;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use rand::RngExt;
use watchd_coordinator::pure::Command;
use watchd_proto::pb::operate_request::Operation;
use watchd_proto::{Epoch, GroupMap, History, Lsn, Moment, RangeId, SessionId, Version, pb};

use self::checker::Checker;
use self::coordinator::Coordinator;
use self::member::Member;
use super::event_queue::{EventQueue, Trace};
use crate::sim::event_queue::Broken;

const GROUP: &str = "g";
/// Each is one byte.
const KEYS: u8 = 6;
const LEASE: Duration = Duration::from_secs(3);
const FAULTS_END: Duration = Duration::from_secs(25);
/// Time for the leader to pass over a member that had stalled, and to take it back.
const CONVERGED_BY: Duration = Duration::from_secs(75);

/// One life of one member's process.
type Process = usize;

#[derive(Clone, Debug)]
enum Request {
    Open { highest_seen: u64, sent: Moment },
    Renew { request: Box<pb::RenewRequest>, sent: Moment },
    Handoff(pb::HandoffRequest),
    Close(SessionId),
}

#[derive(Clone, Debug)]
enum Reply {
    Opened {
        session: SessionId,
        sent: Moment,
    },
    Renewed {
        session: SessionId,
        sent: Moment,
    },
    Ended(SessionId),
    Map(Map),
    /// From the nodes: the copy of a range has got this far.
    Changes(RangeId, Version),
    Barrier(RangeId, Epoch, Version),
}

#[derive(Clone)]
struct Map(Arc<GroupMap>);

impl fmt::Debug for Map {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.0.ranges_and_parts().map(|(_, range)| range)).finish()
    }
}

#[derive(Clone, Debug)]
enum Event {
    Fault(Fault),
    MemberTimer(Process),
    ToMember(Process, Reply),
    LeaderTimer,
    ToLeader(Process, Request),
    /// What the leader of `term` proposed is in the log, unless the term has ended.
    Commit {
        term: u64,
        command: Box<Command>,
        requester: Option<(Process, Moment)>,
    },
    Elected {
        term: u64,
    },
}

#[derive(Clone, Debug)]
enum Fault {
    /// It comes back as a new process after this long.
    Crash(usize, Duration),
    Leave(usize),
    Pause(usize, Duration),
    Cut {
        member: usize,
        channel: Channel,
        duration: Duration,
    },
    Election {
        takes: Duration,
        loses_disks: bool,
    },
    Operate(Operation),
}

#[derive(Clone, Copy, Debug)]
enum Channel {
    ToLeader,
    FromLeader,
    FromNodes,
}

/// The clock, the network and the source.
struct Environment {
    queue: EventQueue<Event>,
    /// How likely a message is to be lost, and as likely to be repeated or very late.
    fault_rate: f64,
    /// For each process and [`Channel`], until when it is cut.
    cuts: Vec<[Duration; 3]>,
}

impl Environment {
    fn faults_have_ended(&self) -> bool {
        self.queue.now >= FAULTS_END
    }

    /// The source's version. It commits all the time, so that any lag is a difference in version.
    fn source(&self) -> Version {
        Version { history: History::default(), lsn: Lsn(self.queue.now.as_millis() as u64) }
    }

    fn send(&mut self, process: Process, channel: Channel, event: Event) {
        let fault_rate = if self.faults_have_ended() { 0.0 } else { self.fault_rate };
        let [is_lost, is_repeated, is_late] =
            [(); 3].map(|()| self.queue.random.random_bool(fault_rate));
        if is_lost || self.queue.now < self.cuts[process][channel as usize] {
            return;
        }
        if is_repeated {
            self.queue.within(1..4000, event.clone());
        }
        self.queue.within(if is_late { 100..4000 } else { 1..20 }, event);
    }

    fn ask(&mut self, process: Process, request: Request) {
        self.send(process, Channel::ToLeader, Event::ToLeader(process, request));
    }

    fn reply(&mut self, process: Process, channel: Channel, reply: Reply) {
        self.send(process, channel, Event::ToMember(process, reply));
    }
}

struct World {
    environment: Environment,
    coordinator: Coordinator,
    /// Each member's current process.
    members: Vec<Member>,
    checker: Checker,
}

pub fn simulate(seed: u64, trace: &mut Trace) -> Result<(), Broken> {
    let mut queue = EventQueue::new(seed);
    let members = queue.random.random_range(2..=4);
    let fault_rate = queue.random.random_range(0.0..0.3f64).powi(2);
    let mut environment = Environment { queue, fault_rate, cuts: Vec::new() };
    plan_faults(&mut environment.queue, members);
    let members = (0..members).map(|_| Member::start(&mut environment, Duration::ZERO)).collect();
    let mut world = World {
        coordinator: Coordinator::start(&mut environment),
        environment,
        members,
        checker: Checker::default(),
    };
    while let Some(event) = world.environment.queue.next(trace) {
        world.handle(event);
        let now = world.environment.queue.now;
        let unserved = world.checker.check(&world.members, now)?;
        match unserved {
            // Later than anything that was sent under faults can arrive.
            None if now > FAULTS_END + LEASE * 2 => break,
            Some(key) if now > CONVERGED_BY => {
                return Err((
                    "Live",
                    format!("at {now:.3?}, no owner serves key {key} up to date"),
                ));
            }
            _ => {}
        }
    }
    Ok(())
}

fn plan_faults(queue: &mut EventQueue<Event>, members: usize) {
    for _ in 0..queue.random.random_range(2..16) {
        let at = queue.millis(0..FAULTS_END.as_millis() as u64);
        let duration = queue.millis(0..7000);
        let member = queue.random.random_range(0..members);
        let duration = duration.min(FAULTS_END - at);
        let key = pb::GroupKey {
            group: GROUP.into(),
            key: vec![queue.random.random_range(1..KEYS)].into(),
        };
        let fault = match queue.random.random_range(0..20) {
            0..2 => Fault::Crash(member, duration),
            2..4 => Fault::Leave(member),
            4..6 => Fault::Pause(member, duration),
            choice @ 6..12 => Fault::Cut {
                member,
                channel: [Channel::ToLeader, Channel::FromLeader, Channel::FromNodes][choice % 3],
                duration,
            },
            choice @ 12..16 => Fault::Election { takes: duration / 3, loses_disks: choice == 12 },
            16..18 => Fault::Operate(Operation::SplitGroup(key)),
            _ => Fault::Operate(Operation::MergeGroup(key)),
        };
        queue.after(at, Event::Fault(fault));
    }
}

impl World {
    fn handle(&mut self, event: Event) {
        let Self { environment, coordinator, members, .. } = self;
        match event {
            Event::Fault(fault) => self.inject(fault),
            Event::MemberTimer(process) | Event::ToMember(process, _) => {
                if let Some(member) = members.iter_mut().find(|member| member.process == process) {
                    member.handle(event, environment);
                }
            }
            event => {
                coordinator.handle(event, environment, members.iter().map(|member| member.process))
            }
        }
    }

    fn inject(&mut self, fault: Fault) {
        let Self { environment, coordinator, members, .. } = self;
        let now = environment.queue.now;
        match fault {
            Fault::Crash(member, duration) => {
                members[member] = Member::start(environment, duration)
            }
            Fault::Leave(member) => members[member].is_leaving = true,
            Fault::Pause(member, duration) => members[member].paused_until = now + duration,
            Fault::Cut { member, channel, duration } => {
                environment.cuts[members[member].process][channel as usize] = now + duration
            }
            Fault::Election { takes, loses_disks } => {
                coordinator.start_election(environment, takes, loses_disks)
            }
            Fault::Operate(operation) => coordinator.operate(environment, operation),
        }
    }
}
