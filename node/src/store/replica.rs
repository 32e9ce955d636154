//! Rows and a log that were loaded together.
//!
//! A replica starts as one range, but is not bound to it. When ranges split or merge it stays as
//! it is, and when some of its keys move away it gives up just those.
//!
//! | It is | Broken | Past | It serves |
//! |---|---|---|---|
//! | ready | no | no | everything |
//! | stale | yes | no | its log through the break. It goes on getting changes, for its repair's sake. |
//! | stranded | yes | yes | the same, in a history that has ended |
//! | a former one | if its table's id has ended | yes, with no rows | its log, which may lead into a later history, or be what a failover lost |

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use prost::Message;
use rocksdb::WriteBatch;
use tokio::sync::Notify;
use tokio::task::block_in_place;
use watchd_proto::faults::wall_clock;
use watchd_proto::{
    Batch, Frame, History, Key, KeyRange, Layout, Lsn, Op, Position, Span, micros_of, pb,
};

use super::db::{Db, Family, PastMeta, REPLICAS, ReplicaId, ReplicaMeta, StoreError, meta_key};
use super::indexes::Indexes;
use super::watch_index::{Interest, Subscription, WatchIndex};

/// The log is trimmed in segments of about this size or this long, whichever is less.
const SEGMENT_BYTES: u64 = 256 << 10;
const SEGMENT_MICROS: i64 = 60_000_000;

pub struct Replica {
    pub(super) id: ReplicaId,
    /// What it was loaded for. Its log may have any of these keys.
    pub span: Span,
    /// The revision of the topology under which it was loaded.
    pub(super) revision: u64,
    /// The same for its table's layout.
    pub layout_revision: u64,
    db: Arc<Db>,
    pub(super) log: Mutex<Log>,
    pub(super) indexes: Mutex<Indexes>,
}

/// What a replica that gets no more changes needs, to go on serving its log.
#[derive(Clone)]
pub struct Past {
    pub history: History,
    /// The source's run that it was last fed from.
    pub run: u64,
    pub layout: Arc<Layout>,
    /// The source may have lost any of its commits.
    pub is_forked: bool,
    /// When it gave up its rows, if it has.
    pub emptied_micros: Option<i64>,
    /// Inclusive: its log is what a failover has lost, through here. No watch reads that.
    pub lost_through: Option<Position>,
}

/// All that says how far a replica's log can be trusted.
#[derive(Clone, Default)]
pub struct Continuity {
    /// Its rows and events are right through `after`, and it waits for a repair.
    pub broken: Option<pb::Break>,
    pub past: Option<Past>,
    /// Those in its log, oldest first.
    pub repairs: Vec<pb::RepairWindow>,
    /// The versions in its log that get no progress, besides its table's and its repairs'.
    pub unobserved: pb::Unobserved,
    /// The history that it has been rolled into since the node started. Its log is of no earlier one.
    pub rolled_into: History,
}

impl Continuity {
    pub fn is_ready(&self) -> bool {
        self.broken.is_none() && self.past.is_none()
    }

    pub fn is_former(&self) -> bool {
        self.past.as_ref().is_some_and(|past| past.emptied_micros.is_some())
    }
}

/// A replica that waits for its rows. It is void once the replica is retired.
#[derive(Clone)]
pub struct Load {
    pub replica: Arc<Replica>,
    /// Inclusive: the oldest version at which the rows may be copied.
    pub joined: Lsn,
    /// What to tell earlier cursors, if the rows come from the source.
    pub cause: pb::Cause,
    pub stashed_bytes: Arc<AtomicUsize>,
}

/// Some keys, and the replica that has them.
#[derive(Clone)]
pub struct Piece {
    pub replica: Arc<Replica>,
    pub keys: KeyRange,
}

impl Piece {
    /// What a batch of the replica's log has for these keys.
    pub fn select(&self, events: Batch) -> Batch {
        let wanted = |frame: Frame<'_>| frame.is_table_wide() || self.keys.contains(frame.key());
        if self.keys == self.replica.span.keys { events } else { events.filter(wanted) }
    }
}

