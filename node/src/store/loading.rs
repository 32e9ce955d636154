//! The seam between a replica's copied rows and the feed.
//!
//! A replica joins the feed first, at J, and from then on its events are stashed on disk. Its rows
//! are then copied as they were at some S at or above J. The stash has everything in (J, frontier],
//! so applying the part above S brings the rows to the frontier exactly. The last of that happens
//! under the writer's lock, and the next batch finds the replica ready.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use rocksdb::WriteBatch;
use watchd_proto::faults::wall_clock;
use watchd_proto::{
    BATCH_BYTES_TARGET, Batch, BatchBuilder, Lsn, Position, crash_point, micros_of, pb, planted,
};

use super::changes::Changes;
use super::db::{Family, StoreError};
use super::handle::Store;
use super::replica::{Continuity, Load, Replica};

/// What has been copied into a [`Load`].
pub struct Origin {
    /// The rows' version.
    pub lsn: Lsn,
    /// Exclusive: the copied log has every event above it, through `lsn`.
    pub log_floor: Position,
    /// Inclusive: it has every commit from this time on. `None` for a seed, which has no log.
    pub horizon_micros: Option<i64>,
    pub cause: pb::Cause,
    /// Those in the copied log.
    pub repairs: Vec<pb::RepairWindow>,
    pub unobserved: pb::Unobserved,
    /// The log of an earlier history that leads to these rows.
    pub former: Option<Arc<Replica>>,
}

impl Origin {
    pub fn seeded(lsn: Lsn, cause: pb::Cause) -> Self {
        Self {
            lsn,
            log_floor: Position::end_of(lsn),
            horizon_micros: None,
            cause,
            repairs: Vec::new(),
            unobserved: pb::Unobserved::default(),
            former: None,
        }
    }
}

impl Store {
    /// Adds the next events of a peer's log.
    pub fn put_log(&self, load: &Load, events: &Batch) -> Result<(), StoreError> {
        let mut write = WriteBatch::default();
        self.db.put_batch(&mut write, (Family::Log, load.replica.id), events);
        self.db.0.write(write)?;
        load.replica.log.lock().note(events);
        Ok(())
    }

    /// Forgets the stashed changes through `lsn`, for rows that will be at least as new.
    pub fn trim_stash(&self, load: &Load, lsn: Lsn) -> Result<(), StoreError> {
        let id = load.replica.id;
        let end = id.log_key_after(Position::end_of(lsn));
        load.stashed_bytes.store(0, Ordering::Relaxed);
        Ok(self.db.0.delete_range_cf(self.db.family(Family::Stash), id.key(&[]), end)?)
    }

    /// Catches `load` up and makes it ready. The frontier must have reached `origin.lsn`.
    /// False if it has to be loaded again.
    pub fn activate(&self, load: &Load, origin: Origin) -> Result<bool, StoreError> {
        assert!(origin.lsn >= load.joined, "rows from before the feed was joined leave a gap");
        let replica = &load.replica;
        let mut applied = Position::end_of(origin.lsn);
        if planted!(SeamGap) && origin.log_floor == applied {
            let mut next = self.db.batches_after((Family::Stash, replica.id), applied, 1, None)?;
            next.iter_mut().for_each(|events| _ = events.split_through(applied));
            let first = next.first().and_then(Batch::first);
            applied = first.map_or(applied, |event| Position::end_of(event.position().lsn));
        }
        // Now, or every lookup would read the whole range for a while after it has moved.
        if let Some(mut work) = self.plan_indexes(replica, false)? {
            while self.work_on_indexes(&mut work)? {}
        }
        // Most of it outside the lock, so that the other replicas flow meanwhile.
        let mut failed = self.replay_stash(replica, &mut applied, BATCH_BYTES_TARGET)?;
        let is_ready = self.write(|writer| {
            if failed.is_none() {
                failed = self.replay_stash(replica, &mut applied, 1)?;
            }
            if failed.is_some() || replica.is_retired() {
                return Ok(false);
            }
            assert!(
                writer.meta.reach(replica.span.table).through >= origin.lsn.0,
                "the replica would be ahead of the frontier"
            );
            {
                let mut log = replica.log.lock();
                (log.floor, log.cause) = (origin.log_floor, origin.cause);
                // The last commit counts too, since our clock may be behind the source's.
                let now = micros_of(wall_clock()).max(writer.meta.last_commit.time_micros + 1);
                log.horizon_micros = origin.horizon_micros.unwrap_or(now);
                let Origin { repairs, unobserved, .. } = origin;
                log.continuity =
                    Arc::new(Continuity { repairs, unobserved, ..Continuity::default() });
            }
            let mut write = WriteBatch::default();
            for piece in writer.replicas.index().broken(replica.span.table) {
                let parts = piece.replica.parts();
                let kept = parts.iter().flat_map(|part| part.without([&replica.span.keys]));
                writer.replicas.narrow(&mut write, piece.replica, kept.collect());
            }
            if let Some(former) = &origin.former {
                former.record(&mut write);
                writer.replicas.add_loaded(former);
                writer.limit_formers(&mut write);
            }
            replica.record(&mut write);
            if self.has_stash(replica) {
                write.delete_range_cf(
                    self.db.family(Family::Stash),
                    replica.id.key(&[]),
                    replica.id.end(),
                );
            }
            crash_point!(Before, Seed);
            self.db.0.write(write)?;
            crash_point!(After, Seed);
            writer.replicas.add_loaded(replica);
            Ok(true)
        })?;
        if !is_ready {
            origin.former.inspect(|former| former.log.lock().parts.clear());
            self.discard(replica, failed.as_ref())?;
        }
        Ok(is_ready)
    }

    fn has_stash(&self, replica: &Replica) -> bool {
        self.db.scan(Family::Stash, &replica.id.key(&[]), replica.id.end(), None).valid()
    }

    /// Applies stashed events until a read gives fewer than `enough` bytes, or one cannot be applied.
    fn replay_stash(
        &self,
        replica: &Arc<Replica>,
        applied: &mut Position,
        enough: usize,
    ) -> Result<Option<pb::Cause>, StoreError> {
        loop {
            let mut joined = BatchBuilder::default();
            let stashed = self.db.batches_after(
                (Family::Stash, replica.id),
                *applied,
                BATCH_BYTES_TARGET,
                None,
            )?;
            stashed.iter().for_each(|batch| joined.append(batch));
            let read = joined.size();
            let mut events = joined.finish();
            events.split_through(*applied);
            let mut changes = Changes::new(&self.db, &events);
            events.frames().try_for_each(|event| changes.apply(replica, event))?;
            if let Some((_, (_, failure))) = changes.failed.pop_first() {
                return Ok(failure.cause);
            }
            changes.commit()?.iter().for_each(|(_, logged)| replica.log.lock().note(logged));
            *applied = events.last().map_or(*applied, |last| last.position());
            if read < enough || replica.is_retired() {
                return Ok(None);
            }
        }
    }
}
