//! What a cache holds as a member: a shard for each range that it is given.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;
use watchd_net::cluster::Session;
use watchd_proto::{GroupMap, Ownership, RangeId, SessionId, pb};

use super::membership::{Absence, Holder};
use super::shard::{Shard, Steward};
use super::standing::{Phase, Standing};
use crate::Error;
use crate::cache::tables::Recipe;
use crate::projection::{Budget, Meter};

pub struct Shards<V> {
    pub recipe: Arc<Recipe<V>>,
    pub budget: Arc<Budget>,
    pub phase: watch::Sender<Phase<V>>,
}

pub struct Held<V> {
    shard: Arc<Shard<V>>,
    ownership: watch::Sender<Ownership>,
    _steward: AbortOnDropHandle<()>,
}

impl<V: Send + Sync + 'static> Holder for Shards<V> {
    type Held = BTreeMap<RangeId, Held<V>>;
    const HANDS_OFF_WARM: bool = true;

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

    fn report(&self) -> pb::MemberReport {
        let phase = self.phase.borrow();
        let shards = phase.standing().into_iter().flat_map(|standing| &standing.shards);
        let copies = shards.map(|(id, shard)| (id.0, shard.report())).collect();
        pb::MemberReport { copies, ..Default::default() }
    }

    fn note(&self, absence: Absence) {
        self.phase.send_replace(match absence {
            Absence::Joining => Phase::Joining,
            Absence::Lapsed => Phase::Lapsed,
            Absence::Left => Phase::Left,
        });
    }
}

impl<V: Send + Sync + 'static> Shards<V> {
    fn hold(&self, me: SessionId, shard: &Arc<Shard<V>>, range: &Ownership) -> Held<V> {
        let (sender, ownership) = watch::channel(range.clone());
        let steward = Steward {
            client: self.recipe.tables.client.clone(),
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
