//! The one place where the frontier moves.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

use prost::Message;
use rocksdb::WriteBatch;
use watchd_proto::pb::Reason;
use watchd_proto::{Batch, History, Layout, Lsn, Position, RangeId, TableId, pb, planted};

use super::changes::Changes;
use super::db::{Db, LAYOUTS, META, Meta, StoreError, UNOBSERVED, decode, meta_key};
use super::frontier::{Claims, Frontier, Update};
use super::frozen::Freezer;
use super::replica::Replica;
use super::replica_set::{Assigned, ReplicaSet};

/// The newest events of all replicas together that are kept in memory for watchers.
const TAIL_BYTES_MAX: usize = 16 << 20;
const TAIL_BATCHES_MAX: usize = 65_536;

/// What a topology means for the store.
#[derive(Default)]
pub struct Assignment {
    pub history: History,
    /// Why the history before it ended.
    pub cause: pb::Cause,
    /// The earlier histories that it continues.
    pub branches: Vec<pb::Branch>,
    pub revision: u64,
    pub ranges: BTreeMap<RangeId, Assigned>,
    /// The tables whose logs outlive their ids.
    pub ended: BTreeSet<TableId>,
}

pub struct Writer {
    pub(super) db: Arc<Db>,
    pub meta: Meta,
    pub replicas: ReplicaSet,
    pub(super) layouts: Arc<BTreeMap<TableId, Arc<Layout>>>,
    pub(super) unobserved: Arc<BTreeMap<u64, pb::Unobserved>>,
    pub(super) freezer: Freezer,
    /// The tables that the current subscription gets changes for, with their layouts' revisions.
    tracked: BTreeMap<TableId, u64>,
    /// The held tables that have had changes from an earlier feed since their holds began.
    held_across_feeds: BTreeSet<u64>,
    /// Why the next feed may have a gap, until it has begun.
    failover: Option<pb::Cause>,
    pub(super) feed: u64,
    frontier_unpublished: bool,

    /// Whose tail has each batch in memory, and its size, oldest first.
    tails: VecDeque<(Weak<Replica>, usize)>,
    tail_bytes: usize,
}

impl Writer {
    pub fn recover(db: Arc<Db>) -> Result<Self, StoreError> {
        let layouts = db.records(LAYOUTS)?.into_iter();
        let layouts = layouts.map(|(id, layout)| (TableId(id), Arc::new(Layout::new(layout))));
        Ok(Self {
            meta: decode(db.0.get(META)?)?.unwrap_or_default(),
            replicas: ReplicaSet::recover(db.clone())?,
            layouts: Arc::new(layouts.collect()),
            freezer: Freezer::default(),
            unobserved: Arc::new(db.records(UNOBSERVED)?.into_iter().collect()),
            db,
            tracked: BTreeMap::new(),
            held_across_feeds: BTreeSet::new(),
            failover: None,
            feed: 0,
            frontier_unpublished: true,
            tails: VecDeque::new(),
            tail_bytes: 0,
        })
    }

    pub fn take_frontier(&mut self) -> Option<Frontier> {
        std::mem::take(&mut self.frontier_unpublished).then(|| Frontier {
            history: History(self.meta.history),
            through: Lsn(self.meta.through),
            applied: self.meta.applied,
            lagging: Arc::new(self.meta.lagging.clone()),
            held: Arc::new(self.meta.held.clone()),
            layouts: self.layouts.clone(),
            frozen: self.freezer.tables.clone(),
            unobserved: self.unobserved.clone(),
            feed: self.feed,
            run: self.meta.run,
            last_commit: self.meta.last_commit,
            revision: self.meta.revision,
        })
    }

    pub fn assign(&mut self, assignment: &Assignment) -> Result<(), StoreError> {
        let Assignment { history, cause, branches, revision, ranges, ended } = assignment;
        let mut write = WriteBatch::default();
        if let Some(branch) = branches.iter().find(|it| it.history == self.meta.history) {
            self.roll_back(&mut write, branch, *history)?;
            self.failover = Some(cause.clone());
        } else if self.meta.history != history.0 {
            self.end_history(&mut write, cause);
            self.meta = Meta { history: history.0, ..Meta::default() };
        }
        for replica in &self.replicas.index().loaded {
            if ended.contains(&replica.span.table) && !replica.continuity().is_former() {
                self.end_replica(&mut write, replica);
            }
        }
        self.replicas.assign(&mut write, ranges, ended);
        let mut repaired = BTreeMap::new();
        for range in ranges.values() {
            let latest = repaired.entry(range.span.table).or_default();
            *latest = range.repaired.max(*latest);
        }
        self.drop_layouts(&mut write, |table| !repaired.contains_key(&table));
        self.freezer.retain(|table, rows| {
            let oldest = rows.pieces.iter().map(|piece| piece.replica.revision).min();
            repaired.get(&table).is_some_and(|latest| oldest >= Some(*latest))
        });
        self.frontier_unpublished = true;
        self.meta.revision = *revision;
        self.tracked.clear();
        write.put(META, self.meta.encode_to_vec());
        Ok(self.db.0.write(write)?)
    }

