//! Reading replicas as they are at one moment, while the feed goes on.

use std::sync::Arc;

use rocksdb::{DBPinnableSlice, ErrorKind, ReadOptions, ReadTier, Snapshot};
use tokio::task::block_in_place;
use watchd_proto::{
    BATCH_BYTES_TARGET, Batch, BatchBuilder, ColumnReader, Header, History, Key, Lsn, Malformed,
    Position, Selector, Shape, Value, Version, pb,
};

use super::db::{DbSnapshot, Family, REPLICAS, ReplicaMeta, StoreError, decode, meta_key};
use super::frozen::FrozenRows;
use super::handle::Store;
use super::replica::{Piece, Replica};
use super::snapshot_cache::CachedSnapshot;

pub(super) const PREFIX_BYTES: usize = size_of::<u64>();
/// Small, because a client that stops reading leaves two of these in our memory.
pub(super) const ROWS_BYTES_TARGET: usize = 128 << 10;
/// What is read for one batch, if few rows match.
const EXAMINED_BYTES_TARGET: usize = 512 << 10;
/// A longer value is left out of a sample.
const SAMPLED_VALUE_BYTES_MAX: usize = 1024;

pub struct Pinned<'a> {
    pub(super) store: &'a Store,
    pub(super) snapshot: Arc<DbSnapshot>,
    /// The version of every row in here.
    pub history: History,
    pub lsn: Lsn,
}

pub struct Sample {
    /// Evenly spaced: at least as many as were wanted if there are enough, and at most twice that.
    pub keys: Vec<Key>,
    /// How many rows each key stands for.
    pub stride: u64,
    pub rows: u64,
    /// Of all the rows.
    pub bytes: u64,
}

impl Store {
    /// Pins pieces of one table. `None` inside a transaction, or if one has been given up.
    pub fn pin(&self, pieces: &[Piece]) -> Result<Option<Pinned<'_>>, StoreError> {
        let CachedSnapshot { snapshot, meta, .. } = &*self.snapshot_cache.get(&self.db)?;
        let reach =
            pieces.first().map_or(meta.main_reach(), |it| meta.reach(it.replica.span.table));
        let usable =
            reach.is_whole() && pieces.iter().all(|piece| piece.replica.covers(&piece.keys));
        Ok(usable.then(|| Pinned {
            store: self,
            snapshot: snapshot.clone(),
            history: History(meta.history),
            lsn: Lsn(reach.through),
        }))
    }

    pub fn pin_frozen(&self, rows: &FrozenRows) -> Pinned<'_> {
        let Version { history, lsn } = rows.version;
        Pinned { store: self, snapshot: rows.snapshot.clone(), history, lsn }
    }

    /// It shows every change that was counted before the call.
    pub fn sample(&self, pieces: &[Piece], wanted: usize) -> Result<Sample, StoreError> {
        // Changes are counted before they are written, under this lock.
        drop(self.writer.lock());
        let mut sample = Sample { keys: Vec::new(), stride: 1, rows: 0, bytes: 0 };
        for Piece { replica, keys } in pieces {
            let (start, end) = replica.id.bounds(keys);
            let mut rows = self.db.scan(Family::Rows, &start, end, None);
            while let Some((key, cells)) = rows.item() {
                sample.bytes += (key.len() - PREFIX_BYTES + cells.len()) as u64;
                if sample.rows.is_multiple_of(sample.stride) {
                    sample.keys.push(key[PREFIX_BYTES..].to_vec().into());
                }
                if sample.keys.len() > 2 * wanted {
                    sample.keys = sample.keys.into_iter().step_by(2).collect();
                    sample.stride *= 2;
                }
                sample.rows += 1;
                rows.next();
            }
            self.checked(replica, rows.status().map_err(Into::into))?;
        }
        Ok(sample)
    }
}

