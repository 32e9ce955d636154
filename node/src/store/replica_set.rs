//! Which replicas the node has, matched against the ranges that it is given.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rocksdb::WriteBatch;
use watchd_proto::faults::wall_clock;
use watchd_proto::pb::Reason;
use watchd_proto::{
    Batch, Frame, Key, KeyRange, Lsn, RangeId, Span, SpanIndex, TableId, micros_of, pb,
};

use super::db::{Db, Family, REPLICAS, ReplicaId, ReplicaMeta, StoreError, meta_key};
use super::replica::{Load, Piece, Replica};

/// A range that the node must have.
#[derive(Clone, PartialEq)]
pub struct Assigned {
    pub span: Span,
    /// Rows that were loaded before this revision are void.
    pub repaired: u64,
}

/// The replicas at one moment, by key.
#[derive(Default)]
pub struct ReplicaIndex {
    /// No entry crosses the edge of a range.
    pub ready: SpanIndex<Part>,
    /// They have joined the feed, and wait for their rows.
    pub loading: SpanIndex<Load>,
    pub all_ready: Vec<Arc<Replica>>,
    pub ready_ranges: Vec<RangeId>,
}

/// Some keys of a ready replica.
pub struct Part {
    pub replica: Arc<Replica>,
    pub counter: Arc<ChangeCounter>,
}

/// A part's changes since these were last taken.
#[derive(Default)]
pub struct ChangeCounter {
    pub changes: AtomicU64,
    pub changed_bytes: AtomicU64,
}

impl ChangeCounter {
    pub(super) fn count(&self, event: Frame<'_>) {
        let bytes = if event.is_table_wide() {
            u32::MAX as usize
        } else {
            event.key().len() + event.cells().len()
        };
        self.changes.fetch_add(1, Ordering::Relaxed);
        self.changed_bytes.fetch_add(bytes as u64, Ordering::Relaxed);
    }
}

impl ReplicaIndex {
    /// The parts that overlap `span`, in key order. For an empty span, the one at its start.
    pub fn parts_of<'a>(&'a self, span: &'a Span) -> impl Iterator<Item = (KeyRange, &'a Part)> {
        let parts = self.ready.of_table(span.table);
        let first = parts.partition_point(|(keys, _)| {
            keys.end.as_ref().is_some_and(|end| *end <= span.keys.start)
        });
        parts[first..].iter().map_while(|(keys, part)| {
            let empty_here = || keys.contains(&span.keys.start.0).then(|| span.keys.clone());
            Some((keys.intersect(&span.keys).or_else(empty_here)?, part))
        })
    }

    /// The pieces that have `span`, if they cover all of it.
    pub fn cover(&self, span: &Span) -> Option<Vec<Piece>> {
        let mut pieces: Vec<Piece> = Vec::new();
        for (keys, part) in self.parts_of(span) {
            match pieces.last_mut() {
                Some(last)
                    if last.replica.id == part.replica.id
                        && last.keys.end.as_ref() == Some(&keys.start) =>
                {
                    last.keys.end = keys.end
                }
                _ => pieces.push(Piece { replica: part.replica.clone(), keys }),
            }
        }
        let whole = span.keys.without(pieces.iter().map(|piece| &piece.keys)).is_empty();
        (whole && !pieces.is_empty()).then_some(pieces)
    }
}

pub struct ReplicaSet {
    db: Arc<Db>,
    assigned: BTreeMap<RangeId, Assigned>,
    ready: BTreeMap<ReplicaId, Arc<Replica>>,
    loading: BTreeMap<ReplicaId, Load>,
    /// Why keys that are not ready were lost, for the cursors from before.
    losses: Vec<(Span, pb::Cause)>,
    next_id: ReplicaId,
    /// `None` when the replicas have changed.
    index: Option<Arc<ReplicaIndex>>,
    /// By each part's first key. They outlive an index, or a new one would hide changes.
    counters: BTreeMap<(ReplicaId, Key), Arc<ChangeCounter>>,
    unpublished: bool,
    pub may_have_gaps: bool,
    /// Replicas whose watchers must be woken. It also keeps a retired one until the write that
    /// retires it is done, since its data goes with its last user.
    pub touched: Vec<Arc<Replica>>,
}

