//! A cache group, as `status` and `explain` show it.

use std::fmt;
use std::time::Duration;

use serde::Serialize;
use watchd_health::{CacheHealth, Health};
use watchd_proto::pb::handoff::Cause;
use watchd_proto::{GroupMap, KeyCodec, KeyRange, Ownership, SessionId, pb};

#[derive(Serialize)]
pub(super) struct Group {
    pub name: String,
    /// `None` for a sink's group.
    pub health: Option<Health>,
    pub members: Vec<Member>,
    pub ranges: Vec<Range>,
    /// Oldest first.
    pub handoffs: Vec<Handoff>,
}

#[derive(Serialize)]
pub(super) struct Member {
    pub address: String,
    /// `joining`, `ready` or `leaving`.
    pub state: &'static str,
    tables: Vec<String>,
    pub ranges: usize,
    pub bytes: u64,
    pub capacity_bytes: Option<u64>,
    /// Reads and changes a second.
    pub load: u64,
    pub problem: Option<String>,
}

#[derive(Serialize)]
pub struct Range {
    pub start: Vec<String>,
    epoch: u64,
    owner: Option<String>,
    next: Option<String>,
    state: RangeState,
    health: Option<Health>,
    pub(super) bytes: Option<u64>,
    pub(super) load: Option<u64>,
}

/// A range that is loading or unowned is read through the nodes.
#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum RangeState {
    Owned,
    Moving,
    Reshaping,
    Loading,
    Unowned,
}

#[derive(Serialize)]
pub struct Handoff {
    start: Vec<String>,
    epoch: u64,
    from: Option<String>,
    to: Option<String>,
    cause: &'static str,
    seconds_ago: Option<u64>,
}

/// A member's cuts are its own business: one that is no key must not hide the rest.
fn values(map: &GroupMap, key: &[u8]) -> Vec<String> {
    KeyCodec::of_kinds(&map.shard_key).describe(key).unwrap_or_else(|_| vec![format!("{key:02x?}")])
}

pub fn start_text(start: &[String]) -> String {
    if start.is_empty() { "the start".into() } else { format!("{start:?}") }
}

pub fn copy_of<'a>(
    status: &'a pb::GroupStatus,
    member: Option<SessionId>,
    range: &Ownership,
) -> Option<&'a pb::CopyReport> {
    status.reports.get(&member?.0)?.copies.get(&range.id.0)
}

impl Group {
    pub fn new(map: &GroupMap, status: &pb::GroupStatus, cache: Option<&CacheHealth>) -> Self {
        let range = |(index, (keys, range)): (usize, (KeyRange, &Ownership))| Range {
            health: cache.map(|cache| cache.ranges[index]),
            ..Range::new(map, status, &keys, range)
        };
        let member = |(id, member): (&SessionId, &pb::Member)| {
            let copies =
                || status.reports.get(&id.0).into_iter().flat_map(|report| report.copies.values());
            Member {
                address: member.address.clone(),
                state: match (member.leaving, member.settled) {
                    (true, _) => "leaving",
                    (false, true) => "ready",
                    (false, false) => "joining",
                },
                tables: member.tables.clone(),
                ranges: map.ranges.values().filter(|range| range.owner == Some(*id)).count(),
                bytes: copies().map(|copy| copy.bytes).fold(0, u64::saturating_add),
                capacity_bytes: Some(member.capacity_bytes).filter(|bytes| *bytes > 0),
                load: copies().filter_map(|copy| copy.load).fold(0, u64::saturating_add),
                problem: copies()
                    .map(|copy| copy.problem.clone())
                    .find(|problem| !problem.is_empty()),
            }
        };
        Self {
            name: map.name.clone(),
            health: cache.map(|cache| cache.health),
            members: map.members.iter().map(member).collect(),
            ranges: map.ranges.iter().enumerate().map(range).collect(),
            handoffs: status.handoffs.iter().map(|handoff| Handoff::new(map, handoff)).collect(),
        }
    }
}

impl Range {
    pub fn new(
        map: &GroupMap,
        status: &pb::GroupStatus,
        keys: &KeyRange,
        range: &Ownership,
    ) -> Self {
        Self {
            start: values(map, &keys.start.0),
            epoch: range.epoch.0,
            owner: map.address_of(range.owner).map(str::to_owned),
            next: map.address_of(range.next).map(str::to_owned),
            state: match (range.owner, range.next) {
                _ if map.is_reshaping(keys) => RangeState::Reshaping,
                (Some(_), None) if !range.releasing => RangeState::Owned,
                (Some(_), _) => RangeState::Moving,
                (None, Some(_)) => RangeState::Loading,
                (None, None) => RangeState::Unowned,
            },
            health: None,
            bytes: status.bytes.get(&range.id.0).copied(),
            load: copy_of(status, range.owner, range).and_then(|copy| copy.load),
        }
    }
}

impl Handoff {
    pub fn new(map: &GroupMap, handoff: &pb::Handoff) -> Self {
        let member = |address: &String| Some(address.clone()).filter(|address| !address.is_empty());
        Self {
            start: values(map, &handoff.start),
            epoch: handoff.epoch,
            from: member(&handoff.from),
            to: member(&handoff.to),
            cause: match handoff.cause() {
                Cause::Unspecified => "changed",
                Cause::Granted => "granted",
                Cause::Released => "released",
                Cause::Expired => "expired",
                Cause::Split => "split",
                Cause::Merged => "merged",
            },
            seconds_ago: handoff.age_millis.map(|millis| millis / 1000),
        }
    }
}

impl fmt::Display for Range {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "epoch {}  ", self.epoch)?;
        match (&self.owner, &self.next) {
            (Some(owner), Some(next)) => write!(f, "owner {owner}, moving to {next}"),
            (Some(owner), None) => match self.state {
                RangeState::Moving => write!(f, "owner {owner}, moving"),
                RangeState::Reshaping => write!(f, "owner {owner}, reshaping"),
                _ => write!(f, "owner {owner}"),
            },
            (None, Some(next)) => write!(f, "READ THROUGH THE NODES while {next} loads it"),
            (None, None) => write!(f, "READ THROUGH THE NODES: no member has room for it now"),
        }
    }
}

impl fmt::Display for Handoff {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let when = self.seconds_ago.map(Duration::from_secs);
        let when = when.map_or("before this leader".into(), |ago| {
            format!("{} ago", humantime::format_duration(ago))
        });
        let [from, to] = [&self.from, &self.to].map(|member| member.as_deref().unwrap_or("nobody"));
        write!(
            f,
            "{when}: from {} {}, {from} -> {to}, epoch {}",
            start_text(&self.start),
            self.cause,
            self.epoch
        )
    }
}
