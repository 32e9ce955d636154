//! A run: a cluster under writes and faults, and the record of it.

mod access;
mod child;
mod clients;
mod damage;
mod faults;
mod handoff;
mod nemesis;
mod network;
mod oracle;
mod outbox;
mod promotion;
mod reshape;
mod round;
mod rows;
mod runner;
mod sampler;
mod scenario;
mod session;
mod settings;
mod sinks;
mod source;
mod stall;
mod status;
mod step;
mod testbed;
mod workload;
mod writers;

pub use self::child::act_as_child;
pub use self::runner::Run;
pub use self::scenario::catalog::Scenario;
pub use self::workload::{KEYS, LARGE_ROWS};
