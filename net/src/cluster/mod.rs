//! The client of the coordinators, for nodes and the SDK alike: connections, the topology,
//! sessions and retries.

mod admin;
mod link;
mod local;
mod retry;
mod session;

pub use self::admin::operate;
pub use self::link::{BadEndpoint, CALL_TIMEOUT, Dial, Link, Upstream, explain, within};
pub use self::local::LocalNode;
pub use self::retry::{AttemptError, ClusterError, Retry, WaitReason};
pub use self::session::Session;
