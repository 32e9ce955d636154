//! The files that RocksDB appends to, and hashes of their first bytes.

use std::fmt;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use xxhash_rust::xxh3::Xxh3Default;

use crate::checksums::Checksum;
use crate::{Error, missing};

const READ_BYTES_MAX: u64 = 256 << 10;

/// Of two files of one kind, the greater is the newer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum LogFile {
    Manifest(u64),
    Wal(u64),
}

impl LogFile {
    pub fn parse(name: &str) -> Option<Self> {
        let file = match name.strip_prefix("MANIFEST-") {
            Some(number) => Self::Manifest(number.parse().ok()?),
            None => Self::Wal(name.strip_suffix(".log")?.parse().ok()?),
        };
        Some(file).filter(|file| file.to_string() == name)
    }

    pub fn is_wal(self) -> bool {
        matches!(self, Self::Wal(_))
    }
}

impl fmt::Display for LogFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Manifest(number) => write!(f, "MANIFEST-{number:06}"),
            Self::Wal(number) => write!(f, "{number:06}.log"),
        }
    }
}

/// The hash of a file's first `length` bytes.
#[derive(Default)]
pub struct Prefix {
    length: u64,
    hasher: Xxh3Default,
}

impl Prefix {
    /// Takes in what has been appended. That comes from the page cache, so it is what RocksDB wrote.
    pub fn extend(&mut self, dir: &Path, name: LogFile) -> Result<(), Error> {
        let (file, length) = open(dir, name, self.length)?;
        // RocksDB may not have synced the manifest's end yet. The caller syncs the WALs.
        if length > self.length && !name.is_wal() {
            file.sync_data()?;
        }
        self.read_to(&file, length)
    }

    pub fn checksum(&self, file: LogFile) -> Checksum {
        Checksum { file, length: self.length, hash: self.hasher.digest() }
    }

    fn read_to(&mut self, file: &File, length: u64) -> Result<(), Error> {
        let mut buffer = Vec::new();
        while self.length < length {
            buffer.resize((length - self.length).min(READ_BYTES_MAX) as usize, 0);
            file.read_exact_at(&mut buffer, self.length)?;
            self.hasher.update(&buffer);
            self.length += buffer.len() as u64;
        }
        Ok(())
    }
}

/// Fails unless the file still begins with the bytes that `expected` stands for.
pub fn check(dir: &Path, expected: &Checksum) -> Result<(), Error> {
    let name = expected.file;
    let (file, _) = open(dir, name, expected.length)?;
    let mut prefix = Prefix::default();
    prefix.read_to(&file, expected.length)?;
    if prefix.checksum(name) != *expected {
        return Err(Error::Damaged(format!("the file {name} differs from what was written to it")));
    }
    Ok(())
}

/// The file and its length, which must be `written` or more.
fn open(dir: &Path, name: LogFile, written: u64) -> Result<(File, u64), Error> {
    let file = File::open(dir.join(name.to_string())).map_err(|error| missing(name, error))?;
    let length = file.metadata()?.len();
    if length < written {
        let damage = format!("the file {name} has {length} bytes, and had {written}");
        return Err(Error::Damaged(damage));
    }
    Ok((file, length))
}
