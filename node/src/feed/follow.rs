//! A node's end of the feed: one subscription for all of its replicas.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::stream::{BoxStream, StreamExt, TryStreamExt};
use tokio::sync::mpsc;
use tokio::task::block_in_place;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;
use watchd_net::cluster::{explain, within};
use watchd_proto::pb::feed_request::Request;
use watchd_proto::pb::peer_service_client::PeerServiceClient;
use watchd_proto::{Assembler, Frame, Lsn, RangeId, Span, Topology, pb, planted};

use super::subscription::{self, HEARTBEAT_INTERVAL};
use crate::node::Node;
use crate::store::{Assigned, StoreError, Update};

/// Each change of its ranges has a node join the feed anew. It stays for a turn, or else a run of
/// splits or merges would keep it from ever hearing the reader.
const TURN_MIN: Duration = Duration::from_millis(100);
/// Joining takes longer with more ranges, as assigning them does.
const TURN_PER_ASSIGNING: u32 = 4;
const RETRY_PAUSE: Duration = Duration::from_millis(20);
const SILENCE_MAX: Duration = HEARTBEAT_INTERVAL.saturating_mul(5);
/// How often new changes are forced to disk, so that they can be acknowledged.
const SYNC_INTERVAL: Duration = Duration::from_millis(100);
const QUICK_BYTES_MAX: usize = 64 << 10;
const QUICK_TIME_MAX: Duration = Duration::from_millis(20);
/// For how long every write counts as one that may block, after one that was large or slow.
const WARINESS: Duration = Duration::from_secs(5);

enum Ended {
    Feed(Status),
    Store(StoreError),
}

impl From<Status> for Ended {
    fn from(status: Status) -> Self {
        Self::Feed(status)
    }
}

impl From<StoreError> for Ended {
    fn from(error: StoreError) -> Self {
        Self::Store(error)
    }
}

fn assigned(topology: &Topology, node: &str) -> BTreeMap<RangeId, Assigned> {
    let mut spans = BTreeMap::new();
    for table in topology.tables.values() {
        let ours =
            table.ranges.iter().filter(|(_, range)| range.replicas.iter().any(|name| name == node));
        spans.extend(ours.map(|(keys, range)| {
            (range.id, Assigned { span: Span { table: table.id, keys }, repaired: range.repaired })
        }));
    }
    spans
}

/// Keeps the store's replicas as the topology says, and fed. Returns only if the store fails.
pub async fn run(node: Arc<Node>) -> Result<Infallible, StoreError> {
    // An older topology would make us drop replicas that we were given later.
    node.link.topology_from(node.store.revision().max(1)).await;
    let mut topologies = node.link.topologies();
    loop {
        let topology = topologies.borrow_and_update().clone();
        let spans = assigned(&topology, &node.name);
        let began = Instant::now();
        block_in_place(|| node.store.assign(topology.history(), topology.revision, &spans))?;
        let turn = TURN_MIN.max(began.elapsed() * TURN_PER_ASSIGNING);
        let outdated = async {
            let feed_of = |topology: &Topology| (topology.history(), topology.reader.clone());
            let has_ended = |newer: &Topology| feed_of(newer) != feed_of(&topology);
            if !spans.is_empty() {
                _ = tokio::time::timeout(turn, topologies.wait_for(|newer| has_ended(newer))).await;
            }
            _ = topologies
                .wait_for(|newer| has_ended(newer) || assigned(newer, &node.name) != spans)
                .await;
        };
        let follow = async {
            match topology.reader.as_ref().filter(|_| !spans.is_empty()) {
                Some(reader) => follow(&node, &topology, reader, &spans).await,
                None => {
                    *node.awaiting_feed.lock() = None;
                    std::future::pending().await
                }
            }
        };
        let ended = tokio::select! {
            () = outdated => continue,
            Err(ended) = follow => ended,
        };
        match ended {
            Ended::Store(error) => return Err(error),
            Ended::Feed(status) => tracing::debug!("the feed has ended: {}", explain(&status)),
        }
        tokio::time::sleep(RETRY_PAUSE).await;
    }
}

