//! The one mapping from what went wrong to who can fix it, and how.

use std::error::Error as _;
use std::io;

use watchd_proto::Malformed;
use watchd_source::SourceError;

use super::fields::FieldReader;

pub(super) const POOLER_FIX: &str = "this looks like a connection pooler such as PgBouncer: \
    give watchd the URL of PostgreSQL itself";
pub(super) const PASSWORD_MISSING: &str = "PostgreSQL asks for a password: put it in the connection string or in PGPASSWORD, \
     or in ~/.pgpass or PGPASSFILE";
pub(super) const NOT_BOUND: &str = "channel_binding=require, but this login cannot be bound: that \
    takes TLS, an RSA or ECDSA certificate on the server, and scram-sha-256 in pg_hba.conf. \
    Set those up, or use channel_binding=prefer";
pub(crate) const STANDBY: &str = "PostgreSQL is a standby: point watchd at the primary";
pub(crate) const TOO_OLD: &str = "watchd needs PostgreSQL 14 or later: upgrade to 14.18, or to the \
    latest release of a later version";
pub(super) const METHOD_UNSUPPORTED: &str = "PostgreSQL asks for an authentication method that \
    watchd lacks: choose scram-sha-256 or cert for this role in pg_hba.conf";

/// A failure to use PostgreSQL. Its text names the cause and, where there is one, the fix.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct PostgresError {
    message: String,
    code: Option<String>,
    misconfiguration: bool,
}

impl PostgresError {
    /// Something that only an operator can fix.
    pub(crate) fn misconfigured(message: impl Into<String>) -> Self {
        Self { message: message.into(), code: None, misconfiguration: true }
    }

    /// An outage, which may end by itself.
    pub(crate) fn transient(message: impl Into<String>) -> Self {
        Self { message: message.into(), code: None, misconfiguration: false }
    }

    /// The SQLSTATE, if the server reported this error.
    pub fn code(&self) -> Option<&str> {
        self.code.as_deref()
    }

    pub fn is_misconfiguration(&self) -> bool {
        self.misconfiguration
    }

    /// Reads the body of an ErrorResponse.
    pub(super) fn from_response(body: &[u8]) -> Self {
        let field = |wanted: u8| {
            let mut fields = FieldReader::new(body);
            std::iter::from_fn(|| fields.terminated().ok())
                .find_map(|field| field.strip_prefix(&[wanted]))
                .map(String::from_utf8_lossy)
        };
        let code = field(b'C').unwrap_or_default();
        let message = field(b'M').unwrap_or_default();
        Self::from_server(&code, &message, field(b'D').as_deref(), field(b'H').as_deref())
    }

    fn from_server(code: &str, message: &str, detail: Option<&str>, hint: Option<&str>) -> Self {
        let (misconfiguration, fix) = diagnose(code, message);
        let mut text = format!("PostgreSQL: {message}");
        if let Some(detail) = detail {
            text += &format!(" ({detail})");
        }
        if let Some(fix) = fix.or(hint) {
            text += &format!("; {fix}");
        }
        Self { message: text, code: Some(code.to_owned()), misconfiguration }
    }

    /// Whether the server turned the login down, as pg_hba.conf may for one transport only.
    pub(super) fn is_login_refused(&self) -> bool {
        self.code().is_some_and(|code| code.starts_with("28"))
    }

    /// If a password was missing or wrong, adds `note` on where it was looked for.
    pub(super) fn with_password_note(mut self, note: Option<String>) -> Self {
        if let Some(note) = note
            && (self.code() == Some("28P01") || self.message.contains(PASSWORD_MISSING))
        {
            self.message += &format!(" ({note})");
        }
        self
    }

    /// Joins the failures of all hosts, in their order.
    pub(crate) fn of_hosts(failures: impl IntoIterator<Item = Self>) -> Self {
        let joined =
            failures.into_iter().reduce(|all, next| all.followed_by("at the next host", next));
        joined.expect("there is a first host")
    }

    /// Joins the failures of two ways to connect. If either may pass by itself, so may the pair.
    pub(super) fn followed_by(self, how: &str, second: Self) -> Self {
        if self.message == second.message {
            return self;
        }
        Self {
            message: format!("{self}. Tried again {how}: {second}"),
            misconfiguration: self.misconfiguration && second.misconfiguration,
            code: self.code.or(second.code),
        }
    }
}

