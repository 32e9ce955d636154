//! Batches parked in nameless files, which vanish with their last batch or with the process.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use watchd_proto::{Batch, BatchBuilder, Lsn};

const SEGMENT_BYTES: u64 = 64 << 20;

pub struct Spill {
    dir: PathBuf,
    segment: Weak<File>,
    written: u64,
}

#[derive(Clone)]
pub struct Spilled {
    file: Arc<File>,
    offset: u64,
    pub(super) length: usize,
}

impl Spill {
    pub fn new(dir: &Path) -> Self {
        Self { dir: dir.to_owned(), segment: Weak::new(), written: 0 }
    }

    pub fn write(&mut self, batch: &Batch) -> io::Result<Spilled> {
        let failed = |error| {
            io::Error::other(format!("cannot spill the feed into {}: {error}", self.dir.display()))
        };
        let file = match self.segment.upgrade().filter(|_| self.written < SEGMENT_BYTES) {
            Some(file) => file,
            None => {
                let file = Arc::new(tempfile::tempfile_in(&self.dir).map_err(failed)?);
                self.segment = Arc::downgrade(&file);
                self.written = 0;
                file
            }
        };
        file.write_all_at(batch.bytes(), self.written).map_err(failed)?;
        let spilled = Spilled { file, offset: self.written, length: batch.bytes().len() };
        self.written += spilled.length as u64;
        Ok(spilled)
    }
}

impl Spilled {
    /// With `stamp`, every frame gets that LSN.
    pub(super) fn read(&self, stamp: Option<Lsn>) -> io::Result<Batch> {
        let mut bytes = vec![0; self.length];
        self.file.read_exact_at(&mut bytes, self.offset)?;
        let batch = Batch::parse(bytes.into()).map_err(io::Error::other)?;
        let Some(lsn) = stamp else { return Ok(batch) };
        let mut stamped = BatchBuilder::default();
        stamped.append(&batch);
        stamped.stamp(lsn);
        Ok(stamped.finish())
    }
}