#[derive(Default)]
pub(super) struct Log {
    /// Exclusive: the log has every event above it. It rises before anything is deleted.
    pub floor: Position,
    /// Why the log has nothing below.
    pub cause: pb::Cause,
    /// Inclusive: it has every commit from this time on.
    pub horizon_micros: i64,
    /// Inclusive: the newest event.
    last: Position,
    /// The newest batches, shared by all watchers. It has every event above `tail_after`.
    tail: VecDeque<Recent>,
    tail_after: Position,
    pub segments: VecDeque<Segment>,
    /// The keys that get changes, in order. It shrinks before the frontier passes one that they
    /// lack, and is empty once the replica is retired.
    pub parts: Vec<KeyRange>,
    pub watches: WatchIndex,
    /// Replaced as a whole, so that a watch can tell whether it has changed.
    pub continuity: Arc<Continuity>,
}

/// A batch of the log that is in memory.
#[derive(Default)]
struct Recent {
    without_old: Batch,
    /// Kept only while some watch needs it.
    with_old: Option<Batch>,
}

#[derive(Clone, Copy)]
pub(super) struct Segment {
    /// Inclusive.
    pub through: Position,
    pub bytes: u64,
    first_commit_micros: i64,
    /// Commit times do not quite rise with the order of commits.
    pub latest_commit_micros: i64,
    written: Instant,
}

impl Segment {
    pub fn age(&self) -> Duration {
        self.written.elapsed()
    }
}

impl Log {
    fn covers(&self, keys: &KeyRange) -> bool {
        let near = keys.among(&self.parts, |part| part);
        near.iter().any(|part| part.covers(keys))
            || (!self.parts.is_empty() && keys.without(near).is_empty())
    }

    /// Accounts for a batch that is now in the log on disk.
    pub fn note(&mut self, events: &Batch) {
        let Some(last) = events.last().map(|frame| frame.header()) else { return };
        let time = events.frames().map(Frame::time_micros).fold(i64::MIN, i64::max);
        let through = last.position;
        let written = Instant::now();
        let bytes = events.bytes().len() as u64;
        self.last = through;
        if self.tail.is_empty() {
            self.tail_after = through;
        }
        match self.segments.back_mut() {
            Some(open)
                if open.bytes < SEGMENT_BYTES
                    && time - open.first_commit_micros < SEGMENT_MICROS =>
            {
                *open = Segment {
                    through,
                    bytes: open.bytes + bytes,
                    latest_commit_micros: time.max(open.latest_commit_micros),
                    written,
                    ..*open
                };
            }
            _ => self.segments.push_back(Segment {
                through,
                bytes,
                first_commit_micros: time,
                latest_commit_micros: time,
                written,
            }),
        }
    }

    /// The same for a batch that watchers are about to ask for. Returns how much it keeps in memory.
    pub fn note_live(&mut self, events: Batch) -> usize {
        if self.tail.is_empty() {
            self.tail_after = self.last;
        }
        let without_old = events.without_old();
        let with_old = self.watches.needs_old().then(|| events.clone());
        let bytes = without_old.bytes().len() + with_old.as_ref().map_or(0, |it| it.bytes().len());
        self.tail.push_back(Recent { without_old, with_old });
        self.watches.note(&events, self.last);
        self.note(&events);
        bytes
    }

    /// For a planted bug: forgets what is trimmed, and gives a floor below the last delete in it.
    pub fn hide_trimmed_delete(&mut self) -> Position {
        let is_trimmed = |it: &mut Recent| {
            it.without_old.last().is_some_and(|last| last.position() <= self.floor)
        };
        let mut floor = self.floor;
        let mut before = self.tail_after;
        while let Some(Recent { without_old: batch, .. }) = self.tail.pop_front_if(is_trimmed) {
            if batch.frames().any(|event| event.op() == Op::Delete) {
                floor = before;
            }
            before = batch.last().map_or(before, |last| last.position());
        }
        floor
    }

    /// Accounts for the removal of every event above `last`, which is one of its own or zero.
    pub fn cut_after(&mut self, last: Position) {
        self.last = last;
        self.watches.forget();
        self.tail.clear();
        self.tail_after = last;
        let whole = self.segments.partition_point(|segment| segment.through < last);
        self.segments.truncate(if last > self.floor { whole + 1 } else { 0 });
        self.segments.back_mut().into_iter().for_each(|segment| segment.through = last);
    }

    /// Drops the oldest batch from memory.
    pub fn shorten_tail(&mut self) {
        let oldest = self.tail.pop_front().unwrap_or_default().without_old;
        self.tail_after = oldest.last().map_or(self.tail_after, |frame| frame.position());
    }

