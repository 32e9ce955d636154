use watchd_proto::pb::operate_request::Operation;

use super::*;
use crate::state::Placement;
use crate::state::tests::Script;

/// A leader whose commands are applied at once, on a clock that the test moves.
struct Run {
    script: Script,
    leader: Leader,
    now: Instant,
    /// What every owner reports of each range.
    usage: fn(&watchd_proto::KeyRange) -> Option<pb::RangeUsage>,
}

impl Run {
    fn with_table(nodes: &[&str]) -> Self {
        let mut script = Script::founded();
        nodes.iter().for_each(|name| _ = script.node(name));
        script.put_table(6);
        Self {
            script,
            leader: Leader::new(1, Policy::default()),
            now: Instant::now(),
            usage: |_| None,
        }
    }

    fn topology(&self) -> &Topology {
        &self.script.state.topology
    }

    fn plan(&mut self) -> usize {
        let commands = self.leader.plan(&self.script.state, self.now);
        commands.into_iter().map(|command| self.script.apply(command)).count()
    }

    fn replicas_on(&self, node: &str) -> Vec<u64> {
        let ranges =
            self.topology().assignments().filter(|range| range.replicas.iter().any(|n| n == node));
        ranges.map(|range| range.id.0).collect()
    }

    /// Plans, with every node loading what it is given, until nothing is left to do.
    fn settle(&mut self) {
        for _ in 0..50 {
            for node in self.topology().nodes.clone().into_values() {
                let ranges = self.topology().tables.values().flat_map(|table| table.ranges.iter());
                let usage = ranges
                    .filter_map(|(keys, range)| Some((range.id.0, (self.usage)(&keys)?)))
                    .collect();
                let report = pb::NodeReport {
                    ready: self.replicas_on(&node.name),
                    revision: Some(self.topology().revision),
                    usage,
                    ..Default::default()
                };
                let request =
                    pb::RenewRequest { session: node.session, report: Some(Report::Node(report)) };
                self.leader.renew(&self.script.state, request, self.now);
            }
            if self.plan() == 0 {
                return;
            }
        }
        panic!("placement does not come to rest");
    }

    /// Calls an operation until it is done, and returns how often it had to wait.
    fn operate(&mut self, operation: Operation) -> Result<usize, String> {
        for waits in 0..10 {
            match self.leader.operate(&self.script.state, operation.clone(), self.now) {
                Step::Done => return Ok(waits),
                Step::Finish(command) => {
                    self.script.apply(command);
                    self.settle();
                    return Ok(waits);
                }
                Step::Begin(command) => _ = self.script.apply(command),
                Step::Wait(_) => self.settle(),
                Step::Refuse(why) => return Err(why),
            }
        }
        panic!("{operation:?} does not end");
    }

    fn starts(&self) -> Vec<Vec<u8>> {
        self.topology()
            .tables
            .values()
            .flat_map(|table| table.ranges.iter())
            .map(|(keys, _)| keys.start.0.to_vec())
            .collect()
    }

    fn owned_by(&self, node: &str) -> usize {
        self.topology().assignments().filter(|range| range.replicas[0] == node).count()
    }
}

#[test]
fn a_replica_goes_only_when_its_successor_is_ready() {
    let mut run = Run::with_table(&["a", "b"]);
    run.settle();
    run.script.node("c");
    run.plan();
    run.plan();
    assert_eq!(["a", "b", "c"].map(|node| run.replicas_on(node).len()), [6, 6, 4]);
    assert_eq!(run.owned_by("c"), 0);
    run.settle();
    assert_eq!(["a", "b", "c"].map(|node| run.replicas_on(node).len()), [4, 4, 4]);
    assert!(["a", "b", "c"].iter().all(|node| run.owned_by(node) >= 1));
}

