use std::time::Duration;

use super::{broken, judged};
use crate::history::History;
use crate::history::access::{AccessLog, Request, Stream, Token};

/// A token for `t0` is revoked at 10 s. The source's LSN is ten times the second.
fn revoked() -> History {
    let seconds = Duration::from_secs;
    let request = |second, was_served| Request {
        caller: "reader".into(),
        member: "node-0".into(),
        resource: "t0".into(),
        is_encrypted: true,
        sent: seconds(second),
        was_served,
    };
    let token =
        Token { name: "reader".into(), grants: vec!["t0".into()], revoked: Some(seconds(10)) };
    let stream =
        Stream { caller: "reader".into(), via: "over gRPC".into(), lsn: 110, left: seconds(14) };
    let requests = vec![request(9, true), request(11, true), request(12, false)];
    History {
        access: AccessLog { tokens: vec![token], requests, streams: vec![stream] },
        samples: (0..20).map(|second| (seconds(second), second * 10)).collect(),
        ..History::default()
    }
}

#[test]
fn authorized_rejects_whatever_is_served_with_no_right_to_it() {
    type Spoiler = fn(&mut AccessLog);
    let cases: [(&[&str], Spoiler); 7] = [
        (&[], |_| {}),
        (&[], |log| log.requests[1].was_served = false),
        (&["Authorized"], |log| log.requests[2].was_served = true),
        (&["Authorized"], |log| log.requests[0].caller = "stranger".into()),
        (&["Authorized"], |log| log.requests[0].resource = "t1".into()),
        (&["Authorized"], |log| log.requests[0].is_encrypted = false),
        (&["Authorized"], |log| log.streams[0].lsn = 121),
    ];
    for (index, (expected, spoil)) in cases.into_iter().enumerate() {
        let mut history = revoked();
        spoil(&mut history.access);
        assert_eq!(broken(history), expected, "case {index}");
    }
}

#[test]
fn authorized_counts_only_what_had_to_be_refused() {
    let mut history = revoked();
    assert_eq!(judged("Authorized", &history), 2);
    history.access.requests.pop();
    history.access.streams[0].left = Duration::from_secs(11);
    assert_eq!(judged("Authorized", &history), 0);
}
