//! PostgreSQL on the wire: connection strings, TLS, the replication protocol and row formats.
//!
//! SQL and replication sessions open through one path and pin the same settings, so a value has
//! the same text in a snapshot as in the stream.

mod auth;
mod binding;
mod charset;
mod config;
mod conninfo;
pub mod copy_text;
mod error;
mod fields;
mod messages;
mod parameters;
mod passfile;
pub mod pgoutput;
mod replication;
mod require_auth;
mod service;
mod session;
mod socket;
mod tls;
mod transcode;
mod wal;

pub use charset::Charset;
pub use config::ConnectionConfig;
pub use error::PostgresError;
pub(super) use error::{STANDBY, TOO_OLD};
pub use postgres_protocol::escape::{
    escape_identifier as quote_ident, escape_literal as quote_literal,
};
pub use replication::Replication;
pub use wal::{Wal, WalReceiver, WalSender};

/// PostgreSQL counts time from 2000-01-01 UTC.
const POSTGRES_EPOCH_UNIX_MICROS: i64 = 946_684_800_000_000;
