//! One cache: the real `Lease`, `HandoffState` and serve check, driven as the SDK drives them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use rand::RngExt;
use watchd_proto::pb::handoff_request::Step;
use watchd_proto::pb::renew_request::Report;
use watchd_proto::{
    Epoch, GroupMap, HandoffAction, HandoffState, Lease, Moment, RangeId, SessionId, Version, pb,
};

use super::{Channel, Environment, Event, LEASE, Map, Process, Reply, Request};

/// The slowest that the drift margin allows, a true clock, and a fast one.
const CLOCK_RATES: [f64; 3] = [1.0 / 1.0499, 1.0, 1.2];
const RENEWAL_PAUSE: Duration = Duration::from_millis(400);

pub struct Member {
    pub process: Process,
    pub paused_until: Duration,
    pub is_leaving: bool,
    clock_rate: f64,
    map: Option<Arc<GroupMap>>,
    session: Option<Session>,
    /// When it sent the one request for a session whose answer it still awaits.
    asked: Option<Moment>,
    renew_at: Duration,
}

struct Session {
    id: SessionId,
    lease: Lease,
    shards: BTreeMap<RangeId, Shard>,
}

#[derive(Default)]
struct Shard {
    handoff: HandoffState,
    loaded: Option<Version>,
}

impl Member {
    pub fn start(environment: &mut Environment, delay: Duration) -> Self {
        let process = environment.cuts.len();
        let clock_rate = CLOCK_RATES[environment.queue.random.random_range(0..CLOCK_RATES.len())];
        environment.cuts.push(Default::default());
        environment.queue.after(delay, Event::MemberTimer(process));
        Self {
            process,
            paused_until: Duration::ZERO,
            is_leaving: false,
            clock_rate,
            map: None,
            session: None,
            asked: None,
            renew_at: Duration::ZERO,
        }
    }

    fn clock(&self, now: Duration) -> Moment {
        Moment(1 + now.mul_f64(self.clock_rate).as_nanos() as u64)
    }

    /// What the member would answer under now. A paused member counts: it may wake at any instant.
    pub fn serves(&self, key: u8, now: Duration) -> Option<(SessionId, Epoch, Version)> {
        let session = self.session.as_ref()?;
        let range = self.map.as_ref()?.ranges.get(&[key]);
        let Shard { handoff, loaded } = session.shards.get(&range.id)?;
        let may_serve =
            range.may_serve(session.id, handoff.serving(), &session.lease, self.clock(now));
        loaded.filter(|_| may_serve).map(|version| (session.id, range.epoch, version))
    }

    pub fn handle(&mut self, event: Event, environment: &mut Environment) {
        if let Some(rest) =
            self.paused_until.checked_sub(environment.queue.now).filter(|rest| !rest.is_zero())
        {
            // What has piled up is then handled in any order.
            let jitter = environment.queue.millis(0..5);
            return environment.queue.after(rest + jitter, event);
        }
        let may_send =
            !matches!(event, Event::ToMember(_, Reply::Changes(..) | Reply::Renewed { .. }));
        match event {
            Event::ToMember(_, reply) => self.receive(reply),
            _ => self.on_timer(environment),
        }
        self.act(environment, may_send);
    }

    fn receive(&mut self, reply: Reply) {
        match (reply, &mut self.session) {
            (Reply::Opened { session: id, sent }, None)
                if self.asked.take_if(|asked| *asked == sent).is_some() =>
            {
                let session = self.session.insert(Session {
                    id,
                    lease: Lease::default(),
                    shards: BTreeMap::new(),
                });
                session.lease.extend(sent, LEASE);
            }
            (Reply::Renewed { session: id, sent }, Some(session)) if session.id == id => {
                session.lease.extend(sent, LEASE)
            }
            (Reply::Ended(id), Some(session)) if session.id == id => self.session = None,
            // A stream never goes back.
            (Reply::Map(Map(map)), _)
                if self.map.as_ref().is_none_or(|known| known.revision < map.revision) =>
            {
                self.map = Some(map)
            }
            (Reply::Changes(range, version), Some(session)) => {
                if let Some(shard) =
                    session.shards.get_mut(&range).filter(|shard| shard.loaded < Some(version))
                {
                    shard.loaded = Some(version);
                }
            }
            (Reply::Barrier(range, granted, version), Some(session)) => {
                session
                    .shards
                    .entry(range)
                    .and_modify(|shard| shard.handoff.record_barrier(granted, version));
            }
            _ => {}
        }
    }

