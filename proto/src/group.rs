//! A cache group: its members, and each range's owner and handoff.

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};

use crate::{Epoch, Key, KeyRange, Malformed, RangeId, RangeMap, SessionId, Version, pb};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GroupMap {
    pub name: String,
    pub revision: u64,
    pub shard_key: Vec<pb::Kind>,
    pub members: BTreeMap<SessionId, pb::Member>,
    pub ranges: RangeMap<Ownership>,
    pub reshape: Option<Reshape>,
    /// Recent handoffs, oldest first. They are not sent to members.
    pub handoffs: VecDeque<pb::Handoff>,
}

/// What a new owner must know before it serves, so that reads never go back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Floor {
    /// Inclusive: no earlier owner served anything above it.
    Version(Version),
    /// What was served is unknown, but a barrier begun after the grant is above it.
    #[default]
    NeedsBarrier,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ownership {
    pub id: RangeId,
    /// Rises whenever `owner` changes.
    pub epoch: Epoch,
    pub owner: Option<SessionId>,
    /// The member that is asked to load the range. It can be the owner only while `releasing`.
    pub next: Option<SessionId>,
    /// `next` has loaded it.
    pub prepared: bool,
    /// `owner` must stop serving. It stays set until the epoch rises.
    pub releasing: bool,
    pub floor: Floor,
}

/// A split or a merge: the parts are loaded, and then replace the ranges that they cover.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reshape {
    /// Sorted and adjacent. None has an owner yet.
    pub parts: Vec<(KeyRange, Ownership)>,
}

impl Reshape {
    pub fn keys(&self) -> KeyRange {
        let start = self.parts.first().map(|(keys, _)| keys.start.clone()).unwrap_or_default();
        KeyRange { start, end: self.parts.last().and_then(|(keys, _)| keys.end.clone()) }
    }
}

impl GroupMap {
    /// The ranges, and then the parts of a reshape.
    pub fn ranges_and_parts(&self) -> impl Iterator<Item = (KeyRange, &Ownership)> {
        let parts = self.reshape.iter().flat_map(|reshape| &reshape.parts);
        self.ranges.iter().chain(parts.map(|(keys, part)| (keys.clone(), part)))
    }

    /// The ranges and parts that `member` owns, or is asked to load.
    pub fn assigned_to(&self, member: SessionId) -> impl Iterator<Item = (KeyRange, &Ownership)> {
        self.ranges_and_parts()
            .filter(move |(_, range)| [range.owner, range.next].contains(&Some(member)))
    }

    pub fn is_reshaping(&self, keys: &KeyRange) -> bool {
        self.reshape.as_ref().is_some_and(|reshape| reshape.keys().covers(keys))
    }

    /// The member that serves `key`, or that has it loaded and is about to.
    pub fn server_of(&self, key: &[u8]) -> Option<SessionId> {
        let range = self.ranges.get(key);
        let mut parts = self.reshape.iter().flat_map(|reshape| &reshape.parts);
        let coming = parts.find(|(keys, _)| keys.contains(key)).map_or(range, |(_, part)| part);
        range.owner.filter(|_| !range.releasing).or(coming.next.filter(|_| coming.prepared))
    }

    pub fn address_of(&self, member: Option<SessionId>) -> Option<&str> {
        Some(&self.members.get(&member?)?.address)
    }
}

fn encode((keys, ownership): (KeyRange, &Ownership)) -> pb::GroupRange {
    pb::GroupRange {
        start: keys.start.0,
        id: ownership.id.0,
        epoch: ownership.epoch.0,
        owner: ownership.owner.unwrap_or_default().0,
        next: ownership.next.unwrap_or_default().0,
        prepared: ownership.prepared,
        releasing: ownership.releasing,
        floor: match ownership.floor {
            Floor::Version(version) => Some(version.into()),
            Floor::NeedsBarrier => None,
        },
    }
}

fn decode(range: pb::GroupRange) -> (Key, Ownership) {
    let session = |id: u64| (id != 0).then_some(SessionId(id));
    let ownership = Ownership {
        id: RangeId(range.id),
        epoch: Epoch(range.epoch),
        owner: session(range.owner),
        next: session(range.next),
        prepared: range.prepared,
        releasing: range.releasing,
        floor: range.floor.map_or(Floor::NeedsBarrier, |floor| Floor::Version(floor.into())),
    };
    (Key(range.start), ownership)
}

impl From<&GroupMap> for pb::Group {
    fn from(group: &GroupMap) -> Self {
        let reshape = |reshape: &Reshape| pb::Reshape {
            parts: reshape.parts.iter().map(|(keys, part)| encode((keys.clone(), part))).collect(),
            end: reshape.keys().end.map(|end| end.0),
        };
        Self {
            name: group.name.clone(),
            revision: group.revision,
            shard_key: group.shard_key.iter().map(|kind| (*kind).into()).collect(),
            members: group.members.values().cloned().collect(),
            ranges: group.ranges.iter().map(encode).collect(),
            reshape: group.reshape.as_ref().map(reshape),
        }
    }
}

impl TryFrom<pb::Group> for GroupMap {
    type Error = Malformed;

    fn try_from(group: pb::Group) -> Result<Self, Malformed> {
        let reshape = |pb::Reshape { parts, end }| {
            let starts = parts.iter().skip(1).map(|part| Some(part.start.clone()));
            let ends: Vec<_> = starts.chain([end]).collect();
            let parts = parts.into_iter().map(decode).zip(ends);
            let bounded =
                parts.map(|((start, part), end)| (KeyRange { start, end: end.map(Key) }, part));
            Reshape { parts: bounded.collect() }
        };
        Ok(Self {
            shard_key: group.shard_key().collect(),
            name: group.name,
            revision: group.revision,
            members: group.members.into_iter().map(|m| (SessionId(m.session), m)).collect(),
            ranges: group.ranges.into_iter().map(decode).collect::<Vec<_>>().try_into()?,
            reshape: group.reshape.map(reshape),
            handoffs: VecDeque::new(),
        })
    }
}
