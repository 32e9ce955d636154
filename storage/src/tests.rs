//! Real databases, with their files damaged or torn. `SEED` replays one history of writes.

use std::path::PathBuf;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use rocksdb::{IteratorMode, SstFileWriter, WriteBatch};
use tempfile::TempDir;

use super::*;

const FAMILY: &str = "rows";
/// RocksDB's logs consist of blocks of this size, and it can pass over a zeroed one in silence.
const BLOCK_BYTES: usize = 32 << 10;

type Files = BTreeMap<String, Vec<u8>>;
type Content = Vec<Vec<(Box<[u8]>, Box<[u8]>)>>;

fn seeds() -> Vec<u64> {
    std::env::var("SEED").map_or(vec![1, 2, 3], |seed| vec![seed.parse().unwrap()])
}

/// In memory if there is such a place, since hundreds of starts each sync a few files.
fn scratch() -> TempDir {
    TempDir::new_in("/dev/shm").or_else(|_| TempDir::new()).unwrap()
}

fn open(dir: &Path) -> Result<Database, Error> {
    let mut options = Options::default();
    options.set_disable_auto_compactions(true);
    options.set_max_file_opening_threads(1);
    Database::open(dir, &options, &[FAMILY], usize::MAX)
}

fn content(db: &DB) -> Content {
    let read = |name| db.iterator_cf(db.cf_handle(name).unwrap(), IteratorMode::Start);
    ["default", FAMILY].map(|name| read(name).map(Result::unwrap).collect()).into()
}

/// What a kill would leave, but for RocksDB's notes for people.
fn files(dir: &Path) -> Files {
    let paths = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    let read = |path: PathBuf| {
        let name = path.file_name()?.to_str()?.to_owned();
        Some((name, fs::read(&path).ok()?)).filter(|(name, _)| !name.starts_with("LOG"))
    };
    paths.filter_map(read).collect()
}

fn restore(files: &Files) -> TempDir {
    let dir = scratch();
    files.iter().for_each(|(name, bytes)| fs::write(dir.path().join(name), bytes).unwrap());
    dir
}

fn write(db: &DB, batches: usize, rng: &mut StdRng) {
    for _ in 0..batches {
        let mut batch = WriteBatch::default();
        let value = Vec::from_iter((0..rng.random_range(1..400)).map(|_| rng.random::<u8>()));
        batch.put_cf(db.cf_handle(FAMILY).unwrap(), rng.random::<u16>().to_be_bytes(), value);
        batch.put([rng.random::<u8>()], rng.random::<u64>().to_be_bytes());
        batch.delete([rng.random::<u8>()]);
        db.write(batch).unwrap();
    }
}

fn flush(db: &DB, families: &[&str]) {
    families.iter().for_each(|name| db.flush_cf(db.cf_handle(name).unwrap()).unwrap());
}

/// It has been restarted, and has table files, an ingested one, and two WALs of several blocks.
fn used(dir: &Path, rng: &mut StdRng) -> Database {
    write(&open(dir).unwrap(), 50, rng);
    let db = open(dir).unwrap();
    write(&db, rng.random_range(200..400), rng);
    flush(&db, &[FAMILY]);
    write(&db, rng.random_range(200..400), rng);
    let options = Options::default();
    let mut table = SstFileWriter::create(&options);
    let outside = scratch();
    let path = outside.path().join("table");
    table.open(&path).unwrap();
    table.put(b"\xff\xff\xff", b"ingested").unwrap();
    table.finish().unwrap();
    db.ingest_external_file_cf(db.cf_handle(FAMILY).unwrap(), vec![path]).unwrap();
    db.sync().unwrap();
    db
}

#[derive(Clone, Copy, Debug)]
enum Damage {
    Delete,
    Truncate { length: usize },
    Flip { byte: usize, bit: u8 },
    Zero { from: usize, length: usize },
}

impl Damage {
    fn all(size: usize, rng: &mut StdRng) -> Vec<Self> {
        let mut all = vec![Self::Delete, Self::Truncate { length: 0 }];
        let Some(last) = size.checked_sub(1) else { return all };
        all.push(Self::Zero { from: 0, length: size });
        all.push(Self::Zero { from: 0, length: BLOCK_BYTES });
        let in_last_record = rng.random_range(size.saturating_sub(40)..size);
        for at in [last, in_last_record, rng.random_range(0..size), rng.random_range(0..size)] {
            all.push(Self::Truncate { length: at });
            all.push(Self::Flip { byte: at, bit: rng.random_range(0..8) });
            all.push(Self::Zero { from: at, length: 512 });
        }
        all
    }

    fn apply(self, files: &mut Files, name: &str) {
        let bytes = files.get_mut(name).unwrap();
        match self {
            Self::Delete => drop(files.remove(name)),
            Self::Truncate { length } => bytes.truncate(length),
            Self::Flip { byte, bit } => bytes[byte] ^= 1 << bit,
            Self::Zero { from, length } => {
                bytes[from..].iter_mut().take(length).for_each(|b| *b = 0)
            }
        }
    }
}

