//! The role of one node: it has the cluster's slot, and turns the source's stream into the feed.
//!
//! ```text
//! source, coordinators, nodes, clock --Event--> Reader --Effect--> driver --> source, coordinators, feed
//! ```
//!
//! [`Reader`] makes every decision, and has no clock, task or socket. `driver` performs its effects,
//! and so does the simulator. `testdata/` has scripts that show it at work.
//!
//! The reader stores nothing. Each connection starts a new feed at the slot's position, and each node
//! then proves that the replay agrees with what it has.

mod acknowledgement;
mod comparisons;
pub(crate) mod contact;
pub(crate) mod driver;
mod events;
mod lifecycle;
mod plan;
mod promotion;
pub(crate) mod role;
mod schema_checks;
mod schema_tracker;
#[cfg(test)]
mod scripts;
mod streaming;
pub(crate) mod subscribers;
mod table_state;

pub use self::events::{Effect, Event, Problem, StreamingEffect, StreamingEvent};
pub use self::lifecycle::{Reader, ReaderSettings};
pub use self::plan::Plan;
