//! What a stream shares with the session beside it.

use tokio::sync::Notify;

use crate::invisible_xids::InvisibleXids;

pub struct StreamShare {
    /// Tells this connection's barriers from those of other readers and clusters.
    barrier_tag: String,
    /// The server wants to hear our position.
    pub reply_asked: Notify,
    pub invisible: InvisibleXids,
}

impl StreamShare {
    pub fn new() -> Self {
        Self {
            barrier_tag: format!("{:032x}", rand::random::<u128>()),
            reply_asked: Notify::new(),
            invisible: InvisibleXids::default(),
        }
    }

    /// The content of a barrier's message.
    pub fn nonce(&self, id: u64) -> String {
        format!("{}{id}", self.barrier_tag)
    }

    /// The barrier's id, if it is one of ours.
    pub fn barrier_id(&self, nonce: &[u8]) -> Option<u64> {
        str::from_utf8(nonce).ok()?.strip_prefix(&self.barrier_tag)?.parse().ok()
    }
}
