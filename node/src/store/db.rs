//! The store's layout in RocksDB.
//!
//! | Family | Key | Value |
//! |---|---|---|
//! | default | `format`, `identity`, `frontier` | the format's number, [`Identity`], [`Meta`] |
//! | default | `witnessed` | the latest value of the coordinators' counter that the node has seen |
//! | default | `r` + replica, `l` + table | [`ReplicaMeta`] of a loaded replica, a layout |
//! | default | `u` + table | the versions of it that were not observed |
//! | rows | replica + key | cells, by slot |
//! | log | replica + position of the last event | a batch of events |
//! | stash | the same | events that wait for their replica's rows |
//! | index | replica + slot + hash of the value + key | nothing |

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use prost::Message;
use rocksdb::{
    BlockBasedOptions, Cache, ColumnFamily, DBCompressionType, DBRawIterator, Options, ReadOptions,
    Snapshot, WriteBatch,
};
use watchd_proto::{Batch, ColumnReader, KeyRange, Lsn, Malformed, Position, TableId, pb};
use watchd_storage::Database;

pub const FORMAT: u8 = 2;
pub const IDENTITY: &[u8] = b"identity";
pub const META: &[u8] = b"frontier";
pub const WITNESSED: &[u8] = b"witnessed";
pub const REPLICAS: u8 = b'r';
pub const LAYOUTS: u8 = b'l';
/// Format 1 has these in place of layouts.
const SCHEMAS: u8 = b's';
pub const UNOBSERVED: u8 = b'u';

/// What an index's entry has before the row's key.
pub const INDEX_PREFIX_BYTES: usize = 20;

const MEMTABLE_BYTES: usize = 16 << 20;
const MEMTABLES_PER_FAMILY: i32 = 3;
const MEMTABLES_BYTES_MAX: usize = 64 << 20;
/// When to compact, slow writes and stop them. Twice RocksDB's defaults, since our files are small.
const LEVEL_ZERO_FILES: [i32; 3] = [8, 40, 72];
/// LZ4 with an acceleration of 8. Under a backlog, its default took a seventh of the node's time.
const COMPRESSION_LEVEL: i32 = -8;
const CACHE_BYTES: usize = 32 << 20;
const WAL_BYTES_MAX: u64 = 256 << 20;
const OPEN_FILES_MAX: i32 = 256;
/// How much is read through at a start. Damage in the rest shows when it is read.
const SCAN_BYTES: usize = 64 << 20;

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error(transparent)]
    Rocks(#[from] rocksdb::Error),
    #[error(transparent)]
    Storage(#[from] watchd_storage::Error),
    #[error("the store is damaged")]
    Damaged(#[from] Malformed),
    #[error("the store has format {0:?}, which this release does not know: run a newer watchd")]
    Newer(String),
}

impl StoreError {
    /// Whether stored bytes are wrong, so that trying again cannot help.
    pub fn is_damage(&self) -> bool {
        match self {
            Self::Rocks(error) => watchd_storage::is_damage(error),
            Self::Storage(error) => matches!(error, watchd_storage::Error::Damaged(_)),
            Self::Damaged(_) => true,
            Self::Newer(_) => false,
        }
    }
}

impl From<StoreError> for tonic::Status {
    fn from(error: StoreError) -> Self {
        Self::unavailable(error.to_string())
    }
}

#[derive(Clone, PartialEq, Message)]
pub struct Identity {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(uint64, tag = "2")]
    pub store: u64,
}

/// Written with every batch, so it is exact for the rows and logs beside it.
#[derive(Clone, PartialEq, Message)]
pub struct Meta {
    /// Of the topology that the replicas were last matched with.
    #[prost(uint64, tag = "1")]
    pub revision: u64,
    #[prost(uint64, tag = "2")]
    pub history: u64,
    /// Inclusive: every ready replica is complete through it, unless its table lags.
    #[prost(uint64, tag = "3")]
    pub through: u64,
    /// Inclusive: the last event applied. Above `through` inside a large transaction.
    #[prost(message, required, tag = "4")]
    pub applied: pb::Position,
    #[prost(message, required, tag = "5")]
    pub last_commit: pb::Commit,
    /// Tables that show no progress beyond an LSN for now.
    #[prost(btree_map = "uint64, uint64", tag = "6")]
    pub held: BTreeMap<u64, u64>,
    /// The source's run that the last feed came from. Zero: unknown.
    #[prost(fixed64, tag = "7")]
    pub run: u64,
    /// In place of `through` and `applied`, for the tables that a large transaction has left behind.
    #[prost(btree_map = "uint64, message", tag = "8")]
    pub lagging: BTreeMap<u64, Reach>,
}

/// How far a table's rows are.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Reach {
    /// Inclusive: it has every commit through here.
    #[prost(uint64, tag = "1")]
    pub through: u64,
    /// Inclusive: the last event applied.
    #[prost(message, required, tag = "2")]
    pub applied: pb::Position,
    /// The feed that that event came from, or zero, and a hash of the event.
    #[prost(fixed64, tag = "3")]
    pub feed: u64,
    #[prost(fixed64, tag = "4")]
    pub digest: u64,
}

