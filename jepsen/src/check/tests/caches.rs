use std::time::Duration;

use super::{broken, judged};
use crate::history::caches::{CacheRead, GroupLog, StoreWrite};
use crate::history::{Acknowledged, Change, Commit, Digest, History, Op, Value, Version};

/// Key 1 is written at LSN 10 and 20, and goes from process 1 to process 2 in between.
fn handed_off() -> History {
    let commit = |lsn, op| Commit { lsn, changes: vec![Change { table: 0, key: 1, op }] };
    let read = |second, process, epoch, lsn: u64| {
        let at = Duration::from_secs(second);
        let mut digest = Digest::default();
        digest.add(0, 1, Value(lsn / 10));
        let version = Version { history: 1, lsn };
        let epoch = Some(epoch);
        CacheRead {
            process,
            key: 1,
            began: at,
            served: at,
            ended: at,
            as_of: None,
            known_epoch: 5,
            epoch,
            version,
            digest,
        }
    };
    let write = |process, epoch, lsn, taken| StoreWrite {
        key: 1,
        epoch,
        process,
        version: Version { history: 1, lsn },
        sent: Duration::ZERO,
        taken,
    };
    let group = GroupLog {
        keys: vec![1],
        reads: vec![read(1, 1, 5, 11), read(2, 1, 5, 15), read(3, 2, 7, 15), read(5, 2, 7, 20)],
        writes: vec![write(1, 5, 11, true), write(2, 7, 15, true), write(1, 5, 15, false)],
        ..GroupLog::default()
    };
    History {
        oracle: vec![commit(10, Op::Insert(Value(1))), commit(20, Op::Update(Value(2)))],
        acknowledged: vec![Acknowledged { at: Duration::from_millis(2500), value: Value(2) }],
        groups: vec![group],
        ..History::default()
    }
}

#[test]
fn each_fault_is_named_by_its_checker_alone() {
    type Spoiler = fn(&mut GroupLog);
    let cases: [(&[&str], Spoiler); 13] = [
        (&[], |_| {}),
        (&[], |group| group.reads[3].as_of = Some(Duration::from_secs(5))),
        (&["Fenced"], |group| group.writes[2].taken = true),
        (&["Fenced"], |group| group.writes[1].epoch = 5),
        (&["Monotonic"], |group| group.writes[1].version.lsn = 10),
        (&["Fenced"], |group| group.reads[1].known_epoch = 7),
        (&["Fenced"], |group| group.reads[3].epoch = Some(6)),
        (&["Exclusive"], |group| group.reads[1].served = Duration::from_secs(4)),
        (&["Exclusive"], |group| group.reads[2].epoch = Some(5)),
        (&["Monotonic"], |group| group.reads[2].version.lsn = 14),
        (&["Fresh"], |group| group.reads[2].as_of = Some(Duration::from_secs(3))),
        (&["Consistent"], |group| group.reads[3].digest = group.reads[0].digest),
        (&["Live"], |group| group.reads[3].epoch = None),
    ];
    for (index, (expected, spoil)) in cases.into_iter().enumerate() {
        let mut history = handed_off();
        spoil(&mut history.groups[0]);
        assert_eq!(broken(history), expected, "case {index}");
    }
}

#[test]
fn a_key_that_never_changes_hands_exercises_no_guarantee_of_handoffs() {
    let counts =
        |history: &History| ["Exclusive", "Monotonic", "Fenced"].map(|name| judged(name, history));
    let mut history = handed_off();
    assert_eq!(counts(&history), [1, 1, 2]);
    history.groups[0].reads.truncate(2);
    history.groups[0].writes.truncate(1);
    assert_eq!(counts(&history), [0, 0, 0]);
}
