//! The feed: the reader's keyed changes, which nodes pull by span.
//!
//! One feed lasts for one connection to the source. It holds every change above its floor, and the
//! floor rises only with the acknowledgement to PostgreSQL.

pub mod follow;
mod spill;
mod standing;
pub mod subscription;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;
use tonic::Status;
use watchd_proto::{BATCH_BYTES_TARGET, Batch, History, Lsn, Topology, pb};

use self::spill::Spill;
pub use self::spill::Spilled;

/// What nodes still need beyond this goes to disk.
const MEMORY_BYTES_MAX: usize = 32 << 20;

pub struct Feed {
    id: u64,
    pub history: History,
    /// The end of the source's WAL when the feed began.
    source_lsn: Lsn,
    state: Mutex<State>,
    spill: Mutex<Spill>,
    spill_failed: AtomicBool,
    changed: watch::Sender<()>,
    /// Inclusive: how far each node that agrees with this feed has it on disk.
    holds: watch::Sender<BTreeMap<String, Lsn>>,
    /// Until when each of the others is waited for.
    graces: Mutex<BTreeMap<String, Instant>>,
    fork: watch::Sender<Option<pb::Cause>>,
}

/// `floor <= acknowledged <= head`
struct State {
    /// Exclusive: every change above it is in `chunks`.
    floor: Lsn,
    acknowledged: Lsn,
    /// Inclusive: every change through it has been appended.
    head: Lsn,
    last_commit: pb::Commit,
    chunks: VecDeque<Chunk>,
    /// The number of the first chunk, and of the first that may be in memory.
    first: u64,
    first_in_memory: u64,
    memory_bytes: usize,
    tables: Arc<pb::FeedTables>,
    /// The newest barrier, and who asked for it.
    barrier: (Lsn, Arc<[u64]>),
    over_budget: bool,
    closed: bool,
}

#[derive(Clone)]
struct Chunk {
    data: Data,
    /// Inclusive: with this chunk, every change through here is out.
    through: Lsn,
    /// Above `through` if the chunk is part of a transaction that goes on.
    last_commit: pb::Commit,
}

#[derive(Clone)]
enum Data {
    Memory(Batch),
    Disk(Spilled),
    /// Spilled before its commit came, so its frames lack their LSN.
    Unstamped(Spilled),
}

impl Chunk {
    fn end(&self) -> Lsn {
        self.through.max(Lsn(self.last_commit.lsn))
    }

    fn size(&self) -> usize {
        match &self.data {
            Data::Memory(batch) => batch.bytes().len(),
            Data::Disk(spilled) | Data::Unstamped(spilled) => spilled.length,
        }
    }

