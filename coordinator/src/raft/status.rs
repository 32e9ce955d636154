//! What a member tells the others about itself.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::ensure;
use serde::{Deserialize, Serialize};
use watchd_proto::transport::endpoint;

use super::types::{GroupId, MemberId, Membership, StoredMembership, group_of};

/// A member's `--advertise` and `--peers`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct PeerConfig {
    pub address: String,
    /// Whom it asks while it is empty. It takes part in founding only if it is among them.
    pub peers: BTreeSet<String>,
}

impl PeerConfig {
    pub fn new(address: String, peers: Vec<String>) -> anyhow::Result<Self> {
        for peer in &peers {
            ensure!(endpoint(peer).is_some(), "the peer {peer:?} is not of the form HOST:PORT");
        }
        let listed = peers.len();
        let mut peers = BTreeSet::from_iter(peers);
        ensure!(peers.len() == listed, "an address is listed twice among the peers");
        if peers.is_empty() {
            peers.insert(address.clone());
        }
        Ok(Self { address, peers })
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct MemberStatus {
    pub id: MemberId,
    #[serde(rename = "seat")]
    pub config: PeerConfig,
    pub log_len: u64,
    /// The last membership in its log, which may not be committed.
    pub latest: StoredMembership,
    pub committed: StoredMembership,
    /// It leads, and hears from a quorum.
    pub leads: bool,
    /// It has listened for long enough to say that no running group counts on its address.
    pub unclaimed: bool,
}

impl MemberStatus {
    pub fn membership(&self) -> &Membership {
        self.latest.membership()
    }

    /// `None` while it is empty, which is to have no entry.
    pub fn group(&self) -> Option<GroupId> {
        group_of(self.membership())
    }
}

/// What each address says of itself, or why it does not.
pub(super) type Statuses = BTreeMap<String, Result<MemberStatus, String>>;
