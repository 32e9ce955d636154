//! A node's end of the feed: one subscription for all of its replicas.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::stream::{BoxStream, StreamExt, TryStreamExt};
use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};
use tokio::task::block_in_place;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;
use watchd_net::cluster::{Link, explain, within};
use watchd_proto::pb::feed_request::Request;
use watchd_proto::pb::peer_service_client::PeerServiceClient;
use watchd_proto::{Assembler, Batch, Frame, Lsn, RangeId, Span, TableId, Topology, pb, planted};

use crate::demand::Demand;
use crate::feed::HEARTBEAT_INTERVAL;
use crate::progress::ProgressNotifier;
use crate::reader::contact::CUT_OFF_AFTER;
use crate::reader::role::CurrentRole;
use crate::reader::subscribers;
use crate::store::{Assigned, Assignment, Preview, Store, StoreError, Update};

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
const CAUTION_TIME: Duration = Duration::from_secs(5);

pub struct Follower {
    pub node: String,
    pub link: Arc<Link>,
    pub store: Arc<Store>,
    /// If this node is the reader, its feed needs no socket.
    pub role: Arc<CurrentRole>,
    pub contact: Arc<FeedContact>,
    pub progress: Arc<ProgressNotifier>,
    pub demand: Demand,
    /// The newest revision of the topology whose ranges the store has been assigned.
    pub followed: watch::Sender<u64>,
}

/// Since when the node has expected a word from the reader.
#[derive(Default)]
pub struct FeedContact(Mutex<Option<Instant>>);

impl FeedContact {
    /// Whether the node has replicas, and has not heard from the reader for a while.
    pub fn is_cut_off(&self, topology: &Topology) -> bool {
        topology.is_attached() && self.0.lock().is_some_and(|since| since.elapsed() > CUT_OFF_AFTER)
    }
}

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

