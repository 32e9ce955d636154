use watchd_proto::pb::handoff_request::Step;
use watchd_proto::pb::update_source_request::Update;
use watchd_proto::{Floor, Lsn, Ownership, Version};

use super::*;

/// Applies commands in term 1. Its group has one range unless a test cuts it.
pub struct Script {
    pub state: State,
}

impl Script {
    pub fn founded() -> Self {
        let mut script = Self { state: State::default() };
        script.apply(Command::Found { unix_micros: 1000 });
        script.apply(Command::Settle);
        script
    }

    pub fn apply(&mut self, command: Command) -> Outcome {
        self.state.apply(command, 1)
    }

    pub fn open(&mut self, role: Role, highest_seen: u64) -> Outcome {
        let request =
            pb::OpenSessionRequest { address: "host:1".into(), highest_seen, role: Some(role) };
        self.apply(Command::OpenSession { request, lease_millis: 3000 })
    }

    pub fn opened(&mut self, role: Role) -> SessionId {
        match self.open(role, 0) {
            Outcome::Opened(session) => session,
            other => panic!("{other:?}"),
        }
    }

    pub fn node(&mut self, name: &str) -> SessionId {
        self.opened(Role::Node(pb::NodeRole { name: name.into(), store: 1, zone: String::new() }))
    }

    pub fn member(&mut self) -> SessionId {
        self.opened(member_role(pb::Kind::Integer, &[]))
    }

    fn update(&mut self, update: Update) -> Outcome {
        let topology = &self.state.topology;
        let reader_epoch = topology.reader.as_ref().map_or(0, |reader| reader.epoch);
        let request = pb::UpdateSourceRequest {
            resume_token: Default::default(),
            reader_epoch,
            history: topology.history().0,
            update: Some(update),
        };
        self.apply(Command::UpdateSource(request))
    }

    pub fn put_table(&mut self, ranges: u8) {
        let table = pb::TableDefinition {
            name: "t".into(),
            reseed: Some(pb::Cause::default()),
            cuts: (1..ranges).map(|cut| vec![cut].into()).collect(),
            ..Default::default()
        };
        self.update(Update::Tables(pb::TableChanges { put: vec![table], ..Default::default() }));
    }

    fn range(&self) -> Ownership {
        self.state.groups["g"].ranges.get(&[]).clone()
    }

    pub fn step(&mut self, session: SessionId, step: Step) -> Outcome {
        self.apply(Command::Handoff(pb::HandoffRequest { session: session.0, step: Some(step) }))
    }

    /// Names `session` as the next owner, and has it prepare.
    pub fn offer(&mut self, session: SessionId) {
        let id = self.range().id;
        self.apply(Command::Direct("g".into(), GroupCommand::Move(vec![(id, Some(session))])));
        self.step(session, Step::Prepared(id.0));
    }

    fn release(&mut self, session: SessionId, of: &Ownership, served: Option<Version>) {
        let released =
            pb::Released { range: of.id.0, epoch: of.epoch.0, served: served.map(Into::into) };
        self.step(session, Step::Released(released));
    }

    pub fn version(&self, lsn: u64) -> Version {
        Version { history: self.state.topology.history(), lsn: Lsn(lsn) }
    }
}

fn member_role(kind: pb::Kind, cuts: &[u8]) -> Role {
    let cuts = cuts.iter().map(|cut| vec![*cut].into()).collect();
    Role::Member(pb::MemberRole {
        group: "g".into(),
        shard_key: vec![kind.into()],
        cuts,
        ..Default::default()
    })
}

/// `old` owns the range, and `new` is prepared to take it.
fn mid_handoff() -> (Script, SessionId, SessionId) {
    let mut script = Script::founded();
    let old = script.member();
    let new = script.member();
    script.offer(old);
    script.offer(new);
    (script, old, new)
}

