//! Checks each call, and hands it to the part that serves it.

use std::sync::Arc;
use std::time::Duration;

use futures::stream::{self, StreamExt};
use tokio::sync::watch;
use tokio::task::block_in_place;
use tonic::service::Routes;
use tonic::{Request, Response, Status, Streaming};
use watchd_net::cluster::LocalNode;
use watchd_net::server::Grant;
use watchd_proto::pb::cluster_service_server::{ClusterService, ClusterServiceServer};
use watchd_proto::pb::data_service_server::{DataService, DataServiceServer};
use watchd_proto::pb::peer_service_server::{PeerService, PeerServiceServer};
use watchd_proto::{TableId, Topology, pb};

use super::limits::ConcurrencyLimits;
use super::replicas::{LocalReplicas, with_headway};
use super::rows::RowSender;
use super::watch::Watcher;
use super::{checksum, get, hidden_keys, lost_events, seek, verify};
use crate::comparison::Comparer;
use crate::follower::FeedContact;
use crate::lease::Leases;
use crate::outbox::{Stream, stream_from};
use crate::progress::ProgressNotifier;
use crate::reader::role::CurrentRole;
use crate::reader::subscribers;

const SPANS_MAX: usize = 16_384;
/// How often a topology stream looks at whether this node still hears from the coordinators.
const LEASE_POLL: Duration = Duration::from_secs(1);

type Reply<T> = Result<Response<T>, Status>;

/// Answers only once the stream has begun, so that a refusal is the call's own error.
async fn begun<T: Send + 'static>(mut messages: Stream<T>) -> Reply<Stream<T>> {
    let first = messages.next().await.transpose()?;
    Ok(Response::new(stream::iter(first.map(Ok)).chain(messages).boxed()))
}

pub struct Service {
    pub name: String,
    pub replicas: Arc<LocalReplicas>,
    pub rows: Arc<RowSender>,
    pub limits: Arc<ConcurrencyLimits>,
    pub progress: Arc<ProgressNotifier>,
    pub contact: Arc<FeedContact>,
    pub role: Arc<CurrentRole>,
    pub leases: Leases,
    pub comparer: Comparer,
    /// The newest revision of the topology that the node's feed follows.
    pub followed: watch::Receiver<u64>,
}

impl Service {
    /// Also offers it to the gateway, through the link that they share.
    pub fn add_to(self, routes: Routes) -> Routes {
        let this = Arc::new(self);
        this.replicas.link.set_local(Arc::<Self>::downgrade(&this));
        routes
            .add_service(ClusterServiceServer::from_arc(this.clone()))
            .add_service(DataServiceServer::from_arc(this.clone()))
            .add_service(PeerServiceServer::from_arc(this))
    }

    /// Checks each span with its filter, as [`Grant::check_read`] does, and resolves those that name ranges.
    fn admit<'a>(
        &self,
        grant: &Grant,
        spans: impl ExactSizeIterator<Item = (&'a mut pb::Span, Option<&'a pb::Filter>)>,
    ) -> Result<(), Status> {
        if !(1..=SPANS_MAX).contains(&spans.len()) {
            return Err(Status::invalid_argument(format!("name from 1 to {SPANS_MAX} spans")));
        }
        let topology = self.replicas.link.topology();
        for (span, filter) in spans {
            grant.check_read(&topology, span, filter)?;
            hidden_keys::resolve(&topology, span)?;
        }
        Ok(())
    }
}

/// What a request with no filter asks for.
static EVERYTHING: pb::Filter = pb::Filter { conditions: Vec::new(), columns: Vec::new() };

fn asked(filter: Option<&pb::Filter>) -> Option<&pb::Filter> {
    filter.or(Some(&EVERYTHING))
}

fn parts<T>(request: Request<T>) -> Result<(Arc<Grant>, T), Status> {
    Ok((Grant::of(&request)?, request.into_inner()))
}

#[tonic::async_trait]
impl LocalNode for Service {
    fn name(&self) -> &str {
        &self.name
    }

    fn is_fed(&self, topology: &Topology) -> bool {
        !self.contact.is_cut_off(topology)
    }

    async fn get(
        &self,
        request: pb::GetRequest,
    ) -> Result<(pb::GetResponse, Arc<pb::Schema>), Status> {
        let _permit = self.limits.gets.take()?;
        get::serve(&self.replicas, request).await
    }

    async fn barrier(&self, request: pb::BarrierRequest) -> Result<pb::BarrierResponse, Status> {
        self.role.get()?.barrier(request).await
    }
}

