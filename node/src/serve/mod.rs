//! A node's gRPC services.

mod nudges;
mod places;
mod resyncs;
mod rows;
mod seek;
mod verify;
mod watch;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures::stream::{self, BoxStream, StreamExt};
use tokio::sync::{Semaphore, mpsc};
use tokio_stream::wrappers::ReceiverStream;
use tonic::service::Routes;
use tonic::{Request, Response, Status, Streaming};
use watchd_net::server::Grant;
use watchd_proto::pb::cluster_service_server::{ClusterService, ClusterServiceServer};
use watchd_proto::pb::data_service_server::{DataService, DataServiceServer};
use watchd_proto::pb::peer_service_server::{PeerService, PeerServiceServer};
use watchd_proto::transport::HEADWAY_HEADER;
use watchd_proto::{Lsn, Span, TableId, pb};

pub use self::nudges::Nudges;
pub use self::places::Places;
pub use self::resyncs::Resyncs;
pub use self::rows::{Audience, pin};
use crate::audit;
use crate::feed::subscription;
use crate::load::Activity;
use crate::node::Node;
use crate::store::Piece;

/// Batches of rows that are read at once, for all snapshots together.
const TURNS: usize = 2;
const SPANS_MAX: usize = 16_384;
/// How often a topology stream looks at whether this node still hears from the coordinators.
const LEASE_POLL: Duration = Duration::from_secs(1);

type Reply<T> = Result<Response<T>, Status>;
type Stream<T> = BoxStream<'static, Result<T, Status>>;

/// Sends a stream's messages, as fast as its client takes them.
pub struct Outbox<T>(mpsc::Sender<Result<T, Status>>);

impl<T> Outbox<T> {
    async fn has_room(&self) -> Result<(), Status> {
        self.0.reserve().await.map(drop).map_err(|_| Status::cancelled("the client has gone"))
    }

    pub async fn send(&self, message: T) -> Result<(), Status> {
        self.0.send(Ok(message)).await.map_err(|_| Status::cancelled("the client has gone"))
    }
}

/// Runs `produce` until it ends or the client goes.
pub fn stream_from<T, F>(produce: impl FnOnce(Outbox<T>) -> F) -> Stream<T>
where
    T: Send + 'static,
    F: Future<Output = Result<(), Status>> + Send + 'static,
{
    let (sender, receiver) = mpsc::channel(1);
    let producing = produce(Outbox(sender.clone()));
    tokio::spawn(async move {
        tokio::select! {
            ended = producing => if let Err(status) = ended { _ = sender.send(Err(status)).await },
            () = sender.closed() => {}
        }
    });
    ReceiverStream::new(receiver).boxed()
}

/// Answers only once the stream has begun, so that a refusal is the call's own error.
async fn begun<T: Send + 'static>(mut messages: Stream<T>) -> Reply<Stream<T>> {
    let first = messages.next().await.transpose()?;
    Ok(Response::new(stream::iter(first.map(Ok)).chain(messages).boxed()))
}

#[derive(Clone)]
struct Service {
    node: Arc<Node>,
    turns: Arc<Semaphore>,
    batches_served: Arc<AtomicU64>,
}

pub fn routes(node: Arc<Node>) -> Routes {
    let client = watchd_sdk::internal::client_on(node.link.apart());
    let service =
        Service { node, turns: Arc::new(Semaphore::new(TURNS)), batches_served: Arc::default() };
    let routes = Routes::new(ClusterServiceServer::new(service.clone()))
        .add_service(DataServiceServer::new(service.clone()))
        .add_service(PeerServiceServer::new(service));
    watchd_gateway::add_routes(routes, client)
}

impl Service {
    fn check_spans<'a, T>(
        &self,
        request: &Request<T>,
        spans: impl ExactSizeIterator<Item = Option<&'a pb::Span>>,
    ) -> Result<(), Status> {
        if !(1..=SPANS_MAX).contains(&spans.len()) {
            return Err(Status::invalid_argument(format!("name from 1 to {SPANS_MAX} spans")));
        }
        Grant::of(request)?.check_read(&self.node.link.topology(), spans)
    }
}

fn with_headway(mut status: Status, headway: u64) -> Status {
    status.metadata_mut().insert(HEADWAY_HEADER, headway.into());
    status
}

pub fn given_up() -> Status {
    Status::unavailable("its replica has been given up")
}

/// The pieces that hold `span`, or what the node is doing about it.
/// A refusal from before `at_least` is not final, since its cause may have been mended.
fn pieces_of(node: &Node, span: &Span, at_least: Lsn) -> Result<Vec<Piece>, Status> {
    if let Some(pieces) = node.store.replicas().cover(span) {
        return Ok(pieces);
    }
    let name = node.link.topology().table_by_id(span.table).map(|(name, _)| name.to_string());
    let name = name.as_deref().unwrap_or("the table");
    let status = match node.loads.activity(span.table) {
        Some(Activity::Refused(problem, as_of)) if as_of >= at_least => {
            Status::failed_precondition(format!("table {name} cannot be watched: {problem}"))
        }
        Some(Activity::Busy(activity) | Activity::Refused(activity, _)) => {
            Status::unavailable(format!("{name}: {activity}"))
        }
        None => Status::unavailable(format!("{name}: it does not have these keys yet")),
    };
    Err(with_headway(status, node.loads.headway.load(Ordering::Relaxed)))
}

