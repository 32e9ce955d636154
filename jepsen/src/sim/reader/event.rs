//! What happens in the readers' world.

use watchd_node::reader::{Effect, Event as ReaderEvent};
use watchd_proto::pb;

#[derive(Debug)]
pub enum Event {
    Write,
    Ddl,
    ShowDdl,
    Fault,
    /// Leases expire, and new ranges are placed.
    Coordinate,
    /// A node renews its lease, and hears of the topology.
    Renew(usize),
    /// A node's reader looks at its timer, its stream and its clients.
    Poll(usize),
    /// A node takes in its feed, seeds, or syncs its disk.
    Follow(usize),
    /// An effect that takes time reaches the source.
    Perform(Call, Effect),
    /// An update reaches the coordinators, even if its reader has given up on it.
    Update(Call, pb::UpdateSourceRequest),
    Answer(Call, ReaderEvent),
}

/// Who waits for an effect: a node, and how often its reader had disconnected by then.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Call {
    pub node: usize,
    pub connection: u64,
}