async fn follow(
    node: &Node,
    topology: &Topology,
    reader: &pb::Reader,
    spans: &BTreeMap<RangeId, Assigned>,
) -> Result<Infallible, Ended> {
    node.awaiting_feed.lock().get_or_insert_with(Instant::now);
    let (after, last_commit) = node.store.position();
    let subscribe = pb::Subscribe {
        node: node.name.clone(),
        reader_epoch: reader.epoch,
        after: Some(after.into()),
        last_commit: Some(last_commit),
        spans: spans.values().map(|range| range.span.clone().into()).collect(),
        revision: topology.revision,
        repaired: spans.values().map(|range| range.repaired).max().unwrap_or(0),
    };
    let (requests, outgoing) = mpsc::channel(2);
    _ = requests.try_send(pb::FeedRequest { request: Some(Request::Subscribe(subscribe)) });
    let outgoing = ReceiverStream::new(outgoing);
    let mut messages = if reader.node == node.name {
        subscription::open(node, outgoing.map(Ok)).await?
    } else {
        let channel = node.link.channel(topology.reader_address().unwrap_or_default())?;
        let mut peer = PeerServiceClient::new(channel);
        within(SILENCE_MAX, peer.feed(outgoing)).await?.into_inner().boxed()
    };

    // The first message waits for the replay to reach us, however long that takes.
    *node.awaiting_feed.lock() = None;
    let first = messages.try_next().await?;
    tokio::select! {
        biased;
        ended = apply(node, first, messages) => ended,
        ended = report_durable(node, requests) => ended,
    }
}

async fn apply(
    node: &Node,
    mut next: Option<pb::FeedResponse>,
    mut messages: BoxStream<'static, Result<pb::FeedResponse, Status>>,
) -> Result<Infallible, Ended> {
    let (mut assembler, mut wary_until) = (Assembler::default(), Instant::now());
    let has_spare_worker = tokio::runtime::Handle::current().metrics().num_workers() > 1;
    loop {
        let pb::FeedResponse { start, tables, events, through, last_commit, callers } =
            next.ok_or_else(|| Status::unavailable("the reader ended the stream"))?;
        let events = assembler.push(events.unwrap_or_default()).map_err(Status::from)?;
        // An old row may be large and on disk.
        let is_small =
            events.bytes().len() <= QUICK_BYTES_MAX && !events.frames().any(Frame::needs_old_row);
        let began = Instant::now();
        let update = Update { start, tables, events, through: Lsn(through), last_commit };
        // A small write only reaches the page cache, in less time than it takes to hand this
        // thread's other tasks to another. That holds while nothing else keeps the disk busy.
        if is_small
            && has_spare_worker
            && began >= wary_until
            && node.store.replicas().loading.tables().next().is_none()
        {
            node.store.apply(update)?;
        } else {
            block_in_place(|| node.store.apply(update))?;
        }
        if !is_small || began.elapsed() > QUICK_TIME_MAX {
            wary_until = Instant::now() + WARINESS;
        }
        node.nudges.wake(&callers);
        // Under a backlog a message is always ready, and the acknowledgement needs its turn.
        tokio::task::yield_now().await;
        *node.awaiting_feed.lock() = Some(Instant::now());
        next = within(SILENCE_MAX, messages.try_next()).await?;
    }
}

async fn report_durable(
    node: &Node,
    requests: mpsc::Sender<pb::FeedRequest>,
) -> Result<Infallible, Ended> {
    let (mut frontiers, mut reported) = (node.store.frontiers(), Lsn(0));
    loop {
        _ = frontiers.wait_for(|frontier| frontier.through > reported).await.map(drop);
        reported = if planted!(EarlyAck) {
            node.store.frontier().through
        } else {
            node.store.sync().await?
        };
        let durable = pb::FeedRequest { request: Some(Request::Durable(reported.0)) };
        requests
            .send(durable)
            .await
            .map_err(|_| Status::unavailable("the reader ended the stream"))?;
        tokio::time::sleep(SYNC_INTERVAL).await;
    }
}
