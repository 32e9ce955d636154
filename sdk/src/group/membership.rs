//! Keeps this process in its group: one session after another, and a shard for each range given.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tonic::Code;
use watchd_proto::pb::handoff_request::Step;
use watchd_proto::pb::open_session_request::Role;
use watchd_proto::pb::renew_request::Report;
use watchd_proto::{GroupMap, Ownership, RangeId, SessionId, pb};

use super::Router;
use super::shard::{Shard, Steward, report};
use super::standing::{Phase, Standing};
use crate::cache::tables::Recipe;
use crate::cluster::link::CALL_TIMEOUT;
use crate::cluster::patience::Setback;
use crate::cluster::session::Session;
use crate::projection::{Budget, Meter};
use crate::{Client, Error};

const RETRY_PAUSE: Duration = Duration::from_millis(100);

pub struct Membership<V> {
    pub address: String,
    pub role: pb::MemberRole,
    pub recipe: Arc<Recipe<V>>,
    pub budget: Arc<Budget>,
    pub router: Router,
    pub phase: watch::Sender<Phase<V>>,
    /// By the application, or by an operator.
    pub leaving: CancellationToken,
}

struct Held<V> {
    shard: Arc<Shard<V>>,
    ownership: watch::Sender<Ownership>,
    _steward: AbortOnDropHandle<()>,
}

