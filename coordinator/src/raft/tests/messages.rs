//! The JSON of each call and answer, as earlier releases send and expect it.

use openraft::raft::{SnapshotResponse, TransferLeaderResponse, VoteResponse};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::raft::messages::{AppendResponse, Request, VoteRequest};
use crate::raft::status::MemberStatus;
use crate::raft::types::{Types, Vote};

#[track_caller]
fn assert_round_trip<T: Serialize + DeserializeOwned>(sent: Value) {
    let read: T = serde_json::from_str(&sent.to_string()).unwrap();
    assert_eq!(serde_json::to_value(read).unwrap(), sent);
}

#[test]
fn every_message_keeps_its_form() {
    let vote = json!({ "leader_id": { "term": 2, "voted_for": 7 }, "committed": true });
    let id = json!({ "leader_id": 2, "index": 5 });
    let member = json!({ "address": "a:1", "group": 1, "replaces": null });
    let membership = json!({ "configs": [[7]], "nodes": { "7": member } });
    let stored = json!({ "log_id": id, "membership": membership });
    let entries =
        [json!("Blank"), json!({ "Normal": "Settle" }), json!({ "Membership": membership })]
            .map(|payload| json!({ "log_id": id, "payload": payload }));
    let append =
        json!({ "vote": vote, "prev_log_id": id, "entries": entries, "leader_commit": id });
    let election = json!({ "vote": vote, "last_log_id": id, "leadership_transfer": true });
    let transfer = json!({ "from_leader": vote, "to_node_id": 8, "last_log_id": id });
    for message in [
        json!({ "Append": append }),
        json!({ "PreVote": election }),
        json!({ "Vote": election }),
        json!({ "TransferLeader": transfer }),
        json!("RolledBack"),
    ] {
        assert_round_trip::<Request>(json!({ "To": [1, 8, message] }));
    }
    assert_round_trip::<Request>(json!({ "Introduce": "Member" }));

    for answer in [json!("Success"), json!("Conflict"), json!({ "HigherVote": vote })] {
        assert_round_trip::<AppendResponse>(answer);
    }
    let granted = json!({ "vote": vote, "vote_granted": true, "last_log_id": id });
    assert_round_trip::<VoteResponse<Types>>(granted);
    assert_round_trip::<SnapshotResponse<Types>>(json!({ "vote": vote }));
    assert_round_trip::<TransferLeaderResponse<Types>>(json!({ "Ok": null }));
    assert_round_trip::<MemberStatus>(json!({
        "id": 7, "seat": { "address": "a:1", "peers": ["a:1"] }, "log_len": 6,
        "latest": stored, "committed": stored, "leads": true, "unclaimed": false,
    }));
}

#[test]
fn a_transfer_overrides_only_the_lease_of_the_leader_that_asked_for_it() {
    let asked_by = Vote::new_committed(2, 7);
    let mut sent = openraft::raft::VoteRequest::<Types>::new(Vote::new(3, 8), None);
    assert_eq!(VoteRequest::from(sent.clone()).received(asked_by), sent);
    sent.leadership_transfer_from = Some(asked_by);
    assert_eq!(VoteRequest::from(sent.clone()).received(asked_by), sent);
    let received = VoteRequest::from(sent).received(Vote::new_committed(1, 9));
    assert_eq!(received.leadership_transfer_from, None);
}
