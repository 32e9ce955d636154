//! The leader's heartbeats: those that confirm its leadership, and those that fill the gaps.

use std::sync::Arc;
use std::time::{Duration, Instant};

use openraft::LinearizerOption;
use openraft::async_runtime::WatchReceiver;
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use super::config::REQUEST_DEADLINE;
use super::error::NotLeader;
use super::state_machine::Raft;

const INTERVAL: Duration = Duration::from_millis(200);

#[derive(Clone)]
pub(super) struct Heartbeats {
    raft: Raft,
    sent_at: Arc<Mutex<Instant>>,
}

impl Heartbeats {
    pub fn new(raft: Raft) -> Self {
        Self { raft, sent_at: Arc::new(Mutex::new(Instant::now())) }
    }

    /// See [`Consensus::confirm`](super::Consensus::confirm).
    pub async fn confirm(&self) -> Result<u64, NotLeader> {
        *self.sent_at.lock() = Instant::now();
        // Accepting no earlier acknowledgement is what makes this ReadIndex, not a lease read.
        let read_index =
            LinearizerOption::new(Some(Duration::ZERO), true).with_wait_timeout(REQUEST_DEADLINE);
        match timeout(REQUEST_DEADLINE, self.raft.ensure_linearizable(read_index)).await {
            Ok(Ok(read)) => Ok(read.committed_leader_id().term),
            Ok(Err(_)) | Err(_) => Err(NotLeader::at(&self.raft)),
        }
    }

    /// Sends a heartbeat whenever this member leads and has sent none for [`INTERVAL`].
    pub async fn run(self) {
        let mut leadership = self.raft.server_metrics();
        loop {
            let quiet_for = self.sent_at.lock().elapsed();
            let leads = leadership.borrow_watched().state.is_leader();
            if !leads {
                if leadership.changed().await.is_err() {
                    return;
                }
            } else if quiet_for < INTERVAL {
                sleep(INTERVAL - quiet_for).await;
            } else {
                *self.sent_at.lock() = Instant::now();
                if self.raft.trigger().heartbeat().await.is_err() {
                    return;
                }
            }
        }
    }
}
