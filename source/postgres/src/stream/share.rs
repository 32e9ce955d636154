//! What a stream shares with the session beside it.

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::invisible_xids::InvisibleXids;

#[derive(Default)]
pub struct StreamShare {
    /// The id of the barrier under way, and the random content by which the stream knows it.
    awaited: Mutex<Option<(u64, String)>>,
    /// The server wants to hear our position.
    pub reply_asked: Notify,
    pub invisible: InvisibleXids,
}

impl StreamShare {
    /// Returns the content for the barrier's message.
    pub fn await_barrier(&self, id: u64) -> String {
        let nonce = format!("{:032x}", rand::random::<u128>());
        self.awaited.lock().insert((id, nonce)).1.clone()
    }

    /// The barrier's id, the first time that the stream meets the awaited one.
    pub fn meet_barrier(&self, content: &[u8]) -> Option<u64> {
        self.awaited.lock().take_if(|(_, nonce)| nonce.as_bytes() == content).map(|(id, _)| id)
    }
}
