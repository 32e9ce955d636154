//! Lost disks, and changes of members.

use futures::future::join_all;

use super::*;

/// How far the rejoining of a member that was `old` has got, in `member`'s log.
async fn stage(member: &Consensus, old: types::MemberId) -> u8 {
    let own = member.local.status().await.unwrap();
    match own.membership() {
        membership if membership.get_node(&old).is_none() => 3,
        membership if crate::raft::membership::is_joint(membership) => 2,
        membership => membership.non_write_voter_ids().count() as u8,
    }
}

#[tokio::test]
async fn a_wiped_founder_or_leader_rejoins_under_a_new_id() {
    let mut group = Group::founded().await;
    let before = group.topology(0);
    for is_leader in [false, true] {
        let wiped = if is_leader { group.leader().await.0 } else { 0 };
        let old = group.member(wiped).local.id();
        group.wipe(wiped).await;
        group.start(wiped).await;
        assert_ne!(group.member(wiped).local.id(), old);
        group.consists_of(&[0, 1, 2]).await;
        assert_eq!(group.topology(wiped), before);
    }
}

#[tokio::test]
async fn rejoining_finishes_whoever_crashes_at_whichever_step() {
    #[derive(Clone, Copy, PartialEq)]
    enum Victim {
        Leader,
        Follower,
        Newcomer,
        NewcomersDisk,
    }
    let run = async |victim| {
        let mut group = Group::founded().await;
        for step in 1..=3 {
            let (leader, _) = group.leader().await;
            let wiped = (leader + 1) % 3;
            let follower = (leader + 2) % 3;
            let old = group.member(wiped).local.id();
            group.wipe(wiped).await;
            group.start(wiped).await;
            eventually(async || (stage(group.member(leader), old).await >= step).then_some(()))
                .await;
            let crashed = match victim {
                Victim::Leader => leader,
                Victim::Follower => follower,
                Victim::Newcomer | Victim::NewcomersDisk => wiped,
            };
            match victim {
                Victim::NewcomersDisk => group.wipe(crashed).await,
                _ => group.stop(crashed).await,
            }
            group.start(crashed).await;
            group.consists_of(&[0, 1, 2]).await;
        }
    };
    join_all([Victim::Leader, Victim::Follower, Victim::Newcomer, Victim::NewcomersDisk].map(run))
        .await;
}

#[tokio::test]
async fn a_wiped_member_does_not_stand_in_for_its_old_id() {
    let mut group = Group::founded().await;
    let (leader, _) = group.leader().await;
    let wiped = (leader + 1) % 3;
    let down = (leader + 2) % 3;
    group.stop(down).await;
    group.wipe(wiped).await;
    assert!(group.member(leader).confirm().await.is_err());
    group.start(wiped).await;
    group.says(wiped, "to take this member in").await;
    assert!(group.member(leader).confirm().await.is_err());
    assert!(group.is_empty(wiped).await && !group.member(wiped).is_member());

    group.start(down).await;
    group.consists_of(&[0, 1, 2]).await;
}

#[tokio::test]
async fn commands_alone_compact_the_log_and_a_wiped_member_gets_a_snapshot() {
    const AT_ONCE: u64 = 100;
    let mut group = Group::founded().await;
    group.commit(Command::Settle).await;
    for _ in 0..(2 * ENTRIES_PER_SNAPSHOT / AT_ONCE + 3) {
        join_all((0..AT_ONCE).map(|_| group.commit(Command::ForgetNode("gone".into())))).await;
    }
    for index in 0..3 {
        let purged = || group.member(index).raft.metrics().borrow_watched().purged;
        eventually(async || purged().filter(|id| id.index >= ENTRIES_PER_SNAPSHOT)).await;
    }
    let before = group.topology(group.leader().await.0);
    group.wipe(0).await;
    group.start(0).await;
    group.consists_of(&[0, 1, 2]).await;
    // Only a snapshot still has the first commands.
    assert!(group.member(0).state().borrow().settled);
    assert_eq!(group.topology(0), before);

    group.stop(0).await;
    group.start(0).await;
    assert!(group.member(0).state().borrow().settled);
}

