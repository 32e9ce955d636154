//! Reaching the cluster: connections, the topology, the leader, sessions and barriers.

pub mod admin;
pub mod barrier;
pub mod clock;
mod gathering;
pub mod link;
pub mod patience;
pub mod session;
