//! A node's replicas: their rows and logs, and the one frontier that they share.
//!
//! Every batch of the feed is one atomic write of rows, log entries and the frontier. It is shown
//! to watchers at once, since the source has committed it already; only the acknowledgement waits
//! for the disk. A transaction that spans batches moves `applied` but not the frontier, so it is
//! never visible in part, and a crash in the middle of it resumes at the next event.

mod breaks;
mod changes;
mod damage;
mod db;
mod frontier;
mod frozen;
mod handle;
mod horizon;
mod index_builds;
mod indexes;
mod ingest;
#[cfg(test)]
mod lag_tests;
mod lagging;
mod loading;
mod log_pins;
mod lookup;
mod pinned;
mod preview;
mod repair;
mod replica;
mod replica_set;
mod retention;
mod rollback;
mod snapshot_cache;
#[cfg(test)]
mod tests;
mod value_watches;
mod watch_index;
mod watched;
mod writer;

pub use self::db::{FORMAT, StoreError};
pub use self::frontier::{Frontier, Preview, Update};
pub use self::handle::Store;
pub use self::loading::Origin;
pub use self::pinned::Pinned;
pub use self::repair::repairs_of;
pub use self::replica::{Continuity, Load, LogRead, Piece};
pub use self::replica_set::{Assigned, ReplicaIndex};
pub use self::retention::Retention;
pub use self::watch_index::{Interest, Subscription};
pub use self::writer::Assignment;
