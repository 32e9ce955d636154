//! What becomes of replicas that can no longer follow the source by events alone.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rocksdb::WriteBatch;
use watchd_proto::faults::wall_clock;
use watchd_proto::pb::Reason;
use watchd_proto::{History, Lsn, Position, Span, TableId, Version, micros_of, pb};

use super::db::{DbSnapshot, Family, Meta};
use super::frozen::FrozenRows;
use super::replica::{Past, Piece, Replica};
use super::replica_set::ReplicaIndex;
use super::writer::Writer;

/// Former replicas on one node. Past this, the oldest goes.
const FORMERS_MAX: usize = 16_384;

/// The store as it is on disk, while a write is being prepared.
pub(super) struct Before {
    pub meta: Meta,
    replicas: Arc<ReplicaIndex>,
    unobserved: Arc<BTreeMap<u64, pb::Unobserved>>,
}

impl Writer {
    pub(super) fn before(&mut self) -> Before {
        Before {
            meta: self.meta.clone(),
            replicas: self.replicas.index(),
            unobserved: self.unobserved.clone(),
        }
    }

    /// The ready and the stale ones.
    pub(super) fn fed_replicas(&mut self) -> Vec<Arc<Replica>> {
        let index = self.replicas.index();
        index.loaded.iter().filter(|it| it.continuity().past.is_none()).cloned().collect()
    }

    /// For a source that has restarted. Such a seed may have the rows of DDL that the coordinators never
    /// heard of. If a restore has taken that DDL back, neither the catalog nor any commit would show it.
    pub(super) fn retire_seeds_past_holds(&mut self, write: &mut WriteBatch) {
        let held = self.meta.held.clone();
        let hold_of =
            |it: &Replica| held.get(&it.span.table.0).map(|at| Position::end_of(Lsn(*at)));
        self.replicas.retire_loads(write, |it| hold_of(it).is_some());
        for replica in self.fed_replicas() {
            if hold_of(&replica).is_some_and(|hold| replica.floor() >= hold) {
                self.replicas.retire(write, replica.id, None);
            }
        }
    }

    /// The replica stops at the break, and a load begins for its keys.
    pub(super) fn break_replica(
        &mut self,
        write: &mut WriteBatch,
        replica: &Arc<Replica>,
        new: pb::Break,
    ) {
        let known = replica.continuity().broken.clone();
        let all = known.clone().map_or(new.clone(), |known| known.and(&new));
        if known.is_none() && replica.floor() > Position::end_of(Lsn(all.after)) {
            // No consumer can be at its base.
            self.replicas.retire(write, replica.id, all.cause.as_ref());
        } else if known.as_ref() != Some(&all) {
            self.replicas.change(write, replica, |it| it.broken = Some(all));
        }
    }

    /// Breaks it where its progress stands, with a gap in its events.
    pub(super) fn cut_off(
        &mut self,
        write: &mut WriteBatch,
        replica: &Arc<Replica>,
        cause: &pb::Cause,
    ) {
        let after = self.meta.visible(replica.span.table).0;
        let missed = pb::Missed::Any.into();
        self.break_replica(
            write,
            replica,
            pb::Break { after, cause: Some(cause.clone()), missed, ..Default::default() },
        );
    }

    /// It gets no more changes.
    pub(super) fn strand(
        &mut self,
        write: &mut WriteBatch,
        replica: &Arc<Replica>,
        cause: &pb::Cause,
    ) {
        self.cut_off(write, replica, cause);
        let table = replica.span.table;
        let Some(layout) = self.layouts.get(&table).cloned().filter(|_| !replica.is_retired())
        else {
            return self.replicas.retire(write, replica.id, None);
        };
        let history = History(self.meta.history);
        let past = Past {
            history,
            run: self.meta.run,
            layout,
            is_forked: false,
            emptied_micros: None,
            lost_through: None,
        };
        let unobserved = self.unobserved.get(&table.0).cloned().unwrap_or_default();
        self.replicas.change(write, replica, |it| {
            it.past = Some(past);
            it.unobserved.add_all(&unobserved);
        });
    }

    /// For a table whose id has ended: only the log stays, for consumers that must have every event.
    pub(super) fn end_replica(&mut self, write: &mut WriteBatch, replica: &Arc<Replica>) {
        if replica.continuity().past.is_none() {
            self.strand(
                write,
                replica,
                &Reason::SchemaChanged.because("the table was not served for a time"),
            );
        }
        let Some(broken) = replica.continuity().broken.clone().filter(|_| !replica.is_retired())
        else {
            return;
        };
        write.delete_range_cf(self.db.family(Family::Rows), replica.id.key(&[]), replica.id.end());
        self.replicas.change(write, replica, |it| {
            it.past.iter_mut().for_each(|past| past.emptied_micros = Some(micros_of(wall_clock())));
            it.repairs.push(pb::RepairWindow {
                is_final: true,
                ..repair_of(&broken, replica.span.clone(), Lsn::END)
            });
        });
        self.limit_formers(write);
    }

    pub(super) fn limit_formers(&mut self, write: &mut WriteBatch) {
        let index = self.replicas.index();
        let formers = index.past.iter().rev().filter(|it| it.continuity().is_former());
        formers.skip(FORMERS_MAX).for_each(|it| self.replicas.retire(write, it.id, None));
    }

    /// Before a write that may take held, lagging or broken tables past their last version. The disk still
    /// has what `before` describes.
    pub(super) fn freeze(&mut self, before: &Before) {
        let Before { meta: before, replicas, unobserved } = before;
        let index = self.replicas.index();
        let broken = BTreeSet::from_iter(index.broken_tables());
        let held = BTreeSet::from_iter(
            self.meta.held.keys().chain(self.meta.lagging.keys()).copied().map(TableId),
        );
        let mut snapshot = None;
        for &table in held.union(&broken) {
            let reach = before.reach(table);
            let is_right = |piece: &Piece| {
                let continuity = piece.replica.continuity();
                continuity.past.as_ref().is_none_or(|past| past.history.0 == before.history)
                    && continuity.broken.as_ref().is_none_or(|it| it.after >= reach.through)
            };
            let through = Lsn(reach.through);
            if !reach.is_whole()
                || self.meta.held.get(&table.0).is_some_and(|held| *held < reach.through)
                || before.visible(table) < through
                || unobserved.get(&table.0).is_some_and(|it| it.contains(through))
                || !index.broken(table).iter().all(is_right)
            {
                continue;
            }
            let Some(layout) = self.layouts.get(&table).cloned() else { continue };
            let rows = FrozenRows {
                snapshot: snapshot.get_or_insert_with(|| DbSnapshot::of(&self.db)).clone(),
                version: Version { history: History(before.history), lsn: through },
                sighting: Some(pb::Sighting {
                    run: before.run,
                    through: before.through,
                    last_commit: Some(before.last_commit),
                }),
                layout,
                pieces: replicas.fed(table),
            };
            self.freezer.put(table, rows);
        }
        self.freezer.thaw(&held, &broken);
    }
}

pub(super) fn repair_of(broken: &pb::Break, span: Span, before: Lsn) -> pb::RepairWindow {
    pb::RepairWindow {
        id: rand::random_range(1..u64::MAX),
        span: Some(span.into()),
        after: broken.after,
        before: before.0,
        cause: broken.cause.clone(),
        missed: broken.missed,
        ..Default::default()
    }
}
