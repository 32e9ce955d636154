//! How a source fails, by what a node does about it.

use watchd_proto::{Malformed, pb};

pub type Result<T> = std::result::Result<T, SourceError>;

/// Its text names the cause and, where there is one, the fix.
#[derive(Clone, Debug, thiserror::Error)]
pub enum SourceError {
    /// The node tries again.
    #[error("{0}")]
    Unavailable(String),
    /// A row cannot be sent, so its table is refused until the source changes.
    #[error("{0}")]
    BadRow(String),
    /// The same for a row that is past the limit, and costly to look at again.
    #[error("{0}")]
    LargeRow(String),
    /// The stream can never get past this point, so a new history must begin.
    #[error("{}", .0.detail)]
    HistoryLost(pb::Cause),
    /// A standby has been promoted, so this server is no longer the source.
    #[error("{0}")]
    Superseded(String),
}

impl SourceError {
    pub fn unavailable(why: impl ToString) -> Self {
        Self::Unavailable(why.to_string())
    }

    pub fn lease_lapsed(action: &str) -> Self {
        Self::Unavailable(format!("the reader's lease has lapsed, so it may not {action}"))
    }
}

impl From<Malformed> for SourceError {
    fn from(error: Malformed) -> Self {
        Self::unavailable(error)
    }
}