#[tonic::async_trait]
impl ClusterService for Service {
    type WatchTopologyStream = Stream<pb::WatchTopologyResponse>;

    async fn watch_topology(
        &self,
        request: Request<pb::WatchTopologyRequest>,
    ) -> Reply<Self::WatchTopologyStream> {
        let (node, grant) = (self.node.clone(), Grant::of(&request)?);
        if node.link.topology().revision == 0 {
            return Err(Status::unavailable(
                "the node has not heard from a leading coordinator yet",
            ));
        }
        Ok(Response::new(stream_from(|outbox| async move {
            let mut topologies = node.link.topologies();
            loop {
                let topology = topologies.borrow_and_update().clone();
                for message in grant.visible(&topology).into_messages() {
                    outbox.send(message).await?;
                }
                while tokio::time::timeout(LEASE_POLL, topologies.changed()).await.is_err() {
                    // Cut off, we would never tell the client of a change. Let it try the others.
                    if !node.has_lease() {
                        return Ok(());
                    }
                }
            }
        })))
    }
}

#[tonic::async_trait]
impl DataService for Service {
    type SnapshotStream = Stream<pb::SnapshotResponse>;
    type WatchStream = Stream<pb::WatchResponse>;
    type VerifyStream = Stream<pb::VerifyResponse>;

    async fn snapshot(&self, request: Request<pb::SnapshotRequest>) -> Reply<Self::SnapshotStream> {
        self.check_spans(&request, request.get_ref().spans.iter().map(Some))?;
        // A crowd waits at its own end, for as long as it sees us serving others.
        let in_line = |full| with_headway(full, self.batches_served.load(Ordering::Relaxed));
        let (service, place) = (self.clone(), self.node.places.snapshots.take().map_err(in_line)?);
        begun(stream_from(|outbox| async move {
            let _place = place;
            service.send_snapshot(request.into_inner(), outbox).await
        }))
        .await
    }

    async fn watch(&self, request: Request<pb::WatchRequest>) -> Reply<Self::WatchStream> {
        self.check_spans(
            &request,
            request.get_ref().spans.iter().map(|watched| watched.span.as_ref()),
        )?;
        let watcher = watch::Watcher::new(self.node.clone(), request.into_inner())?;
        // With no task or queue of its own, which would be most of what an idle watch takes.
        let next = async |mut watcher: Box<watch::Watcher>| {
            Ok(watcher.next().await?.map(|message| (message, watcher)))
        };
        Ok(Response::new(stream::try_unfold(Box::new(watcher), next).boxed()))
    }

    async fn barrier(&self, request: Request<pb::BarrierRequest>) -> Reply<pb::BarrierResponse> {
        self.node.reader()?.barrier(request.get_ref().caller).await.map(Response::new)
    }

    async fn sample(&self, request: Request<pb::SampleRequest>) -> Reply<pb::SampleResponse> {
        self.check_spans(&request, [request.get_ref().span.as_ref()].into_iter())?;
        let _place = self.node.places.snapshots.take()?;
        self.take_sample(&request.into_inner().span.unwrap_or_default().into())
            .await
            .map(Response::new)
    }

    async fn seek(&self, request: Request<pb::SeekRequest>) -> Reply<pb::SeekResponse> {
        self.check_spans(&request, request.get_ref().spans.iter().map(Some))?;
        let _place = self.node.places.snapshots.take()?;
        seek::serve(&self.node, request.into_inner()).await.map(Response::new)
    }

    async fn verify(&self, request: Request<pb::VerifyRequest>) -> Reply<Self::VerifyStream> {
        let (node, place) = (self.node.clone(), self.node.places.audits.take()?);
        Ok(Response::new(stream_from(|outbox| async move {
            let _place = place;
            verify::serve(&node, TableId(request.get_ref().table), outbox).await
        })))
    }
}

#[tonic::async_trait]
impl PeerService for Service {
    type FeedStream = Stream<pb::FeedResponse>;
    type CopyStream = Stream<pb::CopyResponse>;
    type ChecksumStream = Stream<pb::ChecksumResponse>;

    async fn feed(&self, request: Request<Streaming<pb::FeedRequest>>) -> Reply<Self::FeedStream> {
        subscription::open(&self.node, request.into_inner()).await.map(Response::new)
    }

    async fn copy(&self, request: Request<pb::CopyRequest>) -> Reply<Self::CopyStream> {
        let service = self.clone();
        begun(stream_from(
            |outbox| async move { service.send_copy(request.into_inner(), outbox).await },
        ))
        .await
    }

    async fn checksum(
        &self,
        request: Request<Streaming<pb::ChecksumRequest>>,
    ) -> Reply<Self::ChecksumStream> {
        let node = self.node.clone();
        Ok(Response::new(stream_from(|outbox| async move {
            audit::answer::serve(&node, request.into_inner(), outbox).await
        })))
    }
}
