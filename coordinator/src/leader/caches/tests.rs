use watchd_proto::pb::handoff_request::Step;
use watchd_proto::pb::open_session_request::Role;
use watchd_proto::{KeyRange, pb};

use super::*;
use crate::state::tests::Script;

/// Members that do at once what they are told, over 64 one-byte keys.
struct Run {
    script: Script,
    caches: Caches,
    now: Instant,
    bytes_per_key: u64,
    load_of_key: fn(u8) -> u64,
    stuck: Option<SessionId>,
    /// It loads, but never reaches a floor.
    behind: Option<SessionId>,
    /// It loads nothing ahead of need.
    look_aside: Option<SessionId>,
    loads_begun: usize,
}

impl Run {
    fn new(bytes_per_key: u64) -> Self {
        Self {
            script: Script::founded(),
            caches: Caches::new(Policy::default()),
            now: Instant::now(),
            bytes_per_key,
            load_of_key: |_| 0,
            stuck: None,
            behind: None,
            look_aside: None,
            loads_begun: 0,
        }
    }

    fn join(&mut self, capacity_bytes: u64, ranges: u8) -> SessionId {
        let cuts = (1..ranges).map(|cut| vec![cut * (64 / ranges)].into()).collect();
        let role = pb::MemberRole { group: "g".into(), cuts, capacity_bytes, ..Default::default() };
        self.script.opened(Role::Member(role))
    }

    fn group(&self) -> &GroupMap {
        &self.script.state.groups["g"]
    }

    fn keys_in(keys: &KeyRange) -> Vec<u8> {
        (0..64).filter(|key| keys.contains(&[*key])).collect()
    }

    fn keys_of(&self, member: Option<SessionId>) -> Vec<u8> {
        (0..64).filter(|key| self.group().ranges.get(&[*key]).owner == member).collect()
    }

    /// Loads what fits, as the SDK does, and releases what it must.
    fn act(&mut self, me: SessionId) {
        let group = self.group().clone();
        let mut room =
            Some(group.members[&me].capacity_bytes).filter(|c| *c > 0).unwrap_or(u64::MAX);
        let mut mine: Vec<_> = group
            .ranges_and_parts()
            .filter(|(_, r)| [r.owner, r.next].contains(&Some(me)))
            .collect();
        mine.sort_by_key(|(_, range)| range.owner != Some(me) && !range.prepared);
        let mut report = pb::MemberReport::default();
        let mut steps = Vec::new();
        for (keys, range) in mine {
            let keys = Self::keys_in(&keys);
            let owned = range.owner == Some(me);
            let bytes =
                keys.len() as u64 * self.bytes_per_key * u64::from(self.look_aside != Some(me));
            let whole = owned || range.prepared || (bytes <= room && self.stuck != Some(me));
            let copy = pb::CopyReport {
                version: whole.then(Default::default),
                bytes: if whole {
                    bytes
                } else if self.stuck == Some(me) {
                    0
                } else {
                    room + 1
                },
                serving: owned && self.behind != Some(me),
                load: owned.then(|| keys.iter().copied().map(self.load_of_key).sum()),
                middle: Vec::from_iter(keys[1..].get((keys.len() - 1) / 2).copied()).into(),
                ..Default::default()
            };
            report.copies.insert(range.id.0, copy);
            room = room.saturating_sub(if whole { bytes } else { 0 });
            if owned && range.releasing {
                steps.push(Step::Released(pb::Released {
                    range: range.id.0,
                    epoch: range.epoch.0,
                    served: None,
                }));
            } else if range.next == Some(me) && whole && !range.prepared {
                steps.push(Step::Prepared(range.id.0));
                self.loads_begun += 1;
            }
        }
        self.caches.record_report(&group, me, report, self.now);
        steps.into_iter().for_each(|step| _ = self.script.step(me, step));
    }

    fn settle(&mut self) {
        for _ in 0..1000 {
            let before = self.group().revision;
            self.group().members.clone().into_keys().for_each(|member| self.act(member));
            for command in self.caches.plan(&self.script.state, self.now) {
                self.script.apply(command);
            }
            if self.group().revision == before {
                return;
            }
        }
        panic!("the group does not come to rest: {:#?}", self.group());
    }

    fn wait(&mut self, seconds: u64) {
        for _ in 0..seconds {
            self.now += Duration::from_secs(1);
            self.settle();
        }
    }
}