/// Whether only an operator can fix a server's error, and our advice if we have any.
///
/// Messages may be translated, so where a SQLSTATE is too broad this looks for the names in them.
fn diagnose(code: &str, message: &str) -> (bool, Option<&'static str>) {
    let mentions = |names: &[&str]| names.iter().any(|name| message.contains(name));
    let fix = match code {
        "28P01" => "check the user and password, and percent-encode special characters in a URL",
        "28000" if mentions(&["pg_hba.conf"]) => {
            "allow this host, user and database in pg_hba.conf and reload PostgreSQL, \
             or use an sslmode that it allows"
        }
        "28000" if mentions(&["certificate"]) => {
            "set sslcert and sslkey to a certificate for this user that the server trusts"
        }
        "28000" => "check the user in the connection string",
        "3D000" => "check the database name in the connection string, or run CREATE DATABASE",
        "42501" if mentions(&["walsender", "WAL sender", "replication slots"]) => {
            "run ALTER ROLE <user> REPLICATION (on RDS: GRANT rds_replication TO <user>)"
        }
        "42501" | "42704" if mentions(&["plpgsql"]) => {
            "in a database that is not UTF8, watchd needs PL/pgSQL to learn the encoding: \
             run CREATE EXTENSION IF NOT EXISTS plpgsql; GRANT USAGE ON LANGUAGE plpgsql TO <user>"
        }
        "55000" if mentions(&["wal_level"]) => {
            "run ALTER SYSTEM SET wal_level = logical and restart PostgreSQL"
        }
        "53400" | "55000" if mentions(&["slots are in use", "max_replication_slots"]) => {
            "drop a slot that is no longer used (see pg_replication_slots), \
             or raise max_replication_slots and restart PostgreSQL"
        }
        "53300" if mentions(&["max_wal_senders"]) => {
            let fix = "end a sender that is no longer used (see pg_stat_replication), \
                       or raise max_wal_senders and restart PostgreSQL";
            // The senders of dead connections time out, so only a limit of zero is for good.
            return (mentions(&[" 0)"]), Some(fix));
        }
        "42704" if mentions(&["idle_session_timeout"]) => TOO_OLD,
        "08P01" if mentions(&["unsupported startup parameter"]) => POOLER_FIX,
        // A pooler that drops `replication=database` passes these commands to the SQL parser.
        "42601" if mentions(&["IDENTIFY_SYSTEM", "_REPLICATION"]) => POOLER_FIX,
        // A missing privilege, or a bad value in `options`.
        "42501" | "22023" => return (true, None),
        _ => return (false, None),
    };
    (true, Some(fix))
}

impl From<tokio_postgres::Error> for PostgresError {
    fn from(error: tokio_postgres::Error) -> Self {
        if let Some(db) = error.as_db_error() {
            return Self::from_server(db.code().code(), db.message(), db.detail(), db.hint());
        }
        let Some(cause) = error.source() else {
            return Self::transient(format!("PostgreSQL: {error}"));
        };
        if let Some(refusal) = cause.downcast_ref().and_then(refusal_in) {
            return refusal;
        }
        // tokio-postgres keeps the kinds of its errors private.
        match cause.to_string().as_str() {
            "password missing" => Self::misconfigured(PASSWORD_MISSING),
            "server did not use channel binding" => Self::misconfigured(NOT_BOUND),
            "unsupported authentication method" | "unsupported SASL mechanism" => {
                Self::misconfigured(METHOD_UNSUPPORTED)
            }
            cause => Self::transient(format!("PostgreSQL: {error}: {cause}")),
        }
    }
}

/// If a socket failed because one side would not accept the other, why.
fn refusal_in(error: &io::Error) -> Option<PostgresError> {
    error.get_ref()?.downcast_ref().cloned().or_else(|| super::tls::explain(error))
}

impl From<io::Error> for PostgresError {
    fn from(error: io::Error) -> Self {
        refusal_in(&error)
            .unwrap_or_else(|| Self::transient(format!("I/O with PostgreSQL failed: {error}")))
    }
}

impl From<PostgresError> for SourceError {
    fn from(error: PostgresError) -> Self {
        Self::Unavailable(error.message)
    }
}

impl From<Malformed> for PostgresError {
    fn from(error: Malformed) -> Self {
        Self::transient(error.to_string())
    }
}
