//! The changes that some node may still need, in memory and on disk.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::watch;
use tonic::Status;
use watchd_proto::{Batch, History, Lsn, TableId, pb};
use watchd_source::{LargeTransaction, Part, Positions, SourceError, Spill, Spilled};

/// What nodes still need beyond this goes to disk.
pub(super) const MEMORY_BYTES_MAX: usize = 32 << 20;
/// For a node that is further behind, the callers' watches hear of the barriers with all the others.
const BARRIERS_KEPT: usize = 64;

#[derive(Debug, thiserror::Error)]
pub enum FeedError {
    #[error("the feed has ended, or has moved on without this node")]
    Ended,
    /// The source no longer continues this history.
    #[error("{}", .0.detail)]
    Forked(pb::Cause),
    #[error(transparent)]
    Spill(#[from] io::Error),
}

impl From<FeedError> for Status {
    fn from(error: FeedError) -> Self {
        Self::unavailable(error.to_string())
    }
}

impl From<FeedError> for SourceError {
    fn from(error: FeedError) -> Self {
        match error {
            FeedError::Forked(cause) => Self::HistoryLost(cause),
            other => Self::unavailable(other),
        }
    }
}

/// Every transaction through a position.
#[derive(Debug)]
pub struct Append {
    pub large: Option<LargeTransaction>,
    pub changes: Batch,
    /// Inclusive.
    pub through: Lsn,
    pub last_commit: pb::Commit,
    /// Where a barrier is among them, and who asked for it.
    pub barrier: Option<(Lsn, Arc<[u64]>)>,
}

pub struct Feed {
    /// Tells nodes that the reader has connected anew.
    pub(super) id: u64,
    pub history: History,
    /// Names the start of the source's server that it comes from.
    pub run: u64,
    /// The end of the source's log when the feed began.
    pub(super) source_end: Lsn,
    /// The slot's position then.
    pub(super) first_floor: Lsn,
    state: Mutex<State>,
    spill: Arc<Spill>,
    pub(super) huge_reads: Mutex<()>,
    /// The first evidence that the source no longer continues this history.
    pub(super) fork: OnceLock<pb::Cause>,
    changed: watch::Sender<()>,
}

/// `floor <= acknowledged <= head`
pub(super) struct State {
    /// Exclusive: every change above it is in `chunks`.
    pub floor: Lsn,
    /// The newest commit that has been trimmed.
    pub trimmed_commit: pb::Commit,
    acknowledged: Lsn,
    /// Inclusive: every change through it has been appended.
    pub head: Lsn,
    pub last_commit: pb::Commit,
    pub chunks: VecDeque<Chunk>,
    /// The number of the first chunk, and of the first that may be in memory.
    first: u64,
    first_in_memory: u64,
    pub memory_bytes: usize,
    pub tables: Arc<pb::FeedTables>,
    /// The newest barriers, and who asked for each.
    barriers: VecDeque<(Lsn, Arc<[u64]>)>,
    /// How many there have been.
    pub barrier_count: u64,
    /// What follows `head`.
    pub preview: Option<pb::Preview>,
    /// As in a checkpoint.
    pub earlier_runs: BTreeMap<u64, u64>,
    /// The checkpoint's run, which is the last in which a reader may have moved the slot.
    pub floor_run: u64,
    pub is_closed: bool,
}

#[derive(Clone)]
pub(super) struct Chunk {
    pub data: Data,
    /// Inclusive: with this chunk, every change through here is out.
    pub through: Lsn,
    /// Above `through` if the chunk is part of a transaction that goes on.
    pub last_commit: pb::Commit,
}

#[derive(Clone)]
pub(super) enum Data {
    Memory(Batch),
    Disk(Spilled),
    /// Of a large transaction, with the tables that all its parts have.
    Part(Arc<dyn Part>, Arc<BTreeSet<TableId>>),
}

impl Chunk {
    pub fn end(&self) -> Lsn {
        self.through.max(Lsn(self.last_commit.lsn))
    }

    pub fn size(&self) -> usize {
        match &self.data {
            Data::Memory(batch) => batch.bytes().len(),
            Data::Disk(spilled) => spilled.size(),
            Data::Part(part, _) => part.size(),
        }
    }

    pub fn load(&self) -> io::Result<Batch> {
        match &self.data {
            Data::Memory(batch) => Ok(batch.clone()),
            Data::Disk(spilled) => Batch::parse(spilled.read()?.into()).map_err(io::Error::other),
            Data::Part(part, _) => part.read(),
        }
    }
}

impl State {
    /// The number of the first chunk with anything above `after`.
    pub fn chunk_after(&self, after: Lsn) -> u64 {
        self.first + self.chunks.partition_point(|chunk| chunk.end() <= after) as u64
    }
}

/// What a subscriber gets next.
pub(super) struct Slice {
    pub chunks: Vec<Chunk>,
    pub through: Lsn,
    pub last_commit: pb::Commit,
    pub tables: Arc<pb::FeedTables>,
}

impl Feed {
    pub fn new(
        id: u64,
        history: History,
        run: u64,
        floor: Lsn,
        source_end: Lsn,
        spill: Arc<Spill>,
    ) -> Self {
        let state = State {
            floor,
            trimmed_commit: pb::Commit::unknown(floor),
            acknowledged: floor,
            head: floor,
            last_commit: pb::Commit::unknown(floor),
            chunks: VecDeque::new(),
            first: 0,
            first_in_memory: 0,
            memory_bytes: 0,
            tables: Arc::default(),
            barriers: VecDeque::new(),
            barrier_count: 0,
            preview: None,
            earlier_runs: BTreeMap::new(),
            floor_run: 0,
            is_closed: false,
        };
        Self {
            id,
            history,
            run,
            source_end,
            first_floor: floor,
            state: Mutex::new(state),
            spill,
            huge_reads: Mutex::default(),
            fork: OnceLock::new(),
            changed: watch::Sender::default(),
        }
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    pub fn changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state.lock());
        self.changed.send_replace(());
    }