#[test]
fn a_grant_waits_for_the_release_and_carries_its_version() {
    let (mut script, old, new) = mid_handoff();
    let before = script.range();
    assert_eq!((before.owner, before.releasing), (Some(old), true));

    script.release(old, &before, Some(script.version(70)));
    let after = script.range();
    assert_eq!((after.owner, after.floor), (Some(new), Floor::Version(script.version(70))));
    assert!(after.epoch > before.epoch && !after.releasing);
}

#[test]
fn an_owner_that_never_served_passes_its_floor_on() {
    let (mut script, old, new) = mid_handoff();
    script.release(old, &script.range(), Some(script.version(70)));
    script.offer(old);
    script.release(new, &script.range(), None);
    assert_eq!(script.range().floor, Floor::Version(script.version(70)));
}

#[test]
fn a_release_from_an_earlier_ownership_is_ignored() {
    let (mut script, old, new) = mid_handoff();
    let first = script.range();
    script.release(old, &first, Some(script.version(70)));
    script.offer(old);
    script.release(new, &script.range(), Some(script.version(80)));
    let regained = script.range();
    script.release(old, &first, Some(script.version(70)));
    assert_eq!(script.range(), regained);
}

#[test]
fn an_expiry_needs_a_barrier_and_counts_only_in_its_term() {
    let (mut script, old, new) = mid_handoff();
    script.release(old, &script.range(), Some(script.version(70)));
    script.offer(old);
    script.state.apply(Command::Expire { session: new, term: 1 }, 2);
    assert_eq!(script.range().owner, Some(new));

    script.apply(Command::Expire { session: new, term: 1 });
    assert_eq!((script.range().owner, script.range().floor), (Some(old), Floor::NeedsBarrier));
    assert_eq!(script.step(new, Step::Leave(true)), Outcome::SessionEnded);
}

#[test]
fn a_next_owner_that_dies_is_not_granted_the_range() {
    let (mut script, old, new) = mid_handoff();
    script.apply(Command::CloseSession(new));
    script.release(old, &script.range(), Some(script.version(70)));
    assert_eq!(script.range().owner, None);
    script.offer(old);
    assert_eq!((script.range().owner, script.range().floor), (Some(old), Floor::NeedsBarrier));
}

#[test]
fn a_version_of_an_ended_history_is_no_floor() {
    let (mut script, old, _) = mid_handoff();
    let served = script.version(70);
    script.node("a");
    script.update(Update::NewHistory(pb::NewHistory::default()));
    script.release(old, &script.range(), Some(served));
    assert_eq!(script.range().floor, Floor::NeedsBarrier);
}

#[test]
fn a_member_with_another_shard_key_cannot_join() {
    let mut script = Script::founded();
    script.member();
    script.opened(member_role(pb::Kind::Integer, &[5]));
    assert_eq!(script.state.groups["g"].ranges.values().len(), 1);
    assert!(matches!(script.open(member_role(pb::Kind::Uuid, &[]), 0), Outcome::Refused(_)));
}

impl Script {
    fn ranges(&self) -> Vec<Ownership> {
        self.state.groups["g"].ranges.values().cloned().collect()
    }

    /// Begins to replace the whole key space by parts that start at 0 and at 5, and has them loaded.
    fn reshape(&mut self, successors: &[SessionId]) {
        let starts = [Key::default(), vec![5].into()];
        let parts = starts.into_iter().zip(successors.iter().copied().map(Some)).collect();
        self.apply(Command::Direct("g".into(), GroupCommand::Reshape { parts, end: None }));
        for (_, part) in self.state.groups["g"].reshape.clone().unwrap().parts {
            assert!(self.ranges().iter().all(|range| !range.releasing));
            self.step(part.next.unwrap(), Step::Prepared(part.id.0));
        }
    }
}

