use watchd_proto::{Assignment, BatchBuilder, Header, Op, Position, RangeMap, Table, TableId};

use super::standing::Standing;
use super::*;

fn commit(lsn: u64, xid: u32) -> pb::Commit {
    pb::Commit { lsn, xid, time_micros: 5 }
}

fn transaction(commit: pb::Commit, bytes: usize) -> Batch {
    let header = Header {
        position: Position { lsn: Lsn(commit.lsn), ordinal: 0 },
        xid: commit.xid,
        time_micros: 5,
        ..Header::default()
    };
    let mut frames = BatchBuilder::default();
    frames.push(Header { op: Op::Insert, ..header }, &[1], &vec![0; bytes]);
    frames.push(Header { op: Op::Commit, ..header }, &[], &[]);
    frames.finish()
}

/// A replay from 100, with commits at 200 and 300, of a source whose WAL ends at 900.
fn replay() -> Feed {
    let feed = Feed::new(History(1), Lsn(100), Lsn(900), &std::env::temp_dir());
    for commit in [commit(200, 2), commit(300, 3)] {
        feed.append(transaction(commit, 1), Lsn(commit.lsn), Some(commit)).unwrap();
    }
    feed.append(Batch::default(), Lsn(400), None).unwrap();
    feed
}

fn held_by(nodes: &[&str]) -> Topology {
    let replicas: Vec<String> = nodes.iter().map(ToString::to_string).collect();
    let ranges =
        RangeMap::cut([], || Assignment { replicas: replicas.clone(), ..Assignment::default() });
    let table = Table {
        id: TableId(1),
        schema: Arc::default(),
        fingerprint: Default::default(),
        cause: Default::default(),
        ranges,
    };
    Topology { tables: [("t".parse().unwrap(), table)].into(), ..Topology::default() }
}

#[test]
fn a_node_continues_only_if_the_replay_agrees_with_its_last_commit() {
    let standing = |frontier, seen| replay().standing(Lsn(frontier), seen).unwrap();
    let forked = |frontier, seen| matches!(standing(frontier, seen), Standing::Forked(_));
    assert_eq!(standing(250, commit(200, 2)), Standing::Continues);
    assert_eq!(standing(400, commit(300, 3)), Standing::Continues);
    assert_eq!(standing(150, commit(90, 1)), Standing::Continues, "its commit is below the floor");
    assert_eq!(standing(250, commit(300, 3)), Standing::Continues, "it is inside a transaction");
    assert_eq!(standing(350, commit(320, 0)), Standing::Continues, "it joined at 320");
    assert_eq!(standing(500, commit(300, 3)), Standing::Unproved);
    assert_eq!(standing(99, commit(90, 1)), Standing::BelowFloor);
    assert!(forked(901, commit(300, 3)), "the source is behind");
    assert!(forked(250, commit(200, 7)), "another commit has its LSN");
    assert!(forked(250, commit(210, 2)), "its commit is omitted");
    assert!(forked(350, commit(200, 2)), "it never saw a commit below its frontier");
    assert!(forked(250, commit(90, 1)), "the same, with its own below the floor");
}

#[test]
fn the_acknowledgement_waits_for_every_holder_but_not_beyond_the_budget() {
    let (feed, topology) = (replay(), held_by(&["a", "b"]));
    feed.holds
        .send_modify(|holds| holds.extend([("a".into(), Lsn(400)), ("stranger".into(), Lsn(0))]));
    assert_eq!(
        feed.acknowledge(&topology, 1000).acknowledged,
        Lsn(100),
        "b has not been heard from"
    );
    feed.holds.send_modify(|holds| holds.extend([("b".into(), Lsn(250))]));
    assert_eq!(feed.acknowledge(&topology, 1000).acknowledged, Lsn(250));
    assert_eq!(feed.standing(Lsn(250), commit(200, 2)).unwrap(), Standing::Continues);

    assert_eq!(feed.acknowledge(&topology, 50).acknowledged, Lsn(350));
    assert_eq!(feed.standing(Lsn(250), commit(200, 2)).unwrap(), Standing::BelowFloor);
    assert!(feed.slice(1, Lsn(250)).is_none());
}

#[test]
fn what_does_not_fit_in_memory_is_read_back_from_disk() {
    let feed = Feed::new(History(1), Lsn(0), Lsn(0), &std::env::temp_dir());
    let sent: Vec<_> =
        (1..=5).map(|lsn| transaction(commit(lsn, 1), MEMORY_BYTES_MAX / 4)).collect();
    for (lsn, batch) in (1..).zip(&sent) {
        feed.append(batch.clone(), Lsn(lsn), Some(commit(lsn, 1))).unwrap();
        assert!(feed.state.lock().memory_bytes <= MEMORY_BYTES_MAX);
    }
    for (number, batch) in (0..).zip(&sent) {
        assert!(feed.slice(number, Lsn(0)).unwrap().chunks[0].load().unwrap() == *batch);
    }
}
