//! A RocksDB database that opens with every write that was synced, or says that it is damaged.
//! This crate is internal to the `watchd` binary.
//!
//! RocksDB appends to its write-ahead logs (WALs) and its manifest. At a start it takes an unreadable
//! record for the torn end of a crash, and drops it and all that follows. It cannot know better, since
//! nothing tells it how much had been synced. So each sync here records the length and hash of those
//! files in the file `checksums`, and a start compares them before RocksDB changes anything. What lies
//! beyond a recorded length was never acknowledged, and may be torn.
//!
//! Table files never change, and RocksDB checks each of their blocks as it reads it.

mod checksums;
mod prefix;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::ops::Deref;
use std::path::Path;
use std::{fs, io};

use parking_lot::Mutex;
use rocksdb::{ColumnFamilyDescriptor, DB, DBRecoveryMode, ErrorKind, Options, ReadOptions};
use watchd_proto::{injected, planted};

use crate::checksums::{Checksum, ChecksumFile};
use crate::prefix::{LogFile, Prefix};

/// An empty file, which says that the directory has had checksums.
const MARK: &str = "VERIFIED";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Stored bytes are wrong or missing, so trying again cannot help.
    #[error("{0}")]
    Damaged(String),
    #[error(transparent)]
    Rocks(rocksdb::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl From<rocksdb::Error> for Error {
    fn from(error: rocksdb::Error) -> Self {
        if is_damage(&error) { Self::Damaged(error.into_string()) } else { Self::Rocks(error) }
    }
}

/// Whether RocksDB found a file of its own to be wrong or missing.
pub fn is_damage(error: &rocksdb::Error) -> bool {
    match error.kind() {
        ErrorKind::Corruption => true,
        ErrorKind::IOError => error.as_ref().contains("No such file"),
        _ => false,
    }
}

/// Reads and writes go to the [`DB`] inside. Only [`Self::sync`] makes them safe to acknowledge.
pub struct Database {
    db: DB,
    synced: Mutex<Synced>,
}

struct Synced {
    /// The manifest, and the WALs that RocksDB still needs.
    prefixes: BTreeMap<LogFile, Prefix>,
    file: ChecksumFile,
}

impl Deref for Database {
    type Target = DB;

    fn deref(&self) -> &DB {
        &self.db
    }
}

impl Database {
    /// Opens or creates the database, with the named `families` beside the default one.
    ///
    /// It reads the first `scan_bytes` of its data, so that damage there shows now and not at some later read.
    pub fn open(
        dir: &Path,
        options: &Options,
        families: &[&str],
        scan_bytes: usize,
    ) -> Result<Self, Error> {
        let mut options = options.clone();
        options.create_if_missing(true);
        options.create_missing_column_families(true);
        options.set_manual_wal_flush(injected!(loses_unsynced_writes() else false));
        fs::create_dir_all(dir)?;
        if !planted!(IgnoredDamage) {
            match checksums::read(dir)? {
                Some(recorded) => check_logs(dir, &recorded, &options, families)?,
                None if dir.join(MARK).exists() => {
                    return Err(missing(checksums::FILE, io::ErrorKind::NotFound.into()));
                }
                // From a release that kept no checksums. This is the most that RocksDB can tell alone.
                None => {
                    check_has_current(dir)?;
                    options.set_wal_recovery_mode(DBRecoveryMode::TolerateCorruptedTailRecords);
                }
            }
        }
        let db = DB::open_cf_descriptors(&options, dir, descriptors(&options, families))?;
        if !planted!(IgnoredDamage) {
            check_table_sizes(&db)?;
            scan(&db, families, scan_bytes)?;
        }
        let synced = Synced { prefixes: BTreeMap::new(), file: ChecksumFile::new(dir)? };
        let database = Self { db, synced: Mutex::new(synced) };
        database.sync()?;
        fs::write(dir.join(MARK), "")?;
        Ok(database)
    }

    /// Deletes the database in `dir`. Fails while another process has it open.
    pub fn destroy(dir: &Path) -> Result<(), Error> {
        if dir.exists() {
            DB::destroy(&Options::default(), dir).map_err(Error::Rocks)?;
        }
        // RocksDB leaves the files that it does not know.
        if dir.exists() {
            fs::remove_dir_all(dir)?;
        }
        Ok(())
    }

    /// Makes every write so far durable, and has each later start check that it is still there.
    pub fn sync(&self) -> Result<(), Error> {
        let mut synced = self.synced.lock();
        // Measured before the fsync, since other threads may append during it.
        self.db.flush_wal(false)?;
        self.measure_wals(&mut synced.prefixes)?;
        // After the WALs, so that the manifest has the flush that made any of them obsolete.
        self.measure_manifest(&mut synced.prefixes)?;
        self.db.flush_wal(true)?;
        let checksums = synced.prefixes.iter().map(|(file, prefix)| prefix.checksum(*file));
        let checksums = Vec::from_iter(checksums.filter(|checksum| checksum.length > 0));
        Ok(synced.file.write(&checksums)?)
    }

    fn measure_wals(&self, prefixes: &mut BTreeMap<LogFile, Prefix>) -> Result<(), Error> {
        let dir = self.db.path();
        for entry in fs::read_dir(dir)? {
            let file = entry?.file_name().to_str().and_then(LogFile::parse);
            if let Some(wal @ LogFile::Wal(_)) = file {
                prefixes.entry(wal).or_default();
            }
        }
        let mut failures = Vec::new();
        for (file, prefix) in prefixes.iter_mut().filter(|(file, _)| file.is_wal()) {
            failures.extend(prefix.extend(dir, *file).err().map(|error| (*file, error)));
        }
        // Asked last, since RocksDB deletes an obsolete WAL at any time.
        let oldest_needed = oldest_needed_wal(&self.db)?;
        prefixes.retain(|file, _| !file.is_wal() || *file >= oldest_needed);
        match failures.into_iter().find(|(file, _)| *file >= oldest_needed) {
            Some((_, error)) => Err(error),
            None => Ok(()),
        }
    }

    fn measure_manifest(&self, prefixes: &mut BTreeMap<LogFile, Prefix>) -> Result<(), Error> {
        let dir = self.db.path();
        loop {
            let current = current_manifest(dir)?;
            prefixes.retain(|file, _| file.is_wal() || *file == current);
            match prefixes.entry(current).or_default().extend(dir, current) {
                // RocksDB has just begun another.
                Err(_) if current_manifest(dir)? != current => {}
                measured => return measured,
            }
        }
    }
}

fn descriptors(options: &Options, families: &[&str]) -> Vec<ColumnFamilyDescriptor> {
    families.iter().map(|name| ColumnFamilyDescriptor::new(*name, options.clone())).collect()
}

/// All that the WALs before it had is in table files.
fn oldest_needed_wal(db: &DB) -> Result<LogFile, Error> {
    let number = db.property_int_value("rocksdb.min-log-number-to-keep")?;
    Ok(LogFile::Wal(number.expect("RocksDB has this property")))
}

fn current_manifest(dir: &Path) -> Result<LogFile, Error> {
    let text = fs::read(dir.join("CURRENT")).map_err(|error| missing("CURRENT", error))?;
    let name = str::from_utf8(&text).ok().and_then(|text| text.strip_suffix('\n'));
    let manifest = name.and_then(LogFile::parse).filter(|file| !file.is_wal());
    manifest.ok_or_else(|| Error::Damaged("the file CURRENT names no manifest".into()))
}

fn missing(name: impl std::fmt::Display, error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::NotFound => Error::Damaged(format!("the file {name} is missing")),
        _ => error.into(),
    }
}

