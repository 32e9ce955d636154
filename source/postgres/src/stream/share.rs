//! What a stream shares with the session beside it.

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;
use watchd_proto::Lsn;
use watchd_source::Positions;

use crate::invisible_xids::InvisibleXids;
use crate::wire::WalSender;

#[derive(Default)]
pub struct StreamShare {
    /// `None` while the connection is not streaming.
    pub sender: tokio::sync::Mutex<Option<WalSender>>,
    /// What to tell the server.
    pub positions: Mutex<Positions>,
    /// The barrier under way, with its id.
    awaited: Mutex<Option<(u64, Awaited)>>,
    /// When the stream last brought a commit that was not ours.
    pub last_commit_at: Mutex<Option<Instant>>,
    /// The server wants to hear our position.
    pub reply_asked: Notify,
    pub invisible: InvisibleXids,
}

enum Awaited {
    /// The random content by which the stream knows it.
    Commit(String),
    Sample(Sample),
}

/// Where the log ended, and whether all of that was on disk, as it must be to be streamed.
#[derive(Clone, Copy)]
pub struct Sample {
    pub end: Lsn,
    pub is_flushed: bool,
}

impl StreamShare {
    /// Returns the content for the barrier's message.
    pub fn await_commit(&self, id: u64) -> String {
        let nonce = format!("{:032x}", rand::random::<u128>());
        *self.awaited.lock() = Some((id, Awaited::Commit(nonce.clone())));
        nonce
    }

    pub fn await_sample(&self, id: u64, sample: Sample) {
        *self.awaited.lock() = Some((id, Awaited::Sample(sample)));
    }

    /// The barrier's id, the first time that the stream meets the awaited one.
    pub fn meet_commit(&self, content: &[u8]) -> Option<u64> {
        let is_met =
            |it: &Awaited| matches!(it, Awaited::Commit(nonce) if nonce.as_bytes() == content);
        self.awaited.lock().take_if(|(_, awaited)| is_met(awaited)).map(|(id, _)| id)
    }

    /// The barrier's id and its position, the first time that `reached` is at or past that.
    pub fn meet_sample(&self, reached: Lsn) -> Option<(u64, Lsn)> {
        let mut awaited = self.awaited.lock();
        let Some((id, Awaited::Sample(Sample { end, .. }))) = *awaited else { return None };
        awaited.take_if(|_| end <= reached).map(|_| (id, end))
    }

    /// That of barrier `id`, until the stream has met it.
    pub fn sample(&self, id: u64) -> Option<Sample> {
        match *self.awaited.lock() {
            Some((awaited, Awaited::Sample(sample))) if awaited == id => Some(sample),
            _ => None,
        }
    }
}
