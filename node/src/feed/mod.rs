//! The feed: the reader's keyed changes, which nodes pull by span.
//!
//! One feed lasts for one connection to the source. It has every change above its floor, and the
//! floor rises only with the acknowledgement to the source.

mod buffer;
mod resume;
mod runs;
mod subscription;
#[cfg(test)]
mod tests;

pub use self::buffer::{Append, Feed, FeedError};
pub use self::resume::ResumeCheck;
pub use self::subscription::{HEARTBEAT_INTERVAL, RepairFence, Subscription};
