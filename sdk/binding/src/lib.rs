//! The Rust SDK in the shape that Python and Node bind: options come as JSON, results leave as
//! [`Value`]s, and whatever may wait is a [`Call`].
//!
//! The host language polls each call on its own thread. So a read that need not wait never leaves
//! that thread, and dropping a call cancels it. Watches and leases run on a runtime's threads, which
//! never run the host's code or take its locks: a host that is blocked still renews its leases.

mod call;
mod client;
mod failure;
mod forward;
mod group;
mod handle;
mod loads;
mod options;
mod process;
mod rows;
mod signals;
mod stream;
mod value;
mod view;

pub use call::Call;
pub use client::Client;
pub use failure::Failure;
pub use forward::Forwarder;
pub use group::Group;
pub use loads::Load;
pub use options::{parse_fresh, within};
pub use rows::Rows;
pub use stream::Stream;
pub use value::Value;
pub use view::View;
pub use watchd_proto::pb::{Column, Kind};
pub use watchd_proto::{Row, Typed};
pub use watchd_sdk::Fresh;

pub type Result<T> = std::result::Result<T, Failure>;
