//! Rows at one version: snapshots for clients, and rows with their log for peers.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use tokio::sync::Semaphore;
use tokio::task::block_in_place;
use tonic::Status;
use watchd_proto::{Lsn, Merge, Position, Shape, Span, TableId, Version, pb};

use super::choose::Chosen;
use super::replicas::{Audience, LocalReplicas};
use super::resyncs::Resyncs;
use crate::outbox::Outbox;
use crate::store::{Piece, Pinned, repairs_of};

/// Batches of rows that are read at once, for all snapshots together.
const TURNS: usize = 2;
const SAMPLE_KEYS: usize = 128;

pub struct RowSender {
    replicas: Arc<LocalReplicas>,
    resyncs: Arc<Resyncs>,
    turns: Semaphore,
    batches_served: AtomicU64,
}

impl RowSender {
    pub fn new(replicas: Arc<LocalReplicas>, resyncs: Arc<Resyncs>) -> Self {
        Self { replicas, resyncs, turns: Semaphore::new(TURNS), batches_served: AtomicU64::new(0) }
    }

    pub(super) fn batches_served(&self) -> u64 {
        self.batches_served.load(Ordering::Relaxed)
    }

    /// Reads a batch only when the client has room for it, and then in turn with all other readers.
    /// So a crowd cannot starve the feed, and a client that stops keeps nobody from their turn.
    async fn send_rows<T>(
        &self,
        pinned: &Pinned<'_>,
        (mut rest, shape): (Piece, Option<&Shape>),
        outbox: &Outbox<T>,
        message: impl Fn(pb::Frames) -> T,
    ) -> Result<(), Status> {
        while !rest.keys.is_empty() {
            outbox.has_room().await?;
            let turn = self.turns.acquire().await;
            let rows = block_in_place(|| pinned.rows(&mut rest, shape))?;
            drop(turn);
            self.batches_served.fetch_add(1, Ordering::Relaxed);
            for piece in rows.into_iter().flat_map(|rows| rows.pieces()) {
                outbox.send(message(piece)).await?;
            }
        }
        Ok(())
    }

    pub(super) async fn send_snapshot(
        &self,
        request: pb::SnapshotRequest,
        outbox: Outbox<pb::SnapshotResponse>,
    ) -> Result<(), Status> {
        use pb::snapshot_response::Part;
        let message = |part| pb::SnapshotResponse { part: Some(part) };
        if request.spans.iter().any(|span| span.table != request.spans[0].table) {
            return Err(Status::invalid_argument("a snapshot is of one table"));
        }
        self.replicas.require_revision(request.revision)?;
        let reason = request.reason();
        let at_least = Version::from(request.at_least.unwrap_or_default());
        let frozen = request.frozen();
        let table = TableId(request.spans[0].table);
        let spans = Vec::from_iter(request.spans.into_iter().map(Span::from));
        let Chosen { pinned, layout, pieces, start } =
            self.replicas.choose(&spans, at_least, frozen).await?;
        self.resyncs.note(reason, table, &layout, &self.replicas.link.topology());
        let _log = self.replicas.store.log_pins.pin(table, pinned.lsn);
        let shape = layout.at(Position::end_of(pinned.lsn));
        let schema = Some((*shape.schema).clone());
        outbox.send(message(Part::Start(pb::SnapshotStart { schema, ..start }))).await?;
        for (index, pieces) in (0..).zip(pieces) {
            for piece in pieces {
                self.send_rows(&pinned, (piece, Some(shape)), &outbox, |rows| {
                    message(Part::Rows(rows))
                })
                .await?;
            }
            outbox.send(message(Part::SpanEnd(index))).await?;
        }
        Ok(())
    }

    pub(super) async fn send_copy(
        &self,
        request: pb::CopyRequest,
        outbox: Outbox<pb::CopyResponse>,
    ) -> Result<(), Status> {
        use pb::copy_response::Part;
        let message = |part| pb::CopyResponse { part: Some(part) };
        self.replicas.require_revision(request.revision)?;
        let pieces = self.replicas.store.replicas().cover(&request.span.unwrap_or_default().into());
        let pieces = pieces.ok_or_else(|| Status::not_found("it does not have the range"))?;
        let (pinned, layout, frontier) = self
            .replicas
            .pin(&pieces, request.at_least.unwrap_or_default().into(), Audience::Peer)
            .await?;
        if layout.stored.revision < request.layout_revision {
            return Err(Status::unavailable("it has not heard of a schema change yet"));
        }
        let (floor, cause) = pinned.log_floor(&pieces)?;
        let mut repairs = Vec::new();
        let mut unobserved = pb::Unobserved::default();
        for piece in &pieces {
            let continuity = piece.replica.continuity();
            repairs.extend(repairs_of(&continuity, piece, floor));
            unobserved.add_all(&continuity.unobserved);
        }
        repairs.sort_by_key(|repair| repair.before);
        if !request.reads_repairs && !repairs.is_empty() {
            return Err(Status::unavailable(
                "its log has a repair, which only a newer release can store",
            ));
        }
        let start = pb::CopyStart {
            lsn: pinned.lsn.0,
            log_floor: Some(floor.into()),
            horizon_micros: pieces.iter().map(|piece| piece.replica.horizon().time_micros).max(),
            cause: Some(cause),
            run: frontier.run,
            schema: Some((*layout.latest().schema).clone()),
            repairs,
            unobserved: Some(unobserved),
        };
        outbox.send(message(Part::Start(start))).await?;

        let mut merge = Merge::new(pieces.len());
        let mut read = vec![floor; pieces.len()];
        let end = Position::end_of(pinned.lsn);
        let mut sent = Position::default();
        while sent < end {
            for (lane, piece) in pieces.iter().enumerate() {
                if merge.needs_input(lane) {
                    let events = block_in_place(|| pinned.log(&piece.replica, read[lane]))?;
                    read[lane] = events.last().map_or(end, |last| last.position());
                    merge.push(lane, piece.select(events));
                    merge.advance(lane, read[lane]);
                }
            }
            while let Some(step) = merge.pop() {
                sent = step.through;
                let events =
                    if request.reads_repairs { step.events } else { step.events.without_old() };
                for events in events.pieces() {
                    outbox.send(message(Part::Log(events))).await?;
                }
            }
        }
        for piece in pieces {
            self.send_rows(&pinned, (piece, None), &outbox, |rows| message(Part::Rows(rows)))
                .await?;
        }
        outbox.send(message(Part::End(true))).await
    }

    pub(super) async fn take_sample(&self, span: &Span) -> Result<pb::SampleResponse, Status> {
        let pieces = self.replicas.pieces_of(span, Lsn(0))?;
        let _turn = self.turns.acquire().await;
        let sample = block_in_place(|| self.replicas.store.sample(&pieces, SAMPLE_KEYS))?;
        Ok(pb::SampleResponse {
            keys: sample.keys.into_iter().map(|key| key.0).collect(),
            stride: sample.stride,
        })
    }
}
