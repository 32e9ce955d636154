//! Getting rows for the replicas that wait for them: from a peer if one has them, else by a seed.

mod copy;
mod loader;
mod seed;
mod snapshots;
mod stash;
mod status;
mod target;

pub use self::loader::Loaders;
pub use self::status::{Activity, LoadStatus};
