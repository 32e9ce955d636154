//! The simulated node: snapshots, watches and barriers from the database's log.

use std::time::Duration;

use futures::stream::{self, StreamExt};
use tonic::{Request, Response, Status};
use watchd_proto::pb::data_service_server::DataService;
use watchd_proto::pb::snapshot_response::Part;
use watchd_proto::{BatchBuilder, Header, Op, Position, Span, TableName, pb};

use super::Transaction;
use super::coordinator::not_simulated;
use super::world::{Reply, Service, Updates, World};

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);

impl World {
    fn table_of(&self, span: &Span) -> Result<(&TableName, pb::Schema), Status> {
        let seeded_again = || Status::unavailable("the table has been seeded again");
        let (name, table) = self.topology.table_by_id(span.table).ok_or_else(seeded_again)?;
        Ok((name, (*table.schema).clone()))
    }

    /// All that is visible after each span's position, which it moves on.
    fn events_after(
        &self,
        spans: &mut [(Span, Position)],
    ) -> Result<Vec<pb::WatchResponse>, Status> {
        let end = Position::end_of(self.visible());
        let mut events = BatchBuilder::default();
        let tables =
            spans.iter().map(|(span, _)| self.table_of(span)).collect::<Result<Vec<_>, _>>()?;
        for change in self.database.log.iter().take_while(|change| change.position <= end) {
            let mut watched =
                spans.iter().zip(&tables).filter(|(_, (name, _))| **name == change.table);
            let concerns = |(span, after): &(Span, Position)| {
                change.position > *after && span.keys.contains(&change.key.0)
            };
            if let Some(((span, _), _)) = watched.find(|(watched, _)| concerns(watched)) {
                let op = change.op;
                let position = change.position;
                let header = Header {
                    op,
                    table: span.table,
                    position,
                    xid: position.lsn.0 as u32,
                    ..Header::default()
                };
                events.push(header, &change.key.0, &change.cells);
            }
        }
        let schema = |((span, _), (_, schema)): (&(Span, Position), (&TableName, pb::Schema))| {
            pb::TableSchema { table: span.table.0, schema: Some(schema) }
        };
        let schemas = pb::WatchResponse {
            schemas: spans.iter().zip(tables).map(schema).collect(),
            ..Default::default()
        };
        spans.iter_mut().for_each(|(_, after)| *after = end.max(*after));
        let pieces = events.finish().pieces().map(|piece| {
            let progress = if piece.more { 0 } else { end.lsn.0 };
            pb::WatchResponse { events: Some(piece), progress, ..Default::default() }
        });
        Ok([schemas].into_iter().chain(pieces).collect())
    }
}

#[tonic::async_trait]
impl DataService for Service {
    type SnapshotStream = Updates<pb::SnapshotResponse>;
    type WatchStream = Updates<pb::WatchResponse>;
    type VerifyStream = Updates<pb::VerifyResponse>;

    async fn snapshot(&self, request: Request<pb::SnapshotRequest>) -> Reply<Self::SnapshotStream> {
        let pb::SnapshotRequest { spans, at_least, .. } = request.into_inner();
        let world = self.0.borrow();
        if at_least.unwrap_or_default().lsn > world.visible().0 {
            return Err(Status::unavailable("the test has stalled it"));
        }
        let mut parts = Vec::new();
        for (index, span) in (0..).zip(spans.into_iter().map(Span::from)) {
            let (name, schema) = world.table_of(&span)?;
            let mut rows = BatchBuilder::default();
            parts.extend((index == 0).then(|| {
                Part::Start(pb::SnapshotStart {
                    lsn: world.visible().0,
                    schema: Some(schema),
                    ..Default::default()
                })
            }));
            for (key, cells) in world.database.rows_at(name, world.visible()) {
                if span.keys.contains(&key.0) {
                    rows.push(
                        Header { op: Op::Row, table: span.table, ..Header::default() },
                        &key.0,
                        cells,
                    );
                }
            }
            parts.extend(rows.finish().pieces().map(Part::Rows).chain([Part::SpanEnd(index)]));
        }
        Ok(Response::new(
            stream::iter(parts).map(|part| Ok(pb::SnapshotResponse { part: Some(part) })).boxed(),
        ))
    }

    async fn watch(&self, request: Request<pb::WatchRequest>) -> Reply<Self::WatchStream> {
        let watched = |watched: pb::WatchedSpan| {
            (watched.span.unwrap_or_default().into(), watched.after.unwrap_or_default().into())
        };
        let spans: Vec<(Span, Position)> =
            request.into_inner().spans.into_iter().map(watched).collect();
        let rounds = stream::unfold(
            (self.0.subscribe(), spans, None),
            |(mut worlds, mut spans, sent)| async move {
                let advanced =
                    async { worlds.wait_for(|world| Some(world.visible()) != sent).await.is_ok() };
                tokio::time::timeout(HEARTBEAT_INTERVAL, advanced)
                    .await
                    .unwrap_or(true)
                    .then_some(())?;
                let (messages, sent) = {
                    let world = worlds.borrow();
                    (world.events_after(&mut spans), world.visible())
                };
                let messages: Vec<_> = messages.map_or_else(
                    |status| vec![Err(status)],
                    |all| all.into_iter().map(Ok).collect(),
                );
                Some((stream::iter(messages), (worlds, spans, Some(sent))))
            },
        );
        Ok(Response::new(rounds.flatten().boxed()))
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