/// Without `CURRENT`, RocksDB would make an empty database and delete the table files.
fn check_has_current(dir: &Path) -> Result<(), Error> {
    for entry in fs::read_dir(dir)? {
        if entry?.path().extension().is_some_and(|extension| extension == "sst") {
            return current_manifest(dir).map(drop);
        }
    }
    Ok(())
}

fn check_logs(
    dir: &Path,
    recorded: &[Checksum],
    options: &Options,
    families: &[&str],
) -> Result<(), Error> {
    let current = current_manifest(dir)?;
    let mut newest_damaged_wal = None;
    for checksum in recorded {
        match checksum.file {
            LogFile::Wal(_) => match prefix::check(dir, checksum) {
                Err(Error::Damaged(damage)) => newest_damaged_wal = Some((checksum.file, damage)),
                checked => checked?,
            },
            manifest if manifest == current => prefix::check(dir, checksum)?,
            // RocksDB began a new one after the last sync, with all that the old one had.
            manifest if manifest < current => {}
            manifest => {
                let damage = format!("the file CURRENT names {current}, and not {manifest}");
                return Err(Error::Damaged(damage));
            }
        }
    }
    let Some((wal, damage)) = newest_damaged_wal else { return Ok(()) };
    // It may have become obsolete since the last sync, and only the manifest can tell.
    let families = descriptors(options, families);
    match DB::open_cf_descriptors_read_only(options, dir, families, false) {
        Ok(db) if wal < oldest_needed_wal(&db)? => Ok(()),
        Err(error) if !is_damage(&error) => Err(error.into()),
        _ => Err(Error::Damaged(damage)),
    }
}

/// RocksDB opens most table files only when a read needs them.
fn check_table_sizes(db: &DB) -> Result<(), Error> {
    // A compaction may be running already.
    db.disable_file_deletions()?;
    for table in db.live_files()? {
        let name = table.name.trim_start_matches('/');
        let size = fs::metadata(db.path().join(name)).map_err(|error| missing(name, error))?.len();
        if size != table.size as u64 {
            let damage = format!("the file {name} has {size} bytes, and had {}", table.size);
            return Err(Error::Damaged(damage));
        }
    }
    Ok(db.enable_file_deletions()?)
}

fn scan(db: &DB, families: &[&str], bytes_max: usize) -> Result<(), Error> {
    let uncached = || {
        let mut options = ReadOptions::default();
        options.fill_cache(false);
        options
    };
    let named = families.iter().filter_map(|name| db.cf_handle(name));
    let named = named.map(|family| db.raw_iterator_cf_opt(family, uncached()));
    let mut bytes = 0;
    for mut entries in std::iter::once(db.raw_iterator_opt(uncached())).chain(named) {
        entries.seek_to_first();
        while let Some((key, value)) = entries.item().filter(|_| bytes < bytes_max) {
            bytes += key.len() + value.len();
            entries.next();
        }
        entries.status()?;
    }
    Ok(())
}
