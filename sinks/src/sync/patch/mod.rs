//! Changing a target table's columns while its rows stay.

mod alteration;
mod changes;
pub mod fill;

use serde::{Deserialize, Serialize};
use watchd_sdk::sink::SinkError;
use watchd_sdk::{Cursor, Table, Version};

pub use self::alteration::Alteration;
pub use self::changes::ColumnChanges;
use super::edit::WriteError;
use crate::database::DatabaseError;

/// An alter's place among those of its table, on which all ranges agree.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct AlterId {
    cluster: u64,
    history: u64,
    lsn: u64,
    /// How many alters of that version precede it. No commit falls between them, so each range counts all.
    ordinal: u32,
}

impl AlterId {
    /// At or above every alter that the cursor has passed.
    pub fn last_through(cursor: &Cursor) -> Self {
        let Version { history, lsn } = cursor.version();
        Self { cluster: cursor.cluster(), history: history.0, lsn: lsn.0, ordinal: u32::MAX }
    }

    /// The id of the alter after this one, which is at `version`.
    pub fn next(self, Version { history, lsn }: Version) -> Self {
        let is_same_version = (history.0, lsn.0) == (self.history, self.lsn);
        let ordinal = if is_same_version { self.ordinal.saturating_add(1) } else { 0 };
        Self { history: history.0, lsn: lsn.0, ordinal, ..self }
    }

    /// Histories are numbered in the order in which they began, but only within a cluster.
    pub fn follows(self, other: Self) -> bool {
        let order = |id: Self| (id.history, id.lsn, id.ordinal);
        self.cluster == other.cluster && order(self) > order(other)
    }
}

pub enum PatchError {
    /// Only a snapshot gives the right rows, for this reason.
    Inexact(String),
    /// A snapshot would not help.
    Other(SinkError),
}

pub fn inexact(why: impl Into<String>) -> PatchError {
    PatchError::Inexact(why.into())
}

impl PatchError {
    pub fn of(self, table: &Table) -> WriteError {
        match self {
            Self::Inexact(why) => WriteError::NeedsSnapshot(table.name().clone(), why),
            Self::Other(error) => error.into(),
        }
    }
}

impl From<SinkError> for PatchError {
    fn from(error: SinkError) -> Self {
        Self::Other(error)
    }
}

/// A statement that the table's rows refuse may pass once a resync has deleted them.
impl From<DatabaseError> for PatchError {
    fn from(error: DatabaseError) -> Self {
        if error.is_transient { Self::Other(error.into()) } else { Self::Inexact(error.why) }
    }
}
