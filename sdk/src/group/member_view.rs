//! What this member knows of its group, and so where a read of each key belongs.

use std::collections::BTreeMap;
use std::sync::Arc;

use watchd_net::clock;
use watchd_proto::{
    Epoch, GroupMap, Key, KeyCodec, KeyRange, Lease, Moment, Ownership, RangeId, SessionId,
};

use super::GroupRange;
use super::shard::Shard;

pub enum Phase<V> {
    /// The member has a new session, and has not seen itself in the group's map yet.
    Joining,
    Member(MemberView<V>),
    /// The member's session has ended, and it is asking for another.
    Lapsed,
    Left,
}

/// One session's view of the group.
pub struct MemberView<V> {
    pub me: SessionId,
    pub lease: Arc<Lease>,
    pub map: Arc<GroupMap>,
    pub shards: BTreeMap<RangeId, Arc<Shard<V>>>,
}

/// Where a read of some key belongs.
pub enum KeyRoute<V> {
    Local(Arc<Shard<V>>, Epoch),
    /// The key is being handed to this member.
    Incoming,
    /// Another member serves the key.
    Remote,
    /// No member has the key loaded.
    Unowned,
    /// The lease has lapsed, so the map may be out of date.
    Unknown,
}

impl<V: Send + Sync + 'static> Phase<V> {
    pub fn view(&self) -> Option<&MemberView<V>> {
        if let Phase::Member(view) = self { Some(view) } else { None }
    }

    pub fn route(&self, key: &Key, now: Moment) -> KeyRoute<V> {
        let view = match self {
            Phase::Member(view) => view,
            Phase::Joining => return KeyRoute::Incoming,
            Phase::Lapsed => return KeyRoute::Unknown,
            Phase::Left => return KeyRoute::Remote,
        };
        let range = view.map.ranges.get(&key.0);
        if let Some(shard) = view.serving_at(range, now) {
            return KeyRoute::Local(shard.clone(), range.epoch);
        }
        match view.map.server_of(&key.0) {
            _ if !view.lease.is_valid(now) => KeyRoute::Unknown,
            Some(server) if server == view.me => KeyRoute::Incoming,
            Some(_) => KeyRoute::Remote,
            None => KeyRoute::Unowned,
        }
    }

    pub fn serves(&self, key: &Key, epoch: Epoch) -> bool {
        self.view().is_some_and(|view| {
            let range = view.map.ranges.get(&key.0);
            range.epoch == epoch && view.serving(range).is_some()
        })
    }
}

impl<V: Send + Sync + 'static> MemberView<V> {
    pub fn serving(&self, range: &Ownership) -> Option<&Arc<Shard<V>>> {
        self.serving_at(range, clock::now())
    }

    /// The range's shard, if it passes the serve check. Every owner's answer comes through here twice:
    /// before it is read, and after.
    fn serving_at(&self, range: &Ownership, now: Moment) -> Option<&Arc<Shard<V>>> {
        let shard = self.shards.get(&range.id)?;
        range.may_serve(self.me, shard.serving(), &self.lease, now).then_some(shard)
    }

    /// Whether the member has been given its share, and serves all of it.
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