#[tonic::async_trait]
impl ClusterService for Service {
    type WatchTopologyStream = Stream<pb::WatchTopologyResponse>;

    async fn watch_topology(
        &self,
        request: Request<pb::WatchTopologyRequest>,
    ) -> Reply<Self::WatchTopologyStream> {
        let grant = Grant::of(&request)?;
        let request = request.into_inner();
        let link = self.replicas.link.clone();
        let leases = self.leases.clone();
        if link.topology().revision == 0 {
            return Err(Status::unavailable(
                "the node has not heard from a leading coordinator yet",
            ));
        }
        Ok(Response::new(stream_from(|outbox| async move {
            let mut topologies = link.topologies();
            let mut sent = None;
            loop {
                let topology = topologies.borrow_and_update().clone();
                for message in topology.messages(sent.as_deref(), request, |it| grant.visible(it)) {
                    outbox.send(message).await?;
                }
                sent = Some(topology);
                while tokio::time::timeout(LEASE_POLL, topologies.changed()).await.is_err() {
                    // Cut off, we would never tell the client of a change. Let it try the others.
                    if !leases.is_valid() {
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
    type LostEventsStream = Stream<pb::LostEventsResponse>;
    type VerifyStream = Stream<pb::VerifyResponse>;

    async fn snapshot(&self, request: Request<pb::SnapshotRequest>) -> Reply<Self::SnapshotStream> {
        let (grant, mut request) = parts(request)?;
        let filter = asked(request.filter.as_ref());
        self.admit(&grant, request.spans.iter_mut().map(|span| (span, filter)))?;
        // A crowd waits at its own end, for as long as it sees us serving others.
        let in_line = |full| with_headway(full, self.rows.batches_served());
        let rows = self.rows.clone();
        let permit = self.limits.snapshots.take().map_err(in_line)?;
        begun(stream_from(|outbox| async move {
            let _permit = permit;
            rows.send_snapshot(request, outbox).await
        }))
        .await
    }

    async fn get(&self, request: Request<pb::GetRequest>) -> Reply<pb::GetResponse> {
        let (grant, mut request) = parts(request)?;
        if request.spans.iter().any(|span| span.table != request.table || !request.keys.is_empty())
        {
            return Err(Status::invalid_argument("name keys or spans, of one table"));
        }
        let keyed = get::spans_of(&request).into_iter().take(request.keys.len());
        let mut keyed = Vec::from_iter(keyed.map(pb::Span::from));
        let spans = if keyed.is_empty() { &mut request.spans } else { &mut keyed };
        let filter = asked(request.filter.as_ref());
        self.admit(&grant, spans.iter_mut().map(|span| (span, filter)))?;
        let (mut response, schema) = LocalNode::get(self, request).await?;
        response.start.get_or_insert_default().schema = Some(Arc::unwrap_or_clone(schema));
        Ok(Response::new(response))
    }

    async fn watch(&self, request: Request<pb::WatchRequest>) -> Reply<Self::WatchStream> {
        let (grant, mut request) = parts(request)?;
        if request.merged_tables.len() > SPANS_MAX {
            return Err(Status::invalid_argument(format!("name at most {SPANS_MAX} tables")));
        }
        let spans = request.spans.iter_mut().map(|watched| {
            let span = watched.span.get_or_insert_default();
            let filter = asked(request.filters.get(&span.table));
            (span, filter)
        });
        self.admit(&grant, spans)?;
        let permit = self.limits.watches.take()?;
        let watcher = Watcher::new(self.replicas.clone(), self.progress.clone(), permit, request)?;
        // With no task or queue of its own, which would be most of what an idle watch takes.
        let next = async |(watcher, grant): (Option<Box<Watcher>>, Arc<Grant>)| {
            let Some(mut watcher) = watcher else { return Ok(None) };
            let Some(mut message) = watcher.next().await? else { return Ok(None) };
            let goes_on = grant.reads_all()
                || hidden_keys::conceal(&grant, &watcher.replicas.link.topology(), &mut message);
            Ok(Some((message, (goes_on.then_some(watcher), grant))))
        };
        Ok(Response::new(stream::try_unfold((Some(Box::new(watcher)), grant), next).boxed()))
    }

    async fn request_progress(
        &self,
        request: Request<pb::RequestProgressRequest>,
    ) -> Reply<pb::RequestProgressResponse> {
        self.progress.request(request.into_inner());
        Ok(Response::new(pb::RequestProgressResponse {}))
    }

    async fn barrier(&self, request: Request<pb::BarrierRequest>) -> Reply<pb::BarrierResponse> {
        LocalNode::barrier(self, request.into_inner()).await.map(Response::new)
    }

    async fn check_sighting(
        &self,
        request: Request<pb::CheckSightingRequest>,
    ) -> Reply<pb::CheckSightingResponse> {
        let _permit = self.limits.watches.take()?;
        let role = self.role.get()?;
        subscribers::check_sighting(&role, request.into_inner()).await.map(Response::new)
    }

    async fn lost_events(
        &self,
        request: Request<pb::LostEventsRequest>,
    ) -> Reply<Self::LostEventsStream> {
        let (grant, mut request) = parts(request)?;
        let span = request.span.get_or_insert_default();
        self.admit(&grant, [(span, asked(request.filter.as_ref()))].into_iter())?;
        let replicas = self.replicas.clone();
        let permit = self.limits.snapshots.take()?;
        begun(stream_from(|outbox| async move {
            let _permit = permit;
            lost_events::serve(&replicas, request, outbox).await
        }))
        .await
    }

    async fn sample(&self, request: Request<pb::SampleRequest>) -> Reply<pb::SampleResponse> {
        let (grant, mut request) = parts(request)?;
        let span = request.span.get_or_insert_default();
        let topology = self.replicas.link.topology();
        let schema = topology.table_by_id(TableId(span.table)).map(|(_, table)| &table.schema);
        let leading = || Some(&schema?.columns.get(*schema?.key.first()? as usize)?.name);
        let column = Some(&request.column).filter(|it| !it.is_empty()).or_else(leading);
        let filter = pb::Filter { columns: Vec::from_iter(column.cloned()), ..Default::default() };
        self.admit(&grant, [(span, Some(&filter))].into_iter())?;
        let _permit = self.limits.snapshots.take()?;
        self.rows.take_sample(request).await.map(Response::new)
    }

    async fn seek(&self, request: Request<pb::SeekRequest>) -> Reply<pb::SeekResponse> {
        let (grant, mut request) = parts(request)?;
        self.admit(&grant, request.spans.iter_mut().map(|span| (span, None)))?;
        let _permit = self.limits.snapshots.take()?;
        seek::serve(&self.replicas, request).await.map(Response::new)
    }

    async fn verify(&self, request: Request<pb::VerifyRequest>) -> Reply<Self::VerifyStream> {
        let comparer = self.comparer.clone();
        let permit = self.limits.comparisons.take()?;
        Ok(Response::new(stream_from(|outbox| async move {
            let _permit = permit;
            verify::serve(&comparer, TableId(request.get_ref().table), outbox).await
        })))
    }
}

#[tonic::async_trait]
impl PeerService for Service {
    type FeedStream = Stream<pb::FeedResponse>;
    type CopyStream = Stream<pb::CopyResponse>;
    type ChecksumStream = Stream<pb::ChecksumResponse>;

    async fn feed(&self, request: Request<Streaming<pb::FeedRequest>>) -> Reply<Self::FeedStream> {
        subscribers::open(&self.role, request.into_inner()).await.map(Response::new)
    }

    async fn copy(&self, request: Request<pb::CopyRequest>) -> Reply<Self::CopyStream> {
        let rows = self.rows.clone();
        begun(stream_from(
            |outbox| async move { rows.send_copy(request.into_inner(), outbox).await },
        ))
        .await
    }

    async fn check_switch(
        &self,
        request: Request<pb::CheckSwitchRequest>,
    ) -> Reply<pb::CheckSwitchResponse> {
        let pb::CheckSwitchRequest { at, revision } = request.into_inner();
        let mut followed = self.followed.clone();
        let has_followed = followed.wait_for(|followed| *followed >= revision).await.is_ok();
        if !has_followed {
            return Err(Status::unavailable("it is stopping"));
        }
        let at = at.unwrap_or_default().into();
        Ok(Response::new(block_in_place(|| self.replicas.store.check_switch(at))?))
    }

    async fn checksum(
        &self,
        request: Request<Streaming<pb::ChecksumRequest>>,
    ) -> Reply<Self::ChecksumStream> {
        let replicas = self.replicas.clone();
        let contact = self.contact.clone();
        Ok(Response::new(stream_from(|outbox| async move {
            checksum::serve(&replicas, &contact, request.into_inner(), outbox).await
        })))
    }
}
