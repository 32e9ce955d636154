//! One watch stream to each node that holds a wanted span, merged.

use std::future::poll_fn;
use std::task::Poll;
use std::time::Duration;

use futures::StreamExt;
use futures::future::try_join_all;
use tokio::time::Instant;
use tonic::{Status, Streaming};
use watchd_net::cluster::{Link, within};
use watchd_proto::{Assembler, Lsn, Merge, Position, Span, Step, Topology, pb};

use super::by_node;
use crate::error::AttemptError;

/// A node that hears from the source repeats its progress every second.
pub const SILENCE_MAX: Duration = Duration::from_secs(3);

pub enum FollowEvent {
    Step(Step),
    Schemas(Vec<pb::TableSchema>),
    /// The streams are of no further use.
    Resyncs(Vec<pb::Resync>),
    /// A node is there, with nothing new.
    Heartbeat,
}

pub struct Follower {
    lanes: Vec<Lane>,
    merge: Merge,
}

struct Lane {
    node: String,
    stream: Streaming<pb::WatchResponse>,
    assembler: Assembler,
    /// How long we have waited for it, not counting the time that others took.
    silent_for: Duration,
}

impl Follower {
    /// Each piece is a node, a span that it holds, and the position after which to start.
    /// Progress comes at once after the barriers of `caller`, if there is one.
    pub async fn open(
        link: &Link,
        topology: &Topology,
        caller: Option<u64>,
        pieces: impl IntoIterator<Item = (String, Span, Position)>,
    ) -> Result<Self, AttemptError> {
        let watched = |span: Span, after: Position| pb::WatchedSpan {
            span: Some(span.into()),
            after: Some(after.into()),
        };
        let nodes =
            by_node(pieces.into_iter().map(|(node, span, after)| (node, watched(span, after))));
        let caller = caller.unwrap_or(0);
        let eager_progress = nodes.len() > 1;
        let lanes = try_join_all(nodes.into_iter().map(|(node, spans)| async move {
            let request =
                pb::WatchRequest { history: topology.history().0, spans, eager_progress, caller };
            match within(SILENCE_MAX, async { link.data(topology, &node)?.watch(request).await })
                .await
            {
                Ok(stream) => Ok(Lane {
                    node,
                    stream: stream.into_inner(),
                    assembler: Assembler::default(),
                    silent_for: Duration::ZERO,
                }),
                Err(status) => Err(AttemptError::node(&node, status)),
            }
        }))
        .await?;
        Ok(Self { merge: Merge::new(lanes.len()), lanes })
    }

    /// Safe to cancel.
    pub async fn next(&mut self) -> Result<FollowEvent, AttemptError> {
        if let Some(step) = self.merge.pop() {
            return Ok(FollowEvent::Step(step));
        }
        let (index, message) = self.receive().await;
        let lane = &mut self.lanes[index];
        let message = message.map_err(|status| AttemptError::node(&lane.node, status))?;
        if !message.resyncs.is_empty() {
            return Ok(FollowEvent::Resyncs(message.resyncs));
        }
        let events = lane.assembler.push(message.events.unwrap_or_default());
        self.merge
            .push(index, events.map_err(|malformed| AttemptError::node(&lane.node, malformed))?);
        if message.progress != 0 {
            self.merge.advance(index, Position::end_of(Lsn(message.progress)));
        }
        Ok(if message.schemas.is_empty() {
            self.merge.pop().map_or(FollowEvent::Heartbeat, FollowEvent::Step)
        } else {
            FollowEvent::Schemas(message.schemas)
        })
    }

    /// The next message of any lane whose queue is empty. There is always one: the lane that lags.
    async fn receive(&mut self) -> (usize, Result<pb::WatchResponse, Status>) {
        let mut empty: Vec<usize> =
            (0..self.lanes.len()).filter(|lane| self.merge.needs_input(*lane)).collect();
        // Longest silent first, so that a busy lane cannot starve the others.
        empty.sort_by_key(|lane| std::cmp::Reverse(self.lanes[*lane].silent_for));
        let quietest = empty[0];
        let began = Instant::now();
        let time_left = SILENCE_MAX.saturating_sub(self.lanes[quietest].silent_for);
        let any = poll_fn(|context| {
            for &index in &empty {
                if let Poll::Ready(message) = self.lanes[index].stream.poll_next_unpin(context) {
                    let ended = || Err(Status::unavailable("it ended the stream"));
                    return Poll::Ready((index, message.unwrap_or_else(ended)));
                }
            }
            Poll::Pending
        });
        let silent = |_| (quietest, Err(Status::unavailable("it hears nothing from the source")));
        let (index, message) = tokio::time::timeout(time_left, any).await.unwrap_or_else(silent);
        empty.into_iter().for_each(|lane| self.lanes[lane].silent_for += began.elapsed());
        self.lanes[index].silent_for = Duration::ZERO;
        (index, message)
    }
}
