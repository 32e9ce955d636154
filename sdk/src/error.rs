//! What can go wrong, grouped by what the caller can do about it.

use std::time::SystemTime;

use watchd_proto::{KeyError, RowError, TableName};

/// What an application's handler or loader may fail with.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Why a call could not give a proved answer.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The request is wrong as it stands. The message says how to mend it.
    #[error("{0}")]
    Invalid(String),

    /// The token or the certificate authority is missing or wrong, or the token does not grant this.
    #[error("{0}")]
    Denied(String),

    /// The table is not published, or cannot be watched as it is. It needs a change in PostgreSQL.
    #[error("table {table} cannot be watched: {problem}")]
    Table {
        /// The table that was asked for.
        table: TableName,
        /// The cause, and the SQL that fixes it.
        problem: String,
    },

    /// More history was asked for than is kept. Ask for less, or start from a snapshot.
    #[error(
        "the changes to {table} are kept only from {} on, which is its replay horizon",
        humantime::format_rfc3339_micros(*horizon)
    )]
    BeyondHorizon {
        /// Of the tables that were asked for, the one whose log is the shortest.
        table: TableName,
        /// The earliest time that could have been asked for.
        horizon: SystemTime,
    },

    /// A row does not fit the Rust type. Reads that cover it fail until the row or the type changes.
    #[error(transparent)]
    Row(RowError),

    /// The application's own handler or loader failed for this key, or its sink has stopped.
    #[error("{0}")]
    Application(String),

    /// The cluster or its source made no headway in time. Try again later.
    #[error("{0}")]
    Unavailable(String),

    /// The copy could not be proved as fresh as the read asked. Deny, or try again later.
    #[error("the read cannot be proved fresh: {0}")]
    Stale(String),

    /// This member does not own the key. Send the request to the one that does.
    #[error("this member does not own the key (owner: {})", owner.as_deref().unwrap_or("none yet"))]
    NotOwner {
        /// The address that the key's owner advertises, if there is one.
        owner: Option<String>,
    },

    /// This member's lease has run out, so another may own the key by now. Try again later.
    #[error("this member's lease has lapsed: it cannot reach a majority of the coordinators")]
    LeaseLapsed,
}

impl From<KeyError> for Error {
    fn from(error: KeyError) -> Self {
        Self::Invalid(error.to_string())
    }
}