    /// About `bytes` of the events above `after`, if those are in memory.
    fn read_tail(&self, after: Position, bytes: usize, with_old: bool) -> Option<LogRead> {
        if after < self.tail_after.min(self.last) {
            return None;
        }
        let first = self.tail.partition_point(|recent| {
            recent.without_old.last().is_some_and(|last| last.position() <= after)
        });
        let mut batches = Vec::new();
        let mut read = 0;
        for recent in self.tail.range(first..) {
            if read >= bytes {
                break;
            }
            let batch = if with_old { recent.with_old.as_ref()? } else { &recent.without_old };
            read += batch.bytes().len();
            batches.push(batch.clone());
        }
        Some(LogRead::Events { are_all: first + batches.len() == self.tail.len(), batches })
    }
}

pub enum LogRead {
    /// In order. The first may start at or below the position asked for.
    Events {
        batches: Vec<Batch>,
        are_all: bool,
    },
    BelowFloor(pb::Cause),
    Retired,
}

impl Replica {
    pub(super) fn new(
        db: Arc<Db>,
        id: ReplicaId,
        span: Span,
        revision: u64,
        layout_revision: u64,
    ) -> Arc<Self> {
        let log = Mutex::new(Log { parts: vec![span.keys.clone()], ..Log::default() });
        Arc::new(Self { id, span, revision, layout_revision, db, log, indexes: Mutex::default() })
    }

    pub(super) fn recover(
        db: Arc<Db>,
        id: ReplicaId,
        stored: ReplicaMeta,
    ) -> Result<Arc<Self>, StoreError> {
        let replica =
            Self::new(db, id, stored.span.into(), stored.revision, stored.layout_revision);
        let past = stored.past.map(|past| Past {
            history: History(past.history),
            run: past.run,
            layout: Arc::new(Layout::new(past.layout)),
            is_forked: past.is_forked,
            emptied_micros: past.emptied_micros,
            lost_through: past.lost_through.map(Into::into),
        });
        let ReplicaMeta { broken, repairs, unobserved, .. } = stored;
        {
            let mut log = replica.log.lock();
            log.floor = stored.floor.into();
            log.cause = stored.cause;
            log.horizon_micros = stored.horizon_micros.unwrap_or_else(|| micros_of(wall_clock()));
            log.parts = stored.parts.into_iter().map(|part| Span::from(part).keys).collect();
            log.continuity =
                Arc::new(Continuity { broken, past, repairs, unobserved, ..Continuity::default() });
        }
        *replica.indexes.lock() = Indexes::recover(stored.indexes, stored.has_strays);
        replica.index_log()?;
        Ok(replica)
    }

    /// Accounts for a log that is on disk already.
    pub(super) fn index_log(&self) -> Result<(), StoreError> {
        let mut entries = self.db.scan(Family::Log, &self.id.key(&[]), self.id.end(), None);
        while let Some(events) = entries.value() {
            self.log.lock().note(&Batch::parse(events.to_vec().into())?);
            entries.next();
        }
        Ok(entries.status()?)
    }

    pub(super) fn indexes(&self) -> Indexes {
        self.indexes.lock().clone()
    }

    pub fn continuity(&self) -> Arc<Continuity> {
        self.log.lock().continuity.clone()
    }

    /// Exclusive: the log has every event above it.
    pub fn floor(&self) -> Position {
        self.log.lock().floor
    }

    pub fn parts(&self) -> Vec<KeyRange> {
        self.log.lock().parts.clone()
    }

    /// Whether it has these keys, and nothing has happened to it since `continuity` was its own.
    pub fn is_still(&self, keys: &KeyRange, continuity: &Arc<Continuity>) -> bool {
        let log = self.log.lock();
        log.covers(keys) && Arc::ptr_eq(&log.continuity, continuity)
    }

    /// Whether it has these keys, and they are right.
    pub fn is_ready_for(&self, keys: &KeyRange) -> bool {
        let log = self.log.lock();
        log.covers(keys) && log.continuity.is_ready()
    }

