//! The file `checksums`: a line for each log file, with its name, synced length and hash.
//!
//! A sync overwrites the lines in place, and waits for no second fsync. That is safe because an older
//! version of a line is still true, and because no line crosses a disk sector, so a power loss
//! leaves each one either old or new. When the set of log files changes, a new file replaces this one.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::Error;
use crate::prefix::LogFile;

pub const FILE: &str = "checksums";
/// Divides the 512 bytes of the smallest sector.
const LINE_BYTES: usize = 128;
/// A line without its own hash and its line feed.
const BODY_BYTES: usize = LINE_BYTES - 17;
/// How long after a write the file is synced.
const SYNC_DELAY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Checksum {
    pub file: LogFile,
    pub length: u64,
    pub hash: u64,
}

impl Checksum {
    /// Each line's own hash covers the number of `lines`, so that a missing one shows.
    fn encode(&self, lines: usize) -> String {
        let body = format!("{} {} {:016x}", self.file, self.length, self.hash);
        let body = format!("{body:BODY_BYTES$}");
        format!("{body}{:016x}\n", xxh3_64_with_seed(body.as_bytes(), lines as u64))
    }

    fn decode(line: &[u8], lines: usize) -> Option<Self> {
        let mut words = str::from_utf8(line).ok()?.split(' ');
        let checksum = Self {
            file: LogFile::parse(words.next()?)?,
            length: words.next()?.parse().ok()?,
            hash: u64::from_str_radix(words.next()?, 16).ok()?,
        };
        Some(checksum).filter(|checksum| checksum.encode(lines).as_bytes() == line)
    }
}

/// Oldest first. `None` if the file does not exist.
pub fn read(dir: &Path) -> Result<Option<Vec<Checksum>>, Error> {
    let bytes = match fs::read(dir.join(FILE)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        read => read?,
    };
    let lines = bytes.len().div_ceil(LINE_BYTES);
    let checksums: Option<Vec<Checksum>> =
        bytes.chunks(LINE_BYTES).map(|line| Checksum::decode(line, lines)).collect();
    match checksums {
        Some(checksums) if lines > 0 => Ok(Some(checksums)),
        _ => Err(Error::Damaged(format!("the file {FILE} differs from what was written to it"))),
    }
}

pub struct ChecksumFile {
    dir: PathBuf,
    /// The open file, and the log files that its lines are for.
    written: Option<(File, Vec<LogFile>)>,
    /// Wakes the thread that syncs the file.
    changed: mpsc::SyncSender<()>,
}

impl ChecksumFile {
    pub fn new(dir: &Path) -> io::Result<Self> {
        let (changed, changes) = mpsc::sync_channel(1);
        let path = dir.join(FILE);
        thread::Builder::new().name(FILE.into()).spawn(move || sync_later(&path, &changes))?;
        Ok(Self { dir: dir.to_owned(), written: None, changed })
    }

    pub fn write(&mut self, checksums: &[Checksum]) -> io::Result<()> {
        let text = String::from_iter(checksums.iter().map(|line| line.encode(checksums.len())));
        let names = Vec::from_iter(checksums.iter().map(|checksum| checksum.file));
        match &self.written {
            Some((file, written)) if *written == names => {
                file.write_all_at(text.as_bytes(), 0)?;
                // A full channel means that a sync is due already.
                _ = self.changed.try_send(());
            }
            _ => self.written = Some((self.replace(&text)?, names)),
        }
        Ok(())
    }

    fn replace(&self, text: &str) -> io::Result<File> {
        let draft = self.dir.join(FILE).with_extension("new");
        let mut file = File::create(&draft)?;
        file.write_all(text.as_bytes())?;
        file.sync_all()?;
        fs::rename(draft, self.dir.join(FILE))?;
        File::open(&self.dir)?.sync_all()?;
        Ok(file)
    }
}

fn sync_later(path: &Path, changes: &mpsc::Receiver<()>) {
    for () in changes {
        thread::sleep(SYNC_DELAY);
        match File::open(path).and_then(|file| file.sync_data()) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                tracing::warn!("cannot sync {}: {error}", path.display());
            }
            _ => {}
        }
    }
}