    fn load(&self) -> io::Result<Batch> {
        match &self.data {
            Data::Memory(batch) => Ok(batch.clone()),
            Data::Disk(spilled) => spilled.read(None),
            Data::Unstamped(spilled) => spilled.read(Some(Lsn(self.last_commit.lsn))),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Positions {
    pub received: Lsn,
    pub acknowledged: Lsn,
}

/// What a subscriber gets next.
struct Slice {
    chunks: Vec<Chunk>,
    through: Lsn,
    last_commit: pb::Commit,
    tables: Arc<pb::FeedTables>,
    /// Who asked for the newest barrier, if it is in here.
    callers: Vec<u64>,
}

impl Feed {
    pub fn new(history: History, floor: Lsn, source_lsn: Lsn, spill_dir: &Path) -> Self {
        let state = State {
            floor,
            acknowledged: floor,
            head: floor,
            last_commit: pb::Commit { lsn: floor.0, ..Default::default() },
            chunks: VecDeque::new(),
            first: 0,
            first_in_memory: 0,
            memory_bytes: 0,
            tables: Arc::default(),
            barrier: Default::default(),
            over_budget: false,
            closed: false,
        };
        let (spill_failed, changed, holds, graces, fork) = Default::default();
        let (state, spill) = (Mutex::new(state), Mutex::new(Spill::new(spill_dir)));
        Self {
            id: rand::random(),
            history,
            source_lsn,
            state,
            spill,
            spill_failed,
            changed,
            holds,
            graces,
            fork,
        }
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state.lock());
        self.changed.send_replace(());
    }

    pub fn close(&self) {
        self.change(|state| state.closed = true);
    }

    pub fn announce(&self, tables: pb::FeedTables) {
        if *self.state.lock().tables != tables {
            self.change(|state| state.tables = Arc::new(tables));
        }
    }

    /// Call it before the barrier is appended.
    pub fn note_barrier(&self, lsn: Lsn, callers: Arc<[u64]>) {
        self.state.lock().barrier = (lsn, callers);
    }

    pub fn head(&self) -> Lsn {
        self.state.lock().head
    }

    pub fn checkpoint(&self, Lsn(judged_through): Lsn) -> pb::Checkpoint {
        let state = self.state.lock();
        pb::Checkpoint {
            through: state.head.0,
            last_commit: Some(state.last_commit),
            judged_through,
        }
    }

    pub fn positions(&self) -> Positions {
        let state = self.state.lock();
        Positions { received: state.head, acknowledged: state.acknowledged }
    }

    pub fn spill(&self, batch: &Batch) -> io::Result<Spilled> {
        let spilled = self.spill.lock().write(batch);
        spilled.inspect_err(|_| self.spill_failed.store(true, Ordering::Relaxed))
    }

    pub fn spill_failed(&self) -> bool {
        self.spill_failed.load(Ordering::Relaxed)
    }

    /// Adds the start of a large transaction. Its end must be appended next.
    pub fn append_spilled(&self, start: Vec<Spilled>, commit: pb::Commit) {
        self.change(|state| {
            let through = state.head;
            let chunk =
                |spilled| Chunk { data: Data::Unstamped(spilled), through, last_commit: commit };
            state.chunks.extend(start.into_iter().map(chunk));
        });
    }

    /// Adds the rest of every transaction through `through`, of which `last_commit` is the last.
    pub fn append(
        &self,
        batch: Batch,
        through: Lsn,
        last_commit: Option<pb::Commit>,
    ) -> io::Result<()> {
        self.change(|state| {
            assert!(through >= state.head, "the feed must not go back");
            (state.head, state.last_commit) = (through, last_commit.unwrap_or(state.last_commit));
            if !batch.is_empty() {
                state.memory_bytes += batch.bytes().len();
                state.chunks.push_back(Chunk {
                    data: Data::Memory(batch),
                    through,
                    last_commit: state.last_commit,
                });
            }
        });
        let state = &mut *self.state.lock();
        while state.memory_bytes > MEMORY_BYTES_MAX {
            let number = state.first_in_memory.max(state.first);
            let chunk = &mut state.chunks[(number - state.first) as usize];
            if let Data::Memory(batch) = &chunk.data {
                chunk.data = Data::Disk(self.spill(batch)?);
                state.memory_bytes -= chunk.size();
            }
            state.first_in_memory = number + 1;
        }
        Ok(())
    }

    /// Raises the acknowledgement as far as the nodes' disks, or the budget, allow.
    pub fn acknowledge(&self, topology: &Topology, wal_budget_bytes: u64) -> Positions {
        let hold = |node: &str| self.holds.borrow().get(node).copied().unwrap_or_default();
        let slowest = replica_holders(topology).into_iter().map(|node| (hold(node), node)).min();
        let state = &mut *self.state.lock();
        let safe =
            slowest.map_or(state.head, |(hold, _)| hold.min(state.head)).max(state.acknowledged);
        let forced = Lsn(state.head.0.saturating_sub(wal_budget_bytes));
        if let Some((_, node)) = slowest.filter(|_| forced > safe && !state.over_budget) {
            tracing::error!(
                node,
                "the WAL budget is spent: acknowledging past this node, which must then load again"
            );
            state.over_budget = true;
        }
        state.over_budget &= slowest.is_some_and(|(hold, _)| hold < forced);
        state.acknowledged = safe.max(forced);
        while let Some(chunk) = state.chunks.pop_front_if(|chunk| chunk.end() <= state.acknowledged)
        {
            state.floor = chunk.end();
            state.first += 1;
            if let Data::Memory(batch) = chunk.data {
                state.memory_bytes -= batch.bytes().len();
            }
        }
        Positions { received: state.head, acknowledged: state.acknowledged }
    }

    /// The number of the first chunk with anything above `after`.
    fn chunk_after(&self, after: Lsn) -> u64 {
        let state = self.state.lock();
        state.first + state.chunks.partition_point(|chunk| chunk.end() <= after) as u64
    }

    /// About a batch of chunks from `number` on. `None` if the feed has closed, or trimmed past `after`.
    fn slice(&self, number: u64, after: Lsn) -> Option<Slice> {
        let state = self.state.lock();
        let index = number
            .checked_sub(state.first)
            .filter(|_| !state.closed && after >= state.floor)? as usize;
        let mut bytes = 0;
        let mut chunks = Vec::new();
        for chunk in state.chunks.range(index..) {
            bytes += chunk.size();
            if bytes > BATCH_BYTES_TARGET && !chunks.is_empty() {
                break;
            }
            chunks.push(chunk.clone());
        }
        let caught_up = index + chunks.len() == state.chunks.len();
        let (through, last_commit) = match chunks.last() {
            Some(last) if !caught_up || last.end() > state.head => (last.through, last.last_commit),
            _ => (state.head, state.last_commit),
        };
        let (barrier, callers) = &state.barrier;
        let callers =
            if after < *barrier && *barrier <= through { callers.to_vec() } else { Vec::new() };
        Some(Slice { chunks, through, last_commit, tables: state.tables.clone(), callers })
    }
}

fn closed() -> Status {
    Status::unavailable("the feed has ended, or has moved on without this node")
}

fn replica_holders(topology: &Topology) -> BTreeSet<&str> {
    topology.assignments().flat_map(|range| &range.replicas).map(String::as_str).collect()
}
