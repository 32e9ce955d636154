//! The replay horizon, and each running sink's lag against it, as `status` shows them.

use std::fmt;
use std::time::Duration;

use serde::Serialize;
use watchd_proto::faults::wall_clock;
use watchd_proto::{GroupMap, Lsn, Topology, Version, pb, time_of};

use super::groups::copy_of;
use super::size;

/// From where every node that has some of these tables can replay them.
#[derive(Serialize)]
pub struct Horizon {
    time: String,
    version: String,
    #[serde(skip)]
    at: Version,
}

impl Horizon {
    pub fn of(
        status: &pb::StatusResponse,
        topology: &Topology,
        wanted: impl Fn(&str) -> bool,
    ) -> Option<Self> {
        let tables = topology.tables.iter().filter(|(name, _)| wanted(&name.to_string()));
        let horizons = tables.flat_map(|(_, table)| {
            status.reports.values().filter_map(|report| report.horizons.get(&table.id.0))
        });
        let horizon = horizons.copied().reduce(pb::Horizon::and)?;
        let at = Version { history: topology.history(), lsn: Lsn(horizon.lsn) };
        let time = humantime::format_rfc3339_micros(time_of(horizon.time_micros)).to_string();
        Some(Self { time, version: at.to_string(), at })
    }
}

impl fmt::Display for Horizon {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (version {})", self.time, self.version)
    }
}

#[derive(Serialize)]
pub struct Sink {
    /// Its group's.
    pub name: String,
    tables: Vec<String>,
    active: Vec<String>,
    standbys: Vec<String>,
    /// That of the range that is furthest behind. `None` until each has a cursor.
    version: Option<String>,
    /// The WAL between that and the reader.
    lag_bytes: Option<u64>,
    /// The age of the oldest change that it has met and not committed.
    lag_seconds: Option<u64>,
    horizon: Option<Horizon>,
    /// The WAL between the horizon and its version. `None` if it is not ahead of the horizon.
    margin_bytes: Option<u64>,
    /// It needs changes that some node no longer has.
    behind_horizon: bool,
    problem: Option<String>,
}

impl Sink {
    /// `None` for a group of caches.
    pub fn new(
        map: &GroupMap,
        group: &pb::GroupStatus,
        status: &pb::StatusResponse,
        topology: &Topology,
        received: Option<u64>,
    ) -> Option<Self> {
        group.reports.values().find(|report| report.sink)?;
        let copies = || map.ranges.values().map(|range| copy_of(group, range.owner, range));
        let oldest =
            copies().map(|copy| copy?.version).min_by_key(|at| at.map(|at| (at.history, at.lsn)));
        let version = oldest.flatten().map(Version::from);
        let (active, standbys): (Vec<_>, Vec<_>) = map.members.values().partition(|member| {
            map.ranges
                .values()
                .any(|range| range.owner.is_some_and(|owner| owner.0 == member.session))
        });
        let tables = active.first().or(standbys.first())?.tables.clone();
        let horizon =
            Horizon::of(status, topology, |name| tables.iter().any(|table| table == name));
        let margin = version.zip(horizon.as_ref()).map(|(version, horizon)| {
            (version >= horizon.at).then(|| version.lsn.0 - horizon.at.lsn.0)
        });
        let pending = copies().flatten().filter_map(|copy| copy.pending_micros).min();
        let problem =
            copies().flatten().map(|copy| copy.problem.clone()).find(|problem| !problem.is_empty());
        let age =
            |micros| wall_clock().duration_since(time_of(micros)).unwrap_or_default().as_secs();
        let addresses = |members: Vec<&pb::Member>| {
            members.iter().map(|member| member.address.clone()).collect()
        };
        let current = version.filter(|version| version.history == topology.history());
        Some(Self {
            name: map.name.clone(),
            tables,
            active: addresses(active),
            standbys: addresses(standbys),
            version: version.map(|version| version.to_string()),
            lag_bytes: current
                .zip(received)
                .map(|(version, end)| end.saturating_sub(version.lsn.0)),
            lag_seconds: pending.map(age).or(current.filter(|_| problem.is_none()).map(|_| 0)),
            horizon,
            margin_bytes: margin.flatten(),
            behind_horizon: margin == Some(None),
            problem,
        })
    }
}

impl fmt::Display for Sink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let or_none = |members: &[String]| {
            if members.is_empty() { "none".into() } else { members.join(", ") }
        };
        writeln!(f, "sink {} of {}", self.name, self.tables.join(", "))?;
        writeln!(f, "  active {}; standing by {}", or_none(&self.active), or_none(&self.standbys))?;
        let age = self.lag_seconds.map(Duration::from_secs).map(humantime::format_duration);
        let age = age.map(|age| format!(" and {age}")).unwrap_or_default();
        let margin = match self.behind_horizon {
            true => "BEHIND THE REPLAY HORIZON".into(),
            false => format!("{} ahead of the replay horizon", size(self.margin_bytes)),
        };
        match &self.version {
            Some(version) => {
                writeln!(f, "  at version {version}, lag {}{age}, {margin}", size(self.lag_bytes))?
            }
            None => writeln!(f, "  no cursor yet")?,
        }
        self.problem.iter().try_for_each(|problem| writeln!(f, "  STUCK: {problem}"))
    }
}
