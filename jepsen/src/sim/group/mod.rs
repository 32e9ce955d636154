//! A cache group and its coordinator. Messages are lost, late, repeated and reordered, members
//! crash, pause and drift, and the leader changes or loses its disks.

mod coordinator;
mod judge;
mod member;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use rand::RngExt;
use watchd_coordinator::pure::Command;
use watchd_proto::pb::operate_request::Operation;
use watchd_proto::{Epoch, GroupMap, History, Lsn, Moment, RangeId, SessionId, Version, pb};

use self::coordinator::Coordinator;
use self::judge::Judge;
use self::member::Member;
use super::agenda::{Agenda, Trace};
use crate::sim::agenda::Broken;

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
        f.debug_list().entries(self.0.holdings().map(|(_, range)| range)).finish()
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
        asker: Option<(Process, Moment)>,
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
        link: Link,
        hold: Duration,
    },
    Election {
        takes: Duration,
        loses_disks: bool,
    },
    Operate(Operation),
}

#[derive(Clone, Copy, Debug)]
enum Link {
    ToLeader,
    FromLeader,
    FromNodes,
}

/// The clock, the network and the source.
struct Outside {
    agenda: Agenda<Event>,
    /// How likely a message is to be lost, and as likely to be repeated or very late.
    mishaps: f64,
    /// For each process and [`Link`], until when it is cut.
    cuts: Vec<[Duration; 3]>,
}

impl Outside {
    fn is_healed(&self) -> bool {
        self.agenda.now >= FAULTS_END
    }

    /// It commits all the time, so that any lag is a difference in version.
    fn source(&self) -> Version {
        Version { history: History::default(), lsn: Lsn(self.agenda.now.as_millis() as u64) }
    }

    fn send(&mut self, process: Process, link: Link, event: Event) {
        let mishaps = if self.is_healed() { 0.0 } else { self.mishaps };
        let [is_lost, is_repeated, is_late] =
            [(); 3].map(|()| self.agenda.random.random_bool(mishaps));
        if is_lost || self.agenda.now < self.cuts[process][link as usize] {
            return;
        }
        if is_repeated {
            self.agenda.within(1..4000, event.clone());
        }
        self.agenda.within(if is_late { 100..4000 } else { 1..20 }, event);
    }

    fn ask(&mut self, process: Process, request: Request) {
        self.send(process, Link::ToLeader, Event::ToLeader(process, request));
    }

    fn reply(&mut self, process: Process, link: Link, reply: Reply) {
        self.send(process, link, Event::ToMember(process, reply));
    }
}

struct World {
    outside: Outside,
    coordinator: Coordinator,
    /// The current life of each.
    members: Vec<Member>,
    judge: Judge,
}

pub fn simulate(seed: u64, trace: &mut Trace) -> Result<(), Broken> {
    let mut agenda = Agenda::new(seed);
    let (members, mishaps) =
        (agenda.random.random_range(2..=4), agenda.random.random_range(0.0..0.3f64).powi(2));
    let mut outside = Outside { agenda, mishaps, cuts: Vec::new() };
    plan_faults(&mut outside.agenda, members);
    let members = (0..members).map(|_| Member::start(&mut outside, Duration::ZERO)).collect();
    let mut world = World {
        coordinator: Coordinator::start(&mut outside),
        outside,
        members,
        judge: Judge::default(),
    };
    while let Some(event) = world.outside.agenda.next(trace) {
        world.handle(event);
        let now = world.outside.agenda.now;
        let unserved = world.judge.look(&world.members, now)?;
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

fn plan_faults(agenda: &mut Agenda<Event>, members: usize) {
    for _ in 0..agenda.random.random_range(2..16) {
        let (at, hold) = (agenda.millis(0..FAULTS_END.as_millis() as u64), agenda.millis(0..7000));
        let (member, hold) = (agenda.random.random_range(0..members), hold.min(FAULTS_END - at));
        let key = pb::GroupKey {
            group: GROUP.into(),
            key: vec![agenda.random.random_range(1..KEYS)].into(),
        };
        let fault = match agenda.random.random_range(0..20) {
            0..2 => Fault::Crash(member, hold),
            2..4 => Fault::Leave(member),
            4..6 => Fault::Pause(member, hold),
            choice @ 6..12 => Fault::Cut {
                member,
                link: [Link::ToLeader, Link::FromLeader, Link::FromNodes][choice % 3],
                hold,
            },
            choice @ 12..16 => Fault::Election { takes: hold / 3, loses_disks: choice == 12 },
            16..18 => Fault::Operate(Operation::SplitGroup(key)),
            _ => Fault::Operate(Operation::MergeGroup(key)),
        };
        agenda.after(at, Event::Fault(fault));
    }
}

impl World {
    fn handle(&mut self, event: Event) {
        let Self { outside, coordinator, members, .. } = self;
        match event {
            Event::Fault(fault) => self.suffer(fault),
            Event::MemberTimer(process) | Event::ToMember(process, _) => {
                if let Some(member) = members.iter_mut().find(|member| member.process == process) {
                    member.handle(event, outside);
                }
            }
            event => {
                coordinator.handle(event, outside, members.iter().map(|member| member.process))
            }
        }
    }

    fn suffer(&mut self, fault: Fault) {
        let Self { outside, coordinator, members, .. } = self;
        let now = outside.agenda.now;
        match fault {
            Fault::Crash(member, hold) => members[member] = Member::start(outside, hold),
            Fault::Leave(member) => members[member].is_leaving = true,
            Fault::Pause(member, hold) => members[member].paused_until = now + hold,
            Fault::Cut { member, link, hold } => {
                outside.cuts[members[member].process][link as usize] = now + hold
            }
            Fault::Election { takes, loses_disks } => {
                coordinator.depose(outside, takes, loses_disks)
            }
            Fault::Operate(operation) => coordinator.operate(outside, operation),
        }
    }
}
