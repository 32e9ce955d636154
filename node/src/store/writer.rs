//! The one place where the frontier moves.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

use prost::Message;
use rocksdb::WriteBatch;
use watchd_proto::pb::Reason;
use watchd_proto::{Batch, History, Lsn, Position, RangeId, TableId, pb, planted};

use super::changes::Changes;
use super::db::{Db, META, Meta, SCHEMAS, StoreError, UNOBSERVED, decode, meta_key};
use super::frontier::{Frontier, Update};
use super::replica::Replica;
use super::replica_set::{Assigned, ReplicaSet};

/// The newest events of all replicas together that are kept in memory for watchers.
const TAIL_BYTES_MAX: usize = 16 << 20;
const TAIL_BATCHES_MAX: usize = 65_536;

pub struct Writer {
    db: Arc<Db>,
    pub meta: Meta,
    pub replicas: ReplicaSet,
    schemas: Arc<BTreeMap<TableId, Arc<pb::Schema>>>,
    unobserved: Arc<BTreeMap<u64, pb::Unobserved>>,
    /// The tables that the current subscription gets changes for.
    tracked: Vec<TableId>,
    feed: u64,
    frontier_unpublished: bool,

    /// Whose tail has each batch in memory, and its size, oldest first.
    tails: VecDeque<(Weak<Replica>, usize)>,
    tail_bytes: usize,
}

impl Writer {
    pub fn recover(db: Arc<Db>) -> Result<Self, StoreError> {
        let schemas =
            db.records(SCHEMAS)?.into_iter().map(|(id, schema)| (TableId(id), Arc::new(schema)));
        Ok(Self {
            meta: decode(db.0.get(META)?)?.unwrap_or_default(),
            replicas: ReplicaSet::recover(db.clone())?,
            schemas: Arc::new(schemas.collect()),
            unobserved: Arc::new(db.records(UNOBSERVED)?.into_iter().collect()),
            db,
            tracked: Vec::new(),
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
            ordinal: self.meta.applied.ordinal,
            held: Arc::new(self.meta.held.clone()),
            schemas: self.schemas.clone(),
            unobserved: self.unobserved.clone(),
            feed: self.feed,
            run: self.meta.run,
            last_commit: self.meta.last_commit,
            revision: self.meta.revision,
        })
    }

    pub fn assign(
        &mut self,
        history: History,
        revision: u64,
        ranges: &BTreeMap<RangeId, Assigned>,
    ) -> Result<(), StoreError> {
        let mut write = WriteBatch::default();
        let same_history = self.meta.history == history.0;
        self.replicas.retire_where(&mut write, None, |_, _| !same_history);
        self.replicas.assign(&mut write, ranges);
        let unused = |table: &&TableId| ranges.values().all(|range| range.span.table != **table);
        for table in self.schemas.keys().filter(unused).copied().collect::<Vec<_>>() {
            Arc::make_mut(&mut self.schemas).remove(&table);
            write.delete(meta_key(SCHEMAS, table.0));
        }
        if !same_history {
            self.meta = Meta { history: history.0, ..Meta::default() };
        }
        self.frontier_unpublished = true;
        self.meta.revision = revision;
        self.tracked.clear();
        write.put(META, self.meta.encode_to_vec());
        Ok(self.db.0.write(write)?)
    }

    /// Remembers `schema` if it has more columns than the one we have.
    pub fn widen(&mut self, write: &mut WriteBatch, table: TableId, schema: pb::Schema) {
        if self.schemas.get(&table).is_none_or(|known| known.columns.len() < schema.columns.len()) {
            write.put(meta_key(SCHEMAS, table.0), schema.encode_to_vec());
            Arc::make_mut(&mut self.schemas).insert(table, Arc::new(schema));
            self.frontier_unpublished = true;
        }
    }

