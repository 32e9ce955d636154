//! Groups of cache processes, and what they record.

pub mod cache;
pub mod groups;
mod nemesis;
mod notified;
pub mod program;
mod reader;
pub mod roster;
mod store;
