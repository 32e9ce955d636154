//! A watchd node: it stores replicas of ranges, serves watches on them, and may be the reader.
//! This crate is internal to the `watchd` binary.
//!
//! ```text
//! Source --> reader --> feed --> follower --> store --> serve --> clients
//!    '--------> load (seeds, and copies from peers) ---^
//! ```
//!
//! `node` builds the parts, and gives each what it uses. The simulator runs [`reader`] and [`feed`].

mod attached;
mod comparison;
mod coordinators;
mod demand;
pub mod feed;
mod follower;
mod indexing;
mod lease;
mod load;
mod membership;
mod metrics;
mod node;
mod outbox;
mod progress;
pub mod reader;
mod report;
mod serve;
mod store;
mod usage;
mod witness;

pub use crate::coordinators::has_joined;
pub use crate::node::{Config, link_to, run};
pub use crate::store::Retention;