    pub fn close(&self) {
        self.change(|state| state.is_closed = true);
    }

    pub fn announce(&self, tables: pb::FeedTables) {
        if *self.state.lock().tables != tables {
            self.change(|state| state.tables = Arc::new(tables));
        }
    }

    pub fn head(&self) -> Lsn {
        self.state.lock().head
    }

    pub fn positions(&self) -> Positions {
        let state = self.state.lock();
        Positions { received: state.head, acknowledged: state.acknowledged }
    }

    pub fn spill_failed(&self) -> bool {
        self.spill.has_failed()
    }

    pub fn preview(&self, preview: pb::Preview) {
        self.change(|state| state.preview = Some(preview));
    }

    pub fn append(&self, append: Append) -> Result<(), FeedError> {
        let Append { large, changes, through, last_commit, barrier } = append;
        self.change(|state| {
            assert!(through >= state.head, "the feed must not go back");
            assert!(through > state.head || changes.is_empty(), "a change is appended once");
            assert!(Lsn(last_commit.lsn) <= through, "a transaction is appended whole");
            if let Some(LargeTransaction { tables, parts }) = large {
                for part in parts {
                    let data = Data::Part(part, tables.clone());
                    state.chunks.push_back(Chunk { data, through: state.head, last_commit });
                }
            }
            state.preview = None;
            state.head = through;
            state.last_commit = last_commit;
            if let Some(barrier) = barrier {
                state.barrier_count += 1;
                state.barriers.push_back(barrier);
                state.barriers.drain(..state.barriers.len().saturating_sub(BARRIERS_KEPT));
            }
            if !changes.is_empty() {
                state.memory_bytes += changes.bytes().len();
                state.chunks.push_back(Chunk { data: Data::Memory(changes), through, last_commit });
            }
        });
        let state = &mut *self.state.lock();
        while state.memory_bytes > MEMORY_BYTES_MAX {
            let number = state.first_in_memory.max(state.first);
            let chunk = &mut state.chunks[(number - state.first) as usize];
            if let Data::Memory(batch) = &chunk.data {
                chunk.data = Data::Disk(self.spill.write(batch.bytes())?);
                state.memory_bytes -= chunk.size();
            }
            state.first_in_memory = number + 1;
        }
        Ok(())
    }

    /// Forgets what has been acknowledged to the source.
    pub fn trim(&self, acknowledged: Lsn) {
        let state = &mut *self.state.lock();
        assert!((state.acknowledged..=state.head).contains(&acknowledged));
        state.acknowledged = acknowledged;
        while let Some(chunk) = state.chunks.pop_front_if(|chunk| chunk.end() <= state.acknowledged)
        {
            state.floor = chunk.end();
            state.trimmed_commit = chunk.last_commit;
            state.first += 1;
            if let Data::Memory(batch) = chunk.data {
                state.memory_bytes -= batch.bytes().len();
            }
        }
    }

    /// The chunks from `number` on, for as long as `takes` them. It fails if the feed has closed,
    /// or trimmed past `after`.
    pub(super) fn slice(
        &self,
        number: u64,
        after: Lsn,
        mut takes: impl FnMut(&Chunk) -> bool,
    ) -> Result<Slice, FeedError> {
        let state = self.state.lock();
        let index = number
            .checked_sub(state.first)
            .filter(|_| !state.is_closed && after >= state.floor)
            .ok_or(FeedError::Ended)? as usize;
        let chunks =
            Vec::from_iter(state.chunks.range(index..).take_while(|it| takes(it)).cloned());
        let caught_up = index + chunks.len() == state.chunks.len();
        let (through, last_commit) = match chunks.last() {
            Some(last) if !caught_up => (last.through, last.last_commit),
            _ => (state.head, state.last_commit),
        };
        Ok(Slice { chunks, through, last_commit, tables: state.tables.clone() })
    }

    /// Who asked for the barriers through `through`, after the first `count`. It counts those too.
    pub(super) fn callers(&self, count: &mut u64, through: Lsn) -> Vec<u64> {
        let state = self.state.lock();
        let forgotten = state.barrier_count - state.barriers.len() as u64;
        *count = forgotten.max(*count);
        let new = state.barriers.range((*count - forgotten) as usize..);
        let reached = new.take_while(|(at, _)| *at <= through).inspect(|_| *count += 1);
        BTreeSet::from_iter(reached.flat_map(|(_, callers)| &**callers).copied())
            .into_iter()
            .collect()
    }
}
