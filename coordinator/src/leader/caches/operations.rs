//! What operators ask of a cache group.

use std::time::Instant;

use watchd_proto::pb::handoff_request;
use watchd_proto::{GroupMap, Key, KeyRange, pb};

use super::Caches;
use super::plan::{Plan, RANGES_MAX};
use crate::leader::Step;
use crate::leader::operations::check_first_key;
use crate::state::{Command, State};

fn group_named<'a>(state: &'a State, name: &str) -> Result<&'a GroupMap, String> {
    state.groups.get(name).ok_or_else(|| format!("no group is named {name:?}: see `watchd status`"))
}

pub fn evict(state: &State, pb::Evict { group, address }: &pb::Evict) -> Step {
    let members = state.groups.get(group).into_iter().flat_map(|group| group.members.values());
    match members.filter(|member| member.address == *address).min_by_key(|member| member.leaving) {
        None => Step::Done,
        Some(member) if member.leaving => Step::Wait(format!("{address} to hand off its ranges")),
        Some(member) => {
            let step = Some(handoff_request::Step::Leave(true));
            Step::Begin(Command::Handoff(pb::HandoffRequest { session: member.session, step }))
        }
    }
}

impl Caches {
    pub fn split(&self, state: &State, at: pb::GroupKey, now: Instant) -> Result<Step, String> {
        let group = group_named(state, &at.group)?;
        let cut = Key(at.key);
        let (keys, _) = group.ranges.locate(&cut.0);
        if keys.start == cut {
            return Ok(Step::Done);
        }
        check_first_key(&cut.0)?;
        if group.ranges.values().len() >= RANGES_MAX {
            return Err(format!(
                "the group has its limit of {RANGES_MAX} ranges: merge some first"
            ));
        }
        Ok(self.reshape(group, &keys, Some(&cut), now))
    }

    pub fn merge(&self, state: &State, at: pb::GroupKey, now: Instant) -> Result<Step, String> {
        let group = group_named(state, &at.group)?;
        let bounds: Vec<KeyRange> = group.ranges.iter().map(|(keys, _)| keys).collect();
        Ok(match bounds.array_windows().find(|[_, right]| right.start.0 == at.key) {
            None => Step::Done,
            Some([left, right]) => {
                let keys = KeyRange { start: left.start.clone(), end: right.end.clone() };
                self.reshape(group, &keys, None, now)
            }
        })
    }

    fn reshape(&self, group: &GroupMap, keys: &KeyRange, cut: Option<&Key>, now: Instant) -> Step {
        match Plan::new(self, group, now).reshape(keys, cut) {
            Some(command) => Step::Begin(Command::Direct(group.name.clone(), command)),
            None => {
                Step::Wait("the group's handoffs to end, and a member with room to load it".into())
            }
        }
    }
}
