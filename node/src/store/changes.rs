//! Turns events into one atomic write of rows and log entries.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use rocksdb::WriteBatch;
use watchd_proto::pb::Reason;
use watchd_proto::{Batch, BatchBuilder, Cell, Cells, Frame, Header, Op, Position, pb};

use super::db::{Db, Family, ReplicaId, StoreError};
use super::replica::Replica;

pub struct Changes<'a> {
    db: &'a Db,
    pub write: WriteBatch,
    logs: BTreeMap<ReplicaId, (Arc<Replica>, Family, BatchBuilder)>,
    /// Replicas that met an event which they cannot apply exactly, and why.
    pub failed: BTreeMap<ReplicaId, (Arc<Replica>, pb::Cause)>,
    /// What `write` contains, kept only if some event will have to read a row.
    pending: Option<Pending>,
    /// A row that is moving to another key, and the position of the insert that needs it.
    moving: Option<(Position, Vec<u8>)>,
    row_key: Vec<u8>,
}

#[derive(Default)]
struct Pending {
    rows: HashMap<Vec<u8>, Option<Vec<u8>>>,
    truncated: HashSet<ReplicaId>,
}

impl<'a> Changes<'a> {
    /// For the frames of `events`, or some of them.
    pub fn new(db: &'a Db, events: &Batch) -> Self {
        let pending = events.frames().any(Frame::needs_old_row).then(Pending::default);
        let write = WriteBatch::with_capacity_bytes(2 * events.bytes().len());
        Self {
            db,
            write,
            logs: BTreeMap::new(),
            failed: BTreeMap::new(),
            pending,
            moving: None,
            row_key: Vec::new(),
        }
    }

    fn entry(&mut self, replica: &Arc<Replica>, family: Family) -> &mut BatchBuilder {
        &mut self
            .logs
            .entry(replica.id)
            .or_insert_with(|| (replica.clone(), family, BatchBuilder::default()))
            .2
    }

    /// Keeps an event for a replica whose rows have not all arrived.
    pub fn stash(&mut self, replica: &Arc<Replica>, event: Frame<'_>) {
        self.entry(replica, Family::Stash).copy(event);
    }

    pub fn apply(&mut self, replica: &Arc<Replica>, event: Frame<'_>) -> Result<(), StoreError> {
        if self.failed.contains_key(&replica.id) {
            return Ok(());
        }
        self.row_key.clear();
        self.row_key.extend_from_slice(&replica.id.0.to_be_bytes());
        self.row_key.extend_from_slice(event.key());
        match event.op() {
            Op::Insert | Op::Update if event.partial() => {
                return self.apply_partial(replica, event);
            }
            Op::Insert | Op::Update => self.set_row(Some(event.cells())),
            Op::Delete if event.maybe_moved() => {
                let row = self.row(replica.id)?;
                self.set_row(None);
                let cells = row.as_deref().unwrap_or(event.cells());
                self.entry(replica, Family::Log).push(event.header(), event.key(), cells);
                return Ok(());
            }
            Op::Delete => {
                if event.partial() {
                    let insert =
                        Position { ordinal: event.position().ordinal + 1, ..event.position() };
                    self.moving = self.row(replica.id)?.map(|row| (insert, row));
                }
                self.set_row(None);
            }
            Op::Truncate => {
                self.write.delete_range_cf(
                    self.db.family(Family::Rows),
                    replica.id.key(&[]),
                    replica.id.end(),
                );
                if let Some(pending) = &mut self.pending {
                    pending.rows.retain(|key, _| !key.starts_with(&replica.id.0.to_be_bytes()));
                    pending.truncated.insert(replica.id);
                }
            }
            Op::Reseed | Op::Row | Op::Commit => {
                let why = "a change came that does not fit the table's columns, key or partitions, or has bytes that are not text, or a partition was truncated";
                self.failed
                    .insert(replica.id, (replica.clone(), Reason::SchemaChanged.because(why)));
                return Ok(());
            }
        }
        self.entry(replica, Family::Log).copy(event);
        Ok(())
    }

    /// Fills the values that PostgreSQL left out from the row as it was, and never guesses them.
    fn apply_partial(
        &mut self,
        replica: &Arc<Replica>,
        event: Frame<'_>,
    ) -> Result<(), StoreError> {
        let before = match event.op() {
            Op::Update => self.row(replica.id)?,
            _ => self
                .moving
                .take()
                .filter(|(insert, _)| *insert == event.position())
                .map(|(_, row)| row),
        };
        if let Some(row) = before.and_then(|before| fill(event.cells(), &before)) {
            self.set_row(Some(&row));
            self.entry(replica, Family::Log).push(
                Header { partial: false, ..event.header() },
                event.key(),
                &row,
            );
        } else {
            let why = "a row with a large unchanged value entered the range, and the WAL does not hold that value. \
                       REPLICA IDENTITY FULL on the table avoids this";
            self.failed.insert(replica.id, (replica.clone(), Reason::RowUnavailable.because(why)));
        }
        Ok(())
    }

    /// The row at `row_key`, with the events so far applied.
    fn row(&self, replica: ReplicaId) -> Result<Option<Vec<u8>>, StoreError> {
        match self
            .pending
            .as_ref()
            .map(|pending| (pending.rows.get(&self.row_key), pending.truncated.contains(&replica)))
        {
            Some((Some(row), _)) => Ok(row.clone()),
            Some((None, true)) => Ok(None),
            _ => Ok(self.db.0.get_cf(self.db.family(Family::Rows), &self.row_key)?),
        }
    }

    fn set_row(&mut self, cells: Option<&[u8]>) {
        match cells {
            Some(cells) => self.write.put_cf(self.db.family(Family::Rows), &self.row_key, cells),
            None => self.write.delete_cf(self.db.family(Family::Rows), &self.row_key),
        }
        if let Some(pending) = &mut self.pending {
            pending.rows.insert(self.row_key.clone(), cells.map(<[u8]>::to_vec));
        }
    }

    /// Writes everything at once, and returns what was added to each replica's log.
    pub fn commit(mut self) -> Result<Vec<(Arc<Replica>, Batch)>, StoreError> {
        let mut logged = Vec::new();
        for (replica, family, mut events) in self.logs.into_values() {
            let events = events.finish();
            self.db.put_batch(&mut self.write, (family, replica.id), &events);
            if matches!(family, Family::Log) {
                logged.push((replica, events));
            }
        }
        self.db.0.write(self.write)?;
        Ok(logged)
    }
}

fn fill(partial: &[u8], before: &[u8]) -> Option<Vec<u8>> {
    let mut row = Vec::new();
    let mut before = Cells(before);
    for cell in Cells(partial) {
        match (cell.ok()?, before.next()) {
            (Cell::Unchanged, Some(Ok(old @ Cell::Text(_)))) => old.write(&mut row),
            (Cell::Unchanged, _) => return None,
            (cell, _) => cell.write(&mut row),
        }
    }
    Some(row)
}