    pub(super) fn record(&self, write: &mut WriteBatch) {
        let indexes = self.indexes();
        let log = self.log.lock();
        let part = |keys: &KeyRange| Span { table: self.span.table, keys: keys.clone() }.into();
        let Continuity { broken, past, mut repairs, unobserved, .. } =
            Continuity::clone(&log.continuity);
        repairs.retain(|repair| repair.before >= log.floor.lsn.0);
        let past = past.map(|past| PastMeta {
            history: past.history.0,
            run: past.run,
            layout: past.layout.stored.clone(),
            is_forked: past.is_forked,
            emptied_micros: past.emptied_micros,
            lost_through: past.lost_through.map(Into::into),
        });
        let meta = ReplicaMeta {
            layout_revision: self.layout_revision,
            broken,
            past,
            repairs,
            unobserved,
            revision: self.revision,
            span: self.span.clone().into(),
            parts: log.parts.iter().map(part).collect(),
            floor: log.floor.into(),
            cause: log.cause.clone(),
            horizon_micros: Some(log.horizon_micros),
            indexes: indexes.stored(),
            has_strays: indexes.has_strays,
        };
        write.put(meta_key(REPLICAS, self.id.0), meta.encode_to_vec());
    }

    pub fn is_retired(&self) -> bool {
        self.log.lock().parts.is_empty()
    }

    pub fn covers(&self, keys: &KeyRange) -> bool {
        self.log.lock().covers(keys)
    }

    /// A key that halves the changes to `keys` that are still in memory, if any does.
    pub fn middle_of_changes(&self, keys: &KeyRange) -> Option<Key> {
        const SAMPLE: usize = 1024;
        let batch = |recent: &Recent| recent.without_old.clone();
        let tail = Vec::from_iter(self.log.lock().tail.iter().rev().take(SAMPLE).map(batch));
        let changed = tail.iter().flat_map(Batch::frames).map(|frame| frame.key());
        let mut changed: Vec<&[u8]> =
            changed.filter(|key| keys.contains(key)).take(SAMPLE).collect();
        changed.sort_unstable();
        let above_first = changed.iter().skip(changed.len() / 2).find(|key| **key > changed[0]);
        above_first.map(|key| key.to_vec().into())
    }

    /// `watcher` is notified of the new events that may interest it, for as long as it lives.
    pub fn add_watcher(&self, interest: Interest<'_>, watcher: &Arc<Notify>) -> Subscription {
        let log = &mut *self.log.lock();
        log.watches.add(interest, log.last, watcher)
    }

    pub(super) fn wake_watchers(&self) {
        self.log.lock().watches.wake();
    }

    /// Exclusive: where a watch that has read through `after` must read on. `None`: it need not.
    pub fn next_for(
        &self,
        keys: &KeyRange,
        subscription: &Subscription,
        after: Position,
    ) -> Option<Position> {
        let log = self.log.lock();
        // Otherwise the read says why it cannot go on.
        if log.covers(keys) && after >= log.floor {
            subscription.next_after(after)
        } else {
            Some(after)
        }
    }

    /// About `bytes` of the events above `after`: all for `keys`, and perhaps others.
    pub fn read_after(
        &self,
        keys: &KeyRange,
        after: Position,
        bytes: usize,
        with_old: bool,
    ) -> Result<LogRead, StoreError> {
        let refusal = |log: &Log| {
            let below_floor =
                || (after < log.floor).then(|| LogRead::BelowFloor(log.cause.clone()));
            (!log.covers(keys)).then_some(LogRead::Retired).or_else(below_floor)
        };
        let rolled_into = {
            let log = self.log.lock();
            if let Some(refusal) = refusal(&log) {
                return Ok(refusal);
            }
            if let Some(read) = log.read_tail(after, bytes, with_old) {
                return Ok(read);
            }
            log.continuity.rolled_into
        };
        let batches =
            block_in_place(|| self.db.batches_after((Family::Log, self.id), after, bytes, None))?;
        // Looked at again, since a trim or a rollback may have run while we read.
        let log = self.log.lock();
        let refusal = refusal(&log)
            .or((log.continuity.rolled_into != rolled_into).then_some(LogRead::Retired));
        drop(log);
        match refusal {
            Some(refusal) => Ok(refusal),
            None if batches.is_empty() => Err(watchd_proto::Malformed("log").into()),
            None if with_old => Ok(LogRead::Events { batches, are_all: false }),
            None => {
                let batches = batches.iter().map(Batch::without_old).collect();
                Ok(LogRead::Events { batches, are_all: false })
            }
        }
    }
}

/// A retired replica's data goes with its last user, so nobody meets half of it.
impl Drop for Replica {
    fn drop(&mut self) {
        if self.log.get_mut().parts.is_empty()
            && let Err(error) = self.db.purge(self.id, ReplicaId(self.id.0 + 1))
        {
            tracing::warn!("a dropped replica's data stays until the next start: {error}");
        }
    }
}
