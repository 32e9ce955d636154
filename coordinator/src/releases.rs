//! Logging together the releases that a member makes together.
//!
//! Each comes in a call of its own. The first would otherwise start a round of Raft alone, and the others
//! would wait for that round before theirs.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;
use watchd_proto::{SessionId, pb};

use crate::raft::{Consensus, NotLeader};
use crate::state::{Command, Holder, Outcome, State};

/// How long a release waits for the member's others.
const WAIT_MAX: Duration = Duration::from_millis(1);

type Waiting = (Command, oneshot::Sender<Result<Outcome, NotLeader>>);

#[derive(Default)]
pub struct ReleaseBatcher(Mutex<HashMap<SessionId, Vec<Waiting>>>);

/// How many ranges the member has been told to release.
fn due_count(state: &State, session: SessionId) -> usize {
    let holder = state.sessions.get(&session).map(|session| &session.holder);
    let Some(Holder::Member { group }) = holder else { return 0 };
    let ranges = state.groups.get(group).into_iter().flat_map(|group| group.ranges.values());
    ranges.filter(|range| range.releasing && range.owner == Some(session)).count()
}

impl ReleaseBatcher {
    pub async fn propose(
        self: Arc<Self>,
        consensus: Consensus,
        state: &State,
        release: pb::HandoffRequest,
    ) -> Result<Outcome, NotLeader> {
        let session = SessionId(release.session);
        let (reply, outcome) = oneshot::channel();
        let count = {
            let mut batches = self.0.lock();
            let batch = batches.entry(session).or_default();
            batch.push((Command::Handoff(release), reply));
            batch.len()
        };
        let is_whole = count >= due_count(state, session);
        if is_whole || count == 1 {
            // A task, so that a caller who gives up does not take the others' releases with it.
            tokio::spawn(async move {
                if !is_whole {
                    tokio::time::sleep(WAIT_MAX).await;
                }
                self.flush(&consensus, session).await;
            });
        }
        outcome.await.unwrap_or(Err(NotLeader { leader: None }))
    }

    async fn flush(&self, consensus: &Consensus, session: SessionId) {
        let Some(batch) = self.0.lock().remove(&session) else { return };
        let (commands, replies): (Vec<_>, Vec<_>) = batch.into_iter().unzip();
        let outcomes = consensus.propose_all(commands).await;
        for (index, reply) in replies.into_iter().enumerate() {
            _ = reply.send(outcomes.as_ref().map(|all| all[index].clone()).map_err(Clone::clone));
        }
    }
}
