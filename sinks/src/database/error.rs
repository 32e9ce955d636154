//! The one mapping from a database's errors to what a sink should do.

use rusqlite::ErrorCode;
use watchd_sdk::sink::SinkError;

pub struct DatabaseError {
    pub why: String,
    /// Trying again may help. Otherwise the statement or its data is at fault.
    pub is_transient: bool,
}

impl From<DatabaseError> for SinkError {
    fn from(DatabaseError { why, is_transient }: DatabaseError) -> Self {
        if is_transient { Self::Retry(why) } else { Self::Stop(why) }
    }
}

impl From<tokio_postgres::Error> for DatabaseError {
    fn from(error: tokio_postgres::Error) -> Self {
        let Some(reported) = error.as_db_error() else {
            return Self { why: format!("the target: {error}"), is_transient: true };
        };
        let code = reported.code().code();
        // The connection, a standby, a deadlock, resources, pending checks, a lock, a shutdown, I/O.
        let is_transient = ["08", "25", "40", "53", "55006", "55P03", "57", "58"]
            .iter()
            .any(|class| code.starts_with(class));
        let detail = reported.detail().map(|detail| format!(" ({detail})")).unwrap_or_default();
        Self { why: format!("the target says: {}{detail}", reported.message()), is_transient }
    }
}

impl From<rusqlite::Error> for DatabaseError {
    fn from(error: rusqlite::Error) -> Self {
        use ErrorCode::{DatabaseBusy, DatabaseLocked, DiskFull, OutOfMemory, SystemIoFailure};
        let is_transient = matches!(
            error.sqlite_error_code(),
            Some(DatabaseBusy | DatabaseLocked | DiskFull | OutOfMemory | SystemIoFailure)
        );
        let why = match error {
            rusqlite::Error::SqlInputError { msg, .. } => msg,
            other => other.to_string(),
        };
        Self { why: format!("the target says: {why}"), is_transient }
    }
}
