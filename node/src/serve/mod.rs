//! A node's gRPC services.

mod checksum;
mod choose;
mod filtering;
mod get;
mod hidden_keys;
mod lanes;
mod limits;
mod lost_events;
mod replicas;
mod resyncs;
mod rows;
mod seek;
mod service;
mod verify;
mod watch;
mod watched_table;

pub use self::limits::ConcurrencyLimits;
pub use self::replicas::LocalReplicas;
pub use self::resyncs::Resyncs;
pub use self::rows::RowSender;
pub use self::service::Service;
