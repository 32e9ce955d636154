//! One cache: the real `Lease` and `Tenure`, driven as the SDK drives them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use rand::RngExt;
use watchd_proto::pb::handoff_request::Step;
use watchd_proto::pb::renew_request::Report;
use watchd_proto::{Epoch, GroupMap, Lease, Moment, RangeId, SessionId, Version, pb};
use watchd_sdk::internal::{Duty, Tenure};

use super::{Event, LEASE, Link, Map, Outside, Process, Reply, Request};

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
    tenure: Tenure,
    held: Option<Version>,
}

impl Member {
    pub fn start(outside: &mut Outside, delay: Duration) -> Self {
        let (process, clock_rate) = (
            outside.cuts.len(),
            CLOCK_RATES[outside.agenda.random.random_range(0..CLOCK_RATES.len())],
        );
        outside.cuts.push(Default::default());
        outside.agenda.after(delay, Event::MemberTimer(process));
        let (paused_until, is_leaving, map, session, asked, renew_at) = Default::default();
        Self { process, paused_until, is_leaving, clock_rate, map, session, asked, renew_at }
    }

    fn clock(&self, now: Duration) -> Moment {
        Moment(1 + now.mul_f64(self.clock_rate).as_nanos() as u64)
    }

    /// What it would answer under now. A paused one counts: it may wake at any instant.
    pub fn serves(&self, key: u8, now: Duration) -> Option<(SessionId, Epoch, Version)> {
        let (session, range) = (self.session.as_ref()?, self.map.as_ref()?.ranges.get(&[key]));
        let Shard { tenure, held } = session.shards.get(&range.id)?;
        let admitted =
            range.admits(session.id, tenure.serving?) && session.lease.is_valid(self.clock(now));
        held.filter(|_| admitted).map(|version| (session.id, range.epoch, version))
    }

    pub fn handle(&mut self, event: Event, outside: &mut Outside) {
        if let Some(rest) =
            self.paused_until.checked_sub(outside.agenda.now).filter(|rest| !rest.is_zero())
        {
            // What has piled up is then handled in any order.
            let jitter = outside.agenda.millis(0..5);
            return outside.agenda.after(rest + jitter, event);
        }
        let is_news =
            !matches!(event, Event::ToMember(_, Reply::Changes(..) | Reply::Renewed { .. }));
        match event {
            Event::ToMember(_, reply) => self.hear(reply),
            _ => self.on_timer(outside),
        }
        self.act(outside, is_news);
    }

    fn hear(&mut self, reply: Reply) {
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
                    session.shards.get_mut(&range).filter(|shard| shard.held < Some(version))
                {
                    shard.held = Some(version);
                }
            }
            (Reply::Barrier(range, granted, version), Some(session)) => {
                session
                    .shards
                    .entry(range)
                    .and_modify(|shard| shard.tenure.learn_barrier(granted, version));
            }
            _ => {}
        }
    }

    fn on_timer(&mut self, outside: &mut Outside) {
        let (now, process) = (outside.agenda.now, self.process);
        let (sent, is_due) = (self.clock(now), now >= self.renew_at);
        outside.agenda.within(20..300, Event::MemberTimer(process));
        for range in self.session.iter().flat_map(|session| session.shards.keys()) {
            outside.reply(process, Link::FromNodes, Reply::Changes(*range, outside.source()));
        }
        match &self.session {
            Some(session) if is_due => {
                let request =
                    pb::RenewRequest { session: session.id.0, report: Some(session.report(sent)) };
                outside.ask(process, Request::Renew { request: request.into(), sent });
                self.renew_at = now + RENEWAL_PAUSE;
            }
            None if is_due => {
                let highest_seen = self.map.as_ref().map_or(0, |map| map.revision);
                outside.ask(process, Request::Open { highest_seen, sent });
                (self.asked, self.renew_at) = (Some(sent), now + RENEWAL_PAUSE);
            }
            _ => {}
        }
    }

    /// Follows its map, and sends what is due if `may_send`.
    fn act(&mut self, outside: &mut Outside, may_send: bool) {
        let (Some(session), Some(map), process) = (&mut self.session, &self.map, self.process)
        else {
            return;
        };
        let me = session.id;
        if map.revision <= me.0 {
            return;
        }
        let owns_some = map.ranges.values().any(|range| range.owner == Some(me));
        if map.members.get(&me).is_none_or(|member| member.leaving && !owns_some) {
            (self.session, self.is_leaving) = (None, false);
            return outside.ask(process, Request::Close(me));
        }
        let ours = || {
            map.holdings()
                .map(|(_, range)| range)
                .filter(|range| [range.owner, range.next].contains(&Some(me)))
        };
        session.shards.retain(|id, _| ours().any(|range| range.id == *id));
        let mut steps = Vec::from_iter(
            (self.is_leaving && !map.members[&me].leaving).then_some(Step::Leave(true)),
        );
        for range in ours() {
            let Shard { tenure, held } = session.shards.entry(range.id).or_default();
            match tenure.decide(me, range, *held).filter(|_| may_send) {
                Some(Duty::Prepare) => steps.push(Step::Prepared(range.id.0)),
                Some(Duty::Release(released)) => steps.push(Step::Released(released)),
                Some(Duty::Barrier(granted)) => outside.reply(
                    process,
                    Link::FromNodes,
                    Reply::Barrier(range.id, granted, outside.source()),
                ),
                None => {}
            }
        }
        for step in steps.into_iter().filter(|_| may_send) {
            outside.ask(
                process,
                Request::Handoff(pb::HandoffRequest { session: me.0, step: Some(step) }),
            );
        }
    }
}

impl Session {
    fn report(&self, now: Moment) -> Report {
        let copy = |(id, shard): (&RangeId, &Shard)| {
            let (version, serving) = (shard.held.map(Into::into), shard.tenure.serving.is_some());
            (
                id.0,
                pb::CopyReport {
                    version,
                    serving,
                    bytes: shard.held.map_or(0, |_| 1000),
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