    fn on_timer(&mut self, environment: &mut Environment) {
        let now = environment.queue.now;
        let process = self.process;
        let sent = self.clock(now);
        let is_due = now >= self.renew_at;
        environment.queue.within(20..300, Event::MemberTimer(process));
        for range in self.session.iter().flat_map(|session| session.shards.keys()) {
            environment.reply(
                process,
                Channel::FromNodes,
                Reply::Changes(*range, environment.source()),
            );
        }
        match &self.session {
            Some(session) if is_due => {
                let request =
                    pb::RenewRequest { session: session.id.0, report: Some(session.report(sent)) };
                environment.ask(process, Request::Renew { request: request.into(), sent });
                self.renew_at = now + RENEWAL_PAUSE;
            }
            None if is_due => {
                let highest_seen = self.map.as_ref().map_or(0, |map| map.revision);
                environment.ask(process, Request::Open { highest_seen, sent });
                self.asked = Some(sent);
                self.renew_at = now + RENEWAL_PAUSE;
            }
            _ => {}
        }
    }

    /// Follows its map, and sends what is due if `may_send`.
    fn act(&mut self, environment: &mut Environment, may_send: bool) {
        let process = self.process;
        let (Some(session), Some(map)) = (&mut self.session, &self.map) else {
            return;
        };
        let me = session.id;
        if map.revision <= me.0 {
            return;
        }
        let owns_some = map.ranges.values().any(|range| range.owner == Some(me));
        if map.members.get(&me).is_none_or(|member| member.leaving && !owns_some) {
            self.session = None;
            self.is_leaving = false;
            return environment.ask(process, Request::Close(me));
        }
        let assigned = || map.assigned_to(me).map(|(_, range)| range);
        session.shards.retain(|id, _| assigned().any(|range| range.id == *id));
        let mut steps = Vec::from_iter(
            (self.is_leaving && !map.members[&me].leaving).then_some(Step::Leave(true)),
        );
        for range in assigned() {
            let Shard { handoff, loaded } = session.shards.entry(range.id).or_default();
            match handoff.decide(me, range, *loaded).filter(|_| may_send) {
                Some(HandoffAction::Prepare) => steps.push(Step::Prepared(range.id.0)),
                Some(HandoffAction::Release(released)) => steps.push(Step::Released(released)),
                Some(HandoffAction::Barrier(granted)) => environment.reply(
                    process,
                    Channel::FromNodes,
                    Reply::Barrier(range.id, granted, environment.source()),
                ),
                None => {}
            }
        }
        for step in steps.into_iter().filter(|_| may_send) {
            environment.ask(
                process,
                Request::Handoff(pb::HandoffRequest { session: me.0, step: Some(step) }),
            );
        }
    }
}

impl Session {
    fn report(&self, now: Moment) -> Report {
        let copy = |(id, shard): (&RangeId, &Shard)| {
            let version = shard.loaded.map(Into::into);
            let serving = shard.handoff.serving().is_some();
            (
                id.0,
                pb::CopyReport {
                    version,
                    serving,
                    bytes: shard.loaded.map_or(0, |_| 1000),
                    ..Default::default()
                },
            )
        };
        Report::Member(pb::MemberReport {
            sink: false,
            copies: self.shards.iter().map(copy).collect(),
            lease_used_percent: self.lease.used_percent(now, LEASE),
        })
    }
}