impl Reach {
    /// Whether the rows are between two transactions.
    pub fn is_whole(&self) -> bool {
        Position::from(self.applied) == Position::end_of(Lsn(self.through))
    }

    /// It has had every change through `through`, and the event at `last`.
    pub fn advance(&mut self, through: Lsn, last: Position) {
        self.through = self.through.max(through.0);
        self.applied = Position::end_of(through).max(last).max(self.applied.into()).into();
    }
}

impl Meta {
    /// That of the tables that do not lag.
    pub fn main_reach(&self) -> Reach {
        Reach { through: self.through, applied: self.applied, ..Reach::default() }
    }

    pub fn reach(&self, table: TableId) -> Reach {
        self.lagging.get(&table.0).copied().unwrap_or(self.main_reach())
    }

    /// Inclusive: how far every table is complete.
    pub fn least(&self) -> Lsn {
        Lsn(self.lagging.values().map(|it| it.through).fold(self.through, u64::min))
    }

    /// Inclusive: the last event that any table has.
    pub fn furthest(&self) -> Position {
        self.lagging.values().map(|it| it.applied.into()).fold(self.applied.into(), Position::max)
    }

    /// Inclusive: the progress that a table may show.
    pub fn visible(&self, table: TableId) -> Lsn {
        let through = self.reach(table).through;
        Lsn(self.held.get(&table.0).map_or(through, |held| through.min(*held)))
    }
}

#[derive(Clone, PartialEq, Message)]
pub struct ReplicaMeta {
    /// The revision of the topology under which it was loaded.
    #[prost(uint64, tag = "1")]
    pub revision: u64,
    /// What it was loaded for.
    #[prost(message, required, tag = "2")]
    pub span: pb::Span,
    /// What it still has of that.
    #[prost(message, repeated, tag = "5")]
    pub parts: Vec<pb::Span>,
    /// Exclusive: the log has every event above it.
    #[prost(message, required, tag = "3")]
    pub floor: pb::Position,
    /// Why it has none below.
    #[prost(message, required, tag = "4")]
    pub cause: pb::Cause,
    /// Inclusive: it has every commit from this time on.
    #[prost(int64, optional, tag = "6")]
    pub horizon_micros: Option<i64>,
    /// The revision of the table's layout under which it was loaded.
    #[prost(uint64, tag = "7")]
    pub layout_revision: u64,
    #[prost(message, optional, tag = "8")]
    pub broken: Option<pb::Break>,
    #[prost(message, optional, tag = "9")]
    pub past: Option<PastMeta>,
    #[prost(message, repeated, tag = "10")]
    pub repairs: Vec<pb::RepairWindow>,
    #[prost(message, required, tag = "11")]
    pub unobserved: pb::Unobserved,
    #[prost(message, repeated, tag = "12")]
    pub indexes: Vec<IndexMeta>,
    /// Its indexes may have entries for keys that it has given up.
    #[prost(bool, tag = "13")]
    pub has_strays: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct IndexMeta {
    #[prost(message, required, tag = "1")]
    pub column: ColumnReader,
    #[prost(bool, tag = "2")]
    pub is_built: bool,
}

/// See [`super::replica::Past`].
#[derive(Clone, PartialEq, Message)]
pub struct PastMeta {
    #[prost(uint64, tag = "1")]
    pub history: u64,
    #[prost(fixed64, tag = "2")]
    pub run: u64,
    #[prost(message, required, tag = "3")]
    pub layout: pb::Layout,
    #[prost(bool, tag = "4")]
    pub is_forked: bool,
    #[prost(int64, optional, tag = "5")]
    pub emptied_micros: Option<i64>,
    #[prost(message, optional, tag = "6")]
    pub lost_through: Option<pb::Position>,
}

#[derive(Clone, Copy)]
pub enum Family {
    Rows,
    Log,
    Stash,
    Index,
}

const FAMILIES: [(Family, &str); 4] = [
    (Family::Rows, "rows"),
    (Family::Log, "log"),
    (Family::Stash, "stash"),
    (Family::Index, "index"),
];

/// Prefixes all of one replica's data. Not reused while any is left, so a replica that is loaded again starts clean.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ReplicaId(pub u64);

impl ReplicaId {
    pub fn key(self, rest: &[u8]) -> Vec<u8> {
        [&self.0.to_be_bytes(), rest].concat()
    }