impl ReplicaSet {
    /// Finds the ready replicas again, and deletes whatever else was left.
    pub fn recover(db: Arc<Db>) -> Result<Self, StoreError> {
        let mut ready = BTreeMap::new();
        let mut unused = ReplicaId(0);
        for (id, stored) in db.records::<ReplicaMeta>(REPLICAS)? {
            let id = ReplicaId(id);
            db.purge(unused, id)?;
            unused = ReplicaId(id.0 + 1);
            let replica = Replica::new(db.clone(), id, stored.span.into(), stored.revision);
            let mut log = replica.log.lock();
            (log.floor, log.cause) = (stored.floor.into(), stored.cause);
            log.horizon_micros = stored.horizon_micros.unwrap_or_else(|| micros_of(wall_clock()));
            log.parts = stored.parts.into_iter().map(|part| Span::from(part).keys).collect();
            let mut entries = db.scan(Family::Log, &id.key(&[]), id.end(), None);
            while let Some(events) = entries.value() {
                log.note(&Batch::parse(events.to_vec().into())?);
                entries.next();
            }
            entries.status()?;
            drop(log);
            ready.insert(id, replica);
        }
        db.purge(unused, ReplicaId(u64::MAX))?;
        Ok(Self {
            db,
            assigned: BTreeMap::new(),
            ready,
            loading: BTreeMap::new(),
            losses: Vec::new(),
            next_id: unused,
            index: None,
            counters: BTreeMap::new(),
            unpublished: true,
            may_have_gaps: true,
            touched: Vec::new(),
        })
    }

    fn changed(&mut self) {
        self.index = None;
        self.unpublished = true;
        self.may_have_gaps = true;
    }

    pub fn index(&mut self) -> Arc<ReplicaIndex> {
        if let Some(index) = &self.index {
            return index.clone();
        }
        let mut parts = Vec::new();
        let mut known = std::mem::take(&mut self.counters);
        for replica in self.ready.values() {
            for keys in replica.log.lock().parts.iter().cloned() {
                let name = (replica.id, keys.start.clone());
                let counter = known.remove(&name).unwrap_or_default();
                self.counters.insert(name, counter.clone());
                let part = Part { replica: replica.clone(), counter };
                parts.push((Span { table: replica.span.table, keys }, part));
            }
        }
        let mut index = ReplicaIndex {
            ready: parts.into_iter().collect(),
            loading: self
                .loading
                .values()
                .map(|load| (load.replica.span.clone(), load.clone()))
                .collect(),
            all_ready: self.ready.values().cloned().collect(),
            ready_ranges: Vec::new(),
        };
        let covered = self.assigned.iter().filter(|(_, range)| index.cover(&range.span).is_some());
        index.ready_ranges = covered.map(|(id, _)| *id).collect();
        self.index.insert(Arc::new(index)).clone()
    }

    pub fn take_unpublished(&mut self) -> Option<Arc<ReplicaIndex>> {
        std::mem::take(&mut self.unpublished).then(|| self.index())
    }

    pub fn assign(&mut self, write: &mut WriteBatch, ranges: &BTreeMap<RangeId, Assigned>) {
        if self.assigned == *ranges && !ranges.is_empty() {
            return;
        }
        self.assigned = ranges.clone();
        self.changed();
        let by_key: SpanIndex<u64> =
            ranges.values().map(|range| (range.span.clone(), range.repaired)).collect();
        // The pieces of `keys` that the replica may keep, one for each range.
        let kept_of = |replica: &Replica, keys: &KeyRange| -> Vec<KeyRange> {
            let ranges = keys.among(by_key.of_table(replica.span.table), |(range, _)| range);
            let valid = ranges.iter().filter(|(_, repaired)| *repaired <= replica.revision);
            valid.filter_map(|(range, _)| range.intersect(keys)).collect()
        };

        // A load asks the holders of one range for its rows, so it must lie in one.
        for Load { replica, .. } in self.loading.values().cloned().collect::<Vec<_>>() {
            if kept_of(&replica, &replica.span.keys) != std::slice::from_ref(&replica.span.keys) {
                self.retire(write, replica.id, None);
            }
        }
        for replica in self.ready.values().cloned().collect::<Vec<_>>() {
            let before = replica.log.lock().parts.clone();
            let kept = Vec::from_iter(before.iter().flat_map(|part| kept_of(&replica, part)));
            if kept.is_empty() {
                self.retire(write, replica.id, None);
            } else if kept != before {
                for (start, end) in before
                    .iter()
                    .flat_map(|part| part.without(part.among(&kept, |keys| keys)))
                    .map(|lost| replica.id.bounds(&lost))
                {
                    write.delete_range_cf(self.db.family(Family::Rows), start, end);
                }
                replica.log.lock().parts = kept;
                replica.log.lock().watches.note_loss();
                replica.record(write);
                self.touched.push(replica);
            }
        }
    }