impl Follower {
    /// Keeps the store's replicas as the topology says, and fed. Returns only if the store fails.
    pub async fn run(self) -> Result<Infallible, StoreError> {
        // An older topology would make us drop replicas that we were given later.
        self.link.topology_from(self.store.revision().max(1)).await;
        let mut topologies = self.link.topologies();
        loop {
            let topology = topologies.borrow_and_update().clone();
            let spans = assigned(&topology, &self.node);
            let began = Instant::now();
            let assignment = Assignment {
                history: topology.history(),
                cause: topology.source.as_ref().and_then(|it| it.cause.clone()).unwrap_or_default(),
                branches: topology.source.iter().flat_map(|it| it.branches.clone()).collect(),
                revision: topology.revision,
                ranges: spans.clone(),
                ended: topology.ended.iter().map(|(_, table)| table.id).collect(),
            };
            block_in_place(|| self.store.assign(&assignment))?;
            self.followed.send_replace(topology.revision);
            let turn = TURN_MIN.max(began.elapsed() * TURN_PER_ASSIGNING);
            let outdated = async {
                let feed_of = |topology: &Topology| (topology.history(), topology.reader.clone());
                let has_ended = |newer: &Topology| feed_of(newer) != feed_of(&topology);
                if !spans.is_empty() {
                    _ = tokio::time::timeout(turn, topologies.wait_for(|newer| has_ended(newer)))
                        .await;
                }
                let is_outdated = |newer: &Arc<Topology>| {
                    let differs = has_ended(newer) || assigned(newer, &self.node) != spans;
                    if !differs {
                        self.followed.send_replace(newer.revision);
                    }
                    differs
                };
                _ = topologies.wait_for(is_outdated).await;
            };
            let follow = async {
                match topology.reader.as_ref().filter(|_| !spans.is_empty()) {
                    Some(reader) => self.follow(&topology, reader, &spans).await,
                    None => {
                        *self.contact.0.lock() = None;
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
        &self,
        topology: &Topology,
        reader: &pb::Reader,
        spans: &BTreeMap<RangeId, Assigned>,
    ) -> Result<Infallible, Ended> {
        self.contact.0.lock().get_or_insert_with(Instant::now);
        let (after, applied, last_commit) = self.store.position();
        let subscribe = pb::Subscribe {
            node: self.node.clone(),
            reader_epoch: reader.epoch,
            after: Some(after.into()),
            last_commit: Some(last_commit),
            spans: spans.values().map(|range| range.span.clone().into()).collect(),
            revision: topology.revision,
            repaired: spans.values().map(|range| range.repaired).max().unwrap_or(0),
            run: self.store.frontier().run,
            reads_layouts: true,
            applied: Some(applied),
        };
        let (requests, outgoing) = mpsc::channel(2);
        _ = requests.try_send(pb::FeedRequest {
            request: Some(Request::Subscribe(subscribe)),
            is_idle: None,
        });
        let outgoing = ReceiverStream::new(outgoing);
        let mut messages = if reader.node == self.node {
            subscribers::open(&self.role, outgoing.map(Ok)).await?
        } else {
            let channel = self.link.channel(topology.reader_address().unwrap_or_default())?;
            let mut peer = PeerServiceClient::new(channel);
            within(SILENCE_MAX, peer.feed(outgoing)).await?.into_inner().boxed()
        };

        // The first message waits for the replay to reach us, however long that takes.
        *self.contact.0.lock() = None;
        let first = messages.try_next().await?;
        tokio::select! {
            biased;
            ended = self.apply(first, messages, &requests) => ended,
            ended = self.report_durable(&requests) => ended,
            ended = self.report_demand(&requests) => ended,
        }
    }

    async fn apply(
        &self,
        mut next: Option<pb::FeedResponse>,
        mut messages: BoxStream<'static, Result<pb::FeedResponse, Status>>,
        requests: &mpsc::Sender<pb::FeedRequest>,
    ) -> Result<Infallible, Ended> {
        let mut assembler = Assembler::default();
        let mut cautious_until = Instant::now();
        let has_spare_worker = tokio::runtime::Handle::current().metrics().num_workers() > 1;
        let writes_layouts =
            next.as_ref().and_then(|first| first.start).is_some_and(|it| it.writes_layouts);
        loop {
            let pb::FeedResponse {
                start,
                mut tables,
                events,
                through,
                last_commit,
                callers,
                preview,
                lagging,
                wants_receipt,
                changed,
            } = next.ok_or_else(|| Status::unavailable("the reader ended the stream"))?;
            if let Some(pb::Preview { after, events, sighting }) = preview {
                let events = Batch::parse(events).map_err(Status::from)?;
                let sighting = sighting.unwrap_or_default();
                self.store.show_preview(Preview { after: Lsn(after), events, sighting });
                next = within(SILENCE_MAX, messages.try_next()).await?;
                continue;
            }
            if let Some(tables) = tables.as_mut().filter(|_| !writes_layouts) {
                let topology = self.link.topology();
                let is_plain = |id| {
                    topology.table_by_id(TableId(id)).is_some_and(|(_, it)| it.layout.is_none())
                };
                tables.tracked.retain(|tracked| is_plain(tracked.table));
            }
            let events = assembler.push(events.unwrap_or_default()).map_err(Status::from)?;
            // An old row may be large and on disk.
            let is_small = events.bytes().len() <= QUICK_BYTES_MAX
                && !events.frames().any(Frame::needs_old_row);
            let began = Instant::now();
            let update =
                Update { start, tables, events, through: Lsn(through), lagging, last_commit };
            // A small write only reaches the page cache, in less time than it takes to hand this
            // thread's other tasks to another. That is so while nothing else keeps the disk busy.
            if is_small
                && has_spare_worker
                && began >= cautious_until
                && self.store.replicas().loading.tables().next().is_none()
            {
                self.store.apply(update)?;
            } else {
                block_in_place(|| self.store.apply(update))?;
            }
            if !is_small || began.elapsed() > QUICK_TIME_MAX {
                cautious_until = Instant::now() + CAUTION_TIME;
            }
            self.progress.wake(&callers, changed.as_ref().map(|changed| &*changed.tables));
            if wants_receipt {
                tell(requests, Request::Receipt(true)).await?;
            }
            // Under a backlog a message is always ready, and the acknowledgement needs its turn.
            tokio::task::yield_now().await;
            *self.contact.0.lock() = Some(Instant::now());
            next = within(SILENCE_MAX, messages.try_next()).await?;
        }
    }

    async fn report_demand(
        &self,
        requests: &mpsc::Sender<pb::FeedRequest>,
    ) -> Result<Infallible, Ended> {
        let report = |is_idle| {
            send(
                requests,
                pb::FeedRequest { request: Some(Request::Durable(0)), is_idle: Some(is_idle) },
            )
        };
        loop {
            report(false).await?;
            let next_waiter = self.demand.until_idle().await;
            report(true).await?;
            next_waiter.await;
        }
    }

    async fn report_durable(
        &self,
        requests: &mpsc::Sender<pb::FeedRequest>,
    ) -> Result<Infallible, Ended> {
        let mut frontiers = self.store.frontiers();
        let mut reported = Lsn(0);
        loop {
            _ = frontiers.wait_for(|frontier| frontier.least() > reported).await.map(drop);
            reported = if planted!(EarlyAck) {
                self.store.frontier().least()
            } else {
                self.store.sync().await?
            };
            tell(requests, Request::Durable(reported.0)).await?;
            tokio::time::sleep(SYNC_INTERVAL).await;
        }
    }
}

async fn tell(reader: &mpsc::Sender<pb::FeedRequest>, request: Request) -> Result<(), Status> {
    send(reader, pb::FeedRequest { request: Some(request), is_idle: None }).await
}

async fn send(
    reader: &mpsc::Sender<pb::FeedRequest>,
    request: pb::FeedRequest,
) -> Result<(), Status> {
    reader.send(request).await.map_err(|_| Status::unavailable("the reader ended the stream"))
}
