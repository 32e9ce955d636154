//! Runs the scripts in `testdata/`, on a group of one range and members `a` and `b`.
//!
//! Nothing travels by itself: a member has a stale map until `receive`, and the coordinator hears
//! from it only at `report`. The output repeats each step, with what came of it.
//!
//! A version is its LSN, or `HISTORY:LSN` outside the first history. The Go SDK runs the same scripts
//! on its own member, and takes the coordinator's lines as given.
//!
//! `REWRITE=1 cargo test` writes the output into the scripts. Read the difference before you commit it.

use std::time::Duration;

use datadriven::TestCase;

use super::*;
use crate::{Lease, Lsn, Moment};

const HISTORY: History = History(1);
const LEASE: Duration = Duration::from_secs(3);
const NAMES: [&str; 2] = ["a", "b"];

struct Script {
    map: GroupMap,
    ids: Counter,
    now: Moment,
    members: [Member; 2],
}

#[derive(Default)]
struct Member {
    id: SessionId,
    lease: Lease,
    /// As last received.
    range: Ownership,
    loaded: Option<Version>,
    state: HandoffState,
    /// What it has to report.
    report: Option<Step>,
    /// Its last release, which the network may deliver again.
    release: Option<Step>,
}

fn at(version: &str) -> Version {
    let (history, lsn) = version.split_once(':').unwrap_or(("1", version));
    Version { history: History(history.parse().unwrap()), lsn: Lsn(lsn.parse().unwrap()) }
}

impl Member {
    fn decide(&mut self) -> String {
        match self.state.decide(self.id, &self.range, self.loaded) {
            Some(HandoffAction::Prepare) => {
                self.report = Some(Step::Prepared(self.range.id.0));
                "is prepared".into()
            }
            Some(HandoffAction::Release(released)) => {
                self.report = Some(Step::Released(released));
                self.release = self.report;
                let served =
                    released.served.map_or("nothing".into(), |at| format!("through {}", at.lsn));
                format!("releases epoch {}, having served {served}", released.epoch)
            }
            Some(HandoffAction::Barrier(epoch)) => format!("needs a barrier for epoch {epoch}"),
            None => match self.state.serving() {
                Some(epoch) => format!("has reached the floor of epoch {epoch}"),
                None => "waits".into(),
            },
        }
    }
}

impl Script {
    fn new() -> Self {
        let mut ids = Counter(2);
        let mut map = GroupMap::new(&pb::MemberRole::default(), &mut ids);
        let members = [1, 2].map(|id| Member { id: SessionId(id), ..Member::default() });
        for (member, name) in members.iter().zip(NAMES) {
            map.join(member.id, name.into(), pb::MemberRole::default(), &mut ids).unwrap();
            member.lease.extend(Moment(0), LEASE);
        }
        Self { map, ids, now: Moment(0), members }
    }

    /// Each line of the input is one step.
    fn run(&mut self, case: &TestCase) -> String {
        assert_eq!(case.directive, "run");
        let output = case.input.lines().map(|line| format!("{line:<16}{}\n", self.step(line)));
        output.collect()
    }

    fn step(&mut self, line: &str) -> String {
        let words = Vec::from_iter(line.split(' '));
        let named = words.iter().find_map(|word| NAMES.iter().position(|name| name == word));
        let member = &mut self.members[named.unwrap_or(0)];
        match words[..] {
            ["read"] => return self.answers(),
            ["wait", seconds] => {
                self.now = self.now.plus(Duration::from_secs(seconds.parse().unwrap()));
                return format!("the time is {:?}", self.now.since(Moment(0)));
            }
            [_, "renew"] => {
                member.lease.extend(self.now, LEASE);
                return format!("its lease has {:?} left", member.lease.remaining(self.now));
            }
            [_, "receive"] => member.range = self.map.ranges.get(&[]).clone(),
            [_, "load", lsn] => member.loaded = Some(at(lsn)),
            [_, "barrier", lsn] => member.state.record_barrier(member.range.epoch, at(lsn)),
            [_, "report" | "resend"] => {
                let step = if words[1] == "report" { member.report } else { member.release };
                self.map.step(member.id, step.unwrap(), HISTORY, &mut self.ids);
                return self.ownership();
            }
            ["move", "to", _] => {
                self.map.direct(&[(self.map.ranges.get(&[]).id, Some(member.id))], &mut self.ids);
                return self.ownership();
            }
            ["expire", _] => {
                self.map.remove(member.id, &mut self.ids);
                return self.ownership();
            }
            _ => panic!("unknown step: {line}"),
        }
        format!("{} {}", words[0], member.decide())
    }

    /// The range, as the coordinator has it.
    fn ownership(&self) -> String {
        let range = self.map.ranges.get(&[]);
        let owner = self.map.address_of(range.owner).unwrap_or("none");
        let releasing = if range.releasing { " (releasing)" } else { "" };
        let prepared = if range.prepared { " (prepared)" } else { "" };
        let next = self
            .map
            .address_of(range.next)
            .map(|next| format!(", next {next}{prepared}"))
            .unwrap_or_default();
        let floor = match range.floor {
            Floor::Version(floor) => floor.lsn.0.to_string(),
            Floor::NeedsBarrier => "unknown".into(),
        };
        format!("epoch {}: owner {owner}{releasing}{next}, floor {floor}", range.epoch)
    }

    /// Every member that passes the serve check.
    fn answers(&self) -> String {
        let answer = |(member, name): (&Member, &str)| {
            let Member { id, lease, range, loaded, state, .. } = member;
            let may_serve = range.may_serve(*id, state.serving(), lease, self.now);
            may_serve.then(|| {
                format!("{name} answers at {} under epoch {}", loaded.unwrap().lsn.0, range.epoch)
            })
        };
        let answers = Vec::from_iter(self.members.iter().zip(NAMES).filter_map(answer));
        if answers.is_empty() { "nobody answers".into() } else { answers.join(", and ") }
    }
}

#[test]
fn handoffs_go_as_their_scripts_say() {
    datadriven::walk("src/handoff/testdata", |file| {
        let mut script = Script::new();
        file.run(|case| script.run(case));
    });
}
