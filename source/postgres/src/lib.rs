//! PostgreSQL as a [`watchd_source::Source`]. This crate is internal to watchd.
//!
//! Start at `source.rs`. The sinks borrow [`wire`] to connect to their targets.

mod attach;
mod catalog;
mod cuts;
pub mod doctor;
mod failover;
mod fallback;
mod invisible_xids;
mod release;
pub mod scratch;
mod session;
mod settings;
mod slot;
mod snapshot;
mod source;
mod stream;
pub mod wire;

pub use settings::PostgresSource;