#[test]
fn a_range_that_moves_straight_back_keeps_a_copy() {
    let mut run = Run::with_table(&["a", "b"]);
    run.leader.policy.copies = 1;
    run.settle();
    let range = run.topology().assignments().next().unwrap().clone();
    let home = range.replicas[0].clone();
    let away = if home == "a" { "b" } else { "a" };
    let place_on = |node: &str| {
        let replicas = vec![node.to_owned()];
        Command::Place(vec![Placement { range: range.id, replicas, retiring: Vec::new() }])
    };
    // The last report of `home` still has the range, which it is about to drop.
    run.script.apply(place_on(away));
    let until = run.now + PIN_MIN;
    run.leader.pins.insert(range.id, Pin { assignees: vec![home.clone()], until });
    for _ in 0..2 {
        run.plan();
        assert!(run.replicas_on(away).contains(&range.id.0));
    }
    run.settle();
    assert_eq!(run.topology().assignments().next().unwrap().replicas, [home]);
}

#[test]
fn a_lost_node_is_succeeded_at_once_and_replaced_later() {
    let mut run = Run::with_table(&["a", "b", "c"]);
    run.settle();
    let before = run.topology().clone();
    run.script.apply(Command::CloseSession(SessionId(before.nodes["a"].session)));
    run.settle();
    assert_eq!((run.owned_by("a"), run.replicas_on("a").len()), (0, 4));
    for (old, new) in before.assignments().zip(run.topology().assignments()) {
        assert_eq!(new.epoch > old.epoch, new.replicas[0] != old.replicas[0]);
    }

    run.now += Policy::default().replace_after;
    run.settle();
    assert_eq!(["a", "b", "c"].map(|node| run.replicas_on(node).len()), [0, 6, 6]);
    assert!(run.topology().nodes.contains_key("a"), "it is shown as down");

    assert!(run.operate(Operation::ForgetNode("b".into())).unwrap_err().contains("is running"));
    run.operate(Operation::ForgetNode("a".into())).unwrap();
    assert!(!run.topology().nodes.contains_key("a"));
}

#[test]
fn nodes_that_are_gone_do_not_pile_up() {
    let mut run = Run::with_table(&["a"]);
    for number in 0..=GONE_NODES_MAX {
        let name = format!("gone-{number}");
        run.script.node(&name);
        run.script.apply(Command::CloseSession(SessionId(run.topology().nodes[&name].session)));
        run.settle();
        run.now += Policy::default().replace_after;
    }
    run.settle();
    assert_eq!(run.topology().nodes.len(), 1 + GONE_NODES_MAX);
    assert!(!run.topology().nodes.contains_key("gone-0"));
}

#[test]
fn a_node_that_stops_reporting_is_silent_before_a_long_lease_ends() {
    let mut run = Run::with_table(&["a"]);
    run.settle();
    assert!(run.leader.status(&run.script.state, run.now).reports.contains_key("a"));
    let status = run.leader.status(&run.script.state, run.now + Duration::from_secs(4));
    assert_eq!(status.silent_nodes, ["a"]);
    assert!(status.reports.is_empty());
}

#[test]
fn a_new_leader_moves_nothing() {
    let mut run = Run::with_table(&["a", "b", "c"]);
    run.settle();
    run.leader = Leader::new(2, Policy::default());
    assert_eq!(run.plan(), 0);
}

#[test]
fn an_owner_that_will_not_release_loses_its_session() {
    let mut run = Run::with_table(&[]);
    let old = run.script.member();
    let new = run.script.member();
    run.script.offer(old);
    run.script.offer(new);
    let renew = |run: &mut Run| {
        run.leader.on_timer(&run.script.state, run.now);
        run.leader.renew(
            &run.script.state,
            pb::RenewRequest { session: old.0, report: None },
            run.now,
        )
    };
    for _ in 0..=6 {
        assert!(renew(&mut run));
        run.now += Duration::from_secs(1);
    }
    assert!(!renew(&mut run));
}

#[test]
fn a_member_that_never_hears_its_renewals_loses_its_session_but_not_one_that_was_away() {
    let mut run = Run::with_table(&[]);
    let member = run.script.member();
    let granted = [100, 17, 60, 100, 100].map(|lease_used_percent| {
        run.now += Duration::from_secs(1);
        let report =
            Some(Report::Member(pb::MemberReport { lease_used_percent, ..Default::default() }));
        run.leader.renew(&run.script.state, pb::RenewRequest { session: member.0, report }, run.now)
    });
    assert_eq!(granted, [true, true, true, true, false]);
}

