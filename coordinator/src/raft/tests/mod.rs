mod group;
mod membership;
mod messages;
mod rollback;
mod samples;

use std::path::Path;
use std::time::Duration;

use group::*;
use openraft::StorageError;
use openraft::async_runtime::WatchReceiver;
use openraft::testing::log::{StoreBuilder, Suite};
use tempfile::TempDir;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use watchd_net::Dialer;
use watchd_proto::pb;

use super::config::ENTRIES_PER_SNAPSHOT;
use super::disk::{Disk, Record};
use super::founding::Notice;
use super::log_store::LogStore;
use super::state_machine::StateMachine;
use super::types::Types;
use super::*;
use crate::state::{Command, Outcome, State};

/// Takes a snapshot, and drops the whole log behind it.
async fn compact(member: &Consensus) {
    let metrics = || member.raft.metrics().borrow_watched().clone();
    let applied = eventually(async || {
        Some(metrics())
            .filter(|m| m.last_applied.map(|id| id.index) == m.last_log_index)?
            .last_applied
    })
    .await;
    member.raft.trigger().snapshot().await.unwrap();
    eventually(async || (metrics().snapshot >= Some(applied)).then_some(())).await;
    member.raft.trigger().purge_log(applied.index).await.unwrap();
    eventually(async || (metrics().purged >= Some(applied)).then_some(())).await;
}

async fn alone(directory: &TempDir, address: &str) -> (Consensus, u64) {
    let member = Consensus::start(directory.path(), address.into(), vec![], Dialer::default())
        .await
        .unwrap();
    let term = eventually(async || member.confirm().await.ok()).await;
    (member, term)
}

async fn refusal(directory: &Path, peers: &[&str]) -> String {
    let peers = peers.iter().map(|peer| peer.to_string()).collect();
    format!(
        "{:#}",
        Consensus::start(directory, "127.0.0.1:1".into(), peers, Dialer::default())
            .await
            .err()
            .unwrap()
    )
}

#[tokio::test]
async fn storage_passes_the_openraft_suite() {
    struct Stores;
    impl StoreBuilder<Types, LogStore, StateMachine, TempDir> for Stores {
        async fn build(&self) -> Result<(TempDir, LogStore, StateMachine), StorageError<Types>> {
            let directory = TempDir::new().unwrap();
            let disk = Disk::open(directory.path()).await.unwrap();
            Ok((directory, LogStore(disk.clone()), StateMachine::load(disk).await.unwrap()))
        }
    }
    Suite::test_all(Stores).await.unwrap();
}

#[tokio::test]
async fn a_group_outlives_its_leader_which_then_catches_up_by_snapshot() {
    let mut group = Group::founded().await;
    let (old, old_term) = group.leader().await;
    let redirect = group.member((old + 1) % 3).propose(Command::Settle).await;
    assert_eq!(redirect, Err(NotLeader { leader: Some(group.0[old].address.clone()) }));

    let leading = group.member(old).leading();
    assert_eq!(*leading.borrow(), Some(old_term));
    group.stop(old).await;
    assert_eq!(*leading.borrow(), None);
    assert!(group.leader().await.1 > old_term);
    assert_eq!(group.commit(Command::Settle).await, Outcome::Done);
    for survivor in [(old + 1) % 3, (old + 2) % 3] {
        compact(group.member(survivor)).await;
    }

    group.start(old).await;
    group.reaches(old, |state| state.settled).await;
    assert!(group.member(old).raft.get_snapshot().await.unwrap().is_some());
}

#[tokio::test]
async fn a_leader_without_a_quorum_neither_confirms_nor_commits() {
    let mut group = Group::founded().await;
    let (leader, _) = group.leader().await;
    group.stop((leader + 1) % 3).await;
    group.stop((leader + 2) % 3).await;
    let leader = group.member(leader);
    let (confirmed, proposed) = tokio::join!(leader.confirm(), leader.propose(Command::Settle));
    assert_eq!(confirmed, Err(NotLeader { leader: None }));
    assert_eq!(proposed, Err(NotLeader { leader: None }));
}

#[tokio::test]
async fn a_leader_hands_over_when_it_shuts_down() {
    let group = Group::founded().await;
    let (old, _) = group.leader().await;
    (0..3).for_each(|index| group.member(index).raft.runtime_config().elect(false));
    // This ends their reconcilers, which would also hold an election.
    for follower in [(old + 1) % 3, (old + 2) % 3] {
        group.member(follower).stopping.cancel();
    }
    group.member(old).shutdown().await;
    assert_ne!(group.leader().await.0, old);
}

#[tokio::test]
async fn the_best_placed_follower_stands_without_a_random_timeout() {
    let mut group = Group::founded().await;
    let (old, _) = group.leader().await;
    (0..3).for_each(|index| group.member(index).raft.runtime_config().elect(false));
    group.stop(old).await;
    assert_ne!(group.leader().await.0, old);
}

