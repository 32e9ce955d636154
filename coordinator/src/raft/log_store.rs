//! Raft's log and vote on disk.

use std::fmt::Debug;
use std::io;
use std::ops::{Bound, RangeBounds};

use openraft::storage::{IOFlushed, RaftLogStorage};
use openraft::{LogState, RaftLogReader};
use rocksdb::{IteratorMode, ReadOptions, WriteBatch};

use super::disk::{Disk, Record};
use super::format;
use super::types::{Entry, LogId, Types, Vote};

const ENTRY_PREFIX: u8 = 0x80;
/// A batch for replication ends with the entry that takes it past this size.
const BATCH_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub(super) struct LogStore(pub Disk);

fn entry_key(index: u64) -> [u8; 9] {
    let mut key = [ENTRY_PREFIX; 9];
    key[1..].copy_from_slice(&index.to_be_bytes());
    key
}

/// Iterates over the entries in `[start, end)`.
fn within(start: u64, end: u64) -> ReadOptions {
    let mut options = ReadOptions::default();
    options.set_iterate_range(entry_key(start)..entry_key(end.max(start)));
    options
}

impl LogStore {
    async fn read(&self, start: u64, end: u64, bytes_max: usize) -> io::Result<Vec<Entry>> {
        let read = self.0.with_db(move |db| {
            let mut entries = Vec::new();
            let mut bytes = 0;
            for item in db.iterator_opt(IteratorMode::Start, within(start, end)) {
                let (_, value) = item.map_err(io::Error::other)?;
                entries.push(format::decode(&value)?);
                bytes += value.len();
                if bytes >= bytes_max {
                    break;
                }
            }
            Ok(entries)
        });
        read.await
    }

    async fn last_entry(&self) -> io::Result<Option<Entry>> {
        let read = self.0.with_db(|db| {
            let last = db.iterator_opt(IteratorMode::End, within(0, u64::MAX)).next();
            last.map(|item| format::decode(&item.map_err(io::Error::other)?.1)).transpose()
        });
        read.await
    }
}

impl RaftLogReader<Types> for LogStore {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> io::Result<Vec<Entry>> {
        let start = match range.start_bound() {
            Bound::Included(index) => *index,
            Bound::Excluded(index) => index.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(index) => index.saturating_add(1),
            Bound::Excluded(index) => *index,
            Bound::Unbounded => u64::MAX,
        };
        self.read(start, end, usize::MAX).await
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<Entry>> {
        self.read(start, end, BATCH_BYTES).await
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        self.0.get(Record::Vote).await
    }
}

impl RaftLogStorage<Types> for LogStore {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let last_purged_log_id = self.0.get(Record::Purged).await?;
        let last_log_id = self.last_entry().await?.map(|entry| entry.log_id).or(last_purged_log_id);
        Ok(LogState { last_purged_log_id, last_log_id })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        self.0.put(Record::Vote, *vote).await?;
        self.0.sync().await
    }

    /// Not synced: if a crash loses it, the next leader commits those entries again.
    async fn save_committed(&mut self, committed: Option<LogId>) -> io::Result<()> {
        self.0.put(Record::Committed, committed).await
    }

    async fn read_committed(&mut self) -> io::Result<Option<LogId>> {
        Ok(self.0.get(Record::Committed).await?.flatten())
    }

    /// Returns before the fsync, so that Raft goes on with heartbeats and reads meanwhile.
    async fn append<I>(&mut self, entries: I, callback: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = Entry> + Send,
        I::IntoIter: Send,
    {
        let mut batch = WriteBatch::default();
        for entry in entries {
            batch.put(entry_key(entry.log_id.index), format::encode(&entry)?);
        }
        self.0.write(batch).await?;
        self.0.after_sync(move |result| callback.io_completed(result))
    }

    async fn truncate_after(&mut self, last_kept: Option<LogId>) -> io::Result<()> {
        let mut batch = WriteBatch::default();
        batch.delete_range(entry_key(last_kept.map_or(0, |id| id.index + 1)), entry_key(u64::MAX));
        self.0.write(batch).await
    }

    async fn purge(&mut self, last_purged: LogId) -> io::Result<()> {
        let mut batch = WriteBatch::default();
        batch.put(Record::Purged.key(), format::encode(&last_purged)?);
        batch.delete_range(entry_key(0), entry_key(last_purged.index + 1));
        self.0.write(batch).await
    }
}
