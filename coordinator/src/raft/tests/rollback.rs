//! A member's directory is put back from an older copy.

use super::*;

/// Of a member that is stopped.
fn copy_of(member: &group::Member) -> TempDir {
    let copy = TempDir::new().unwrap();
    for file in member.directory.path().read_dir().unwrap().map(Result::unwrap) {
        std::fs::copy(file.path(), copy.path().join(file.file_name())).unwrap();
    }
    copy
}

#[tokio::test]
async fn a_follower_that_lacks_what_it_acknowledged_stops_and_rejoins_empty() {
    let mut group = Group::founded().await;
    let (leader, _) = group.leader().await;
    let [follower, other] = [(leader + 1) % 3, (leader + 2) % 3];
    group.stop(follower).await;
    let older = copy_of(&group.0[follower]);
    group.start(follower).await;
    // So this commits only with the follower, and the follower cannot be elected without it.
    group.stop(other).await;
    group.commit(Command::Settle).await;
    group.stop(follower).await;

    group.0[follower].directory = older;
    group.start(follower).await;
    let stopped = timeout(DEADLINE, group.member(follower).failed()).await.unwrap();
    assert!(stopped.to_string().contains("lacks entries"), "{stopped:#}");
    group.stop(follower).await;
    let refusal = group.start_with(follower, Vec::new()).await.unwrap_err();
    assert_eq!(refusal.to_string(), stopped.to_string());

    group.0[follower].directory = TempDir::new().unwrap();
    group.start(follower).await;
    group.start(other).await;
    group.consists_of(&[0, 1, 2]).await;
    group.reaches(follower, |state| state.settled).await;
}

#[tokio::test]
async fn a_majority_that_has_forgotten_an_id_never_draws_it_again() {
    let open_session = async |group: &Group| {
        let role = pb::open_session_request::Role::Node(pb::NodeRole::default());
        let request = pb::OpenSessionRequest { role: Some(role), ..Default::default() };
        group.commit(Command::OpenSession { request, lease_millis: 1 }).await;
        let state = group.member(group.leader().await.0).state().borrow().clone();
        pb::CounterValue { cluster: state.topology.cluster, counter: state.counter.0 }
    };
    let mut group = Group::founded().await;
    let kept = open_session(&group).await;
    let (leader, _) = group.leader().await;
    let [first, second] = [(leader + 1) % 3, (leader + 2) % 3];
    group.stop(leader).await;
    let older = copy_of(&group.0[leader]);
    group.stop(second).await;
    group.start(leader).await;
    let forgotten = open_session(&group).await;
    group.stop(first).await;
    group.stop(leader).await;

    group.0[leader].directory = older;
    group.start(leader).await;
    group.start(second).await;
    assert!(open_session(&group).await.counter > forgotten.counter);
    let state = group.member(group.leader().await.0).state().borrow().clone();
    assert!(crate::raft::rollback::has_had(&state, kept));
    assert!(!crate::raft::rollback::has_had(&state, forgotten));
}
