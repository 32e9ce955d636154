//! Which replicas the node has, matched against the ranges that it is given.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rocksdb::WriteBatch;
use watchd_proto::pb::Reason;
use watchd_proto::{Frame, Key, KeyRange, Lsn, RangeId, Span, SpanIndex, TableId, pb};

use super::db::{Db, Family, REPLICAS, ReplicaId, ReplicaMeta, StoreError, meta_key};
use super::replica::{Continuity, Load, Piece, Replica};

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
    pub stale: SpanIndex<Part>,
    stranded: SpanIndex<Part>,
    /// The stranded ones and the former ones, whose keys may overlap.
    pub past: Vec<Arc<Replica>>,
    /// Their keys as of this index. A stranded replica loses its keys just before the index that has
    /// its former replica is published, and in between its present keys would show a hole.
    pub past_pieces: Vec<Piece>,
    /// They have joined the feed, and wait for their rows.
    pub loading: SpanIndex<Load>,
    /// All but those.
    pub loaded: Vec<Arc<Replica>>,
    pub ready_ranges: Vec<RangeId>,
    /// Those of which some keys wait for a repair.
    pub broken_ranges: Vec<RangeId>,
}

/// Some keys of a loaded replica.
pub struct Part {
    pub replica: Arc<Replica>,
    pub counter: Arc<ChangeCounter>,
}

impl Part {
    fn piece(&self, keys: &KeyRange) -> Piece {
        Piece { replica: self.replica.clone(), keys: keys.clone() }
    }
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

    /// The stale and the stranded pieces of a table, which wait for repairs.
    pub fn broken(&self, table: TableId) -> Vec<Piece> {
        let parts = self.stale.of_table(table).iter().chain(self.stranded.of_table(table));
        let mut pieces = Vec::from_iter(parts.map(|(keys, part)| part.piece(keys)));
        pieces.sort_by(|left, right| left.keys.start.cmp(&right.keys.start));
        pieces
    }

    pub fn broken_tables(&self) -> impl Iterator<Item = TableId> {
        self.stale.tables().chain(self.stranded.tables())
    }

    /// The ready and the stale pieces of a table.
    pub fn fed(&self, table: TableId) -> Vec<Piece> {
        let parts = self.ready.of_table(table).iter().chain(self.stale.of_table(table));
        let mut pieces = Vec::from_iter(parts.map(|(keys, part)| part.piece(keys)));
        pieces.sort_by(|left, right| left.keys.start.cmp(&right.keys.start));
        pieces
    }

