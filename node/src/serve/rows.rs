//! Rows at one version: snapshots for clients, and rows with their log for peers.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use tokio::sync::Semaphore;
use tokio::task::block_in_place;
use tonic::Status;
use watchd_proto::{Batch, ColumnReader, Lsn, Merge, Position, Span, TableId, Version, pb};

use super::choose::Chosen;
use super::filtering;
use super::replicas::{Audience, LocalReplicas};
use super::resyncs::Resyncs;
use crate::outbox::Outbox;
use crate::store::{Piece, StoreError, repairs_of};

/// Batches of rows that are read at once, for all snapshots together.
const TURNS: usize = 2;
const SAMPLE_KEYS: usize = 128;
/// For one batch.
const INDEX_ENTRIES_MAX: usize = 1024;
/// While no row matches, the client hears from us this often.
const SILENCE_MAX: Duration = Duration::from_secs(1);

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
        pieces: Vec<Piece>,
        read: impl Fn(&mut Piece) -> Result<Batch, StoreError>,
        outbox: &Outbox<T>,
        message: impl Fn(pb::Frames) -> T,
    ) -> Result<(), Status> {
        let mut sent_at = Instant::now();
        for mut rest in pieces {
            while !rest.keys.is_empty() {
                outbox.has_room().await?;
                let turn = self.turns.acquire().await;
                let rows = block_in_place(|| read(&mut rest))?;
                drop(turn);
                self.batches_served.fetch_add(1, Ordering::Relaxed);
                if !rows.is_empty() || sent_at.elapsed() >= SILENCE_MAX {
                    for piece in rows.pieces() {
                        outbox.send(message(piece)).await?;
                    }
                    sent_at = Instant::now();
                }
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
        let at = Position::end_of(pinned.lsn);
        let (selector, layout) = filtering::bind(request.filter.as_ref(), layout, at)?;
        let shape = layout.at(at);
        let read = |rest: &mut Piece| {
            let found = pinned.indexed_rows(rest, (&selector, shape), INDEX_ENTRIES_MAX)?;
            found.map_or_else(|| pinned.matching_rows(rest, &selector, Some(shape)), Ok)
        };
        let schema = Some((*shape.schema).clone());
        outbox.send(message(Part::Start(pb::SnapshotStart { schema, ..start }))).await?;
        for (index, pieces) in (0..).zip(pieces) {
            let pieces = filtering::narrow(pieces, &selector);
            self.send_rows(pieces, read, &outbox, |rows| message(Part::Rows(rows))).await?;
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
        let read = |rest: &mut Piece| Ok(pinned.rows(rest, None)?.unwrap_or_default());
        self.send_rows(pieces, read, &outbox, |rows| message(Part::Rows(rows))).await?;
        outbox.send(message(Part::End(true))).await
    }

    pub(super) async fn take_sample(
        &self,
        pb::SampleRequest { span, column }: pb::SampleRequest,
    ) -> Result<pb::SampleResponse, Status> {
        let store = &self.replicas.store;
        let pieces = self.replicas.pieces_of(&span.unwrap_or_default().into(), Lsn(0))?;
        let turn = self.turns.acquire().await;
        let mut sample = block_in_place(|| store.sample(&pieces, SAMPLE_KEYS))?;
        drop(turn);
        if !column.is_empty() {
            let any = Version { history: store.frontier().history, lsn: Lsn(0) };
            let (pinned, layout, _) = self.replicas.pin(&pieces, any, Audience::Consumer).await?;
            let shape = layout.at(Position::end_of(pinned.lsn));
            let column = ColumnReader::stored(shape, shape.schema.find(&column)?);
            sample.keys = pinned.values(&pieces, &sample.keys, &column)?;
        }
        Ok(pb::SampleResponse {
            keys: sample.keys.into_iter().map(|key| key.0).collect(),
            stride: sample.stride,
        })
    }
}