#[tokio::test]
async fn a_lost_majority_is_reported_and_losing_every_disk_founds_anew() {
    let mut group = Group::founded().await;
    let before = group.member(2).local.group().await.unwrap();
    group.wipe(0).await;
    group.wipe(1).await;
    group.start(0).await;
    group.start(1).await;
    for index in 0..3 {
        let notice = group.says(index, "empty all their directories").await;
        assert!(matches!(notice, Notice::NeedsOperator(_)));
    }
    assert!(group.is_empty(0).await && group.is_empty(1).await);

    group.wipe(2).await;
    group.start(2).await;
    group.consists_of(&[0, 1, 2]).await;
    assert_ne!(group.member(2).local.group().await.unwrap(), before);
}

#[tokio::test]
async fn one_grows_to_three_and_its_founder_rejoins_with_no_peers_named() {
    let mut group = Group::new();
    group.start_with(0, vec![]).await.unwrap();
    group.commit(FOUND).await;
    assert!(group.change(None, Some(0)).await.unwrap_err().contains("only coordinator"));
    let alone = group.topology(0);
    for index in [1, 2] {
        group.start(index).await;
        group.says(index, "watchd membership add").await;
        group.change(Some(index), None).await.unwrap();
    }
    group.consists_of(&[0, 1, 2]).await;
    assert!(group.topology(0).revision > alone.revision);

    group.wipe(0).await;
    group.start_with(0, vec![]).await.unwrap();
    group.consists_of(&[0, 1, 2]).await;
    assert_eq!(group.topology(0).cluster, alone.cluster);
}

#[tokio::test]
async fn the_only_member_is_replaced() {
    let mut group = Group::new();
    group.start_with(0, vec![]).await.unwrap();
    group.commit(FOUND).await;
    group.start_with(1, group.addresses(&[0])).await.unwrap();
    group.change(Some(1), Some(0)).await.unwrap();
    group.consists_of(&[1]).await;
    group.says(0, "has been removed").await;
    assert_eq!(group.leader().await.0, 1);
}

#[tokio::test]
async fn a_removed_member_neither_returns_nor_disturbs() {
    let mut group = Group::founded().await;
    group.stop(0).await;
    group.start(3).await;
    group.change(Some(3), Some(0)).await.unwrap();
    group.consists_of(&[1, 2, 3]).await;
    let led = group.leader().await;

    // It missed all of that, and still takes itself for a voter.
    group.start(0).await;
    group.member(0).raft.trigger().elect(false).await.unwrap();
    group.says(0, "has been removed").await;
    group.stop(0).await;
    group.start(0).await;
    assert!(!group.member(0).is_member());
    assert!(group.change(Some(0), None).await.unwrap_err().contains("was a member before"));

    group.wipe(0).await;
    group.start(0).await;
    group.says(0, "watchd membership add").await;
    assert_eq!(group.leader().await, led);
    group.change(Some(0), None).await.unwrap();
    group.consists_of(&[0, 1, 2, 3]).await;
}

#[tokio::test]
async fn a_change_that_cannot_work_says_why() {
    let mut group = Group::founded().await;
    let refused = async |group: &Group, add, remove, why: &str| {
        let refusal = group.change(add, remove).await.unwrap_err();
        assert!(refusal.contains(why), "{refusal}");
    };
    refused(&group, None, Some(3), "is not a coordinator").await;
    refused(&group, Some(3), Some(4), "is not a coordinator").await;
    refused(&group, Some(1), None, "already a coordinator").await;
    refused(&group, Some(1), Some(1), "cannot replace itself").await;
    refused(&group, Some(3), None, "not reachable").await;

    group.stop(2).await;
    refused(&group, None, Some(1), "would lose its quorum").await;
    group.start_with(4, vec![]).await.unwrap();
    eventually(async || group.member(4).confirm().await.ok()).await;
    refused(&group, Some(4), None, "belongs to another cluster").await;

    group.change(None, Some(2)).await.unwrap();
    group.consists_of(&[0, 1]).await;
}

#[tokio::test]
async fn a_directory_from_another_cluster_is_refused_even_with_the_right_id() {
    let mut group = Group::founded().await;
    let before = group.topology(0);
    let id = group.member(2).local.id();
    group.wipe(2).await;
    let disk = Disk::open(group.0[2].directory.path()).await.unwrap();
    disk.put(Record::MemberId, id).await.unwrap();
    disk.close().await;
    let (other, _) = alone(&group.0[2].directory, "127.0.0.1:1").await;
    other.propose(Command::Found { unix_micros: 1000 }).await.unwrap();
    other.shutdown().await;

    group.start(2).await;
    group.commit(Command::Settle).await;
    group.says(group.leader().await.0, "that of another cluster").await;
    assert!(!group.member(2).state().borrow().settled);
    assert_eq!(group.topology(0), before);
}
