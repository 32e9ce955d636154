//! What a reader has while it is attached to its slot.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::{fmt, io};

use async_trait::async_trait;
use bytes::Bytes;
use watchd_proto::{Batch, Lsn, Position, TableId, pb};

use crate::catalog::{Catalog, Scope, TrackedTable};
use crate::error::{Result, SourceError};

/// Dropping both the stream and the session frees the slot.
pub struct Attached {
    /// Exclusive: the stream starts after it. It is at or below the last position that was acknowledged.
    pub floor: Lsn,
    /// Where the log ended once the slot was ours.
    pub end: Lsn,
    /// Names this start of the database's server, and is above earlier ones if clocks allow. Never zero.
    pub run: u64,
    pub stream: Box<dyn ChangeStream>,
    pub session: Arc<dyn Session>,
}

/// Every replay gives a change the same position, whichever tables are tracked. It should give it the
/// same ordinal too: a node that stood inside a transaction that is numbered anew must be repaired.
#[async_trait]
pub trait ChangeStream: Send {
    /// Cancel-safe. It fails if the database stays silent for long.
    async fn next(&mut self) -> Result<StreamEvent>;
    /// Names the tables whose changes become frames from now on. Of two that are one in the source, the
    /// later gets them. Returns those that changes which
    /// were streamed already turn out to dispute, as in [`Transactions::disputed`].
    fn track(&mut self, tables: &[TrackedTable]) -> Result<Disputes>;
    /// Goes on past a [`StreamEvent::Misfit`]. Changes that do not fit then have their table repaired.
    fn skip_misfit(&mut self);
}

#[derive(Debug)]
pub enum StreamEvent {
    Transactions(Transactions),
    /// The log describes a table in a way that the tracked tables do not. The stream repeats this
    /// until they do, or it is told to skip.
    Misfit {
        repeats: u32,
    },
    /// The database is alive, and has nothing new.
    Heartbeat,
}

/// Whole transactions in the order of their commits. There may be none, if only `through` has moved,
/// or for a barrier that writes nothing.
#[derive(Debug, Default)]
pub struct Transactions {
    /// If there is one, `changes` has the rest of it, and nothing else.
    pub large: Option<Box<LargeTransaction>>,
    /// Each transaction ends with a frame for its commit.
    pub changes: Batch,
    /// Inclusive: with these, every commit through here has been streamed. It never falls.
    pub through: Lsn,
    pub last_commit: Option<pb::Commit>,
    /// Keeping the log from below this would exceed the budget.
    pub budget_floor: Lsn,
    /// The log shows that no table had DDL between its last change before these, and its changes here.
    pub follow_no_ddl: bool,
    pub disputed: Disputes,
    /// In order.
    pub reshapes: Vec<Reshape>,
    pub barrier: Option<Barrier>,
}

/// The start of a transaction that is too large for memory. Other tables' later changes may pass it.
#[derive(Clone)]
pub struct LargeTransaction {
    /// At least those that its parts have changes of.
    pub tables: Arc<BTreeSet<TableId>>,
    /// In order. None divides a delete from the insert that it is flagged for.
    pub parts: Vec<Arc<dyn Part>>,
}

impl fmt::Debug for LargeTransaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} parts of {:?}", self.parts.len(), self.tables)
    }
}

/// Some changes of a large transaction, which wait on disk.
pub trait Part: Send + Sync {
    /// About that of its frames.
    fn size(&self) -> usize;
    /// Inclusive: none of its frames has a higher one, and every later frame does.
    fn last_ordinal(&self) -> u64;
    fn read(&self) -> io::Result<Batch>;
}

/// Tables that need a repair, because a change can be read in several ways, around DDL whose place
/// in the log is unknown. A break's `after` is zero, or else a position that the change is above.
pub type Disputes = BTreeMap<TableId, pb::Break>;

/// The first change of a table that has other columns than the one before it.
#[derive(Clone, Debug)]
pub struct Reshape {
    pub table: TableId,
    pub at: Position,
    pub xid: u32,
    pub slots: Vec<pb::Slot>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BarrierKind {
    /// Where the log ends. It writes nothing, unless the stream would not get there.
    Sample,
    /// A commit of its own, which is among [`Barrier::invisible`]. So a query can show that it began later.
    Commit,
}

#[derive(Debug)]
pub struct Barrier {
    pub id: u64,
    /// Inclusive: it covers every commit that was visible before the barrier was written.
    pub position: Lsn,
    /// The transactions through `position` that a query may not see yet.
    pub invisible: Vec<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Positions {
    /// Inclusive.
    pub received: Lsn,
    /// Inclusive, and at most `received`: the source may forget its log through here.
    pub acknowledged: Lsn,
}

#[derive(Clone, Debug, Default)]
pub struct SourceStatus {
    /// Where the log ends.
    pub end: Lsn,
    /// How much of the log is kept for the slot.
    pub retained_bytes: u64,
    pub conditions: pb::SourceConditions,
}

/// The reader makes one call at a time to `read_catalog` or `write_barrier`, and leaves the stream alone meanwhile.
#[async_trait]
pub trait Session: Send + Sync {
    /// It is called before every progress, so it must be cheap while there is no DDL.
    async fn read_catalog(&self, scope: Scope) -> Result<Catalog>;
    /// Has the stream report a [`Barrier`] with this id, and reads the catalog.
    async fn write_barrier(&self, id: u64, kind: BarrierKind, scope: Scope) -> Result<Catalog>;
    /// Follows each sample, while the stream is read. It sees to it that the stream gets there soon.
    async fn flush_barrier(&self, _id: u64) -> Result<()> {
        Ok(())
    }
    async fn status(&self) -> Result<SourceStatus>;
    fn acknowledge(&self, positions: Positions);
    /// For a database that has no slot to remember the acknowledgement: what the source needs to attach
    /// at or below that, and to tell that the log up to there is the same. It comes back in a [`crate::Claim`].
    fn resume_token(&self) -> Bytes {
        Bytes::new()
    }
    /// For a reader whose lease has lapsed, and so might not hear of a failover from the cluster.
    /// Returns once the source has shown that no standby was promoted before the call.
    async fn confirm_primary(&self) {}
    /// Sends the acknowledgements, and whatever else keeps the connection open, until that fails.
    async fn keep_alive(&self) -> SourceError;
}
