use std::time::Duration;

use super::{NONE, broken};
use crate::history::caches::{CacheRead, GroupLog};
use crate::history::tenants::TenantChange;
use crate::history::{Change, Digest, History, Op, Value, Version};
use crate::report::evidence;

const ROW: i64 = 7;

fn holding_the_row() -> Digest {
    let mut digest = Digest::default();
    digest.add(0, ROW, Value(1));
    digest
}

/// At LSN 20 a row goes from tenant 1 to tenant 2. Each has its own owner, which answers at 19 and 20.
fn moved() -> History {
    let change = |lsn, op, tenant| TenantChange {
        lsn,
        change: Change { table: 0, key: ROW, op },
        tenant: Some(tenant),
    };
    let read = |tenant: i64, lsn, digest| {
        let at = Duration::from_secs(lsn);
        CacheRead {
            process: tenant as u32,
            key: tenant,
            began: at,
            served: at,
            ended: at,
            as_of: None,
            known_epoch: 5,
            epoch: Some(5),
            version: Version { history: 1, lsn },
            digest,
        }
    };
    let reads = vec![
        read(1, 19, holding_the_row()),
        read(2, 19, Digest::default()),
        read(1, 20, Digest::default()),
        read(2, 20, holding_the_row()),
    ];
    History {
        tenant_changes: vec![
            change(10, Op::Insert(Value(1)), 1),
            change(20, Op::Update(Value(1)), 2),
        ],
        groups: vec![GroupLog {
            keys: vec![1, 2],
            is_by_tenant: true,
            reads,
            ..GroupLog::default()
        }],
        ..History::default()
    }
}

#[test]
fn a_row_leaves_one_owner_and_reaches_the_other_at_the_version_of_its_move() {
    assert_eq!(broken(moved()), NONE);
    for (index, digest, what) in [
        (0, Digest::default(), "it leaves early"),
        (1, holding_the_row(), "it arrives early"),
        (2, holding_the_row(), "it stays"),
        (3, Digest::default(), "it is missing"),
    ] {
        let mut history = moved();
        history.groups[0].reads[index].digest = digest;
        assert_eq!(broken(history), ["Consistent"], "{what}");
    }
}

#[test]
fn a_row_whose_tenant_becomes_null_has_no_owner() {
    let mut history = moved();
    history.tenant_changes[1].tenant = None;
    assert_eq!(broken(history.clone()), ["Consistent"]);
    history.groups[0].reads[3].digest = Digest::default();
    assert_eq!(broken(history), NONE);
}

#[test]
fn a_move_counts_only_if_two_owners_answered_around_it() {
    let observed = |history: &History| {
        let moves =
            evidence::of(history).into_iter().find(|it| it.what.starts_with("moves")).unwrap();
        assert!(moves.needed > 0);
        moves.had
    };
    assert_eq!(observed(&moved()), 1);
    let spoilers: [fn(&mut Vec<CacheRead>); 3] = [
        |reads| _ = reads.remove(0),
        |reads| reads.iter_mut().for_each(|read| read.process = 1),
        |reads| reads.truncate(3),
    ];
    for spoil in spoilers {
        let mut history = moved();
        spoil(&mut history.groups[0].reads);
        assert_eq!(observed(&history), 0);
    }
}
