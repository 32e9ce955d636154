//! Barriers: a commit of our own, begun after the request and seen through our own slot.
//!
//! Whatever was visible before the request has its commit record earlier in the WAL, flushed or
//! not. No sampled LSN would do: the flush position can be behind a visible commit, and the insert
//! position may not be decoded for a long time.
//!
//! A barrier also vouches for the catalog, and reading that is most of its cost. It need not be read
//! again if the barrier's transaction id is the very next after those that the last reading covered:
//! every change to a catalog takes an id, so there has been none, finished or not.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Instant;

use tokio::sync::{Mutex, mpsc, oneshot, watch};
use watchd_proto::{Lsn, Version, pb};

use super::Reader;
use super::decode::BARRIER_PREFIX;
use super::tracker::{Plan, Tracker};
use crate::feed::Feed;
use crate::source::wire::SourceError;

pub const WAITING_MAX: usize = 16_384;

const EMIT: &str = "SELECT pg_current_xact_id()::text::int8,
                           pg_logical_emit_message(true, $1::text, $2::text)::text";

/// With the caller's number.
pub type Request = (u64, oneshot::Sender<pb::BarrierResponse>);

/// The barrier under way.
#[derive(Default)]
pub struct Awaited {
    pub nonce: String,
    pub callers: Arc<[u64]>,
    /// Where the stream has met it.
    pub seen: Option<Lsn>,
}

pub struct Barriers<'a> {
    pub reader: &'a Reader,
    pub feed: &'a Feed,
    pub tracker: &'a Mutex<Tracker>,
    pub plans: watch::Receiver<Plan>,
    pub requests: mpsc::Receiver<Request>,
    pub awaited: &'a watch::Sender<Awaited>,
}

impl Barriers<'_> {
    /// One barrier at a time, each for all who were waiting when it began.
    pub async fn run(mut self) -> Result<Infallible, SourceError> {
        let stopped = || SourceError::transient("the reader has stopped");
        let sql = self.reader.source.connection.sql().await?;
        // Flushed at once, so that it is streamed at once, and not waiting for a standby.
        sql.batch_execute("SET synchronous_commit = local").await?;
        let emit = sql.prepare(EMIT).await?;
        let (mut waiting, mut checks_in_a_row) = (Vec::<Request>::new(), 0u32);
        while self.requests.recv_many(&mut waiting, WAITING_MAX).await > 0 {
            *self.reader.barrier_began_at.lock() = Some(Instant::now());
            // After a restore, a barrier can lie below what nodes and their consumers already hold.
            self.feed.confirmed_by_live_nodes(self.reader.link.topologies()).await;
            let nonce = format!("{:032x}", rand::random::<u128>());
            let callers = BTreeSet::from_iter(waiting.iter().map(|(caller, _)| *caller));
            let callers = callers.into_iter().collect();
            self.awaited.send_replace(Awaited { nonce: nonce.clone(), callers, seen: None });

            // The feed cannot advance under this lock. So however the check and the commit overlap,
            // a changed table has stopped before the barrier is reached.
            let (mut tracker, topology) = (self.tracker.lock().await, self.reader.link.topology());
            let commit = async {
                Ok(sql.query_one(&emit, &[&BARRIER_PREFIX, &nonce]).await?.get::<_, i64>(0))
            };
            let (next_xid, was_quiet) = (tracker.first_unchecked_xid, checks_in_a_row < 2);
            let xid = match was_quiet {
                true => commit.await?,
                false => tokio::try_join!(tracker.check(&topology), commit)?.1,
            };
            if was_quiet && xid != next_xid {
                tracker.check(&topology).await?;
            }
            checks_in_a_row = if xid == next_xid { 0 } else { checks_in_a_row.saturating_add(1) };
            tracker.first_unchecked_xid += i64::from(tracker.first_unchecked_xid == xid);
            drop(tracker);
            let (revision, listing) = {
                let plan = self.plans.borrow();
                (plan.revision, plan.needed)
            };

            let mut met = self.awaited.subscribe();
            let seen =
                met.wait_for(|awaited| awaited.seen.is_some()).await.ok().and_then(|met| met.seen);
            let version =
                Some(Version { history: self.feed.history, lsn: seen.ok_or_else(stopped)? }.into());
            let unseen = [self.tracker.lock().await.unseen.xids(), &[xid as u32]].concat();
            let response = pb::BarrierResponse { version, revision, listing, unseen };
            for (_, request) in waiting.drain(..) {
                _ = request.send(response.clone());
            }
            *self.reader.barrier_began_at.lock() = None;
        }
        Err(stopped())
    }
}