impl<V: Send + Sync + 'static> Membership<V> {
    fn client(&self) -> &Client {
        &self.recipe.tables.client
    }

    pub async fn open_session(&self) -> Result<Session, Setback> {
        let link = self.client().link();
        let revision = self.router.maps.borrow().as_ref().map_or(0, |map| map.revision);
        let role = Role::Member(self.role.clone());
        let opened =
            Session::open(link, &self.address, role, revision.max(link.topology().revision));
        opened.await.map_err(|status| match status.code() {
            Code::FailedPrecondition | Code::InvalidArgument => {
                Error::Invalid(status.message().into()).into()
            }
            _ => Setback::leader(&status),
        })
    }

    /// Returns once the member has left.
    pub async fn run(self, mut session: Session) -> Result<(), Error> {
        let (link, never) = (self.client().link(), Notify::new());
        loop {
            let left = tokio::select! {
                () = session.keep_alive(link, &never, || self.report(&session)) => None,
                () = self.follow_group(&session) => None,
                handed_off = self.hand_off(session.id) => Some(handed_off),
            };
            self.phase.send_replace(if self.leaving.is_cancelled() {
                Phase::Left
            } else {
                Phase::Lapsed
            });
            // Also after a refused renewal: the others need not wait for the lease to run out.
            let closed = session.close(link).await;
            if let Some(handed_off) = left {
                return handed_off
                    .and(closed.map_err(|status| Error::Unavailable(status.message().into())));
            }
            let Some(next) = self.leaving.run_until_cancelled(self.rejoin()).await else {
                self.phase.send_replace(Phase::Left);
                return Err(Error::Unavailable(
                    "left with no handoff: the session had ended".into(),
                ));
            };
            session = next;
            self.phase.send_replace(Phase::Joining);
        }
    }

    fn report(&self, session: &Session) -> Report {
        let phase = self.phase.borrow();
        let shards = phase.standing().into_iter().flat_map(|standing| &standing.shards);
        Report::Member(pb::MemberReport {
            copies: shards.map(|(id, shard)| (id.0, shard.report())).collect(),
            lease_used_percent: session.lease_used_percent(),
        })
    }

    async fn rejoin(&self) -> Session {
        tracing::warn!(group = self.role.group, "the session has ended: joining again");
        self.client().measures().sessions_lost.with_label_values(&[&self.role.group]).inc();
        let mut patience = self.client().patience();
        loop {
            match self.open_session().await {
                Ok(session) => return session,
                Err(setback) => {
                    if let Err(error) = patience.endure(self.client().link(), setback).await {
                        tracing::warn!(group = self.role.group, "cannot join: {error}");
                        tokio::time::sleep(CALL_TIMEOUT).await;
                    }
                }
            }
        }
    }

    /// Once asked to leave, returns when we own nothing more.
    async fn hand_off(&self, me: SessionId) -> Result<(), Error> {
        self.leaving.cancelled().await;
        let limit = self.client().timeout();
        let late =
            |_| Error::Unavailable(format!("left, but no range was handed off for {limit:?}"));
        let announce = async {
            while report(self.client(), me, Step::Leave(true)).await.is_err() {
                tokio::time::sleep(RETRY_PAUSE).await;
            }
        };
        tokio::time::timeout(limit, announce).await.map_err(late)?;
        let owned = |phase: &Phase<V>| {
            let map = &phase.standing()?.map;
            let count = map.ranges.values().filter(|range| range.owner == Some(me)).count();
            map.members.get(&me)?.leaving.then_some(count)
        };
        let (mut phases, mut left) = (self.phase.subscribe(), usize::MAX);
        while left > 0 {
            let fewer = phases.wait_for(|phase| owned(phase).is_some_and(|count| count < left));
            left = tokio::time::timeout(limit, fewer)
                .await
                .map_err(late)?
                .ok()
                .and_then(|phase| owned(&phase))
                .unwrap_or(0);
        }
        Ok(())
    }

    /// Returns when the map shows that the session has ended.
    async fn follow_group(&self, session: &Session) {
        let (mut held, mut maps) = (BTreeMap::new(), self.router.maps.clone());
        maps.mark_changed();
        while maps.changed().await.is_ok() {
            let Some(map) =
                maps.borrow_and_update().clone().filter(|map| map.revision > session.id.0)
            else {
                continue;
            };
            match map.members.get(&session.id) {
                None => return,
                Some(me) if me.leaving && !self.leaving.is_cancelled() => {
                    tracing::warn!(group = self.role.group, "an operator has evicted this member");
                    self.leaving.cancel();
                }
                Some(_) => {}
            }
            if let Err(error) = self.adopt(session, &map, &mut held) {
                return tracing::warn!(group = self.role.group, "cannot load a range: {error}");
            }
        }
    }

    fn adopt(
        &self,
        session: &Session,
        map: &Arc<GroupMap>,
        held: &mut BTreeMap<RangeId, Held<V>>,
    ) -> Result<(), Error> {
        let me = session.id;
        let ours =
            || map.holdings().filter(|(_, range)| [range.owner, range.next].contains(&Some(me)));
        let mut shards = BTreeMap::new();
        for (keys, range) in ours() {
            let meter = || Meter::of_member(self.budget.clone(), self.recipe.tables.clone());
            let shard = match held.get(&range.id) {
                Some(held) => held.shard.clone(),
                None => Arc::new(Shard::new(self.recipe.copy(&keys, meter())?)),
            };
            shards.insert(range.id, shard);
        }
        // Reads must have stopped going to the old shards before any steward acts on this map.
        let standing =
            Standing { me, lease: session.lease.clone(), map: map.clone(), shards: shards.clone() };
        self.phase.send_replace(Phase::Member(standing));

        held.retain(|id, _| shards.contains_key(id));
        for (_, range) in ours() {
            let held =
                held.entry(range.id).or_insert_with(|| self.hold(me, &shards[&range.id], range));
            held.ownership
                .send_if_modified(|known| std::mem::replace(known, range.clone()) != *range);
        }
        Ok(())
    }

    fn hold(&self, me: SessionId, shard: &Arc<Shard<V>>, range: &Ownership) -> Held<V> {
        let (sender, ownership) = watch::channel(range.clone());
        let steward = Steward {
            client: self.client().clone(),
            me,
            shard: shard.clone(),
            ownership,
            phase: self.phase.clone(),
        };
        Held {
            shard: shard.clone(),
            ownership: sender,
            _steward: AbortOnDropHandle::new(tokio::spawn(steward.run())),
        }
    }
}
