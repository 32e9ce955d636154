//! Reaching the cluster: barriers, and trying again.

pub mod barrier;
mod gathering;
pub mod patience;
