//! Whether each range of each cache group has an owner that keeps up.

use std::collections::BTreeMap;

use watchd_proto::{GroupMap, Ownership, pb};

use crate::cluster::owners_copy;
use crate::problem::{Problems, RootCause, argument};
use crate::state::PartHealth;
use crate::tables::upstream_root;
use crate::{Cluster, Health, Kind, Lag, Problem, State, TableHealth};

pub struct CacheHealth {
    /// That of its worst range.
    pub health: Health,
    /// In key order.
    pub ranges: Vec<Health>,
}

pub(crate) fn judge(
    cluster: &Cluster<'_>,
    source: &PartHealth,
    tables: &BTreeMap<String, TableHealth>,
    problems: &mut Problems,
) -> BTreeMap<String, CacheHealth> {
    let mut caches = BTreeMap::new();
    for (map, group) in cluster.groups.iter().filter(|(map, group)| !cluster.is_sink(map, group)) {
        let upstream =
            map.members.values().find_map(|it| upstream_root(source, tables, &it.tables));
        let cache = Cache { cluster, map, group, upstream };
        let ranges: Vec<Health> =
            map.ranges.values().map(|range| cache.judge_range(range, problems)).collect();
        let health = Health {
            state: ranges.iter().map(|range| range.state).min().unwrap_or(State::Ready),
            lag: Lag::worst(ranges.iter().map(|range| range.lag)),
        };
        caches.insert(map.name.clone(), CacheHealth { health, ranges });
    }
    caches
}

struct Cache<'a> {
    cluster: &'a Cluster<'a>,
    map: &'a GroupMap,
    group: &'a pb::GroupStatus,
    upstream: Option<RootCause>,
}

impl Cache<'_> {
    fn judge_range(&self, range: &Ownership, problems: &mut Problems) -> Health {
        let copy = owners_copy(self.group, range);
        let version = copy.and_then(|copy| copy.version);
        let lag = version.map_or(Lag::default(), |version| self.cluster.lag_at(version.into()));
        let error = copy.map_or("", |copy| &copy.problem);
        let (state, problem) = match self.map.address_of(range.owner) {
            None => (State::Unowned, self.unowned(range)),
            Some(_) if self.upstream.is_some() => {
                let cause = "changes do not arrive in time, so fresh reads wait or fail";
                (State::Stale, self.problem(Kind::CacheStuck, cause))
            }
            Some(owner) if !error.is_empty() => {
                (State::Stuck, self.stuck(owner, &format!("cannot go on: {error}")))
            }
            Some(owner) if lag.seconds >= Some(self.cluster.consumer_lag_seconds_max()) => {
                (State::Lagging, self.stuck(owner, "does not keep up with the source"))
            }
            Some(_) => return Health { state: State::Ready, lag },
        };
        problems.add_under(self.upstream, problem);
        Health { state, lag }
    }

    fn problem(&self, kind: Kind, cause: impl ToString) -> Problem {
        Problem::new(kind, "cache group", &self.map.name, cause)
    }

    fn unowned(&self, range: &Ownership) -> Problem {
        let unowned = |why: &str| {
            let cause = format!("some ranges have no owner and are read through the nodes: {why}");
            self.problem(Kind::CacheUnowned, cause)
        };
        match range.next {
            Some(_) => unowned("members are loading them")
                .fix("This ends by itself. If it does not, see what holds a key back:")
                .run(format!("watchd explain {} KEY", argument(&self.map.name))),
            None => unowned("no member has room for them now")
                .fix("Add members, or raise their capacity."),
        }
    }

    fn stuck(&self, owner: &str, what: &str) -> Problem {
        self.problem(Kind::CacheStuck, format!("member {owner} {what}"))
            .fix("See that member's log. To hand its ranges to the others, run:")
            .run(format!("watchd group evict {} {}", argument(&self.map.name), argument(owner)))
    }
}
