//! What watches and views record.

use std::fmt;
use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Change, Digest, Op, Operation, Value, Version};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Span {
    pub table: usize,
    pub keys: Range<i64>,
}

impl Span {
    pub const ALL_KEYS: Range<i64> = i64::MIN..i64::MAX;
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum ClientMode {
    /// It never leaves, so a gap in its progress is the cluster's doing.
    Stays,
    /// It stays, and stops reading when it is told to.
    #[serde(rename = "Dawdles")]
    Stalls,
    /// It stops at any signal, and comes back with its cursor.
    Resumes,
    /// It stops, and comes back with nothing, so that snapshots meet faults too.
    Restarts,
    /// It looks for the oldest cursor that still resumes, and reads a little from there.
    Probes,
}

/// What one client saw, in order.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Log<T> {
    pub client: String,
    #[serde(rename = "habit")]
    pub mode: ClientMode,
    pub spans: Vec<Span>,
    pub entries: Vec<(Duration, T)>,
}

impl<T> Log<T> {
    pub fn covers(&self, change: &Change) -> bool {
        let has_key = |span: &Span| span.keys.contains(&change.key) || change.op == Op::Truncate;
        self.spans.iter().any(|span| span.table == change.table && has_key(span))
    }

    pub fn count(&self, wanted: impl Fn(&T) -> bool) -> usize {
        self.entries.iter().filter(|(_, entry)| wanted(entry)).count()
    }
}

impl<T: fmt::Display> Log<T> {
    pub fn shown(&self, index: usize) -> Operation {
        let (at, entry) = &self.entries[index];
        Operation::new(*at, &self.client, entry)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Seen {
    /// A new watch. The client forgets all that came after this version, or everything.
    Opened {
        after: Option<Version>,
    },
    Resync {
        table: usize,
        reason: String,
    },
    Row {
        table: usize,
        key: i64,
        value: Value,
    },
    SnapshotEnd {
        table: usize,
    },
    Alter {
        table: usize,
    },
    Repair {
        table: usize,
        reason: String,
        misses_events: bool,
    },
    Remove {
        table: usize,
        key: i64,
    },
    Event {
        version: Version,
        ordinal: u64,
        change: Change,
    },
    Progress(Version),
    Error(String),
}

impl fmt::Display for Seen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Seen::Opened { after: None } => write!(f, "opens a watch"),
            Seen::Opened { after: Some(version) } => write!(f, "resumes after {version}"),
            Seen::Resync { table, reason } => write!(f, "gets a resync of t{table}: {reason}"),
            Seen::Row { table, key, value } => write!(f, "gets the row t{table}[{key}] = {value}"),
            Seen::SnapshotEnd { table } => write!(f, "gets the end of the snapshot of t{table}"),
            Seen::Alter { table } => write!(f, "gets an alter of t{table}"),
            Seen::Repair { table, reason, misses_events } => {
                let gap = if *misses_events { ", with a gap" } else { "" };
                write!(f, "gets a repair of t{table}{gap}: {reason}")
            }
            Seen::Remove { table, key } => write!(f, "gets the removal of t{table}[{key}]"),
            Seen::Event { version, ordinal, change } => {
                write!(f, "gets event {ordinal} of {version}: {change}")
            }
            Seen::Progress(version) => write!(f, "gets progress {version}"),
            Seen::Error(error) => write!(f, "gets an error: {error}"),
        }
    }
}

/// One answer of a view, or one look at a sink's target.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Read {
    pub version: Version,
    pub digest: Digest,
    /// Set if it was linearizable: when it began.
    pub as_of: Option<Duration>,
}

impl fmt::Display for Read {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "reads {} rows at {}", self.digest.rows, self.version)
    }
}
