//! A cache group, as `status` and `explain` show it.

use std::fmt;
use std::time::Duration;

use bytesize::ByteSize;
use serde::Serialize;
use watchd_proto::pb::handoff::Cause;
use watchd_proto::{GroupMap, KeyCodec, KeyRange, Ownership, SessionId, pb};

use super::size;

const HANDOFFS_PRINTED: usize = 5;

#[derive(Serialize)]
pub(super) struct Group {
    pub name: String,
    members: Vec<Member>,
    ranges: Vec<Range>,
    /// Oldest first.
    handoffs: Vec<Handoff>,
}

#[derive(Serialize)]
struct Member {
    address: String,
    /// `joining`, `ready` or `leaving`.
    state: &'static str,
    tables: Vec<String>,
    ranges: usize,
    bytes: u64,
    capacity_bytes: Option<u64>,
    /// Reads and changes a second.
    load: u64,
    problem: Option<String>,
}

#[derive(Serialize)]
pub struct Range {
    pub start: Vec<String>,
    epoch: u64,
    owner: Option<String>,
    next: Option<String>,
    /// `owned`, `moving`, `reshaping`, `loading` or `unowned`. The last two are read through the nodes.
    state: &'static str,
    bytes: Option<u64>,
    load: Option<u64>,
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
    pub fn new(map: &GroupMap, status: &pb::GroupStatus) -> Self {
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
            members: map.members.iter().map(member).collect(),
            ranges: map
                .ranges
                .iter()
                .map(|(keys, range)| Range::new(map, status, &keys, range))
                .collect(),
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
                _ if map.is_reshaping(keys) => "reshaping",
                (Some(_), None) if !range.releasing => "owned",
                (Some(_), _) => "moving",
                (None, Some(_)) => "loading",
                (None, None) => "unowned",
            },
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

impl fmt::Display for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "group {}", self.name)?;
        for Member { address, state, ranges, bytes, capacity_bytes, load, problem, .. } in
            &self.members
        {
            let capacity =
                capacity_bytes.map(|bytes| format!(" of {}", ByteSize(bytes))).unwrap_or_default();
            writeln!(
                f,
                "  member {address}: {state}, {ranges} ranges, {}{capacity}, {load}/s",
                ByteSize(*bytes)
            )?;
            problem.iter().try_for_each(|problem| writeln!(f, "    {problem}"))?;
        }
        for range in &self.ranges {
            let bytes = size(range.bytes);
            let load = range.load.map_or("?".into(), |load| load.to_string());
            writeln!(
                f,
                "  from {:<24} {bytes:>10} {load:>6}/s  {range}",
                start_text(&range.start)
            )?;
        }
        let latest = &self.handoffs[self.handoffs.len().saturating_sub(HANDOFFS_PRINTED)..];
        latest.iter().try_for_each(|handoff| writeln!(f, "  handoff {handoff}"))
    }
}

impl fmt::Display for Range {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "epoch {}  ", self.epoch)?;
        match (&self.owner, &self.next) {
            (Some(owner), Some(next)) => write!(f, "owner {owner}, moving to {next}"),
            (Some(owner), None) if self.state == "owned" => write!(f, "owner {owner}"),
            (Some(owner), None) => write!(f, "owner {owner}, {}", self.state),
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