#[tokio::test]
async fn founding_waits_until_every_peer_is_there_and_agrees() {
    let mut group = Group::new();
    group.start(1).await;
    group.start(0).await;
    let awaits_third = async |group: &Group, reason: &str| {
        group.says(0, &format!("{}, which {reason}", group.0[2].address)).await;
        assert!(!group.member(0).is_member());
        assert!(group.is_empty(0).await && group.is_empty(1).await);
    };
    awaits_third(&group, "does not answer").await;
    let shorter_list = vec![group.0[1].address.clone(), group.0[2].address.clone()];
    group.start_with(2, shorter_list).await.unwrap();
    awaits_third(&group, "was given other peers").await;

    for index in [2, 0] {
        group.stop(index).await;
        group.start(index).await;
    }
    group.commit(FOUND).await;
}

#[tokio::test]
async fn a_founder_that_stops_before_its_first_election_resumes() {
    let mut group = Group::new();
    let mut members = std::collections::BTreeMap::new();
    for index in (0..3).rev() {
        group.start(index).await;
        let address = group.0[index].address.clone();
        let node = types::Member { address, group: 1, replaces: None };
        members.insert(*group.member(index).raft.node_id(), node);
        if index == 0 {
            group.member(0).raft.initialize(members.clone()).await.unwrap();
        }
        group.stop(index).await;
    }
    for index in 0..3 {
        group.start(index).await;
    }
    group.commit(FOUND).await;
    group.reaches(2, |state| state.topology.cluster != 0).await;
}

#[tokio::test]
async fn a_founder_that_loses_its_disk_after_the_first_votes_founds_again() {
    let mut group = Group::new();
    for index in [1, 2] {
        group.start(index).await;
        let request = openraft::raft::VoteRequest::new(types::Vote::new(1, u64::MAX), None);
        assert!(group.member(index).raft.vote(request).await.unwrap().vote_granted);
    }
    group.start(0).await;
    group.commit(FOUND).await;
    group.consists_of(&[0, 1, 2]).await;
}

#[tokio::test]
async fn a_group_of_one_restarts_with_its_state_under_another_address() {
    let directory = TempDir::new().unwrap();
    let (member, first_term) = alone(&directory, "127.0.0.1:1").await;
    member.propose(FOUND).await.unwrap();
    compact(&member).await;
    let role = pb::open_session_request::Role::Node(pb::NodeRole::default());
    let request = pb::OpenSessionRequest { role: Some(role), ..Default::default() };
    let opened = member.propose(Command::OpenSession { request, lease_millis: 1 }).await;
    let Ok(Outcome::Opened(session)) = opened else { panic!("{opened:?}") };
    assert!(member.state().borrow().sessions.contains_key(&session));
    member.shutdown().await;

    let (member, term) = alone(&directory, "127.0.0.1:2").await;
    assert!(term > first_term);
    let moved = || member.state().borrow().topology.coordinators == ["127.0.0.1:2"];
    eventually(async || moved().then_some(())).await;
    for (decided_in, survives) in [(first_term, true), (term, false)] {
        member.propose(Command::Expire { session, term: decided_in }).await.unwrap();
        assert_eq!(member.state().borrow().sessions.contains_key(&session), survives);
    }
}

#[tokio::test]
async fn a_storage_error_is_fatal() {
    let directory = TempDir::new().unwrap();
    let (member, _) = alone(&directory, "127.0.0.1:1").await;
    member.disk.close().await;
    assert!(member.propose(FOUND).await.is_err());
    let error = timeout(DEADLINE, member.failed()).await.unwrap();
    assert!(format!("{error:#}").contains("database is closed"), "{error:#}");
    eventually(async || member.leading().borrow().is_none().then_some(())).await;
}

#[tokio::test]
async fn a_start_that_cannot_work_says_why() {
    let directory = TempDir::new().unwrap();
    let path = directory.path();
    assert!(refusal(path, &["127.0.0.1:2", "127.0.0.1:2"]).await.contains("listed twice"));
    assert!(refusal(path, &["127.0.0.1"]).await.contains("HOST:PORT"));

    let (member, _) = alone(&directory, "127.0.0.1:1").await;
    assert!(refusal(path, &[]).await.contains("in use by another coordinator"));
    assert!(refusal(&path.join("CURRENT/below-a-file"), &[]).await.contains("must be writable"));
    member.shutdown().await;

    let mut group = Group::founded().await;
    group.stop(0).await;
    assert!(refusal(group.0[0].directory.path(), &[]).await.contains("the data directory of"));

    let disk = Disk::open(path).await.unwrap();
    let mut batch = rocksdb::WriteBatch::default();
    batch.put(Record::MemberId.key(), b"\x02{}");
    disk.write(batch).await.unwrap();
    disk.close().await;
    assert!(refusal(path, &[]).await.contains("upgrade this coordinator"));
}
