//! What this member may serve: the one place where ownership is checked.

use std::collections::BTreeMap;
use std::sync::Arc;

use watchd_net::clock;
use watchd_proto::{
    Epoch, GroupMap, Key, KeyCodec, KeyRange, Lease, Moment, Ownership, RangeId, SessionId,
};

use super::GroupRange;
use super::shard::Shard;

pub enum Phase<V> {
    /// It has a new session, and has not seen itself in the group's map yet.
    Joining,
    Member(Standing<V>),
    /// Its session has ended, and it is asking for another.
    Lapsed,
    Left,
}

/// One session's view of the group.
pub struct Standing<V> {
    pub me: SessionId,
    pub lease: Arc<Lease>,
    pub map: Arc<GroupMap>,
    pub shards: BTreeMap<RangeId, Arc<Shard<V>>>,
}

/// Where a read of some key belongs.
pub enum Place<V> {
    Here(Arc<Shard<V>>, Epoch),
    /// Here, in a moment.
    Coming,
    Elsewhere,
    /// No member has it loaded.
    Nowhere,
    Unknown,
}

impl<V: Send + Sync + 'static> Phase<V> {
    pub fn standing(&self) -> Option<&Standing<V>> {
        if let Phase::Member(standing) = self { Some(standing) } else { None }
    }

    pub fn place(&self, key: &Key, now: Moment) -> Place<V> {
        let standing = match self {
            Phase::Member(standing) => standing,
            Phase::Joining => return Place::Coming,
            Phase::Lapsed => return Place::Unknown,
            Phase::Left => return Place::Elsewhere,
        };
        let range = standing.map.ranges.get(&key.0);
        if let Some(shard) = standing.serving_at(range, now) {
            return Place::Here(shard.clone(), range.epoch);
        }
        match standing.map.server_of(&key.0) {
            _ if !standing.lease.is_valid(now) => Place::Unknown,
            Some(server) if server == standing.me => Place::Coming,
            Some(_) => Place::Elsewhere,
            None => Place::Nowhere,
        }
    }

    pub fn serves(&self, key: &Key, epoch: Epoch) -> bool {
        self.standing().is_some_and(|standing| {
            let range = standing.map.ranges.get(&key.0);
            range.epoch == epoch && standing.serving(range).is_some()
        })
    }
}

impl<V: Send + Sync + 'static> Standing<V> {
    pub fn serving(&self, range: &Ownership) -> Option<&Arc<Shard<V>>> {
        self.serving_at(range, clock::now())
    }

    /// The check that every owner's answer passes, before and after it is read.
    fn serving_at(&self, range: &Ownership, now: Moment) -> Option<&Arc<Shard<V>>> {
        let shard = self.shards.get(&range.id)?;
        (range.admits(self.me, shard.gate()) && self.lease.is_valid(now)).then_some(shard)
    }

    /// It has been given its share, and serves all of it.
    pub fn is_ready(&self) -> bool {
        let is_served = |range: &Ownership| {
            range.owner != Some(self.me) || range.releasing || self.serving(range).is_some()
        };
        self.map.members.get(&self.me).is_some_and(|me| me.settled)
            && self.map.ranges.values().all(is_served)
    }

    pub fn ranges(&self, shard_key: &KeyCodec) -> impl Iterator<Item = GroupRange> {
        let values = |key: &Key| shard_key.describe(&key.0).unwrap_or_default();
        self.map.ranges.iter().map(move |(keys, range): (KeyRange, &Ownership)| GroupRange {
            start: values(&keys.start),
            end: keys.end.as_ref().map(values),
            owner: self.map.address_of(range.owner).map(str::to_owned),
            epoch: range.epoch,
            version: self.serving(range).and_then(|shard| shard.copy.version()),
        })
    }
}