/// Damages each file that `chosen` names in many ways. A start must find `expected`, or refuse each time.
fn assert_whole_or_refused(
    intact: &Files,
    chosen: impl Fn(&str) -> bool,
    expected: &Content,
    seed: u64,
) {
    let mut rng = StdRng::seed_from_u64(seed);
    assert!(content(&open(restore(intact).path()).unwrap()) == *expected, "SEED={seed}");
    for (name, bytes) in intact.iter().filter(|(name, _)| chosen(name)) {
        for damage in Damage::all(bytes.len(), &mut rng) {
            let case = format!("SEED={seed}: {damage:?} in {name} of {} bytes", bytes.len());
            let mut damaged = intact.clone();
            damage.apply(&mut damaged, name);
            let dir = restore(&damaged);
            match open(dir.path()) {
                Ok(db) => assert!(content(&db) == *expected, "{case} went unnoticed"),
                Err(Error::Damaged(_)) => {
                    assert!(matches!(open(dir.path()), Err(Error::Damaged(_))), "{case}, again");
                }
                Err(error) => panic!("{case} is not called damage: {error}"),
            }
        }
    }
}

#[test]
fn damage_to_any_file_is_noticed_or_costs_nothing() {
    for seed in seeds() {
        let dir = scratch();
        let db = used(dir.path(), &mut StdRng::seed_from_u64(seed));
        let intact = files(dir.path());
        assert_eq!(intact.keys().filter(|name| name.ends_with(".log")).count(), 2);
        assert_whole_or_refused(&intact, |_| true, &content(&db), seed);
    }
}

#[test]
fn a_flush_after_the_last_sync_is_no_damage_but_losing_it_is() {
    for seed in seeds() {
        let dir = scratch();
        let db = used(dir.path(), &mut StdRng::seed_from_u64(seed));
        flush(&db, &[FAMILY, "default"]);
        let expected = content(&db);
        drop(db);
        let intact = files(dir.path());
        let recorded = checksums::read(dir.path()).unwrap().unwrap();
        assert!(recorded.iter().any(|checksum| !intact.contains_key(&checksum.file.to_string())));
        assert_whole_or_refused(&intact, |name| name.starts_with("MANIFEST"), &expected, seed);
    }
}

#[test]
fn whatever_becomes_of_unsynced_writes_it_starts_with_the_synced_ones() {
    for seed in seeds() {
        let mut rng = StdRng::seed_from_u64(seed);
        let dir = scratch();
        let db = used(dir.path(), &mut rng);
        let older_checksums = files(dir.path())[checksums::FILE].clone();
        write(&db, 5, &mut rng);
        db.sync().unwrap();
        let synced = files(dir.path());
        let mut prefixes = vec![content(&db)];
        for _ in 0..8 {
            write(&db, 1, &mut rng);
            prefixes.push(content(&db));
        }
        let written = files(dir.path());
        let (wal, bytes) = written.iter().rfind(|(name, _)| name.ends_with(".log")).unwrap();
        for _ in 0..20 {
            let at = rng.random_range(synced[wal].len()..bytes.len());
            let tear = match rng.random_range(0..3) {
                0 => Damage::Truncate { length: at },
                1 => Damage::Zero { from: at, length: 512 },
                _ => Damage::Flip { byte: at, bit: 0 },
            };
            let mut torn = written.clone();
            tear.apply(&mut torn, wal);
            if rng.random() {
                torn.insert(checksums::FILE.into(), older_checksums.clone());
            }
            let dir = restore(&torn);
            let db =
                open(dir.path()).unwrap_or_else(|error| panic!("SEED={seed} {tear:?}: {error}"));
            assert!(prefixes.contains(&content(&db)), "SEED={seed} {tear:?}");
        }
    }
}

#[test]
fn a_crash_during_a_start_is_no_damage() {
    let dir = scratch();
    let expected = content(&used(dir.path(), &mut StdRng::seed_from_u64(0)));
    let before = fs::read(dir.path().join(checksums::FILE)).unwrap();
    for _ in 0..2 {
        assert!(content(&open(dir.path()).unwrap()) == expected);
        fs::write(dir.path().join(checksums::FILE), &before).unwrap();
    }
}

#[test]
fn without_checksums_a_torn_end_opens_and_a_flipped_bit_does_not() {
    let dir = scratch();
    drop(used(dir.path(), &mut StdRng::seed_from_u64(0)));
    let mut intact = files(dir.path());
    intact.remove(checksums::FILE);
    assert!(open(restore(&intact).path()).is_err(), "it is known to have had checksums");
    intact.remove(MARK);
    let (wal, bytes) = intact.iter().rfind(|(name, _)| name.ends_with(".log")).unwrap();
    for (name, damage, opens) in [
        (&**wal, Damage::Truncate { length: bytes.len() - 3 }, true),
        (wal, Damage::Flip { byte: 20, bit: 0 }, false),
        ("CURRENT", Damage::Delete, false),
    ] {
        let mut damaged = intact.clone();
        damage.apply(&mut damaged, name);
        assert_eq!(open(restore(&damaged).path()).is_ok(), opens, "{damage:?}");
    }
}

#[test]
fn a_wal_that_is_deleted_while_in_use_fails_the_next_sync() {
    let dir = scratch();
    let db = open(dir.path()).unwrap();
    let wal = files(dir.path()).into_keys().rfind(|name| name.ends_with(".log")).unwrap();
    fs::remove_file(dir.path().join(wal)).unwrap();
    db.put("key", "value").unwrap();
    assert!(matches!(db.sync(), Err(Error::Damaged(_))));
}

#[test]
fn syncs_among_writes_and_flushes_report_no_damage() {
    let dir = scratch();
    let db = open(dir.path()).unwrap();
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            let mut rng = StdRng::seed_from_u64(0);
            for _ in 0..100 {
                write(&db, 20, &mut rng);
                flush(&db, &[FAMILY, "default"]);
            }
        });
        while !writer.is_finished() {
            db.sync().unwrap();
        }
    });
    let expected = content(&db);
    drop(db);
    assert!(content(&open(dir.path()).unwrap()) == expected);
}
