use watchd_proto::pb::open_session_request::Role;

use super::*;
use crate::state::Command;
use crate::state::tests::Script;

fn at(lsn: u64) -> Option<pb::Version> {
    Some(pb::Version { history: 1, lsn })
}

fn relay() -> pb::SinkRole {
    pb::SinkRole { work: 1, target: 1, keeps_history: true, ..Default::default() }
}

fn member(name: &str, role: pb::SinkRole) -> Role {
    Role::Member(pb::MemberRole { group: name.into(), sink: Some(role), ..Default::default() })
}

impl Script {
    fn record(&self) -> &pb::SinkRecord {
        &self.state.sinks["s"].record
    }

    fn checkpoint(&mut self, session: SessionId, lsn: u64, problem: &str) {
        let reported =
            Checkpoint { session, version: at(lsn), committed_micros: 7, problem: problem.into() };
        let sinks = [("s".into(), reported)].into();
        self.apply(Command::Sink(SinkCommand::Checkpoint { sinks, unix_micros: 9 }));
    }

    fn announce_end(&mut self, name: &str, state: SinkState, error: &str) {
        self.apply(Command::Sink(SinkCommand::End(pb::EndSinkRequest {
            name: name.into(),
            address: "host:1".into(),
            state: state.into(),
            error: error.into(),
            version: at(50),
            ..Default::default()
        })));
    }

    fn forget(&mut self) -> Outcome {
        self.apply(Command::Sink(SinkCommand::Forget("s".into())))
    }
}

#[test]
fn the_last_instance_to_leave_says_how_the_sink_ended() {
    let mut script = Script::founded();
    let stopped = script.opened(member("s", relay()));
    script.announce_end("s", SinkState::Stopped, "");
    let killed = script.opened(member("s", relay()));
    script.apply(Command::CloseSession(stopped));
    assert_eq!(script.record().state(), SinkState::Running);
    assert!(matches!(script.forget(), Outcome::Later(_)));

    script.apply(Command::Expire { session: killed, term: 1 });
    script.checkpoint(killed, 20, "the target is away");
    let record = script.record();
    assert_eq!((record.state(), record.version), (SinkState::Lost, at(20)));
    assert_eq!((&*record.error, record.ended_micros), ("the target is away", 9));
}

#[test]
fn an_older_report_does_not_undo_an_ending() {
    let mut script = Script::founded();
    let session = script.opened(member("s", relay()));
    script.announce_end("s", SinkState::Failed, "rejected");
    script.apply(Command::CloseSession(session));
    script.checkpoint(session, 20, "");
    let record = script.record();
    assert_eq!((record.state(), record.version), (SinkState::Failed, at(50)));
    assert_eq!(record.error, "rejected");
}

#[test]
fn a_position_is_never_passed_to_another_sink_of_the_same_name() {
    let mut script = Script::founded();
    let first = script.opened(member("s", relay()));
    script.checkpoint(first, 20, "");
    let other_tables = pb::SinkRole { work: 2, ..relay() };
    assert!(matches!(script.open(member("s", other_tables.clone()), 0), Outcome::Later(_)));

    script.apply(Command::CloseSession(first));
    for other in [other_tables, pb::SinkRole { target: 2, ..relay() }] {
        assert!(matches!(script.open(member("s", other), 0), Outcome::Refused(_)));
    }
    // One with a cursor of its own needs no record.
    let moved = script.opened(member("s", pb::SinkRole { target: 2, version: at(5), ..relay() }));
    script.checkpoint(first, 30, "");
    assert_eq!(script.record().version, at(5));

    script.apply(Command::CloseSession(moved));
    assert_eq!(script.forget(), Outcome::Done);
    script.opened(member("s", relay()));
    script.checkpoint(moved, 40, "");
    assert_eq!(script.record().version, None);
}

#[test]
fn only_the_first_origin_is_kept() {
    let mut script = Script::founded();
    script.opened(member("s", relay()));
    for lsn in [10, 20] {
        let request = pb::BeginSinkRequest { name: "s".into(), origin: at(lsn) };
        script.apply(Command::Sink(SinkCommand::Begin(request)));
    }
    assert_eq!(script.record().origin, at(10));
}

#[test]
fn at_the_limit_only_a_finished_copy_makes_room() {
    let mut script = Script::founded();
    let mut finish = |name: &str, role| {
        let session = script.opened(member(name, role));
        script.announce_end(name, SinkState::Finished, "");
        script.apply(Command::CloseSession(session));
    };
    finish("copy", pb::SinkRole::default());
    (0..SINKS_MAX).for_each(|number| finish(&number.to_string(), relay()));
    assert!(!script.state.sinks.contains_key("copy"));
    assert!(matches!(script.open(member("s", relay()), 0), Outcome::Refused(_)));
    assert_eq!(script.state.sinks.len(), SINKS_MAX);
}

#[test]
fn stored_text_is_short_and_plain() {
    assert_eq!(printable("a\x1b[2J\nb"), "a [2J b");
    assert_eq!(printable(&"€".repeat(ERROR_BYTES_MAX)).len(), ERROR_BYTES_MAX - 1);
    assert_eq!(leading_tables(&vec!["t".repeat(255); 64]).len(), 4);
}
