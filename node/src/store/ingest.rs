//! Storing the rows of a seed or a copy.
//!
//! Rows that come in key order, as a peer's do and most of a table's, are written straight into
//! RocksDB's files. That skips its write-ahead log and its memtable, which the feed needs, and
//! leaves nothing to compact. The rest are written as usual.

use std::fs;
use std::path::{Path, PathBuf};

use rocksdb::{IngestExternalFileOptions, SstFileWriter, WriteBatch};
use watchd_proto::{Batch, Shape, SpanIndex};

use super::db::{Db, Family, StoreError};
use super::replica::Load;

/// A load that is smaller than this is not worth a file, and its fsync.
const UNFILED_BYTES: usize = 1 << 20;
const FILE_BYTES_TARGET: u64 = 64 << 20;
const EXTENSION: &str = "intake";

pub struct RowIngest<'a> {
    db: &'a Db,
    loads: SpanIndex<Load>,
    bytes: usize,
    /// The highest key so far.
    highest: Vec<u8>,
    file: Option<(SstFileWriter<'a>, Unfinished)>,
}

struct Unfinished(PathBuf);

impl Drop for Unfinished {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.0);
    }
}

/// Those that a crash has left. The store must be locked.
pub(super) fn remove_unfinished(dir: &Path) {
    let paths = fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
    paths
        .filter(|path| path.extension() == Some(EXTENSION.as_ref()))
        .map(Unfinished)
        .for_each(drop);
}

impl<'a> RowIngest<'a> {
    pub(super) fn new(db: &'a Db, loads: &[Load]) -> Self {
        let loads = loads.iter().map(|load| (load.replica.span.clone(), load.clone())).collect();
        Self { db, loads, bytes: 0, highest: Vec::new(), file: None }
    }

    /// Takes each row into the load whose span has it, and counts those. `rows` name no table.
    /// With no shape they are in their slots already.
    pub fn put(&mut self, rows: &Batch, shape: Option<&Shape>) -> Result<u64, StoreError> {
        let Some(table) = self.loads.tables().next() else { return Ok(0) };
        let db = self.db;
        let is_large = self.bytes >= UNFILED_BYTES;
        let mut write = WriteBatch::default();
        let mut key = Vec::new();
        let mut slots = Vec::new();
        let mut count = 0;
        for row in rows.frames() {
            let Some((_, load)) = self.loads.containing(table, row.key()).first() else { continue };
            key.clear();
            key.extend_from_slice(&load.replica.id.0.to_be_bytes());
            key.extend_from_slice(row.key());
            let cells = shape.map_or(row.cells(), |shape| shape.store(row.cells(), &mut slots));
            let is_in_order = key > self.highest;
            if is_large && is_in_order {
                let (file, _) = match &mut self.file {
                    Some(open) => open,
                    none => {
                        let path =
                            db.0.path().join(format!("{:016x}.{EXTENSION}", rand::random::<u64>()));
                        let file = SstFileWriter::create(db.options());
                        file.open(&path)?;
                        none.insert((file, Unfinished(path)))
                    }
                };
                file.put(&key, cells)?;
            } else {
                write.put_cf(db.family(Family::Rows), &key, cells);
            }
            if is_in_order {
                std::mem::swap(&mut self.highest, &mut key);
            }
            count += 1;
            self.bytes += row.key().len() + row.cells().len();
        }
        if !write.is_empty() {
            db.0.write(write)?;
        }
        if self.file.as_ref().is_some_and(|(file, _)| file.file_size() >= FILE_BYTES_TARGET) {
            self.flush()?;
        }
        Ok(count)
    }

    /// Only after this are all the rows in the store.
    pub fn flush(&mut self) -> Result<(), StoreError> {
        let Some((mut file, path)) = self.file.take() else { return Ok(()) };
        file.finish()?;
        let db = self.db;
        let mut options = IngestExternalFileOptions::default();
        options.set_move_files(true);
        Ok(db.0.ingest_external_file_cf_opts(db.family(Family::Rows), &options, vec![&path.0])?)
    }
}