    pub fn log_key(self, position: Position) -> Vec<u8> {
        self.key(&[position.lsn.0.to_be_bytes(), position.ordinal.to_be_bytes()].concat())
    }

    /// Above every log key at or below `position`, and below all others.
    pub fn log_key_after(self, position: Position) -> Vec<u8> {
        [&self.log_key(position)[..], &[0]].concat()
    }

    /// Where the rows of `keys` start and end.
    pub fn bounds(self, keys: &KeyRange) -> (Vec<u8>, Vec<u8>) {
        (
            self.key(&keys.start.0),
            keys.end.as_ref().map_or_else(|| self.end(), |end| self.key(&end.0)),
        )
    }

    /// Where the entries of the index on a slot start. Those of the next slot follow them.
    pub fn index_start(self, slot: u32) -> Vec<u8> {
        self.key(&slot.to_be_bytes())
    }

    pub fn index_key(self, slot: u32, hash: u64, key: &[u8]) -> Vec<u8> {
        [&self.0.to_be_bytes()[..], &slot.to_be_bytes(), &hash.to_be_bytes(), key].concat()
    }

    /// Above all of this replica's keys.
    pub fn end(self) -> Vec<u8> {
        Self(self.0 + 1).key(&[])
    }
}

pub fn meta_key(kind: u8, id: u64) -> Vec<u8> {
    [&[kind][..], &id.to_be_bytes()].concat()
}

pub fn decode<M: Message + Default>(bytes: Option<Vec<u8>>) -> Result<Option<M>, StoreError> {
    Ok(bytes.map(|bytes| M::decode(&*bytes)).transpose().map_err(|_| Malformed("record"))?)
}

/// The number counts the indexes that have been built since it was opened.
pub struct Db(pub Database, Options, AtomicU64);

self_cell::self_cell!(
    /// The whole store at one moment.
    pub struct DbSnapshot {
        owner: (Arc<Db>, u64),
        #[covariant]
        dependent: Snapshot,
    }
);

impl DbSnapshot {
    pub fn of(db: &Arc<Db>) -> Arc<Self> {
        let builds = db.2.load(Ordering::SeqCst);
        Arc::new(Self::new((db.clone(), builds), |(db, _)| db.0.snapshot()))
    }

    /// Whether it has all of the build that [`Db::count_build`] gave this number.
    pub fn has_build(&self, number: u64) -> bool {
        number <= self.borrow_owner().1
    }
}

impl Db {
    pub fn open(dir: &Path) -> Result<Self, StoreError> {
        let mut blocks = BlockBasedOptions::default();
        blocks.set_block_cache(&Cache::new_lru_cache(CACHE_BYTES));
        blocks.set_block_size(16 << 10);
        blocks.set_cache_index_and_filter_blocks(true);
        blocks.set_pin_l0_filter_and_index_blocks_in_cache(true);
        let mut options = Options::default();
        options.set_block_based_table_factory(&blocks);
        options.set_compression_type(DBCompressionType::Lz4);
        // The others are RocksDB's defaults, and LZ4 has no use for them.
        options.set_compression_options(-14, COMPRESSION_LEVEL, 0, 0);
        options.set_write_buffer_size(MEMTABLE_BYTES);
        options.set_max_write_buffer_number(MEMTABLES_PER_FAMILY);
        options.set_level_zero_file_num_compaction_trigger(LEVEL_ZERO_FILES[0]);
        options.set_level_zero_slowdown_writes_trigger(LEVEL_ZERO_FILES[1]);
        options.set_level_zero_stop_writes_trigger(LEVEL_ZERO_FILES[2]);
        options.set_db_write_buffer_size(MEMTABLES_BYTES_MAX);
        options.set_max_total_wal_size(WAL_BYTES_MAX);
        options.set_max_open_files(OPEN_FILES_MAX);
        options.set_keep_log_file_num(2);
        let db = Database::open(dir, &options, &FAMILIES.map(|(_, name)| name), SCAN_BYTES)?;
        let db = Self(db, options, AtomicU64::new(0));
        // Also inside, for a store that was copied without the rest of its data directory.
        match db.0.get(b"format")? {
            None => db.migrate_from_1()?,
            Some(format) if format == b"1" => db.migrate_from_1()?,
            Some(format) if format == FORMAT.to_string().as_bytes() => {}
            Some(format) => {
                return Err(StoreError::Newer(String::from_utf8_lossy(&format).into_owned()));
            }
        }
        Ok(db)
    }

