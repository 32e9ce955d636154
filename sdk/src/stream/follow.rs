//! One watch stream to each node that holds a wanted span, merged.

use std::collections::{BTreeMap, BTreeSet};
use std::future::poll_fn;
use std::hash::{BuildHasher, RandomState};
use std::task::Poll;
use std::time::Duration;

use futures::StreamExt;
use futures::future::try_join_all;
use tokio::time::Instant;
use tonic::{Status, Streaming};
use watchd_net::cluster::{Link, within};
use watchd_net::{Channel, filtered};
use watchd_proto::pb::data_service_client::DataServiceClient;
use watchd_proto::{Assembler, Lsn, Merge, Position, Step, Topology, pb};

use super::by_node;
use crate::error::AttemptError;

/// A node that hears from the source repeats its progress every second.
pub const SILENCE_MAX: Duration = Duration::from_secs(3);

pub enum FollowEvent {
    Step(Step),
    Schemas(Vec<pb::TableSchema>),
    /// By table: versions at which there must be no progress.
    Unobserved(BTreeMap<u64, pb::Unobserved>),
    Alters(Vec<pb::Alter>),
    Repairs(Vec<pb::RepairWindow>),
    /// It covers what follows.
    Sighting(pb::Sighting),
    /// The streams are of no further use.
    Resyncs(Vec<pb::Resync>),
    /// A node is there, with nothing new.
    Heartbeat,
}

/// Keys of one range, and a node that has them.
pub struct Piece {
    pub node: String,
    pub watched: pb::WatchedSpan,
    /// The revision of the range's last repair, which the node must have heard of.
    pub repaired: u64,
}

pub struct Follower {
    lanes: Vec<Lane>,
    merge: Merge,
    /// The rest of a message whose sighting has been passed on, and its lane.
    unfinished: Option<(usize, pb::WatchResponse)>,
    /// If not zero: the nodes send progress at once only when they are asked, by this id.
    id: u64,
    /// Inclusive: the progress without which some events cannot be passed on.
    needed: Lsn,
}

struct Lane {
    node: String,
    stream: Streaming<pb::WatchResponse>,
    assembler: Assembler,
    progress: Lsn,
    /// Present if it is asked for progress, with what it was last asked for.
    requests: Option<(DataServiceClient<Channel>, Lsn)>,
    /// How long we have waited for it, not counting the time that others took.
    silent_for: Duration,
}

impl Follower {
    /// `request` is for every node, without its spans. Previews come only from a single node: with
    /// several, each event waits for the others' progress in any case.
    pub async fn open(
        link: &Link,
        topology: &Topology,
        request: &pb::WatchRequest,
        pieces: impl IntoIterator<Item = Piece>,
    ) -> Result<Self, AttemptError> {
        let nodes = by_node(pieces.into_iter().map(|piece| (piece.node.clone(), piece)));
        let is_merged = nodes.len() > 1;
        let watched = || nodes.values().flatten().map(|piece| &piece.watched);
        let needed = Lsn(watched().flat_map(|it| it.after).map(|it| it.lsn).max().unwrap_or(0));
        // One tenant's rows are on every node. Eager progress would wake each tenant's watch at each change.
        let is_sparse = request.filters.values().any(|it| it.listed_columns().next().is_some());
        let asks = is_merged && is_sparse && !request.eager_progress;
        let id = if asks { RandomState::new().hash_one(()) | 1 } else { 0 };
        let tables = watched().flat_map(|it| &it.span);
        let tables = tables.filter(|_| is_merged && !asks && !request.eager_progress);
        let tables = &BTreeSet::from_iter(tables.map(|span| span.table));
        let lanes = try_join_all(nodes.into_iter().map(|(node, pieces)| async move {
            let revision = pieces.iter().map(|piece| piece.repaired).max().unwrap_or(0);
            let request = pb::WatchRequest {
                spans: pieces.into_iter().map(|piece| piece.watched).collect(),
                eager_progress: (is_merged && !asks) || request.eager_progress,
                id,
                merged_tables: tables.iter().copied().collect(),
                revision,
                previews: request.previews && !is_merged,
                ..request.clone()
            };
            let open = async {
                let mut data = link.data(topology, &node)?;
                Ok((data.watch(filtered(!request.filters.is_empty(), request)).await?, data))
            };
            match within(SILENCE_MAX, open).await {
                Ok((stream, data)) => Ok(Lane {
                    node,
                    stream: stream.into_inner(),
                    requests: asks.then_some((data, Lsn(0))),
                    assembler: Assembler::default(),
                    progress: Lsn(0),
                    silent_for: Duration::ZERO,
                }),
                Err(status) => Err(AttemptError::node(&node, status)),
            }
        }))
        .await?;
        Ok(Self { merge: Merge::new(lanes.len()), lanes, unfinished: None, id, needed })
    }

    /// Inclusive: how far every node has sent progress. A step can be further, by its events.
    pub fn progress(&self) -> Lsn {
        self.lanes.iter().map(|lane| lane.progress).min().unwrap_or_default()
    }

    /// Safe to cancel.
    pub async fn next(&mut self) -> Result<FollowEvent, AttemptError> {
        if let Some(step) = self.merge.pop() {
            return Ok(FollowEvent::Step(step));
        }
        let (index, message) = match self.unfinished.take() {
            Some((index, message)) => (index, Ok(message)),
            None => self.receive().await,
        };
        let lane = &mut self.lanes[index];
        let mut message = message.map_err(|status| AttemptError::node(&lane.node, status))?;
        if let Some(sighting) = message.sighting.take() {
            self.unfinished = Some((index, message));
            return Ok(FollowEvent::Sighting(sighting));
        }
        if !message.unobserved.is_empty() {
            return Ok(FollowEvent::Unobserved(message.unobserved));
        }
        if !message.alters.is_empty() {
            return Ok(FollowEvent::Alters(message.alters));
        }
        if !message.repairs.is_empty() {
            return Ok(FollowEvent::Repairs(message.repairs));
        }
        if !message.resyncs.is_empty() {
            return Ok(FollowEvent::Resyncs(message.resyncs));
        }
        let events = lane.assembler.push(message.events.unwrap_or_default());
        let events = events.map_err(|malformed| AttemptError::node(&lane.node, malformed))?;
        self.needed = events.last().map_or(self.needed, |it| it.position().lsn.max(self.needed));
        self.merge.push(index, events);
        if message.progress != 0 {
            lane.progress = Lsn(message.progress);
            self.merge.advance(index, Position::end_of(Lsn(message.progress)));
        }
        Ok(if message.schemas.is_empty() {
            self.merge.pop().map_or(FollowEvent::Heartbeat, FollowEvent::Step)
        } else {
            FollowEvent::Schemas(message.schemas)
        })
    }

    /// Each lane has one request under way at most. If that fails, its progress comes within a second anyway.
    fn request_progress(&mut self) {
        for Lane { requests, progress, .. } in &mut self.lanes {
            let is_behind = (Lsn(1)..self.needed).contains(progress);
            if let Some((data, asked)) =
                requests.as_mut().filter(|it| is_behind && it.1 <= *progress)
            {
                *asked = self.needed;
                let request = pb::RequestProgressRequest { watch: self.id, lsn: asked.0 };
                let mut data = data.clone();
                tokio::spawn(
                    async move { within(SILENCE_MAX, data.request_progress(request)).await },
                );
            }
        }
    }

    /// The next message of any lane whose queue is empty. There is always one: the lane that lags.
    async fn receive(&mut self) -> (usize, Result<pb::WatchResponse, Status>) {
        self.request_progress();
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