impl Pinned<'_> {
    /// For each of `keys` that has a row, its value in a column, unless that is NULL or long.
    pub fn values(
        &self,
        pieces: &[Piece],
        keys: &[Key],
        column: &ColumnReader,
    ) -> Result<Vec<Key>, StoreError> {
        let mut values = Vec::new();
        for piece in pieces {
            for key in keys.iter().filter(|key| piece.keys.contains(&key.0)) {
                if let Some(cells) = self.row(&piece.replica, &key.0)?
                    && let Value::Encoded(value) = column.read(&cells, &mut Vec::new())
                    && value.len() <= SAMPLED_VALUE_BYTES_MAX
                {
                    values.push(value.to_vec().into());
                }
            }
        }
        Ok(values)
    }

    pub(super) fn snapshot(&self) -> &Snapshot<'_> {
        self.snapshot.borrow_dependent()
    }

    /// The cells of one row, as stored.
    pub fn row(
        &self,
        replica: &Replica,
        key: &[u8],
    ) -> Result<Option<DBPinnableSlice<'_>>, StoreError> {
        let db = &self.store.db;
        let key = replica.id.key(key);
        let read = |tier| {
            let mut options = ReadOptions::default();
            options.set_snapshot(self.snapshot());
            options.set_read_tier(tier);
            db.0.get_pinned_cf_opt(db.family(Family::Rows), &key, &options)
        };
        // Handing this thread's tasks to another costs more than a read from memory does.
        let cells = match read(ReadTier::BlockCache) {
            Err(error) if error.kind() == ErrorKind::Incomplete => {
                block_in_place(|| read(ReadTier::All))
            }
            cells => cells,
        };
        self.store.checked(replica, cells.map_err(Into::into))
    }

    /// A batch of the rows of `rest`, which is narrowed to those that follow. `None` after the last.
    /// With no shape they are as stored.
    pub fn rows(
        &self,
        rest: &mut Piece,
        shape: Option<&Shape>,
    ) -> Result<Option<Batch>, StoreError> {
        if rest.keys.is_empty() {
            return Ok(None);
        }
        let rows = self.matching_rows(rest, &Selector::default(), shape)?;
        Ok(Some(rows).filter(|rows| !rows.is_empty()))
    }

    /// The same for the rows that match. A batch may be empty, so go on until `rest` is.
    pub fn matching_rows(
        &self,
        Piece { replica, keys }: &mut Piece,
        selector: &Selector,
        shape: Option<&Shape>,
    ) -> Result<Batch, StoreError> {
        let (start, end) = replica.id.bounds(keys);
        let mut stored = self.store.db.scan(Family::Rows, &start, end, Some(self.snapshot()));
        let mut rows = BatchBuilder::default();
        let header = Header { table: replica.span.table, ..Header::default() };
        let mut buffer = Vec::new();
        let mut examined = 0;
        while rows.size() < ROWS_BYTES_TARGET
            && examined < EXAMINED_BYTES_TARGET
            && let Some((key, cells)) = stored.item()
        {
            examined += key.len() + cells.len();
            if selector.matches(cells, &mut buffer) {
                let cells = shape.map_or(cells, |shape| shape.show(cells, &mut buffer));
                rows.push(header, &key[PREFIX_BYTES..], cells);
            }
            stored.next();
        }
        self.store.checked(replica, stored.status().map_err(Into::into))?;
        match stored.key() {
            Some(next) => keys.start = next[PREFIX_BYTES..].to_vec().into(),
            None => keys.end = Some(keys.start.clone()),
        }
        Ok(rows.finish())
    }

    /// The position above which every piece's log is whole, and why one has nothing below.
    pub fn log_floor(&self, pieces: &[Piece]) -> Result<(Position, pb::Cause), StoreError> {
        let mut highest = (Position::default(), pb::Cause::default());
        for piece in pieces {
            let stored: Option<ReplicaMeta> =
                decode(self.snapshot().get(meta_key(REPLICAS, piece.replica.id.0))?)?;
            let stored = stored.ok_or(Malformed("replica"))?;
            if Position::from(stored.floor) >= highest.0 {
                highest = (stored.floor.into(), stored.cause);
            }
        }
        Ok(highest)
    }

    /// The next of a replica's events above `after`. Empty after the last.
    pub fn log(&self, replica: &Replica, after: Position) -> Result<Batch, StoreError> {
        let entries = self.store.db.batches_after(
            (Family::Log, replica.id),
            after,
            BATCH_BYTES_TARGET,
            Some(self.snapshot()),
        );
        let mut events = BatchBuilder::default();
        self.store.checked(replica, entries)?.iter().for_each(|entry| events.append(entry));
        let mut events = events.finish();
        events.split_through(after);
        Ok(events)
    }
}
