//! Every interleaving of a small group, on the coordinator's and the member's own decisions.
//!
//! Two members share two keys. Maps and reports arrive late, copies lag, and the leader moves,
//! splits, merges and expires at will, a few times. Whoever may serve a key does so in every state.

use std::collections::{BTreeMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::LazyLock;
use std::time::Duration;

use super::{HandoffAction, HandoffState};
use crate::pb::handoff_request::Step;
use crate::{
    Counter, Floor, GroupMap, History, Key, Lease, Lsn, Moment, RangeId, SessionId, Version, pb,
};

const KEYS: [&[u8]; 2] = [&[], &[1]];
const MEMBERS: [SessionId; 2] = [SessionId(1), SessionId(2)];
const HISTORY: History = History(1);
const LEADER_STEPS: u8 = 2;

/// A member's clock shows one of two times: `START`, or `LEASE_END`.
const START: Moment = Moment(0);
const LEASE_END: Moment = Moment(1);
static LEASE: LazyLock<Lease> = LazyLock::new(|| {
    let lease = Lease::default();
    lease.extend(START, Duration::from_nanos(LEASE_END.0));
    lease
});

/// A safeguard to take away, to show that the search can fail.
#[derive(Clone, Copy, PartialEq)]
enum Without {
    Nothing,
    Floors,
    Leases,
}

#[derive(Clone)]
struct Member {
    id: SessionId,
    now: Moment,
    /// The last map that it has received.
    map: GroupMap,
    shards: BTreeMap<RangeId, Shard>,
}

#[derive(Clone, Default)]
struct Shard {
    handoff: HandoffState,
    loaded: Option<u64>,
    in_flight: Option<Step>,
}

#[derive(Clone)]
struct World {
    map: GroupMap,
    ids: Counter,
    source: u64,
    served: [u64; 2],
    members: [Member; 2],
    leader_steps: u8,
}

type Change<'a> = &'a dyn Fn(&mut World);

fn at(lsn: u64) -> Version {
    Version { history: HISTORY, lsn: Lsn(lsn) }
}

impl Member {
    /// `None` once its lease is over. From then on it does nothing but try to serve.
    fn live_map(&self) -> Option<&GroupMap> {
        (self.now < LEASE_END).then_some(&self.map)
    }

    fn receive(&mut self, map: &GroupMap, without: Without) {
        self.shards = map
            .assigned_to(self.id)
            .map(|(_, range)| (range.id, self.shards.remove(&range.id).unwrap_or_default()))
            .collect();
        self.map = map.clone();
        if without == Without::Floors {
            self.map.ranges.values_mut().for_each(|range| range.floor = Floor::Version(at(0)));
        }
    }

    /// A report is sent again for as long as it is due.
    fn decide(&mut self, source: u64) {
        for (_, range) in self.map.ranges_and_parts().filter(|_| self.now < LEASE_END) {
            let Some(Shard { handoff, loaded, in_flight }) = self.shards.get_mut(&range.id) else {
                continue;
            };
            match handoff.decide(self.id, range, loaded.map(at)) {
                Some(HandoffAction::Prepare) => *in_flight = Some(Step::Prepared(range.id.0)),
                Some(HandoffAction::Release(released)) => {
                    *in_flight = Some(Step::Released(released))
                }
                Some(HandoffAction::Barrier(epoch)) => handoff.record_barrier(epoch, at(source)),
                None => {}
            }
        }
    }

    fn serves(&self, key: &[u8]) -> Option<u64> {
        let range = self.map.ranges.get(key);
        let Shard { handoff, loaded, .. } = self.shards.get(&range.id)?;
        loaded.filter(|_| range.may_serve(self.id, handoff.serving(), &LEASE, self.now))
    }
}

impl World {
    /// The first member serves every range.
    fn new(cuts: &[&'static [u8]]) -> Self {
        let role = pb::MemberRole {
            cuts: cuts.iter().map(|cut| (*cut).into()).collect(),
            ..Default::default()
        };
        let mut ids = Counter(10);
        let mut map = GroupMap::new(&role, &mut ids);
        MEMBERS
            .into_iter()
            .for_each(|id| map.join(id, String::new(), role.clone(), &mut ids).unwrap());
        for range in map.ranges.values_mut() {
            range.owner = Some(MEMBERS[0]);
            range.floor = Floor::Version(at(0));
        }
        let mut members =
            MEMBERS.map(|id| Member { id, now: START, map: map.clone(), shards: BTreeMap::new() });
        members.iter_mut().for_each(|member| member.receive(&map, Without::Nothing));
        members[0].shards.values_mut().for_each(|shard| shard.loaded = Some(0));
        members[0].decide(0);
        Self { map, ids, source: 0, served: [0; 2], members, leader_steps: LEADER_STEPS }
    }

    fn successors(&self, without: Without) -> Vec<World> {
        let mut next = Vec::new();
        let mut after = |change: Change| {
            next.push(self.clone());
            change(next.last_mut().unwrap());
        };
        after(&|world| world.source = 1);
        for (index, member) in self.members.iter().enumerate() {
            if member.live_map().is_some() {
                after(&|world| world.members[index].receive(&world.map, without));
            }
            for (id, shard) in &member.shards {
                if member.live_map().is_some() && shard.loaded != Some(self.source) {
                    after(&|world| {
                        world.members[index].shards.get_mut(id).unwrap().loaded = Some(world.source)
                    });
                }
                if let Some(step) = shard.in_flight {
                    after(&|world| world.map.step(member.id, step, HISTORY, &mut world.ids));
                }
            }
        }
        if self.leader_steps > 0 {
            self.lead(without, &mut |change| {
                after(&|world| {
                    world.leader_steps -= 1;
                    change(world);
                })
            });
        }
        next
    }

    fn lead(&self, without: Without, after: &mut dyn FnMut(Change)) {
        for to in [None, Some(MEMBERS[0]), Some(MEMBERS[1])] {
            for range in self.map.ranges.values() {
                after(&|world| world.map.direct(&[(range.id, to)], &mut world.ids));
            }
            let mut parts = vec![(Key::default(), Some(MEMBERS[1])), (KEYS[1].to_vec().into(), to)];
            parts.truncate(3 - self.map.ranges.values().len());
            after(&|world| world.map.begin_reshape(parts.clone(), None, &mut world.ids));
        }
        after(&|world| world.map.abandon_reshape(&mut world.ids));
        for (index, id) in MEMBERS.into_iter().enumerate() {
            after(&|world| {
                if without != Without::Leases {
                    world.members[index].now = LEASE_END;
                }
                world.map.remove(id, &mut world.ids);
            });
        }
    }

    fn serve(&mut self) -> Result<(), &'static str> {
        for (key, served) in KEYS.into_iter().zip(&mut self.served) {
            match self.members.each_ref().map(|member| member.serves(key)) {
                [Some(_), Some(_)] => return Err("Exclusive"),
                [Some(version), None] | [None, Some(version)] if version < *served => {
                    return Err("Monotonic");
                }
                [first, second] => *served = first.or(second).unwrap_or(*served),
            }
        }
        Ok(())
    }

    /// Ids and epochs are only ever compared for equality, so they count by first appearance.
    fn fingerprint(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        let mut seen = Vec::new();
        let mut name = |id: u64| {
            seen.extend((!seen.contains(&id)).then_some(id));
            seen.iter().position(|known| *known == id)
        };
        (self.source, self.served, self.leader_steps).hash(&mut hasher);
        for map in [Some(&self.map), self.members[0].live_map(), self.members[1].live_map()] {
            map.map(|map| {
                (
                    map.members.keys().collect::<Vec<_>>(),
                    map.ranges.values().len(),
                    map.ranges_and_parts().count(),
                )
            })
            .hash(&mut hasher);
            for (_, range) in map.into_iter().flat_map(GroupMap::ranges_and_parts) {
                let floor =
                    if let Floor::Version(floor) = range.floor { Some(floor) } else { None };
                (
                    name(range.id.0),
                    name(range.epoch.0),
                    range.owner,
                    range.next,
                    range.prepared,
                    range.releasing,
                    floor,
                )
                    .hash(&mut hasher);
            }
        }
        for (id, Shard { handoff, loaded, in_flight }) in
            self.members.iter().flat_map(|member| &member.shards)
        {
            let epochs =
                [handoff.serving(), handoff.served, handoff.barrier.map(|(epoch, _)| epoch)];
            (
                name(id.0),
                loaded,
                epochs.map(|epoch| name(epoch?.0)),
                handoff.barrier.map(|(_, version)| version),
            )
                .hash(&mut hasher);
            let released = match in_flight {
                Some(Step::Released(step)) => Some((name(step.epoch), step.served)),
                _ => None,
            };
            (in_flight.is_some(), released).hash(&mut hasher);
        }
        hasher.finish()
    }
}

/// How many states there are, or the guarantee that one of them breaks.
fn explore(without: Without) -> Result<usize, &'static str> {
    let mut pending = vec![World::new(&[]), World::new(&KEYS[1..])];
    let mut seen = HashSet::new();
    while let Some(world) = pending.pop() {
        for mut next in world.successors(without) {
            next.members.iter_mut().for_each(|member| member.decide(next.source));
            next.serve()?;
            next.map.handoffs.clear();
            if seen.insert(next.fingerprint()) {
                pending.push(next);
            }
        }
    }
    Ok(seen.len())
}

#[test]
fn no_interleaving_gives_a_key_two_owners_or_takes_it_back() {
    let states = explore(Without::Nothing).unwrap();
    assert!(states > 10_000, "only {states} states were reached");
    println!("{states} states");
}

#[test]
fn each_safeguard_is_needed() {
    assert_eq!(explore(Without::Floors), Err("Monotonic"));
    assert_eq!(explore(Without::Leases), Err("Exclusive"));
}
