//! A node's gRPC services.

mod checksum;
mod limits;
mod replicas;
mod resyncs;
mod rows;
mod seek;
mod service;
mod verify;
mod watch;

pub use self::limits::ConcurrencyLimits;
pub use self::replicas::LocalReplicas;
pub use self::resyncs::Resyncs;
pub use self::rows::RowSender;
pub use self::service::Service;