    fn end_history(&mut self, write: &mut WriteBatch, cause: &pb::Cause) {
        let before = self.before();
        self.replicas.retire_loads(write, |_| true);
        self.fed_replicas().iter().for_each(|replica| self.strand(write, replica, cause));
        if cause.reason() == Reason::HistoryForked {
            for replica in &self.replicas.index().past {
                self.replicas.change(write, replica, |it| {
                    it.past.iter_mut().for_each(|past| past.is_forked = true)
                });
            }
        }
        self.freeze(&before);
        self.drop_layouts(write, |_| true);
        for table in std::mem::take(&mut self.unobserved).keys() {
            write.delete(meta_key(UNOBSERVED, *table));
        }
    }

    fn drop_layouts(&mut self, write: &mut WriteBatch, is_unused: impl Fn(TableId) -> bool) {
        for table in Vec::from_iter(self.layouts.keys().copied().filter(|table| is_unused(*table)))
        {
            Arc::make_mut(&mut self.layouts).remove(&table);
            write.delete(meta_key(LAYOUTS, table.0));
        }
    }

    /// A new reader may know less than the last one did, until it has the newest topology.
    fn adopt(&mut self, write: &mut WriteBatch, table: TableId, layout: pb::Layout) {
        let age = |it: &pb::Layout| (it.revision, it.slots.len());
        let known = self.layouts.get(&table).map(|known| &known.stored);
        if known.is_none_or(|known| *known != layout && age(known) <= age(&layout)) {
            write.put(meta_key(LAYOUTS, table.0), layout.encode_to_vec());
            Arc::make_mut(&mut self.layouts).insert(table, Arc::new(Layout::new(layout)));
        }
    }

    pub fn apply(&mut self, update: Update) -> Result<(), StoreError> {
        let Update { start, tables, events: sent, through, lagging, last_commit } = update;
        let db = self.db.clone();
        let before = self.before();
        for table in lagging.keys() {
            self.meta.lagging.entry(*table).or_insert(before.meta.main_reach());
        }
        let events = match planted!(NoDedup) {
            true => sent.clone(),
            false => sent.filter(|it| it.position() > self.meta.reach(it.table()).applied.into()),
        };
        let mut changes = Changes::new(&db, &events);
        if let Some(start) = start {
            if std::mem::replace(&mut self.feed, start.feed) != start.feed {
                self.held_across_feeds.extend(self.meta.held.keys());
            }
            if std::mem::replace(&mut self.meta.run, start.run) != start.run {
                self.retire_seeds_past_holds(&mut changes.write);
            }
            let failover = self.failover.take();
            if start.gap {
                self.skip_gap(
                    &mut changes.write,
                    failover,
                    through,
                    last_commit.unwrap_or_default(),
                );
            }
        }
        if let Some(tables) = tables {
            self.follow_tables(&mut changes.write, tables, &before.meta);
        }
        let claims = Claims { through, lagging: &lagging };
        self.compare_replay(&mut changes.write, claims, &sent);

        let replicas = self.replicas.index();
        let held = self.meta.held.keys().copied().map(TableId);
        changes.doubt(held.chain(replicas.stale.tables()).collect());
        for event in events.frames() {
            for concerned in [replicas.ready.concerned(event), replicas.stale.concerned(event)] {
                for (index, (_, part)) in concerned.iter().enumerate() {
                    part.counter.count(event);
                    // A truncate concerns each part of a replica, and must be logged once.
                    if !concerned[..index]
                        .iter()
                        .any(|(_, earlier)| earlier.replica.id == part.replica.id)
                    {
                        changes.apply(&part.replica, event)?;
                    }
                }
            }
            for (_, load) in replicas.loading.concerned(event) {
                changes.stash(&load.replica, event);
                let bytes = event.key().len() + event.cells().len();
                load.stashed_bytes.fetch_add(bytes, Ordering::Relaxed);
            }
        }
        changes.flush_index_edits();
        for (replica, failure) in std::mem::take(&mut changes.failed).into_values() {
            let held = self.meta.held.get(&replica.span.table.0).copied();
            let after = held.map_or(failure.after, |held| held.min(failure.after));
            self.break_replica(&mut changes.write, &replica, pb::Break { after, ..failure });
        }
        self.freeze(&before);

        self.advance(claims, &events);
        if let Some(commit) = last_commit
            .filter(|commit| commit.is_known() && commit.lsn >= self.meta.last_commit.lsn)
        {
            self.meta.last_commit = commit;
        }
        if self.meta != before.meta {
            changes.write.put(META, self.meta.encode_to_vec());
        }
        if !changes.write.is_empty() {
            for (replica, events) in changes.commit()? {
                self.keep_in_memory(&replica, events);
                self.replicas.touched.push(replica);
            }
        }
        self.start_loads();
        self.frontier_unpublished = true;
        Ok(())
    }

