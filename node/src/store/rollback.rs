//! Taking the store back to a switch point, by the old rows in its logs.
//!
//! The replicas keep their rows and logs through that point, and go on in the new history. What each
//! log had above it goes to a former replica, from which consumers learn what they must undo.

use std::collections::HashSet;
use std::sync::Arc;

use rocksdb::WriteBatch;
use watchd_proto::faults::wall_clock;
use watchd_proto::{Batch, History, Lsn, Op, Position, Version, micros_of, pb};

use super::db::{Family, StoreError};
use super::handle::Store;
use super::indexes::IndexEdits;
use super::replica::{Continuity, Past, Replica};
use super::writer::Writer;

/// A rollback is one atomic write, so all of its events are in memory at once.
const LOST_BYTES_MAX: usize = 64 << 20;

/// A replica's log from the first batch that reaches above a switch point.
struct Tail {
    /// The start of that batch.
    kept: Batch,
    lost: Vec<Batch>,
}

/// `None` for a replica that cannot be taken back.
type Tails = Vec<(Arc<Replica>, Option<Tail>)>;

impl Store {
    pub fn check_switch(&self, at: Version) -> Result<pb::CheckSwitchResponse, StoreError> {
        let writer = &mut *self.writer.lock();
        if writer.meta.history != at.history.0 {
            return Ok(pb::CheckSwitchResponse { can_roll_back: true, ..Default::default() });
        }
        let tails = writer.tails_above(at.lsn)?;
        Ok(pb::CheckSwitchResponse {
            reached: writer.meta.furthest().lsn.0.max(writer.meta.last_commit.lsn),
            run: writer.meta.run,
            can_roll_back: tails.iter().all(|(_, tail)| tail.is_some()),
        })
    }
}

impl Writer {
    fn tails_above(&mut self, lsn: Lsn) -> Result<Tails, StoreError> {
        let end = Position::end_of(lsn);
        let mut room = LOST_BYTES_MAX;
        let mut tails = Vec::new();
        for replica in self.fed_replicas() {
            let mut lost = self.db.batches_after((Family::Log, replica.id), end, room + 1, None)?;
            let bytes: usize = lost.iter().map(|batch| batch.bytes().len()).sum();
            let kept = lost.first_mut().map(|first| first.split_through(end)).unwrap_or_default();
            let Continuity { broken, repairs, unobserved, .. } = &*replica.continuity();
            let repaired = repairs.iter().map(|it| it.before);
            let mut repaired = repaired.chain(unobserved.intervals.iter().map(|it| it.before));
            let can_undo = bytes <= room
                && replica.floor() <= end
                && repaired.all(|at| at <= lsn.0)
                // The old rows of a broken one may be wrong.
                && broken.as_ref().is_none_or(|it| it.after <= lsn.0 && lost.is_empty())
                && lost.iter().flat_map(Batch::frames).all(|it| it.op() == Op::Insert || it.old().is_some());
            room -= if can_undo { bytes } else { 0 };
            tails.push((replica, can_undo.then_some(Tail { kept, lost })));
        }
        Ok(tails)
    }

    /// A replica that cannot go back is loaded again.
    pub(super) fn roll_back(
        &mut self,
        write: &mut WriteBatch,
        branch: &pb::Branch,
        into: History,
    ) -> Result<(), StoreError> {
        let is_past = self.meta.furthest() > branch.end();
        // What another run wrote below the switch point may not be what the new primary has.
        let is_of_other_run = is_past && self.meta.run != branch.run;
        self.replicas.retire_loads(write, |_| true);
        for (replica, tail) in self.tails_above(Lsn(branch.lsn))? {
            let Some(tail) = tail.filter(|_| !is_of_other_run) else {
                self.replicas.retire(write, replica.id, branch.cause.as_ref());
                continue;
            };
            // First, so that its watches end before they can miss an event.
            self.replicas.change(write, &replica, |it| it.rolled_into = into);
            if is_past {
                self.keep_lost(write, &replica, branch, &tail.lost);
            }
            if !tail.lost.is_empty() {
                self.undo(write, &replica, branch.end(), &tail)?;
            }
        }
        self.limit_formers(write);
        self.freezer.retain(|_, rows| rows.version.lsn.0 <= branch.lsn);
        if is_past {
            self.meta.through = branch.lsn;
            self.meta.applied = branch.end().into();
        }
        self.meta.lagging.retain(|_, reach| Position::from(reach.applied) <= branch.end());
        self.meta.history = into.0;
        self.meta.last_commit = branch.clip_commit(self.meta.last_commit);
        self.meta.held.values_mut().for_each(|held| *held = branch.lsn.min(*held));
        Ok(())
    }

    fn keep_lost(
        &mut self,
        write: &mut WriteBatch,
        replica: &Replica,
        branch: &pb::Branch,
        lost: &[Batch],
    ) {
        let Some(layout) = self.layouts.get(&replica.span.table).cloned() else { return };
        let former = self.replicas.create(replica.span.clone(), replica.revision, 0);
        let past = Past {
            history: History(branch.history),
            run: branch.run,
            layout,
            is_forked: true,
            emptied_micros: Some(micros_of(wall_clock())),
            lost_through: Some(self.meta.reach(replica.span.table).applied.into()),
        };
        {
            let log = &mut *former.log.lock();
            log.parts = replica.parts();
            log.floor = branch.end();
            log.continuity = Arc::new(Continuity { past: Some(past), ..Continuity::default() });
            for events in lost {
                self.db.put_batch(write, (Family::Log, former.id), events);
                log.note(events);
            }
        }
        former.record(write);
        self.replicas.add_loaded(&former);
    }

    fn undo(
        &self,
        write: &mut WriteBatch,
        replica: &Replica,
        end: Position,
        tail: &Tail,
    ) -> Result<(), StoreError> {
        let rows = self.db.family(Family::Rows);
        let parts = replica.parts();
        let indexes = replica.indexes();
        let mut edits = IndexEdits::default();
        let mut undone = HashSet::new();
        let mut old = Vec::new();
        for event in tail.lost.iter().flat_map(Batch::frames) {
            if undone.insert(event.key()) && parts.iter().any(|part| part.contains(event.key())) {
                let old = event.whole_old(&mut old);
                let row = (replica.id, event.key());
                indexes.update(&mut edits, row, [None, old], &mut Vec::new());
                match old {
                    Some(cells) => write.put_cf(rows, replica.id.key(event.key()), cells),
                    None => write.delete_cf(rows, replica.id.key(event.key())),
                }
            }
        }
        edits.drain_into(&self.db, write);

        let above = replica.id.log_key_after(end);
        let mut entries = self.db.scan(Family::Log, &replica.id.key(&[]), above.clone(), None);
        entries.seek_to_last();
        entries.status()?;
        let earlier = entries.item().filter(|(key, _)| key.starts_with(&replica.id.key(&[])));
        let earlier =
            earlier.map(|(_, events)| Batch::parse(events.to_vec().into())).transpose()?;
        let last = tail.kept.last().or(earlier.as_ref().and_then(Batch::last));
        replica.log.lock().cut_after(last.map(|it| it.position()).unwrap_or_default());
        write.delete_range_cf(self.db.family(Family::Log), above, replica.id.end());
        self.db.put_batch(write, (Family::Log, replica.id), &tail.kept);
        Ok(())
    }
}
