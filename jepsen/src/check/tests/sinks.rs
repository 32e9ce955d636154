use std::time::Duration;

use super::{NONE, broken, judged};
use crate::history::sinks::{ArchiveLog, Message, OutboxInsert, RelayLog};
use crate::history::{
    Branch, Change, ClientMode, Commit, History, Log, Op, Seen, Span, Value, Version,
};

fn at(lsn: u64) -> Version {
    Version { history: 1, lsn }
}

/// The outbox gets `a` at LSN 10, and `b` and `c` at 20. Each message is its id and its payload.
fn relayed(cursor: u64, messages: &[(&str, &str)]) -> History {
    let insert = |(lsn, payload): (u64, &str)| OutboxInsert { lsn, payload: payload.into() };
    let message =
        |&(id, payload): &(&str, &str)| Message { id: id.into(), payload: payload.into() };
    let messages = messages.iter().map(message).collect();
    History {
        outbox: [(10, "a"), (20, "b"), (20, "c")].map(insert).into(),
        relays: vec![RelayLog {
            name: "relay".into(),
            cursor: at(cursor),
            messages,
            is_exactly_once: false,
        }],
        ..History::default()
    }
}

#[test]
fn delivered_accepts_repeats_under_the_same_id() {
    let repeated = relayed(25, &[("1", "a"), ("2", "b"), ("1", "a"), ("2", "b"), ("3", "c")]);
    assert_eq!(judged("Delivered", &repeated), 3);
    assert_eq!(broken(repeated), NONE);
}

#[test]
fn delivered_rejects_any_repeat_where_a_relay_is_exactly_once() {
    let mut repeated = relayed(25, &[("1", "a"), ("2", "b"), ("2", "b"), ("3", "c")]);
    repeated.relays[0].is_exactly_once = true;
    assert_eq!(broken(repeated), ["Delivered"]);
}

#[test]
fn delivered_rejects_lost_invented_swapped_and_renamed_messages() {
    let cases: [&[(&str, &str)]; 7] = [
        &[],
        &[("1", "a"), ("3", "c")],
        &[("1", "a"), ("2", "b")],
        &[("1", "a"), ("3", "c"), ("2", "b")],
        &[("1", "a"), ("2", "b"), ("3", "c"), ("4", "rolled back")],
        &[("1", "a"), ("2", "b"), ("3", "c"), ("4", "a")],
        &[("1", "a"), ("2", "b"), ("2", "c")],
    ];
    for messages in cases {
        assert_eq!(broken(relayed(20, messages)), ["Delivered"], "{messages:?}");
    }
}

#[test]
fn a_message_for_a_lost_insert_excuses_no_other() {
    let promoted = |messages: &[(&str, &str)]| {
        let lost_inserts = vec![OutboxInsert { lsn: 20, payload: "lost".into() }];
        let abandoned = vec![Branch { lost_inserts, ..Branch::default() }];
        broken(History { abandoned, ..relayed(20, messages) })
    };
    assert_eq!(promoted(&[("1", "a"), ("2", "b"), ("3", "c")]), NONE);
    assert_eq!(promoted(&[("1", "a"), ("2", "lost"), ("3", "b"), ("4", "c")]), NONE);
    assert_eq!(promoted(&[("1", "a"), ("2", "lost"), ("2", "b"), ("3", "c")]), ["Delivered"]);
    assert_eq!(promoted(&[("1", "a"), ("2", "lost"), ("4", "c")]), ["Delivered"]);
}

#[test]
fn a_relay_that_is_only_behind_is_not_live() {
    assert_eq!(broken(relayed(15, &[("1", "a"), ("2", "b")])), ["Live"]);
}

/// A snapshot at LSN 10, an update at 20, and another at 30.
fn archived() -> History {
    let change = |op| Change { table: 0, key: 1, op };
    let commit = |lsn, op| Commit { lsn, changes: vec![change(op)] };
    let update = |lsn| Op::Update(Value(lsn));
    let event = |lsn| Seen::Event { version: at(lsn), ordinal: 0, change: change(update(lsn)) };
    let entries = [
        Seen::Opened { after: None },
        Seen::Resync { table: 0, reason: "initial".into() },
        Seen::Row { table: 0, key: 1, value: Value(10) },
        Seen::SnapshotEnd { table: 0 },
        Seen::Progress(at(10)),
        event(20),
        event(30),
        Seen::Progress(at(30)),
    ];
    let log = Log {
        client: "archive".into(),
        mode: ClientMode::Stays,
        spans: vec![Span { table: 0, keys: Span::ALL_KEYS }],
        entries: entries.map(|entry| (Duration::ZERO, entry)).into(),
    };
    let numbers = (1..=7).collect();
    History {
        oracle: vec![
            commit(10, Op::Insert(Value(10))),
            commit(20, update(20)),
            commit(30, update(30)),
        ],
        archives: vec![ArchiveLog { stored: log.clone(), numbers, replayed: log }],
        ..History::default()
    }
}

#[test]
fn archived_rejects_what_is_wrong_in_the_table_or_in_its_replay() {
    assert_eq!(judged("Archived", &archived()), 4);
    type Spoiler = fn(&mut ArchiveLog);
    let cases: [(&[&str], Spoiler); 9] = [
        (&[], |_| {}),
        // A later update hides it from the rows.
        (&["Archived"], |archive| _ = archive.stored.entries.remove(5)),
        (&["Archived"], |archive| _ = archive.replayed.entries.remove(5)),
        (&["Archived"], |archive| _ = archive.stored.entries.remove(2)),
        (&["Archived"], |archive| _ = archive.stored.entries.remove(3)),
        (&["Archived"], |archive| {
            archive.stored.entries[4].1 = archive.stored.entries[5].1.clone()
        }),
        (&["Archived"], |archive| _ = archive.numbers.remove(3)),
        (&["Archived"], |archive| archive.replayed.entries.truncate(5)),
        (&["Live"], |archive| archive.stored.entries.truncate(5)),
    ];
    for (index, (expected, spoil)) in cases.into_iter().enumerate() {
        let mut history = archived();
        spoil(&mut history.archives[0]);
        assert_eq!(broken(history), expected, "case {index}");
    }
}
