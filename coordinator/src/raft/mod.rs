//! The coordinators' Raft group. Nothing outside this module knows of openraft.

mod config;
mod consensus;
mod disk;
mod error;
mod format;
mod founding;
mod heartbeats;
mod local;
mod log_store;
mod membership;
mod messages;
mod network;
mod reconciler;
mod removal;
mod rollback;
mod service;
mod state_machine;
mod status;
#[cfg(test)]
mod tests;
mod types;

pub use self::consensus::Consensus;
pub use self::error::{ChangeError, NotLeader};
