//! Runs the scripts in `testdata/` on the real leader and state. Each step is followed by the
//! commands that it logged, and by the ranges if they have changed.
//!
//! `REWRITE=1 cargo test` writes the output into the scripts. Read the difference before you commit it.

use std::fmt::Write;

use datadriven::TestCase;
use watchd_proto::pb::handoff_request::Step as Handoff;
use watchd_proto::pb::operate_request::Operation;
use watchd_proto::{Floor, KeyRange, Ownership};

use super::*;
use crate::state::GroupCommand;
use crate::state::tests::Script;

/// Keys are single letters. The table is `t`, and the cache group is `g`.
struct Story {
    script: Script,
    leader: Leader,
    now: Instant,
    sessions: BTreeMap<String, SessionId>,
    output: String,
}

fn bounds(keys: &KeyRange) -> String {
    let end = keys.end.as_ref().map_or(&[][..], |end| &end.0);
    format!("[{}..{})", keys.start.0.escape_ascii(), end.escape_ascii())
}

impl Story {
    fn run(&mut self, case: &TestCase) -> String {
        let has = |name: &str| case.args.contains_key(name);
        let text = |name: &str| case.args[name][0].clone();
        let number = |name: &str| text(name).parse::<u64>().unwrap();
        let before = self.ranges();
        match case.directive.as_str() {
            "node" => _ = self.sessions.insert(text("name"), self.script.node(&text("name"))),
            "member" => _ = self.sessions.insert(text("name"), self.script.member()),
            "table" => self.script.put_table(1),
            "wait" => self.now += Duration::from_secs(number("seconds")),
            "plan" => {
                for command in self.leader.plan(&self.script.state, self.now) {
                    self.log(command);
                }
            }
            "nodes-report" => {
                let mut usage = pb::RangeUsage::default();
                if has("mib") {
                    usage.bytes = number("mib") << 20;
                    usage.middle = text("middle").into();
                }
                self.report_ready(&usage);
            }
            "operator" => {
                let key = text("at").into();
                let table = self.script.state.topology.tables.values().next().map(|it| it.id.0);
                self.operate(match (table, has("split")) {
                    (Some(table), true) => Operation::Split(pb::TableKey { table, key }),
                    (Some(table), false) => Operation::Merge(pb::TableKey { table, key }),
                    (None, true) => Operation::SplitGroup(pb::GroupKey { group: "g".into(), key }),
                    (None, false) => Operation::MergeGroup(pb::GroupKey { group: "g".into(), key }),
                });
            }
            "loads" => self.hand_off(&text("member"), |me, range| {
                (range.next == Some(me) && !range.prepared).then_some(Handoff::Prepared(range.id.0))
            }),
            "releases" => {
                let served = Some(self.script.version(number("lsn")).into());
                self.hand_off(&text("member"), |me, range| {
                    let released = pb::Released { range: range.id.0, epoch: range.epoch.0, served };
                    (range.owner == Some(me) && range.releasing)
                        .then_some(Handoff::Released(released))
                });
            }
            other => panic!("no step is named {other}"),
        }
        let after = self.ranges();
        let output = std::mem::take(&mut self.output) + if after == before { "" } else { &after };
        if output.is_empty() { "ok\n".into() } else { output }
    }

    fn log(&mut self, command: Command) {
        let name = match &command {
            Command::Direct(_, GroupCommand::Settle(_)) => "mark the members as settled".into(),
            Command::Direct(_, command) => format!("{command:?}"),
            command => format!("{command:?}"),
        };
        writeln!(self.output, "log: {}", name.split(['(', '{']).next().unwrap().trim()).unwrap();
        self.script.apply(command);
    }

    fn operate(&mut self, operation: Operation) {
        match self.leader.operate(&self.script.state, operation, self.now) {
            Step::Begin(command) | Step::Finish(command) => self.log(command),
            Step::Done => self.output += "done\n",
            Step::Wait(what) => writeln!(self.output, "waiting for {what}").unwrap(),
            Step::Refuse(why) => writeln!(self.output, "refused: {why}").unwrap(),
        }
    }

    /// The member takes its `step` for the first range that has one.
    fn hand_off(&mut self, member: &str, step: impl Fn(SessionId, &Ownership) -> Option<Handoff>) {
        let me = self.sessions[member];
        let step =
            self.script.state.groups["g"].ranges_and_parts().find_map(|(_, range)| step(me, range));
        self.script.step(me, step.expect("the member has nothing to do"));
    }

    /// Every node reports each of its replicas as ready, and as having this `usage`.
    fn report_ready(&mut self, usage: &pb::RangeUsage) {
        let state = &self.script.state;
        for (name, session) in &self.sessions {
            let own = state.topology.assignments().filter(|range| range.replicas.contains(name));
            let ready = Vec::from_iter(own.map(|range| range.id.0));
            let usage = ready.iter().map(|id| (*id, usage.clone())).collect();
            let report = Some(Report::Node(pb::NodeReport { ready, usage, ..Default::default() }));
            self.leader.renew(state, pb::RenewRequest { session: session.0, report }, self.now);
        }
    }

    fn ranges(&self) -> String {
        let state = &self.script.state;
        let tables = state.topology.tables.values().flat_map(|table| table.ranges.iter());
        let mut lines = String::from_iter(tables.map(|(keys, range)| {
            let nodes = range.replicas.join(",");
            format!(
                "{} range={} epoch={} nodes={nodes}\n",
                bounds(&keys),
                range.id.0,
                range.epoch.0
            )
        }));
        for group in state.groups.values() {
            lines.extend(group.ranges.iter().map(|(keys, range)| self.ownership(&keys, range)));
            for (keys, part) in group.reshape.iter().flat_map(|reshape| &reshape.parts) {
                lines += &format!("  planned: {}", self.ownership(keys, part));
            }
        }
        lines
    }

    fn ownership(&self, keys: &KeyRange, range: &Ownership) -> String {
        let name = |id| self.sessions.iter().find(|(_, session)| **session == id).unwrap().0;
        let mut line = format!("{} range={}", bounds(keys), range.id.0);
        if let Some(owner) = range.owner {
            let floor = match range.floor {
                Floor::Version(version) => version.lsn.0.to_string(),
                _ => "barrier".into(),
            };
            write!(line, " epoch={} owner={} floor={floor}", range.epoch.0, name(owner)).unwrap();
        }
        line.extend(range.next.map(|next| format!(" next={}", name(next))));
        line.extend(range.prepared.then_some(" prepared"));
        line.extend(range.releasing.then_some(" releasing"));
        line + "\n"
    }
}

#[test]
fn ranges_split_and_merge_as_the_scripts_say() {
    datadriven::walk("src/leader/testdata", |file| {
        let mut story = Story {
            script: Script::founded(),
            leader: Leader::new(1, Policy::default()),
            now: Instant::now(),
            sessions: BTreeMap::new(),
            output: String::new(),
        };
        file.run(|case| story.run(case));
    });
}