    pub fn apply(&mut self, update: Update) -> Result<(), StoreError> {
        let Update { start, tables, mut events, through, last_commit } = update;
        let db = self.db.clone();
        let before = self.meta.clone();
        if !planted!(NoDedup) {
            events.split_through(self.meta.applied.into());
        }
        let mut changes = Changes::new(&db, &events);
        if let Some(start) = start {
            self.feed = start.feed;
            self.meta.run = start.run;
            if start.gap {
                self.skip_gap(&mut changes.write, through, last_commit.unwrap_or_default());
            }
        }
        if let Some(tables) = tables {
            self.follow_tables(&mut changes.write, tables);
        }

        let replicas = self.replicas.index();
        for event in events.frames() {
            let concerned = replicas.ready.concerned(event);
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
            for (_, load) in replicas.loading.concerned(event) {
                changes.stash(&load.replica, event);
                let bytes = event.key().len() + event.cells().len();
                load.stashed_bytes.fetch_add(bytes, Ordering::Relaxed);
            }
        }
        for (replica, cause) in std::mem::take(&mut changes.failed).into_values() {
            self.replicas.retire(&mut changes.write, replica.id, Some(&cause));
        }

        self.meta.through = self.meta.through.max(through.0);
        let applied = [
            Some(self.meta.applied.into()),
            Some(Position::end_of(through)),
            events.last().map(|last| last.position()),
        ];
        self.meta.applied = applied.into_iter().flatten().max().unwrap_or_default().into();
        if let Some(commit) = last_commit
            .filter(|commit| commit.is_known() && commit.lsn >= self.meta.last_commit.lsn)
        {
            self.meta.last_commit = commit;
        }
        let frontier = Position::end_of(Lsn(self.meta.through));
        assert!(frontier <= self.meta.applied.into(), "the frontier must not pass the events");
        if self.meta != before {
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

    /// Moves to a feed that does not reach back to us. No replica survives that.
    fn skip_gap(&mut self, write: &mut WriteBatch, through: Lsn, last_commit: pb::Commit) {
        let cause = Reason::SlotAdvanced.because(format!(
            "the replication slot is past {}, where a node had stopped: \
             it was advanced or recreated, or the WAL budget ran out",
            Lsn(self.meta.through)
        ));
        self.replicas.retire_where(write, Some(&cause), |_, is_ready| is_ready);
        self.replicas.retire_where(write, None, |_, _| true);
        self.meta.through = through.0;
        self.meta.last_commit = last_commit;
        self.meta.applied = Position::end_of(through).into();
    }

    fn follow_tables(&mut self, write: &mut WriteBatch, tables: pb::FeedTables) {
        let mut tracked: Vec<TableId> =
            tables.tracked.iter().map(|tracked| TableId(tracked.table)).collect();
        tracked.sort_unstable();
        self.replicas.retire_where(write, None, |table, _| tracked.binary_search(&table).is_err());
        self.replicas.may_have_gaps = true;
        self.tracked = tracked;
        for pb::TableSchema { table, schema } in tables.tracked {
            self.widen(write, TableId(table), schema.unwrap_or_default());
        }
        self.meta.held = tables.held;
        if *self.unobserved != tables.unobserved {
            let before = std::mem::replace(&mut self.unobserved, Arc::new(tables.unobserved));
            for table in before.keys().filter(|table| !self.unobserved.contains_key(table)) {
                write.delete(meta_key(UNOBSERVED, *table));
            }
            for (table, now) in
                self.unobserved.iter().filter(|(table, now)| before.get(table) != Some(now))
            {
                write.put(meta_key(UNOBSERVED, *table), now.encode_to_vec());
            }
        }
    }

    /// Lets the keys of tracked tables that no replica has join the feed where it is now.
    pub fn start_loads(&mut self) {
        let joined = Lsn(self.meta.applied.lsn.max(self.meta.last_commit.lsn));
        self.replicas.fill_gaps(&self.tracked, joined, self.meta.revision);
    }

    fn keep_in_memory(&mut self, replica: &Arc<Replica>, events: Batch) {
        self.tails.push_back((Arc::downgrade(replica), events.bytes().len()));
        self.tail_bytes += events.bytes().len();
        replica.log.lock().note_live(events);
        while (self.tail_bytes > TAIL_BYTES_MAX || self.tails.len() > TAIL_BATCHES_MAX)
            && let Some((oldest, bytes)) = self.tails.pop_front()
        {
            self.tail_bytes -= bytes;
            oldest.upgrade().inspect(|replica| replica.log.lock().shorten_tail());
        }
    }
}
