//! Finding a replica's rows through an index.

use std::collections::BTreeSet;

use rocksdb::{ErrorKind, ReadOptions, ReadTier};
use tokio::task::block_in_place;
use watchd_proto::{Batch, BatchBuilder, Header, Key, Selector, Shape};

use super::db::{Family, INDEX_PREFIX_BYTES, StoreError};
use super::pinned::{Pinned, ROWS_BYTES_TARGET};
use super::replica::Piece;

/// The keys that an index gives, in order.
#[derive(Default)]
struct Candidates {
    keys: BTreeSet<Key>,
    /// Exclusive: they are all there up to this key. `None`: to the end.
    end: Option<Key>,
}

impl Pinned<'_> {
    /// Like [`Self::matching_rows`], from about `entries_max` entries of an index. `None` if it has no such index.
    pub fn indexed_rows(
        &self,
        rest: &mut Piece,
        (selector, shape): (&Selector, &Shape),
        entries_max: usize,
    ) -> Result<Option<Batch>, StoreError> {
        let indexes = rest.replica.indexes();
        let mut usable =
            selector.tests.iter().filter(|test| indexes.is_whole_in(&self.snapshot, &test.column));
        let Some((slot, hashes)) = usable.find_map(|it| Some((it.column.slot, it.hashes()?)))
        else {
            return Ok(None);
        };
        let each_max = (entries_max / hashes.len().max(1)).max(2);
        let read = |tier| self.candidates(rest, (slot, &hashes), each_max, tier);
        // As for a row: handing this thread's tasks to another costs more than a read from memory.
        let found = match read(ReadTier::BlockCache) {
            Err(error) if error.kind() == ErrorKind::Incomplete => {
                block_in_place(|| read(ReadTier::All))
            }
            found => found,
        };
        let Candidates { keys, mut end } =
            self.store.checked(&rest.replica, found.map_err(Into::into))?;

        let mut rows = BatchBuilder::default();
        let header = Header { table: rest.replica.span.table, ..Header::default() };
        let mut buffer = Vec::new();
        for key in keys {
            if rows.size() >= ROWS_BYTES_TARGET {
                end = Some(key);
                break;
            }
            let cells = self.row(&rest.replica, &key.0)?;
            if let Some(cells) = cells.filter(|cells| selector.matches(cells, &mut buffer)) {
                rows.push(header, &key.0, shape.show(&cells, &mut buffer));
            }
        }
        match end {
            Some(end) => rest.keys.start = end,
            None => rest.keys.end = Some(rest.keys.start.clone()),
        }
        Ok(Some(rows.finish()))
    }

    fn candidates(
        &self,
        Piece { replica, keys }: &Piece,
        (slot, hashes): (u32, &BTreeSet<u64>),
        each_max: usize,
        tier: ReadTier,
    ) -> Result<Candidates, rocksdb::Error> {
        let db = &self.store.db;
        let mut found = Candidates::default();
        for &hash in hashes.iter().filter(|_| !keys.is_empty()) {
            let entry = |key: &Key| replica.id.index_key(slot, hash, &key.0);
            let end = match (found.end.as_ref().or(keys.end.as_ref()), hash.checked_add(1)) {
                (Some(end), _) => entry(end),
                (None, Some(next)) => replica.id.index_key(slot, next, &[]),
                (None, None) => replica.id.index_start(slot + 1),
            };
            let mut options = ReadOptions::default();
            options.set_snapshot(self.snapshot());
            options.set_read_tier(tier);
            options.set_iterate_upper_bound(end);
            let mut entries = db.0.raw_iterator_cf_opt(db.family(Family::Index), options);
            entries.seek(entry(&keys.start));
            for taken in 0.. {
                let Some(entry) = entries.key() else { break };
                let key = Key::from(entry[INDEX_PREFIX_BYTES..].to_vec());
                if taken == each_max {
                    found.keys.split_off(&key);
                    found.end = Some(key);
                    break;
                }
                found.keys.insert(key);
                entries.next();
            }
            entries.status()?;
        }
        Ok(found)
    }
}
