//! The one mapping from a database's errors to what a sink should do.

use rusqlite::ErrorCode;
use watchd_sdk::sink::SinkError;

pub struct Failure {
    pub why: String,
    /// Trying again may help. Otherwise the statement or its data is at fault.
    pub may_pass: bool,
}

impl From<Failure> for SinkError {
    fn from(Failure { why, may_pass }: Failure) -> Self {
        if may_pass { Self::Retry(why) } else { Self::Stop(why) }
    }
}

impl From<tokio_postgres::Error> for Failure {
    fn from(error: tokio_postgres::Error) -> Self {
        let Some(refusal) = error.as_db_error() else {
            return Self { why: format!("the target: {error}"), may_pass: true };
        };
        let code = refusal.code().code();
        // The connection, a standby, a deadlock, resources, pending checks, a lock, a shutdown, I/O.
        let may_pass = ["08", "25", "40", "53", "55006", "55P03", "57", "58"]
            .iter()
            .any(|class| code.starts_with(class));
        let detail = refusal.detail().map(|detail| format!(" ({detail})")).unwrap_or_default();
        Self { why: format!("the target says: {}{detail}", refusal.message()), may_pass }
    }
}

impl From<rusqlite::Error> for Failure {
    fn from(error: rusqlite::Error) -> Self {
        use ErrorCode::{DatabaseBusy, DatabaseLocked, DiskFull, OutOfMemory, SystemIoFailure};
        let may_pass = matches!(
            error.sqlite_error_code(),
            Some(DatabaseBusy | DatabaseLocked | DiskFull | OutOfMemory | SystemIoFailure)
        );
        let why = match error {
            rusqlite::Error::SqlInputError { msg, .. } => msg,
            other => other.to_string(),
        };
        Self { why: format!("the target says: {why}"), may_pass }
    }
}
