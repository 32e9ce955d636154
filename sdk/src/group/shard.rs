//! One range that this member holds: its copy, and the gate through which it is served.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio::sync::watch;
use watchd_net::clock;
use watchd_proto::pb::handoff_request::Step;
use watchd_proto::{Epoch, Ownership, SessionId, Version, crash_point, pb};

use super::membership::report;
use super::standing::Phase;
use super::tenure::{Duty, Tenure};
use crate::Client;
use crate::projection::Projection;

const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// A copy belongs to one unbroken holding of one range. When that ends the copy is dropped with
/// its watch, so whatever was still on its way there reaches nothing.
pub struct Shard<V> {
    pub copy: Projection<V>,
    /// The epoch under which reads may be answered. Zero: none.
    gate: AtomicU64,
}

impl<V: Send + Sync + 'static> Shard<V> {
    pub fn new(copy: Projection<V>) -> Self {
        Self { copy, gate: AtomicU64::new(0) }
    }

    pub fn gate(&self) -> Epoch {
        Epoch(self.gate.load(Ordering::SeqCst))
    }

    pub fn report(&self) -> pb::CopyReport {
        let (meter, serving) = (&self.copy.meter, self.gate.load(Ordering::SeqCst) != 0);
        pb::CopyReport {
            version: self.copy.version().map(Into::into),
            bytes: meter.bytes(),
            load: serving.then(|| meter.load()).flatten(),
            middle: meter.middle().unwrap_or_default().0,
            problem: self.copy.problem().unwrap_or_default(),
            serving,
            shared_bytes: meter.shared_bytes(),
            ..Default::default()
        }
    }
}

/// Takes a [`Shard`] through its handoffs.
pub struct Steward<V> {
    pub client: Client,
    pub me: SessionId,
    pub shard: Arc<Shard<V>>,
    pub ownership: watch::Receiver<Ownership>,
    /// To wake those who wait for the gate to open or close.
    pub phase: watch::Sender<Phase<V>>,
}

impl<V: Send + Sync + 'static> Steward<V> {
    pub async fn run(mut self) {
        let mut tenure = Tenure::default();
        let mut published = self.shard.copy.published.clone();
        let mut granted_at = None;
        loop {
            let range = self.ownership.borrow_and_update().clone();
            tenure.fence(self.me, &range);
            self.set_gate(tenure.serving);
            let held = published.borrow_and_update().held.as_ref().map(|held| held.version);
            let was_serving = tenure.serving.is_some();
            let duty = tenure.decide(self.me, &range, held);
            self.set_gate(tenure.serving);
            if range.owner != Some(self.me) || range.releasing {
                granted_at = None;
            } else if !was_serving {
                let waited = clock::now().since(*granted_at.get_or_insert_with(clock::now));
                if tenure.serving.is_some() {
                    self.client.measures().takeovers.observe(waited.as_secs_f64());
                }
            }

            if granted_at.is_some() && held.is_some() && duty.is_none() && tenure.serving.is_none()
            {
                // Its copy is below the floor, and a barrier brings a quiet watch's progress at once.
                self.client.barriers().refresh(clock::now());
            }

            let settled = duty.is_none() && tenure.serving.is_some();
            let work = async {
                match duty {
                    Some(duty) => perform(&self.client, self.me, &range, duty).await,
                    None if settled => std::future::pending().await,
                    None => published.changed().await.ok().and(None),
                }
            };
            tokio::select! {
                changed = self.ownership.changed() => if changed.is_err() { return },
                barrier = work => if let Some((granted, version)) = barrier { tenure.learn_barrier(granted, version) },
            }
        }
    }

    fn set_gate(&self, serving: Option<Epoch>) {
        let epoch = serving.unwrap_or_default().0;
        if self.shard.gate.swap(epoch, Ordering::SeqCst) != epoch {
            self.phase.send_modify(|_| {});
        }
    }
}

/// Returns a barrier that was taken. After a report, the group's map shows what came of it.
async fn perform(
    client: &Client,
    me: SessionId,
    range: &Ownership,
    duty: Duty,
) -> Option<(Epoch, Version)> {
    match duty {
        Duty::Prepare => _ = report(client, me, Step::Prepared(range.id.0)).await,
        Duty::Release(released) => {
            crash_point!(Before, Release);
            _ = report(client, me, Step::Released(released)).await;
            crash_point!(After, Release);
        }
        Duty::Barrier(granted) => {
            if let Ok(barrier) = client.barrier_since(clock::now()).await {
                return Some((granted, barrier.version));
            }
        }
    }
    tokio::time::sleep(RETRY_PAUSE).await;
    None
}