    /// Gives up a replica. With a cause, that is what cursors from before are told.
    pub fn retire(&mut self, write: &mut WriteBatch, id: ReplicaId, cause: Option<&pb::Cause>) {
        let Some(replica) =
            self.ready.remove(&id).or_else(|| Some(self.loading.remove(&id)?.replica))
        else {
            return;
        };
        let parts = std::mem::take(&mut replica.log.lock().parts);
        if let Some(cause) = cause {
            tracing::warn!("a replica must be loaded again: {cause}");
            let lost: Vec<Span> =
                parts.into_iter().map(|keys| Span { table: replica.span.table, keys }).collect();
            self.losses.retain(|(span, _)| !lost.contains(span));
            self.losses.extend(lost.into_iter().map(|span| (span, cause.clone())));
        }
        write.delete(meta_key(REPLICAS, id.0));
        replica.log.lock().watches.note_loss();
        self.touched.push(replica);
        self.changed();
    }

    /// `should_retire` is told each replica's table, and whether it is ready.
    pub fn retire_where(
        &mut self,
        write: &mut WriteBatch,
        cause: Option<&pb::Cause>,
        should_retire: impl Fn(TableId, bool) -> bool,
    ) {
        let loading = self.loading.values().map(|load| (&load.replica, false));
        let all = self.ready.values().map(|replica| (replica, true)).chain(loading);
        let ids: Vec<_> = all
            .filter(|(replica, is_ready)| should_retire(replica.span.table, *is_ready))
            .map(|(replica, _)| replica.id)
            .collect();
        ids.into_iter().for_each(|id| self.retire(write, id, cause));
    }

    pub fn make_ready(&mut self, replica: &Arc<Replica>) {
        self.loading.remove(&replica.id);
        self.ready.insert(replica.id, replica.clone());
        self.changed();
    }

    /// Starts a load for all assigned keys of the `tracked` tables that have no replica.
    pub fn fill_gaps(&mut self, tracked: &[TableId], joined: Lsn, revision: u64) {
        if !std::mem::take(&mut self.may_have_gaps) {
            return;
        }
        let index = self.index();
        let overlap = |left: &Span, right: &Span| {
            left.table == right.table && left.keys.intersect(&right.keys).is_some()
        };
        let unready =
            || self.assigned.iter().filter(|(id, _)| index.ready_ranges.binary_search(id).is_err());
        self.losses.retain(|(lost, _)| unready().any(|(_, range)| overlap(lost, &range.span)));

        let mut gaps = Vec::new();
        for (_, Assigned { span, repaired }) in
            unready().filter(|(_, range)| tracked.binary_search(&range.span.table).is_ok())
        {
            let ready: Vec<KeyRange> = index.parts_of(span).map(|(keys, _)| keys).collect();
            let loading = || index.loading.of_table(span.table).iter().map(|(keys, _)| keys);
            let missing =
                span.keys.without(&ready).into_iter().flat_map(|keys| keys.without(loading()));
            gaps.extend(missing.map(|keys| (Span { table: span.table, keys }, *repaired)));
        }
        for (span, repaired) in gaps {
            let cause = match self.losses.iter().rfind(|(lost, _)| overlap(lost, &span)) {
                Some((_, cause)) => cause.clone(),
                None if repaired != 0 => Reason::Repaired
                    .because("a replica differed from the source, so the range was seeded again"),
                None => Reason::Reseeded
                    .because("no replica had the range, so it was copied from the source again"),
            };
            let replica = Replica::new(self.db.clone(), self.next_id, span, revision);
            self.next_id.0 += 1;
            self.loading
                .insert(replica.id, Load { replica, joined, cause, stashed_bytes: Arc::default() });
            self.changed();
        }
    }
}
