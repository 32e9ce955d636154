//! Consumers on the real SDK, in the harness's own process, which record what they see.

mod probe;
mod recorder;
pub mod running;
mod view;
mod watch;