    /// Its rows and logs are valid as they are, with each column in the slot of its index.
    fn migrate_from_1(&self) -> Result<(), StoreError> {
        let mut write = WriteBatch::default();
        for (table, schema) in self.records(SCHEMAS)? {
            write.delete(meta_key(SCHEMAS, table));
            write.put(meta_key(LAYOUTS, table), pb::Layout::of(&schema).encode_to_vec());
        }
        write.put(b"format", FORMAT.to_string());
        Ok(self.0.write(write)?)
    }

    /// Call it once all of an index's entries are written.
    pub fn count_build(&self) -> u64 {
        self.2.fetch_add(1, Ordering::SeqCst) + 1
    }

    /// It changes with every write, and with every index that is built.
    pub fn revision(&self) -> [u64; 2] {
        [self.0.latest_sequence_number(), self.2.load(Ordering::SeqCst)]
    }

    /// Those of every family.
    pub fn options(&self) -> &Options {
        &self.1
    }

    pub fn family(&self, family: Family) -> &ColumnFamily {
        self.0.cf_handle(FAMILIES[family as usize].1).expect("every family is opened")
    }

    /// The records of one kind in the default family, by id.
    pub fn records<M: Message + Default>(&self, kind: u8) -> Result<Vec<(u64, M)>, StoreError> {
        let mut records = Vec::new();
        for entry in
            self.0.iterator(rocksdb::IteratorMode::From(&[kind], rocksdb::Direction::Forward))
        {
            let (key, value) = entry?;
            let Some(Ok(id)) = key.strip_prefix(&[kind]).map(<[u8; 8]>::try_from) else { break };
            records
                .extend(decode(Some(value.into()))?.map(|record| (u64::from_be_bytes(id), record)));
        }
        Ok(records)
    }

    /// Positioned at the first key in `[start, end)`.
    pub fn scan(
        &self,
        family: Family,
        start: &[u8],
        end: Vec<u8>,
        at: Option<&Snapshot<'_>>,
    ) -> DBRawIterator<'_> {
        let mut options = ReadOptions::default();
        options.set_iterate_upper_bound(end);
        at.inspect(|snapshot| options.set_snapshot(snapshot));
        let mut entries = self.0.raw_iterator_cf_opt(self.family(family), options);
        entries.seek(start);
        entries
    }

    /// A replica's batches that reach above `after`: one if there is any, and more up to `bytes`.
    pub fn batches_after(
        &self,
        (family, replica): (Family, ReplicaId),
        after: Position,
        bytes: usize,
        at: Option<&Snapshot<'_>>,
    ) -> Result<Vec<Batch>, StoreError> {
        let mut entries = self.scan(family, &replica.log_key_after(after), replica.end(), at);
        let mut batches = Vec::new();
        let mut read = 0;
        while let Some(value) = entries.value() {
            read += value.len();
            batches.push(Batch::parse(value.to_vec().into())?);
            if read >= bytes {
                break;
            }
            entries.next();
        }
        entries.status()?;
        Ok(batches)
    }

    pub fn put_batch(
        &self,
        write: &mut WriteBatch,
        (family, replica): (Family, ReplicaId),
        events: &Batch,
    ) {
        if let Some(last) = events.last() {
            write.put_cf(self.family(family), replica.log_key(last.position()), events.bytes());
        }
    }

    /// Deletes the data of every replica from `first` up to, but not including, `end`.
    pub fn purge(&self, first: ReplicaId, end: ReplicaId) -> Result<(), StoreError> {
        let mut write = WriteBatch::default();
        for (family, _) in FAMILIES {
            // Tombstones slow reads down until they are compacted, so only where they are needed.
            if self.scan(family, &first.key(&[]), end.key(&[]), None).valid() {
                write.delete_range_cf(self.family(family), first.key(&[]), end.key(&[]));
            }
        }
        Ok(self.0.write(write)?)
    }
}