#[test]
fn a_joiner_takes_its_share_and_a_new_leader_moves_nothing() {
    let mut run = Run::new(1);
    let mut members: Vec<_> = (0..3).map(|_| run.join(0, 16)).collect();
    run.settle();
    members.push(run.join(0, 16));
    run.loads_begun = 0;
    run.settle();
    assert!(members.iter().all(|member| run.keys_of(Some(*member)).len() == 16));
    assert!(run.group().members.values().all(|member| member.settled));
    run.caches = Caches::new(Policy::default());
    run.wait(400);
    assert_eq!(run.loads_begun, 4);
}

#[test]
fn a_group_of_one_range_is_split_until_everyone_has_some() {
    let mut run = Run::new(1);
    let members: Vec<_> = (0..3).map(|_| run.join(0, 1)).collect();
    run.settle();
    assert!(members.iter().all(|member| (16..=24).contains(&run.keys_of(Some(*member)).len())));
}

#[test]
fn a_hot_spot_is_split_and_spread_and_merged_again_when_it_cools() {
    let mut run = Run::new(1);
    let members: Vec<_> = (0..4).map(|_| run.join(0, 16)).collect();
    run.settle();
    run.load_of_key = |key| if key < 4 { 10_000 } else { 0 };
    run.wait(100);
    for member in members {
        assert_eq!(run.keys_of(Some(member)).iter().filter(|key| **key < 4).count(), 1);
    }
    run.load_of_key = |_| 0;
    run.wait(1000);
    assert_eq!(run.group().ranges.values().len(), 16);
}

#[test]
fn the_survivors_of_half_the_members_take_only_what_fits() {
    let mut run = Run::new(100);
    let members: Vec<_> = (0..4).map(|_| run.join(2400, 16)).collect();
    run.settle();
    assert_eq!(run.keys_of(None), [] as [u8; 0]);
    let before = [0, 1].map(|index| run.keys_of(Some(members[index])));

    members[2..].iter().for_each(|member| _ = run.script.apply(Command::CloseSession(*member)));
    run.loads_begun = 0;
    run.wait(600);
    for (member, before) in members.iter().zip(before) {
        let now = run.keys_of(Some(*member));
        assert!(
            (20..=24).contains(&now.len()) && before.iter().all(|key| now.contains(key)),
            "{now:?}"
        );
    }
    assert!(run.loads_begun <= 4, "{} loads", run.loads_begun);

    run.join(10_000, 16);
    run.settle();
    assert_eq!(run.keys_of(None), [] as [u8; 0]);
}

#[test]
fn a_cold_start_with_too_little_room_fills_it_and_growth_is_shed() {
    let mut run = Run::new(100);
    let members: Vec<_> = (0..2).map(|_| run.join(1000, 1)).collect();
    for (bytes_per_key, expected_keys) in [(100, 8..=10), (200, 4..=5)] {
        run.bytes_per_key = bytes_per_key;
        run.wait(10);
        for member in &members {
            let keys = run.keys_of(Some(*member));
            assert!(expected_keys.contains(&keys.len()), "{keys:?} at {bytes_per_key}");
        }
    }
    assert!(run.group().members.values().all(|member| member.settled));
}

#[test]
fn a_member_that_cannot_load_is_passed_over_and_is_not_called_ready() {
    let mut run = Run::new(1);
    let leaver = run.join(0, 16);
    let healthy = run.join(0, 16);
    run.settle();
    let stuck = run.join(0, 16);
    run.stuck = Some(stuck);
    run.script.step(leaver, Step::Leave(true));
    run.wait(12);
    assert_eq!(run.keys_of(Some(healthy)).len(), 64);
    assert!(!run.group().members[&stuck].settled);

    run.stuck = None;
    run.wait(30);
    assert_eq!(run.keys_of(Some(stuck)).len(), 32);
    assert_eq!(run.caches.overdue(&run.script.state, run.now), []);
    assert_eq!(run.caches.overdue(&run.script.state, run.now + Duration::from_secs(7)), [leaver]);
}

#[test]
fn a_successor_that_needs_more_room_than_the_owner_is_not_tried_for_ever() {
    let mut run = Run::new(100);
    run.look_aside = Some(run.join(1000, 16));
    run.settle();
    let larger = run.join(1000, 16);
    run.wait(5);
    assert_eq!(run.keys_of(Some(larger)).len(), 8);
}

#[test]
fn a_range_is_taken_from_an_owner_that_never_serves_it() {
    let mut run = Run::new(1);
    let healthy = run.join(0, 16);
    run.behind = Some(run.join(0, 16));
    run.wait(12);
    assert_eq!(run.keys_of(Some(healthy)).len(), 64);
}
