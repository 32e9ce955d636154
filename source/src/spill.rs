//! Bytes parked in nameless files, which vanish with their last user or with the process.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

const SEGMENT_BYTES: u64 = 64 << 20;

/// The reader's disk, for one connection to the source.
pub struct Spill {
    dir: PathBuf,
    /// The file that is being filled, and its size.
    segment: Mutex<(Weak<File>, u64)>,
    has_failed: AtomicBool,
}

#[derive(Clone, Debug)]
pub struct Spilled {
    file: Arc<File>,
    offset: u64,
    size: usize,
}

impl Spill {
    pub fn new(dir: &Path) -> Arc<Self> {
        Arc::new(Self { dir: dir.to_owned(), segment: Mutex::default(), has_failed: false.into() })
    }

    pub fn write(&self, bytes: &[u8]) -> io::Result<Spilled> {
        let failed = |error| {
            self.has_failed.store(true, Ordering::Relaxed);
            io::Error::other(format!("cannot spill the feed into {}: {error}", self.dir.display()))
        };
        let (segment, written) = &mut *self.segment.lock();
        let file = match segment.upgrade().filter(|_| *written < SEGMENT_BYTES) {
            Some(file) => file,
            None => {
                let file = Arc::new(tempfile::tempfile_in(&self.dir).map_err(failed)?);
                *segment = Arc::downgrade(&file);
                *written = 0;
                file
            }
        };
        file.write_all_at(bytes, *written).map_err(failed)?;
        let spilled = Spilled { file, offset: *written, size: bytes.len() };
        *written += bytes.len() as u64;
        Ok(spilled)
    }

    pub fn has_failed(&self) -> bool {
        self.has_failed.load(Ordering::Relaxed)
    }
}

impl Spilled {
    pub fn size(&self) -> usize {
        self.size
    }

    pub fn read(&self) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; self.size];
        self.file.read_exact_at(&mut bytes, self.offset)?;
        Ok(bytes)
    }
}