#[test]
fn a_split_copies_the_floor_and_a_merge_takes_the_highest() {
    let mut script = Script::founded();
    let a = script.member();
    let b = script.member();
    script.offer(a);
    let whole = script.range();
    script.reshape(&[a, b]);
    assert_eq!(script.ranges(), [Ownership { releasing: true, ..whole.clone() }]);
    script.release(a, &whole, Some(script.version(70)));
    let halves = script.ranges();
    let floor = Floor::Version(script.version(70));
    assert_eq!(
        Vec::from_iter(halves.iter().map(|half| (half.owner, half.floor))),
        [(Some(a), floor), (Some(b), floor)]
    );
    assert!(halves.iter().all(|half| half.epoch > whole.epoch));

    script.reshape(&[b]);
    script.release(a, &halves[0], Some(script.version(90)));
    assert_eq!(script.ranges().len(), 2, "the other half is still owned");
    script.release(b, &halves[1], Some(script.version(80)));
    let merged = script.range();
    assert_eq!((merged.owner, merged.floor), (Some(b), Floor::Version(script.version(90))));
    assert!(script.ranges().len() == 1 && merged.epoch > halves[1].epoch);
}

#[test]
fn a_merge_with_an_expired_half_needs_a_barrier_and_one_whose_successor_dies_is_given_up() {
    for successor_dies in [false, true] {
        let mut script = Script::founded();
        let a = script.member();
        let b = script.member();
        script.reshape(&[a, b]);
        let halves = script.ranges();
        script.reshape(&[if successor_dies { b } else { a }]);
        script.apply(Command::Expire { session: b, term: 1 });
        script.release(a, &halves[0], Some(script.version(90)));
        let expected = match successor_dies {
            false => vec![(Some(a), Floor::NeedsBarrier)],
            true => vec![(None, Floor::NeedsBarrier); 2],
        };
        assert_eq!(
            Vec::from_iter(script.ranges().iter().map(|range| (range.owner, range.floor))),
            expected
        );
        assert_eq!(script.state.groups["g"].reshape, None);
    }
}

#[test]
fn a_rebuilt_cluster_starts_above_what_members_saw_and_waits_to_grant() {
    let mut script = Script { state: State::default() };
    script.apply(Command::Found { unix_micros: 1000 });
    let Outcome::Opened(member) = script.open(member_role(pb::Kind::Integer, &[]), 9000) else {
        panic!()
    };
    script.offer(member);
    assert_eq!(script.range().owner, None);
    script.apply(Command::Settle);
    script.offer(member);
    assert!(script.range().owner == Some(member) && script.range().epoch.0 > 9000);
}

#[test]
fn a_deposed_reader_changes_nothing() {
    let mut script = Script::founded();
    let first = script.node("a");
    script.node("b");
    let deposed = script.state.topology.reader.clone().unwrap();
    script.apply(Command::CloseSession(first));
    let reader = script.state.topology.reader.clone().unwrap();
    assert!(reader.node == "b" && reader.epoch > deposed.epoch);

    let update = Some(Update::NewHistory(pb::NewHistory::default()));
    let request = pb::UpdateSourceRequest {
        resume_token: Default::default(),
        reader_epoch: deposed.epoch,
        history: 0,
        update,
    };
    assert!(matches!(script.apply(Command::UpdateSource(request)), Outcome::Refused(_)));
    assert_eq!(script.state.topology.source, None);
}

#[test]
fn a_live_nodes_name_is_not_taken_by_another_process() {
    let mut script = Script::founded();
    let first = script.node("a");
    let impostor = Role::Node(pb::NodeRole { name: "a".into(), store: 2, zone: String::new() });
    let request = pb::OpenSessionRequest {
        address: "elsewhere:1".into(),
        highest_seen: 0,
        role: Some(impostor),
    };
    assert!(matches!(
        script.apply(Command::OpenSession { request, lease_millis: 3000 }),
        Outcome::Later(_)
    ));
    assert!(script.node("a") > first && !script.state.sessions.contains_key(&first));
}