    /// The ready pieces that have `span`, if they cover all of it.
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
    loaded: BTreeMap<ReplicaId, Arc<Replica>>,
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
    /// Finds the loaded replicas again, and deletes whatever else was left.
    pub fn recover(db: Arc<Db>) -> Result<Self, StoreError> {
        let mut loaded = BTreeMap::new();
        let mut unused = ReplicaId(0);
        for (id, stored) in db.records::<ReplicaMeta>(REPLICAS)? {
            let id = ReplicaId(id);
            db.purge(unused, id)?;
            unused = ReplicaId(id.0 + 1);
            loaded.insert(id, Replica::recover(db.clone(), id, stored)?);
        }
        db.purge(unused, ReplicaId(u64::MAX))?;
        Ok(Self {
            db,
            assigned: BTreeMap::new(),
            loaded,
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
        let mut ready = Vec::new();
        let mut stale = Vec::new();
        let mut stranded = Vec::new();
        let mut past = Vec::new();
        let mut known = std::mem::take(&mut self.counters);
        for replica in self.loaded.values() {
            let continuity = replica.continuity();
            past.extend(continuity.past.as_ref().map(|_| replica.clone()));
            let parts = match *continuity {
                _ if continuity.is_former() => continue,
                Continuity { past: Some(_), .. } => &mut stranded,
                Continuity { broken: Some(_), .. } => &mut stale,
                _ => &mut ready,
            };
            for keys in replica.parts() {
                let name = (replica.id, keys.start.clone());
                let counter = known.remove(&name).unwrap_or_default();
                self.counters.insert(name, counter.clone());
                let part = Part { replica: replica.clone(), counter };
                parts.push((Span { table: replica.span.table, keys }, part));
            }
        }
        let pieces_of = |replica: &Arc<Replica>| {
            let replica = replica.clone();
            replica.parts().into_iter().map(move |keys| Piece { replica: replica.clone(), keys })
        };
        let mut index = ReplicaIndex {
            past_pieces: past.iter().flat_map(pieces_of).collect(),
            ready: ready.into_iter().collect(),
            stale: stale.into_iter().collect(),
            stranded: stranded.into_iter().collect(),
            past,
            loading: self
                .loading
                .values()
                .map(|load| (load.replica.span.clone(), load.clone()))
                .collect(),
            loaded: self.loaded.values().cloned().collect(),
            ready_ranges: Vec::new(),
            broken_ranges: Vec::new(),
        };
        let covered = self.assigned.iter().filter(|(_, range)| index.cover(&range.span).is_some());
        index.ready_ranges = covered.map(|(id, _)| *id).collect();
        let is_broken = |Span { table, keys }: &Span| {
            index.broken(*table).iter().any(|it| it.keys.intersect(keys).is_some())
        };
        let unready =
            self.assigned.iter().filter(|(id, _)| index.ready_ranges.binary_search(id).is_err());
        index.broken_ranges =
            unready.filter(|(_, range)| is_broken(&range.span)).map(|(id, _)| *id).collect();
        self.index.insert(Arc::new(index)).clone()
    }

    pub fn take_unpublished(&mut self) -> Option<Arc<ReplicaIndex>> {
        std::mem::take(&mut self.unpublished).then(|| self.index())
    }

    /// The former replicas of the `ended` tables stay as they are.
    pub fn assign(
        &mut self,
        write: &mut WriteBatch,
        ranges: &BTreeMap<RangeId, Assigned>,
        ended: &BTreeSet<TableId>,
    ) {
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
        for replica in self.loaded.values().cloned().collect::<Vec<_>>() {
            if !ended.contains(&replica.span.table) {
                let kept =
                    replica.parts().iter().flat_map(|part| kept_of(&replica, part)).collect();
                self.narrow(write, replica, kept);
            }
        }
    }

    /// Gives up a replica. With a cause, that is what cursors from before are told.
    pub fn retire(&mut self, write: &mut WriteBatch, id: ReplicaId, cause: Option<&pb::Cause>) {
        let Some(replica) =
            self.loaded.remove(&id).or_else(|| Some(self.loading.remove(&id)?.replica))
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

    pub fn retire_loads(
        &mut self,
        write: &mut WriteBatch,
        should_retire: impl Fn(&Replica) -> bool,
    ) {
        let loads = self.loading.values().filter(|load| should_retire(&load.replica));
        for id in Vec::from_iter(loads.map(|load| load.replica.id)) {
            self.retire(write, id, None);
        }
    }

    pub fn add_loaded(&mut self, replica: &Arc<Replica>) {
        self.loading.remove(&replica.id);
        self.loaded.insert(replica.id, replica.clone());
        self.changed();
    }

    /// One that is in no index yet.
    pub fn create(&mut self, span: Span, revision: u64, layout_revision: u64) -> Arc<Replica> {
        let id = self.next_id;
        self.next_id.0 += 1;
        Replica::new(self.db.clone(), id, span, revision, layout_revision)
    }

    /// Its watches end, and find it in its new state.
    pub fn change(
        &mut self,
        write: &mut WriteBatch,
        replica: &Arc<Replica>,
        change: impl FnOnce(&mut Continuity),
    ) {
        let mut continuity = Continuity::clone(&replica.continuity());
        change(&mut continuity);
        replica.log.lock().continuity = Arc::new(continuity);
        replica.log.lock().watches.note_loss();
        replica.record(write);
        self.touched.push(replica.clone());
        self.changed();
    }

    /// Takes every other key from a loaded replica.
    pub fn narrow(&mut self, write: &mut WriteBatch, replica: Arc<Replica>, kept: Vec<KeyRange>) {
        let before = replica.parts();
        if kept.is_empty() {
            self.retire(write, replica.id, None);
        } else if kept != before {
            let mut is_smaller = false;
            for lost in before.iter().flat_map(|part| part.without(part.among(&kept, |keys| keys)))
            {
                let (start, end) = replica.id.bounds(&lost);
                write.delete_range_cf(self.db.family(Family::Rows), start, end);
                is_smaller = true;
            }
            let has_indexes = !replica.indexes().all.is_empty();
            replica.log.lock().parts = kept;
            replica.indexes.lock().has_strays |= is_smaller && has_indexes;
            replica.log.lock().watches.note_loss();
            replica.record(write);
            self.touched.push(replica);
            self.changed();
        }
    }

    /// Starts a load for all assigned keys that have no ready replica, of the tables that are `tracked`
    /// with their layouts' revisions. A load has the keys of at most one broken piece.
    pub fn fill_gaps(&mut self, tracked: &BTreeMap<TableId, u64>, joined: Lsn, revision: u64) {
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
            unready().filter(|(_, range)| tracked.contains_key(&range.span.table))
        {
            let ready: Vec<KeyRange> = index.parts_of(span).map(|(keys, _)| keys).collect();
            let loading = || index.loading.of_table(span.table).iter().map(|(keys, _)| keys);
            let missing =
                span.keys.without(&ready).into_iter().flat_map(|keys| keys.without(loading()));
            let broken = index.broken(span.table);
            let gap = |keys, cause| (Span { table: span.table, keys }, *repaired, cause);
            for keys in missing {
                for piece in &broken {
                    let cause = piece.replica.continuity().broken.clone().and_then(|it| it.cause);
                    gaps.extend(piece.keys.intersect(&keys).map(|keys| gap(keys, cause)));
                }
                let rest = keys.without(broken.iter().map(|piece| &piece.keys));
                gaps.extend(rest.into_iter().map(|keys| gap(keys, None)));
            }
        }
        for (span, repaired, cause) in gaps {
            let lost = self.losses.iter().rfind(|(lost, _)| overlap(lost, &span));
            let cause = match cause.or_else(|| lost.map(|(_, cause)| cause.clone())) {
                Some(cause) => cause,
                None if repaired != 0 => Reason::Repaired
                    .because("a replica differed from the source, so the range was seeded again"),
                None => Reason::Reseeded
                    .because("no replica had the range, so it was copied from the source again"),
            };
            let layout_revision = tracked[&span.table];
            let replica = self.create(span, revision, layout_revision);
            self.loading
                .insert(replica.id, Load { replica, joined, cause, stashed_bytes: Arc::default() });
            self.changed();
        }
    }
}
