//! Takes one shard through its handoffs, by performing what [`HandoffState`] decides.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use watchd_net::clock;
use watchd_proto::pb::handoff_request::Step;
use watchd_proto::{
    Epoch, HandoffAction, HandoffState, Moment, Ownership, SessionId, Version, crash_point,
};

use super::member_view::Phase;
use super::membership::report;
use super::shard::Shard;
use crate::Client;

const RETRY_PAUSE: Duration = Duration::from_millis(100);

pub struct HandoffDriver<V> {
    pub client: Client,
    pub me: SessionId,
    pub shard: Arc<Shard<V>>,
    pub ownership: watch::Receiver<Ownership>,
    /// To wake the tasks that wait for serving to start or stop.
    pub phase: watch::Sender<Phase<V>>,
}

impl<V: Send + Sync + 'static> HandoffDriver<V> {
    pub async fn run(mut self) {
        let mut state = HandoffState::default();
        let mut published = self.shard.copy.published.clone();
        let mut granted_at = None;
        loop {
            let range = self.ownership.borrow_and_update().clone();
            state.fence(self.me, &range);
            self.set_serving(state.serving());
            let loaded = published.borrow_and_update().contents.as_ref().map(|it| it.version);
            let was_serving = state.serving().is_some();
            let action = state.decide(self.me, &range, loaded);
            self.set_serving(state.serving());
            if range.owner != Some(self.me) || range.releasing {
                granted_at = None;
            } else if !was_serving {
                let waited = clock::now().since(*granted_at.get_or_insert_with(clock::now));
                if state.serving().is_some() {
                    self.client.instruments().takeovers.observe(waited.as_secs_f64());
                }
            }

            let is_serving = action.is_none() && state.serving().is_some();
            let below_floor_since = granted_at.filter(|_| loaded.is_some());
            let work = async {
                match action {
                    Some(action) => perform(&self.client, self.me, &range, action).await,
                    None if is_serving => std::future::pending().await,
                    None => tokio::select! {
                        _ = published.changed() => None,
                        never = prompt_progress(&self.client, below_floor_since) => match never {},
                    },
                }
            };
            tokio::select! {
                changed = self.ownership.changed() => if changed.is_err() { return },
                barrier = work => if let Some((granted, version)) = barrier { state.record_barrier(granted, version) },
            }
        }
    }

    fn set_serving(&self, serving: Option<Epoch>) {
        if self.shard.set_serving(serving) {
            self.phase.send_modify(|_| {});
        }
    }
}

/// A barrier brings a quiet watch's progress at once. One from after the grant is above the floor, and
/// ranges that are granted together share it.
async fn prompt_progress(client: &Client, granted_at: Option<Moment>) -> Infallible {
    if let Some(granted_at) = granted_at {
        _ = client.barrier_since(granted_at).await;
    }
    std::future::pending().await
}

/// Returns a barrier that was taken. After a report, the group's map shows what came of it.
async fn perform(
    client: &Client,
    me: SessionId,
    range: &Ownership,
    action: HandoffAction,
) -> Option<(Epoch, Version)> {
    match action {
        HandoffAction::Prepare => _ = report(client, me, Step::Prepared(range.id.0)).await,
        HandoffAction::Release(released) => {
            crash_point!(Before, Release);
            _ = report(client, me, Step::Released(released)).await;
            crash_point!(After, Release);
        }
        HandoffAction::Barrier(granted) => {
            if let Ok(barrier) = client.barrier_since(clock::now()).await {
                return Some((granted, barrier.version));
            }
        }
    }
    tokio::time::sleep(RETRY_PAUSE).await;
    None
}
