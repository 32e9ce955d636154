//! How watchd's members and clients connect. This crate is internal to watchd and its SDK.

mod backoff;
pub mod clock;
pub mod cluster;
mod dial;
mod file;
pub mod metrics;
mod reload;
#[cfg(feature = "server")]
pub mod server;
pub mod tls;

pub use backoff::Backoff;
pub use dial::{Bearer, Channel, Dialer, denial, filtered, is_untrusted};
pub use file::{BadFile, TextFile};
pub use tls::{MEMBER_SUFFIX, TlsFiles, member_name};

/// On every call and every answer: the oldest and the newest protocol that its sender speaks.
pub const PROTOCOL_HEADER: &str = "watchd-protocol";
/// 2: coordinators keep records of sinks and indexes, and nodes take filters.
const PROTOCOLS: &str = "1-2";
