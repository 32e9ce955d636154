//! What goes into the reader, and what comes out.

use std::fmt;
use std::sync::Arc;

use watchd_proto::pb::update_source_request::Update;
use watchd_proto::{Epoch, History, Lease, Lsn, SessionId, TableId, TableName, Topology, pb};
use watchd_source::{
    Backlog, BarrierKind, Catalog, Continuity, Disputes, Positions, Scope, SourceError,
    StreamEvent, TableDescription, TrackedTable,
};

use super::plan::Plan;
use crate::feed::Append;

#[derive(Debug)]
pub enum Event {
    Topology(Arc<Topology>),
    /// The node has joined the cluster under a new session.
    Session(SessionId, Arc<Lease>),
    /// [`super::Reader::deadline`] has come.
    Timer,
    /// An effect, or the stream, has failed.
    Failed(SourceError),
    BackedOff,
    Backlog(Option<Backlog>),
    Connected(Continuity),
    /// One for each node that was asked. `None` for one that did not answer.
    SwitchChecked(Vec<Option<pb::CheckSwitchResponse>>),
    /// The coordinators have logged an update, and this topology shows it.
    Updated(Arc<Topology>),
    Attached {
        floor: Lsn,
        run: u64,
    },
    Detached,
    Streaming(StreamingEvent),
}

#[derive(Debug)]
pub enum StreamingEvent {
    /// Only while [`super::Reader::wants_stream`].
    Stream(StreamEvent),
    /// Only while [`super::Reader::wants_barrier`]. These clients wait for one.
    BarrierRequested {
        callers: Arc<[u64]>,
        kind: BarrierKind,
    },
    CatalogRead(Catalog),
    BarrierWritten(Catalog),
    /// It must come before any other event, once the effects beside [`StreamingEffect::Track`] are done.
    Disputed(Disputes),
    CheckpointAgrees,
    /// The feed continues what this node has, and the node has it on disk through `durable`.
    NodeAgrees {
        node: String,
        durable: Lsn,
    },
    /// Whether nobody is waiting for this node's changes. Until it says so, somebody may be.
    NodeDemand {
        node: String,
        is_idle: bool,
    },
    Compared(TableId, ComparisonOutcome),
    /// With the revision that shows them, unless the coordinators could not be told.
    TablesRegistered(Option<u64>),
    CheckpointSaved {
        is_saved: bool,
    },
}

/// An effect that names an event is answered with that one, or with [`Event::Failed`].
#[derive(Debug)]
pub enum Effect {
    TakeRole(Epoch, Arc<Lease>),
    Resign,
    /// Closes the feed and the source's connection, and abandons every effect that is under way.
    Disconnect,
    Report(Problem),
    /// [`Event::BackedOff`]
    BackOff,
    /// [`Event::Backlog`], even if it fails.
    MeasureBacklog,
    /// [`Event::Backlog`] with `None`, even if it fails.
    DiscardBacklog,
    /// [`Event::Connected`], for the source that this topology knows.
    Connect(Arc<Topology>),
    /// [`Event::SwitchChecked`], for the nodes of this topology and this switch point.
    CheckSwitch(Arc<Topology>, Lsn),
    /// [`Event::Updated`]
    Update(History, Update),
    /// The same for an update that changes nothing, which is refused if the role or the history has passed.
    Confirm(History),
    /// [`Event::Attached`]. It also starts a feed.
    Attach {
        history: History,
        reset_slot: bool,
    },
    /// [`Event::Detached`]
    Detach,
    Streaming(StreamingEffect),
}

/// If one fails at once, those that came with it must not be performed.
#[derive(Debug)]
pub enum StreamingEffect {
    /// [`StreamingEvent::CatalogRead`]
    ReadCatalog(Scope),
    /// [`StreamingEvent::BarrierWritten`]
    WriteBarrier(u64, BarrierKind, Scope),
    /// [`StreamingEvent::Disputed`], if any table is.
    Track(Vec<TrackedTable>),
    SkipMisfit,
    /// Tells nodes which tables flow, and which of those have their progress held.
    Announce(pb::FeedTables),
    /// Lets nodes subscribe and clients ask for barriers.
    /// [`StreamingEvent::CheckpointAgrees`], once the replay has shown that.
    OpenFeed(pb::Checkpoint),
    /// Changes that the next append will have, unless the connection ends.
    Preview(pb::Preview),
    Append(Append),
    /// To the source, and the feed forgets as much.
    Acknowledge(Positions),
    AnswerBarrier(pb::BarrierResponse),
    /// [`StreamingEvent::Compared`]
    Compare(TableId, PendingComparison),
    CancelComparison(TableId),
    /// [`StreamingEvent::TablesRegistered`]
    RegisterTables(Plan),
    /// [`StreamingEvent::CheckpointSaved`]. The feed adds the earlier runs.
    SaveCheckpoint(pb::Checkpoint),
}

/// A table's progress is held until its rows have been compared with the source's.
#[derive(Clone, Debug)]
pub struct PendingComparison {
    pub name: TableName,
    pub why: String,
    /// The last description under which the table's copies were known to be right.
    pub verified: Arc<dyn TableDescription>,
}

#[derive(Debug)]
pub enum ComparisonOutcome {
    /// Every replica's rows are equal at this position, and under this description.
    Equal(Lsn, Arc<dyn TableDescription>),
    /// Or that could not be shown.
    NotEqual,
}

/// Why the reader is not streaming.
#[derive(Clone, Debug, PartialEq)]
pub enum Problem {
    Failed(String),
    /// The history is lost, and only an operator may begin another.
    Halted(pb::Cause),
    /// Only an old primary answers, and only an operator may go back to it.
    OldPrimary,
    Detaching,
    Detached,
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Failed(why) => f.write_str(why),
            Self::Halted(cause) => write!(
                f,
                "halted, because the history is lost ({cause}). \
                 Run `watchd source attach` to begin a new one, in which every consumer gets a repair or a resync"
            ),
            Self::OldPrimary => f.write_str(
                "only an old primary answers, which lacks what was committed since the failover. \
                 Start the new primary, or add it to the source's URL. To give up those commits instead, \
                 run `watchd source attach`",
            ),
            Self::Detaching => f.write_str("letting go of the source"),
            Self::Detached => f.write_str(Topology::DETACHED),
        }
    }
}
