//! The node's current session and its lease, for the parts that act on them.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use watchd_net::clock;
use watchd_proto::{Lease, SessionId};

/// `None` until the node has first joined its cluster.
pub type CurrentSession = Option<(SessionId, Arc<Lease>)>;

#[derive(Clone)]
pub struct Leases(pub watch::Receiver<CurrentSession>);

impl Leases {
    pub fn has_joined(&self) -> bool {
        self.0.borrow().is_some()
    }

    pub fn is_valid(&self) -> bool {
        self.0.borrow().as_ref().is_some_and(|(_, lease)| lease.is_valid(clock::now()))
    }

    pub fn remaining(&self) -> Duration {
        self.0.borrow().as_ref().map_or(Duration::ZERO, |(_, lease)| lease.remaining(clock::now()))
    }

    /// Waits for a session that this value has not seen. Cancel-safe.
    pub async fn next(&mut self) -> (SessionId, Arc<Lease>) {
        while self.0.changed().await.is_ok() {
            if let Some(session) = self.0.borrow().clone() {
                return session;
            }
        }
        std::future::pending().await
    }
}
