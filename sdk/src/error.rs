//! What can go wrong, grouped by what the caller can do about it.

use std::time::SystemTime;

use watchd_net::cluster::ClusterError;
use watchd_proto::{
    BadCursor, BadLogPosition, BadTableName, BadVersion, KeyError, RowError, TableName,
};

/// What an application's handler or loader may fail with.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

pub(crate) type AttemptError = watchd_net::cluster::AttemptError<Error>;

/// Why a call could not give a proved answer. Match on the variant: the messages are for people,
/// and may change.
///
/// | Next move | Variants |
/// |---|---|
/// | Ask another member | [`NotOwner`](Self::NotOwner) |
/// | Deny for now, or try again | [`Stale`](Self::Stale), [`LeaseLapsed`](Self::LeaseLapsed), [`Unavailable`](Self::Unavailable) |
/// | Fix the request | [`Invalid`](Self::Invalid), [`BeyondHorizon`](Self::BeyondHorizon) |
/// | Fix the credentials | [`Denied`](Self::Denied) |
/// | Fix the table, the row or your code | [`Table`](Self::Table), [`Row`](Self::Row), [`Application`](Self::Application) |
///
/// ```
/// # use watchd_sdk::Error;
/// fn next_move(error: &Error) -> String {
///     match error {
///         Error::NotOwner { owner: Some(peer), .. } => format!("ask {peer}"),
///         Error::NotOwner { .. } | Error::Stale(_) | Error::LeaseLapsed | Error::Unavailable(_) => {
///             "try again".into()
///         }
///         lasting => format!("tell an operator: {lasting}"),
///     }
/// }
/// assert_eq!(next_move(&Error::LeaseLapsed), "try again");
/// ```
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// This member does not own the key. Send the request to the one that does, or try again if
    /// none is named.
    #[error("this member does not own the key (owner: {})", owner.as_deref().unwrap_or("none yet"))]
    #[non_exhaustive]
    NotOwner {
        /// The address that the key's owner advertises, if there is one.
        owner: Option<String>,
    },

    /// The copy could not be proved as fresh as the read asked. Deny, or try again later.
    #[error("the read cannot be proved fresh: {0}")]
    Stale(String),

    /// This member's lease has run out, so another may own the key by now. Try again later: it
    /// joins again by itself.
    #[error("this member's lease has lapsed: it cannot reach a majority of the coordinators")]
    LeaseLapsed,

    /// The cluster or its source made no headway in time. Try again later.
    #[error("{0}")]
    Unavailable(String),

    /// The request is wrong as it stands. Fix it as the message says.
    #[error("{0}")]
    Invalid(String),

    /// More history was asked for than is kept. Ask for less, or start from a snapshot.
    #[error(
        "the changes to {table} are kept only from {} on, which is its replay horizon",
        humantime::format_rfc3339_micros(*horizon)
    )]
    #[non_exhaustive]
    BeyondHorizon {
        /// Of the tables that were asked for, the one whose log is the shortest.
        table: TableName,
        /// The earliest time that could have been asked for.
        horizon: SystemTime,
    },

    /// The token or the certificate authority is missing or wrong, or the token does not grant this.
    /// Fix the client's [`Options`](crate::Options), or have an operator widen the token.
    #[error("{0}")]
    Denied(String),

    /// The table is not published, or cannot be watched as it is. Fix its name, or run the SQL in
    /// `problem`.
    #[error("table {table} cannot be watched: {problem}")]
    #[non_exhaustive]
    Table {
        /// The table that was asked for.
        table: TableName,
        /// The cause, and the SQL that fixes it.
        problem: String,
    },

    /// A row does not fit the Rust type. Fix either: until then, the reads that cover it fail.
    #[error(transparent)]
    Row(RowError),

    /// Your own handler or loader failed for this key, or your sink has stopped. Fix what the
    /// message names.
    #[error("{0}")]
    Application(String),
}

impl From<RowError> for Error {
    fn from(error: RowError) -> Self {
        Self::Row(error)
    }
}

#[doc(hidden)]
impl From<ClusterError> for Error {
    fn from(error: ClusterError) -> Self {
        match error {
            ClusterError::Denied(why) => Self::Denied(why),
            ClusterError::Invalid(why) => Self::Invalid(why),
            ClusterError::Unavailable(why) => Self::Unavailable(why),
        }
    }
}

#[doc(hidden)]
impl From<Error> for AttemptError {
    fn from(error: Error) -> Self {
        Self::Fatal(error)
    }
}

macro_rules! invalid {
    ($($(#[$attribute:meta])* $type:ident),*) => {$(
        $(#[$attribute])*
        impl From<$type> for Error {
            fn from(error: $type) -> Self {
                Self::Invalid(error.to_string())
            }
        }
    )*};
}
invalid! { BadCursor, BadLogPosition, BadTableName, BadVersion, #[doc(hidden)] KeyError }
