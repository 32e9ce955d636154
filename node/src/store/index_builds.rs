//! Bringing a replica's indexes in line with those that are wanted, in short steps.

use std::collections::BTreeMap;
use std::sync::Arc;

use rocksdb::WriteBatch;
use tokio::task::block_in_place;
use watchd_proto::{ColumnReader, TableId};

use super::db::{Family, INDEX_PREFIX_BYTES, StoreError};
use super::handle::Store;
use super::indexes::IndexEdits;
use super::indexes::{Index, Indexes};
use super::pinned::PREFIX_BYTES;
use super::replica::Replica;

/// What one step reads.
const STEP_BYTES: usize = 512 << 10;

pub struct IndexWork {
    replica: Arc<Replica>,
    /// A replica that is still loading has no record to keep up.
    is_recorded: bool,
    /// Those to build. With none, it removes stray entries.
    unbuilt: Indexes,
    /// Inclusive, as RocksDB has it.
    next: Vec<u8>,
}

impl Store {
    /// The columns to index, by table.
    pub fn want_indexes(&self, wanted: BTreeMap<TableId, Vec<String>>) {
        *self.wanted_indexes.lock() = wanted;
    }

    fn wanted_of(&self, table: TableId) -> Vec<ColumnReader> {
        let Some(names) = self.wanted_indexes.lock().get(&table).cloned() else {
            return Vec::new();
        };
        let Some(layout) = self.frontier().layouts.get(&table).cloned() else { return Vec::new() };
        let shape = layout.latest();
        let columns = names.iter().flat_map(|name| shape.schema.find(name));
        columns.map(|column| ColumnReader::stored(shape, column)).collect()
    }

    /// Drops the indexes that a replica should not have, and gives the work that is left.
    pub fn plan_indexes(
        &self,
        replica: &Arc<Replica>,
        is_recorded: bool,
    ) -> Result<Option<IndexWork>, StoreError> {
        let continuity = replica.continuity();
        let wanted = match continuity.is_ready() {
            true => self.wanted_of(replica.span.table),
            false if continuity.is_former() => Vec::new(),
            // Its indexes serve its frozen rows until it is replaced.
            false => return Ok(None),
        };
        let before = replica.indexes().all;
        if !before.iter().map(|index| &index.column).eq(&wanted) {
            self.change_indexes((replica, is_recorded), |indexes, write| {
                for Index { column, .. } in before.iter().filter(|it| !wanted.contains(&it.column))
                {
                    let [start, end] =
                        [column.slot, column.slot + 1].map(|slot| replica.id.index_start(slot));
                    write.delete_range_cf(self.db.family(Family::Index), start, end);
                }
                let index = |column: ColumnReader| {
                    let kept = before.iter().find(|index| index.column == column);
                    Index { build: kept.and_then(|index| index.build), column }
                };
                indexes.all = Arc::new(wanted.into_iter().map(index).collect());
            })?;
        }
        let Indexes { all, has_strays } = replica.indexes();
        let unbuilt = Vec::from_iter(all.iter().filter(|index| index.build.is_none()).cloned());
        if unbuilt.is_empty() && has_strays {
            // Before the sweep, so that keys which go meanwhile bring another.
            replica.indexes.lock().has_strays = false;
        }
        Ok((!unbuilt.is_empty() || has_strays).then(|| IndexWork {
            replica: replica.clone(),
            is_recorded,
            unbuilt: Indexes { all: unbuilt.into(), has_strays: false },
            next: replica.id.key(&[]),
        }))
    }

    fn change_indexes(
        &self,
        (replica, is_recorded): (&Replica, bool),
        change: impl FnOnce(&mut Indexes, &mut WriteBatch),
    ) -> Result<(), StoreError> {
        block_in_place(|| {
            self.write(|_| {
                let mut write = WriteBatch::default();
                change(&mut replica.indexes.lock(), &mut write);
                if is_recorded && !replica.is_retired() {
                    replica.record(&mut write);
                }
                Ok(self.db.0.write(write)?)
            })
        })
    }

    /// Takes one step. False once the work is done.
    pub fn work_on_indexes(&self, work: &mut IndexWork) -> Result<bool, StoreError> {
        let IndexWork { replica, unbuilt, .. } = &*work;
        let is_sweep = unbuilt.all.is_empty();
        let family = if is_sweep { Family::Index } else { Family::Rows };
        let mut entries = self.db.scan(family, &work.next, replica.id.end(), None);
        let parts = replica.parts();
        let mut write = WriteBatch::default();
        let mut buffer = Vec::new();
        let mut edits = IndexEdits::default();
        let mut bytes = 0;
        while let Some((key, cells)) = entries.item().filter(|_| bytes < STEP_BYTES) {
            bytes += key.len() + cells.len();
            if !is_sweep {
                let row = (replica.id, &key[PREFIX_BYTES..]);
                unbuilt.update(&mut edits, row, [None, Some(cells)], &mut buffer);
            } else if !parts.iter().any(|part| part.contains(&key[INDEX_PREFIX_BYTES..])) {
                write.delete_cf(self.db.family(Family::Index), key);
            }
            entries.next();
        }
        let read = self.checked(replica, entries.status().map_err(Into::into));
        if replica.is_retired() {
            return Ok(false);
        }
        read?;
        edits.drain_into(&self.db, &mut write);
        self.db.0.write(write)?;
        if let Some(next) = entries.key() {
            work.next = next.to_vec();
            return Ok(true);
        }
        self.change_indexes((replica, work.is_recorded), |indexes, _| {
            let is_done =
                |index: &&mut Index| unbuilt.all.iter().any(|it| it.column == index.column);
            for index in Arc::make_mut(&mut indexes.all).iter_mut().filter(is_done) {
                index.build = Some(self.db.count_build());
            }
        })?;
        Ok(false)
    }
}
