//! What sinks left in their targets, as read from the targets themselves.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{Log, Operation, Seen, Version};

/// A claim or a commit that a sink's target took.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SinkWrite {
    pub sink: String,
    pub keys: Range<i64>,
    /// As the target stored it.
    pub epoch: u64,
    pub is_commit: bool,
}

impl SinkWrite {
    pub fn shown(&self) -> Operation {
        let Self { sink, keys, epoch, is_commit } = self;
        let deed = if *is_commit { "commits" } else { "claims" };
        Operation::untimed(sink, format!("{deed} keys {keys:?} under epoch {epoch}"))
    }
}

/// One archive, in the terms of a watch.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ArchiveLog {
    /// The rows of `watchd_events`, and as a progress each cursor that was read with them.
    pub stored: Log<Seen>,
    /// The `seq` of each of those rows.
    pub numbers: Vec<u64>,
    /// What `watchd replay` printed at the end of the run.
    pub replayed: Log<Seen>,
}

/// A committed insert into the outbox. No two have the same payload.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OutboxInsert {
    /// Where its commit record ends.
    pub lsn: u64,
    pub payload: String,
}

impl OutboxInsert {
    pub fn shown(&self) -> Operation {
        let Self { lsn, payload } = self;
        Operation::of_source(format!("commits at {lsn:016x}: insert {payload} into the outbox"))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Message {
    pub id: String,
    pub payload: String,
}

/// What one relay's destination has at the end of a run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RelayLog {
    pub name: String,
    /// The last cursor that it stored. It was read before the messages.
    pub cursor: Version,
    /// In the order in which the destination took them.
    pub messages: Vec<Message>,
    /// No message may come twice.
    #[serde(default)]
    pub is_exactly_once: bool,
}

impl RelayLog {
    pub fn shown(&self, message: &Message) -> Operation {
        let Message { id, payload } = message;
        Operation::untimed(&self.name, format!("delivers {payload} under id {id}"))
    }
}
