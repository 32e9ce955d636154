//! The client of the coordinators, for nodes and the SDK alike: connections, the topology and sessions.

mod admin;
mod link;
mod session;

pub use self::admin::operate;
pub use self::link::{BadEndpoint, CALL_TIMEOUT, Dial, Link, Upstream, explain, within};
pub use self::session::Session;
