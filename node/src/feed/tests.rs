use watchd_proto::{Batch, BatchBuilder, Header, History, Lsn, Op, Position, pb};

use super::buffer::MEMORY_BYTES_MAX;
use super::*;

const RUN: u64 = 2;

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
    let feed = Feed::new(
        1,
        History(1),
        RUN,
        Lsn(100),
        Lsn(900),
        watchd_source::Spill::new(&std::env::temp_dir()),
    );
    for commit in [commit(200, 2), commit(300, 3)] {
        append(&feed, transaction(commit, 1), commit.lsn, commit);
    }
    append(&feed, Batch::default(), 400, commit(300, 3));
    feed
}

fn append(feed: &Feed, changes: Batch, through: u64, last_commit: pb::Commit) {
    feed.append(Append { large: None, changes, through: Lsn(through), last_commit, barrier: None })
        .unwrap();
}

#[test]
fn a_node_continues_only_if_the_replay_agrees_with_its_last_commit() {
    let check = |frontier, seen| replay().check_resume(Lsn(frontier), seen).unwrap();
    let forked = |frontier, seen| {
        matches!(replay().check_resume(Lsn(frontier), seen), Err(FeedError::Forked(_)))
    };
    assert_eq!(check(250, commit(200, 2)), ResumeCheck::Continues);
    assert_eq!(check(400, commit(300, 3)), ResumeCheck::Continues);
    assert_eq!(check(150, commit(90, 1)), ResumeCheck::Continues, "its commit is below the floor");
    assert_eq!(check(250, commit(300, 3)), ResumeCheck::Continues, "it is inside a transaction");
    assert_eq!(
        check(350, pb::Commit::unknown(Lsn(320))),
        ResumeCheck::Continues,
        "it joined at 320"
    );
    assert_eq!(check(500, commit(300, 3)), ResumeCheck::Unproved);
    assert_eq!(check(99, commit(90, 1)), ResumeCheck::BelowFloor);
    assert!(forked(901, commit(300, 3)), "the source is behind");
    assert!(forked(250, commit(200, 7)), "another commit has its LSN");
    assert!(forked(250, commit(210, 2)), "its commit is omitted");
    assert!(forked(350, commit(200, 2)), "it never saw a commit below its frontier");
    assert!(forked(250, commit(90, 1)), "the same, with its own below the floor");
}

#[test]
fn a_node_that_the_acknowledgement_has_passed_cannot_go_on() {
    let feed = replay();
    feed.trim(Lsn(250));
    assert_eq!(feed.check_resume(Lsn(250), commit(200, 2)).unwrap(), ResumeCheck::Continues);
    feed.trim(Lsn(350));
    assert_eq!(feed.check_resume(Lsn(250), commit(200, 2)).unwrap(), ResumeCheck::BelowFloor);
    assert!(feed.slice(1, Lsn(250), |_| true).is_err());
}

#[test]
fn a_node_at_the_floor_goes_on_only_if_it_saw_the_commit_that_was_trimmed() {
    let feed = replay();
    feed.trim(Lsn(300));
    let check = |seen| feed.check_resume(Lsn(300), seen).unwrap();
    assert_eq!(check(commit(300, 3)), ResumeCheck::Continues);
    assert_eq!(check(commit(300, 7)), ResumeCheck::BelowFloor);
    assert_eq!(check(commit(250, 7)), ResumeCheck::BelowFloor);
    assert_eq!(check(commit(90, 1)), ResumeCheck::BelowFloor);
}

#[tokio::test]
async fn a_sighting_of_an_earlier_run_needs_proof_for_the_log_below_the_floor() {
    let is_kept = async |(run, earlier_runs): (u64, &[(u64, u64)]), through, seen| {
        let feed = replay();
        let earlier_runs = earlier_runs.iter().copied().collect();
        let checkpoint = pb::Checkpoint { run, earlier_runs, ..Default::default() };
        feed.compare_checkpoint(&checkpoint).await.unwrap();
        let sighting = pb::Sighting { run: RUN - 1, through, last_commit: Some(seen) };
        feed.check_sighting(sighting).await.unwrap().is_none()
    };
    let moved_past_the_proof = (RUN, &[(RUN - 1, 80)][..]);
    assert!(!is_kept(moved_past_the_proof, 150, commit(90, 1)).await);
    assert!(!is_kept(moved_past_the_proof, 150, pb::Commit::unknown(Lsn(120))).await);
    assert!(!is_kept((RUN, &[]), 150, commit(90, 1)).await);
    assert!(is_kept(moved_past_the_proof, 250, commit(200, 2)).await, "its commit is compared");
    assert!(is_kept((RUN, &[(RUN - 1, 100)]), 150, commit(90, 1)).await);
    assert!(is_kept((RUN - 1, &[]), 150, commit(90, 1)).await, "the slot has not moved since");
}

#[tokio::test]
async fn a_promoted_standby_may_have_started_before_its_primary() {
    let primary = RUN + 1;
    let may_hide = async |checkpoint: pb::Checkpoint, run| {
        let feed = replay();
        feed.compare_checkpoint(&checkpoint).await.unwrap();
        feed.floor_may_hide_restore(run, commit(90, 1))
    };
    let before = pb::Checkpoint { run: primary, ..Default::default() };
    assert!(!may_hide(before.clone(), RUN).await);
    assert!(!may_hide(before, primary).await);
    let earlier_runs = [(primary, 80)].into();
    assert!(
        may_hide(pb::Checkpoint { run: RUN, earlier_runs, ..Default::default() }, primary).await
    );
}

#[test]
fn what_does_not_fit_in_memory_is_read_back_from_disk() {
    let feed = Feed::new(
        1,
        History(1),
        1,
        Lsn(0),
        Lsn(0),
        watchd_source::Spill::new(&std::env::temp_dir()),
    );
    let sent: Vec<_> =
        (1..=5).map(|lsn| transaction(commit(lsn, 1), MEMORY_BYTES_MAX / 4)).collect();
    for (lsn, batch) in (1..).zip(&sent) {
        append(&feed, batch.clone(), lsn, commit(lsn, 1));
        assert!(feed.state().memory_bytes <= MEMORY_BYTES_MAX);
    }
    for (number, batch) in (0..).zip(&sent) {
        assert!(feed.slice(number, Lsn(0), |_| true).unwrap().chunks[0].load().unwrap() == *batch);
    }
}
