//! What a cache runs as a member: a shard for each range that it is given.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;
use watchd_net::cluster::Session;
use watchd_proto::{GroupMap, Ownership, RangeId, SessionId, pb};

use super::handoff_driver::HandoffDriver;
use super::member_view::{MemberView, Phase};
use super::membership::{Inactive, RangeHandler};
use super::shard::Shard;
use crate::Error;
use crate::cache::tables::ProjectionFactory;
use crate::projection::{Budget, Meter};

pub struct Shards<V> {
    pub factory: Arc<ProjectionFactory<V>>,
    pub budget: Arc<Budget>,
    pub phase: watch::Sender<Phase<V>>,
}

pub struct RunningShard<V> {
    shard: Arc<Shard<V>>,
    ownership: watch::Sender<Ownership>,
    _driver: AbortOnDropHandle<()>,
}

impl<V: Send + Sync + 'static> RangeHandler for Shards<V> {
    type SessionState = BTreeMap<RangeId, RunningShard<V>>;
    const WAITS_FOR_HANDOFF: bool = true;

    fn apply_map(
        &self,
        session: &Session,
        map: &Arc<GroupMap>,
        running: &mut BTreeMap<RangeId, RunningShard<V>>,
    ) -> Result<(), Error> {
        let me = session.id;
        let mut shards = BTreeMap::new();
        for (keys, range) in map.assigned_to(me) {
            let meter = || Meter::of_member(self.budget.clone(), self.factory.tables.clone());
            let shard = match running.get(&range.id) {
                Some(started) => started.shard.clone(),
                None => Arc::new(Shard::new(self.factory.copy(&keys, meter())?)),
            };
            shards.insert(range.id, shard);
        }
        // Reads must have stopped going to the old shards before any handoff driver acts on this map.
        let view = MemberView {
            me,
            lease: session.lease.clone(),
            map: map.clone(),
            shards: shards.clone(),
        };
        self.phase.send_replace(Phase::Member(view));

        running.retain(|id, _| shards.contains_key(id));
        for (_, range) in map.assigned_to(me) {
            let started = running
                .entry(range.id)
                .or_insert_with(|| self.start(me, &shards[&range.id], range));
            started
                .ownership
                .send_if_modified(|known| std::mem::replace(known, range.clone()) != *range);
        }
        Ok(())
    }

    fn report(&self) -> pb::MemberReport {
        let phase = self.phase.borrow();
        let shards = phase.view().into_iter().flat_map(|view| &view.shards);
        let copies = shards.map(|(id, shard)| (id.0, shard.report())).collect();
        pb::MemberReport { copies, ..Default::default() }
    }

    fn deactivate(&self, why: Inactive) {
        self.phase.send_replace(match why {
            Inactive::Joining => Phase::Joining,
            Inactive::Lapsed => Phase::Lapsed,
            Inactive::Left => Phase::Left,
        });
    }
}

impl<V: Send + Sync + 'static> Shards<V> {
    fn start(&self, me: SessionId, shard: &Arc<Shard<V>>, range: &Ownership) -> RunningShard<V> {
        let (sender, ownership) = watch::channel(range.clone());
        let driver = HandoffDriver {
            client: self.factory.tables.client.clone(),
            me,
            shard: shard.clone(),
            ownership,
            phase: self.phase.clone(),
        };
        RunningShard {
            shard: shard.clone(),
            ownership: sender,
            _driver: AbortOnDropHandle::new(tokio::spawn(driver.run())),
        }
    }
}