    /// Moves to a feed that does not reach back to us. Every replica needs a repair.
    fn skip_gap(
        &mut self,
        write: &mut WriteBatch,
        failover: Option<pb::Cause>,
        through: Lsn,
        last_commit: pb::Commit,
    ) {
        let advanced = Reason::SlotAdvanced.because(format!(
            "the replication slot is past {}, where a node had stopped: \
             it was advanced or recreated, or the WAL budget ran out",
            self.meta.least()
        ));
        let cause = failover.unwrap_or(advanced);
        self.fed_replicas().iter().for_each(|replica| self.cut_off(write, replica, &cause));
        self.replicas.retire_loads(write, |_| true);
        if through.0 >= self.meta.through {
            self.meta.through = through.0;
            self.meta.last_commit = last_commit;
        }
        self.meta.applied = Position::end_of(through).max(self.meta.furthest()).into();
        self.meta.lagging.clear();
    }

    fn follow_tables(&mut self, write: &mut WriteBatch, mut tables: pb::FeedTables, before: &Meta) {
        self.tracked.clear();
        for pb::TableSchema { table, schema } in tables.tracked {
            let layout = tables.layouts.remove(&table);
            let table = TableId(table);
            self.adopt(
                write,
                table,
                layout.unwrap_or_else(|| pb::Layout::of(&schema.unwrap_or_default())),
            );
            self.tracked.insert(table, self.layouts[&table].stored.revision);
        }
        for replica in self.fed_replicas() {
            if !self.tracked.contains_key(&replica.span.table) {
                self.end_replica(write, &replica);
            }
        }
        // What has been shown was vouched for, whatever a later reader doubts.
        let hold = |(table, at): (u64, u64)| (table, at.max(before.visible(TableId(table)).0));
        self.meta.held = tables.held.into_iter().map(hold).collect();
        if *self.unobserved != tables.unobserved {
            let known = std::mem::replace(&mut self.unobserved, Arc::new(tables.unobserved));
            for table in known.keys().filter(|table| !self.unobserved.contains_key(table)) {
                write.delete(meta_key(UNOBSERVED, *table));
            }
            for (table, now) in
                self.unobserved.iter().filter(|(table, now)| known.get(table) != Some(now))
            {
                write.put(meta_key(UNOBSERVED, *table), now.encode_to_vec());
            }
        }
        for replica in self.fed_replicas() {
            let table = replica.span.table;
            if tables.unrouted.get(&table.0) > Some(&before.reach(table).through) {
                let why = "a node was behind when the table's partitions, name or foreign keys changed, \
                           and a replay cannot tell which earlier changes were the table's";
                self.cut_off(write, &replica, &Reason::SchemaChanged.because(why));
            }
            if let Some(mut new) = self.layouts[&table].stored.break_since(replica.layout_revision)
            {
                new.after = new.after.max(before.visible(table).0);
                if new.is_guess && self.held_across_feeds.contains(&table.0) {
                    new.set_missed(pb::Missed::Any);
                }
                self.break_replica(write, &replica, new);
            }
        }
        self.held_across_feeds.retain(|table| self.meta.held.contains_key(table));
        let is_void = |it: &Replica| {
            !self.tracked.contains_key(&it.span.table)
                || self.layouts[&it.span.table].stored.break_since(it.layout_revision).is_some()
        };
        self.replicas.retire_loads(write, is_void);
        self.replicas.may_have_gaps = true;
    }

    /// Lets the keys of tracked tables that no replica has join the feed where it is now.
    pub fn start_loads(&mut self) {
        let joined = Lsn(self.meta.applied.lsn.max(self.meta.last_commit.lsn));
        self.replicas.fill_gaps(&self.tracked, joined, self.meta.revision);
    }

    fn keep_in_memory(&mut self, replica: &Arc<Replica>, events: Batch) {
        let bytes = replica.log.lock().note_live(events);
        self.tails.push_back((Arc::downgrade(replica), bytes));
        self.tail_bytes += bytes;
        while (self.tail_bytes > TAIL_BYTES_MAX || self.tails.len() > TAIL_BATCHES_MAX)
            && let Some((oldest, bytes)) = self.tails.pop_front()
        {
            self.tail_bytes -= bytes;
            oldest.upgrade().inspect(|replica| replica.log.lock().shorten_tail());
        }
    }
}
