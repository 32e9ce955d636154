//! The simulated node: snapshots, watches and barriers from the database's log.

use std::time::Duration;

use futures::stream::{self, StreamExt};
use tonic::{Request, Response, Status};
use watchd_proto::pb::data_service_server::DataService;
use watchd_proto::pb::snapshot_response::Part;
use watchd_proto::{BatchBuilder, Header, Layout, Op, Position, Selector, Span, pb};

use super::Transaction;
use super::coordinator::not_simulated;
use super::watch_feed::WatchFeed;
use super::world::{Reply, Service, Updates};

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);

#[tonic::async_trait]
impl DataService for Service {
    type SnapshotStream = Updates<pb::SnapshotResponse>;
    type WatchStream = Updates<pb::WatchResponse>;
    type LostEventsStream = Updates<pb::LostEventsResponse>;
    type VerifyStream = Updates<pb::VerifyResponse>;

    async fn snapshot(&self, request: Request<pb::SnapshotRequest>) -> Reply<Self::SnapshotStream> {
        let pb::SnapshotRequest { spans, at_least, filter, .. } = request.into_inner();
        let world = self.0.borrow();
        if at_least.unwrap_or_default().lsn > world.visible().0 {
            return Err(Status::unavailable("the test has stalled it"));
        }
        let mut parts = Vec::new();
        for (index, span) in (0..).zip(spans.into_iter().map(Span::from)) {
            let (name, layout) = world.table_of(&span)?;
            let at = Position::end_of(world.visible());
            let selector = Selector::new(&filter.clone().unwrap_or_default(), layout.at(at))?;
            let layout = selector.project(&Layout::new(layout.stored.clone()).into());
            let shape = layout.at(at);
            let mut rows = BatchBuilder::default();
            parts.extend((index == 0).then(|| {
                Part::Start(pb::SnapshotStart {
                    lsn: world.visible().0,
                    schema: Some((*shape.schema).clone()),
                    ..Default::default()
                })
            }));
            for (key, cells) in world.database.rows_at(name, world.visible()) {
                if span.keys.contains(&key.0) && selector.matches(cells, &mut Vec::new()) {
                    rows.push(
                        Header { op: Op::Row, table: span.table, ..Header::default() },
                        &key.0,
                        shape.show(cells, &mut Vec::new()),
                    );
                }
            }
            parts.extend(rows.finish().pieces().map(Part::Rows).chain([Part::SpanEnd(index)]));
        }
        Ok(Response::new(
            stream::iter(parts).map(|part| Ok(pb::SnapshotResponse { part: Some(part) })).boxed(),
        ))
    }

    /// The client then takes a snapshot of the keys.
    async fn get(&self, _: Request<pb::GetRequest>) -> Reply<pb::GetResponse> {
        Err(Status::unimplemented("take a snapshot"))
    }

    async fn watch(&self, request: Request<pb::WatchRequest>) -> Reply<Self::WatchStream> {
        let feed = WatchFeed::new(request.into_inner());
        let rounds = stream::unfold(
            (self.0.subscribe(), feed, None),
            |(mut worlds, mut feed, sent)| async move {
                let advanced =
                    async { worlds.wait_for(|world| Some(world.visible()) != sent).await.is_ok() };
                tokio::time::timeout(HEARTBEAT_INTERVAL, advanced)
                    .await
                    .unwrap_or(true)
                    .then_some(())?;
                let (messages, sent) = {
                    let world = worlds.borrow();
                    (feed.advance(&world), world.visible())
                };
                let messages: Vec<_> = messages.map_or_else(
                    |status| vec![Err(status)],
                    |all| all.into_iter().map(Ok).collect(),
                );
                Some((stream::iter(messages), (worlds, feed, Some(sent))))
            },
        );
        Ok(Response::new(rounds.flatten().boxed()))
    }

    /// It sends progress with every commit anyway.
    async fn request_progress(
        &self,
        _: Request<pb::RequestProgressRequest>,
    ) -> Reply<pb::RequestProgressResponse> {
        Ok(Response::new(pb::RequestProgressResponse {}))
    }

    async fn barrier(&self, _: Request<pb::BarrierRequest>) -> Reply<pb::BarrierResponse> {
        let (version, revision) =
            self.change(|world| (world.commit(Transaction::default()), world.topology.revision));
        let unseen = vec![version.lsn.0 as u32];
        Ok(Response::new(pb::BarrierResponse {
            version: Some(version.into()),
            revision,
            listing: false,
            unseen,
            run: 0,
        }))
    }

    async fn lost_events(
        &self,
        _: Request<pb::LostEventsRequest>,
    ) -> Reply<Self::LostEventsStream> {
        not_simulated()
    }

    async fn sample(&self, _: Request<pb::SampleRequest>) -> Reply<pb::SampleResponse> {
        Ok(Response::new(pb::SampleResponse::default()))
    }

    async fn check_sighting(
        &self,
        _: Request<pb::CheckSightingRequest>,
    ) -> Reply<pb::CheckSightingResponse> {
        not_simulated()
    }

    async fn seek(&self, _: Request<pb::SeekRequest>) -> Reply<pb::SeekResponse> {
        not_simulated()
    }

    async fn verify(&self, _: Request<pb::VerifyRequest>) -> Reply<Self::VerifyStream> {
        not_simulated()
    }
}