#[test]
fn large_and_busy_ranges_split_and_small_quiet_ones_merge_after_a_rest() {
    let mut run = Run::with_table(&["a", "b", "c"]);
    run.usage = |keys| {
        let middle = vec![1, 5].into();
        let middle_of_changes = vec![2, 9].into();
        let bytes = if keys.contains(&[1]) && keys.contains(&[1, 5]) { 200 << 20 } else { 1 };
        let changes_per_second =
            if keys.contains(&[2]) && keys.contains(&[2, 9]) { 30_000 } else { 0 };
        Some(pb::RangeUsage { bytes, changes_per_second, middle, middle_of_changes })
    };
    run.settle();
    assert_eq!(run.starts(), [&[][..], &[1], &[1, 5], &[2], &[2, 9], &[3], &[4], &[5]]);

    run.usage = |_| Some(pb::RangeUsage::default());
    run.settle();
    assert_eq!(run.starts().len(), 8);
    for _ in 0..4 {
        run.now += Policy::default().range_rest;
        run.settle();
    }
    assert_eq!(run.starts().len(), 4);
}

#[test]
fn a_drained_node_ends_with_nothing_and_the_last_one_is_refused() {
    let mut run = Run::with_table(&["a", "b"]);
    run.settle();
    run.operate(Operation::Drain("a".into())).unwrap();
    assert_eq!(
        (run.replicas_on("a").len(), &*run.topology().reader.as_ref().unwrap().node),
        (0, "b")
    );
    assert!(run.operate(Operation::Drain("b".into())).unwrap_err().contains("no other node"));
    run.script.node("a");
    run.settle();
    assert!(run.replicas_on("a").is_empty(), "a restart does not end a drain");
    run.operate(Operation::Undrain("a".into())).unwrap();
    assert_eq!(run.replicas_on("a").len(), 6);
}

#[test]
fn a_stopping_node_keeps_its_replicas_unless_they_are_the_only_ones() {
    for (copies, kept) in [(2, 4), (1, 0)] {
        let mut run = Run::with_table(&["a", "b", "c"]);
        run.leader.policy.copies = copies;
        run.settle();
        run.operate(Operation::Stop(run.topology().nodes["a"].session)).unwrap();
        assert_eq!((run.owned_by("a"), run.replicas_on("a").len()), (0, kept));
        assert_ne!(run.topology().reader.as_ref().unwrap().node, "a");
    }
}

#[test]
fn a_new_leader_does_not_let_a_stopping_node_go_before_it_knows_what_that_holds() {
    let mut run = Run::with_table(&["a", "b"]);
    run.leader.policy.copies = 1;
    run.settle();
    run.leader = Leader::new(2, run.leader.policy.clone());
    run.operate(Operation::Stop(run.topology().nodes["a"].session)).unwrap();
    assert!(run.replicas_on("a").is_empty());
}

#[test]
fn a_moved_range_stays_where_it_was_put() {
    let mut run = Run::with_table(&["a", "b", "c"]);
    run.settle();
    let table = run.topology().tables.values().next().unwrap().id.0;
    for key in 0..6 {
        let range = Some(pb::TableKey { table, key: vec![key].into() });
        run.operate(Operation::Move(pb::Move { range, node: "a".into() })).unwrap();
    }
    run.settle();
    assert_eq!(run.owned_by("a"), 6);
}

#[test]
fn a_reader_that_is_cut_off_is_replaced_less_and_less_often() {
    let mut run = Run::with_table(&["a", "b", "c"]);
    let mut replaced_at = Vec::new();
    for second in 0..40 {
        let before = run.topology().reader.clone().unwrap();
        let report = pb::NodeReport {
            reader: Some(pb::ReaderReport { cut_off: true, ..Default::default() }),
            ..Default::default()
        };
        run.leader.renew(
            &run.script.state,
            pb::RenewRequest { session: before.session, report: Some(Report::Node(report)) },
            run.now,
        );
        run.plan();
        replaced_at.extend(
            (run.topology().reader.as_ref().unwrap().node != before.node).then_some(second),
        );
        run.now += Duration::from_secs(1);
    }
    assert_eq!(replaced_at, [1, 4, 9, 18, 35]);
}
