//! Rows at one version: snapshots for clients, and rows with their log for peers.

use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::task::block_in_place;
use tonic::Status;
use watchd_proto::{Lsn, Merge, Position, Span, Version, pb};

use super::{Outbox, Service, given_up, pieces_of, with_headway};
use crate::node::Node;
use crate::store::{Piece, Pinned};

/// After this the caller is told how far we are, and may try another replica.
const WAIT_MAX: Duration = Duration::from_secs(2);
const SAMPLE_KEYS: usize = 128;

#[derive(Clone, Copy, PartialEq)]
pub enum Audience {
    Consumer,
    /// A peer holds a table's progress back by itself, and may be what the hold is waiting for.
    Peer,
}

/// Pins pieces of one table at or above `at_least`, and gives the schema of their rows.
pub async fn pin<'a>(
    node: &'a Node,
    pieces: &[Piece],
    at_least: Version,
    audience: Audience,
) -> Result<(Pinned<'a>, pb::Schema), Status> {
    let table = pieces.first().ok_or_else(given_up)?.replica.span.table;
    let (mut frontiers, deadline) =
        (node.store.frontiers(), tokio::time::Instant::now() + WAIT_MAX);
    let mut waiting = None;
    loop {
        let frontier = frontiers.borrow_and_update().clone();
        if frontier.history != at_least.history
            || pieces.iter().any(|piece| !piece.replica.holds(&piece.keys))
        {
            return Err(given_up());
        }
        if waiting.is_none() && frontier.through >= at_least.lsn {
            waiting = node.store.pin(pieces)?;
        }
        // The store can be a batch ahead of the frontier, and further ahead of a held table.
        let shown = match audience {
            Audience::Consumer => frontier.visible(table),
            Audience::Peer => frontier.through,
        };
        if let Some(pinned) = waiting.take_if(|pinned| pinned.lsn <= shown) {
            let schema = frontier.schemas.get(&table).ok_or_else(given_up)?;
            return Ok((pinned, (**schema).clone()));
        }
        if tokio::time::timeout_at(deadline, frontiers.changed()).await.is_err() {
            let visible = frontier.visible(table);
            let why = match visible < frontier.through {
                true => "it is waiting to learn what a schema change did to the table".to_owned(),
                false => format!("it is at {visible}, and catching up to {}", at_least.lsn),
            };
            let headway = visible
                .0
                .wrapping_add(frontier.ordinal)
                .wrapping_add(node.loads.headway.load(Ordering::Relaxed));
            return Err(with_headway(Status::unavailable(why), headway));
        }
    }
}

impl Service {
    /// Reads a batch only when the client has room for it, and then in turn with all other readers.
    /// So a crowd cannot starve the feed, and a client that stops keeps nobody from their turn.
    async fn send_rows<T>(
        &self,
        pinned: &Pinned<'_>,
        mut rest: Piece,
        outbox: &Outbox<T>,
        message: impl Fn(pb::Frames) -> T,
    ) -> Result<(), Status> {
        while !rest.keys.is_empty() {
            outbox.has_room().await?;
            let turn = self.turns.acquire().await;
            let rows = block_in_place(|| pinned.rows(&mut rest))?;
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
        let (node, message) = (&self.node, |part| pb::SnapshotResponse { part: Some(part) });
        if request.spans.iter().any(|span| span.table != request.spans[0].table) {
            return Err(Status::invalid_argument("a snapshot is of one table"));
        }
        let reason = request.reason();
        let at_least = Version::from(request.at_least.unwrap_or_default());
        let spans = request
            .spans
            .into_iter()
            .map(|span| pieces_of(node, &span.into(), at_least.lsn))
            .collect::<Result<Vec<_>, _>>()?;
        let (pinned, schema) = pin(node, &spans.concat(), at_least, Audience::Consumer).await?;
        let table = spans[0][0].replica.span.table;
        node.resyncs.note(reason, table, &node.link.topology());
        let _log = node.store.pin_log(table, pinned.lsn);
        outbox
            .send(message(Part::Start(pb::SnapshotStart {
                lsn: pinned.lsn.0,
                schema: Some(schema),
            })))
            .await?;
        for (index, pieces) in (0..).zip(spans) {
            for piece in pieces {
                self.send_rows(&pinned, piece, &outbox, |rows| message(Part::Rows(rows))).await?;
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
        let (node, message) = (&self.node, |part| pb::CopyResponse { part: Some(part) });
        // Until then we might hand on rows that a repair has voided, or serve them past its seed.
        if block_in_place(|| node.store.revision()) < request.revision {
            return Err(Status::unavailable("it has not heard of the range yet"));
        }
        let pieces = node.store.replicas().cover(&request.span.unwrap_or_default().into());
        let pieces = pieces.ok_or_else(|| Status::not_found("it does not have the range"))?;
        let (pinned, schema) =
            pin(node, &pieces, request.at_least.unwrap_or_default().into(), Audience::Peer).await?;
        let (floor, cause) = pinned.log_floor(&pieces)?;
        let start = pb::CopyStart {
            lsn: pinned.lsn.0,
            log_floor: Some(floor.into()),
            horizon_micros: pieces.iter().map(|piece| piece.replica.horizon().time_micros).max(),
            cause: Some(cause),
            schema: Some(schema),
        };
        outbox.send(message(Part::Start(start))).await?;

        let (mut merge, mut read, end) =
            (Merge::new(pieces.len()), vec![floor; pieces.len()], Position::end_of(pinned.lsn));
        let mut sent = Position::default();
        while sent < end {
            for (lane, piece) in pieces.iter().enumerate() {
                if merge.is_hungry(lane) {
                    let events = block_in_place(|| pinned.log(&piece.replica, read[lane]))?;
                    read[lane] = events.last().map_or(end, |last| last.position());
                    merge.push(lane, piece.select(events));
                    merge.advance(lane, read[lane]);
                }
            }
            while let Some(step) = merge.pop() {
                sent = step.through;
                for events in step.events.pieces() {
                    outbox.send(message(Part::Log(events))).await?;
                }
            }
        }
        for piece in pieces {
            self.send_rows(&pinned, piece, &outbox, |rows| message(Part::Rows(rows))).await?;
        }
        outbox.send(message(Part::End(true))).await
    }

    pub(super) async fn take_sample(&self, span: &Span) -> Result<pb::SampleResponse, Status> {
        let pieces = pieces_of(&self.node, span, Lsn(0))?;
        let _turn = self.turns.acquire().await;
        let sample = block_in_place(|| self.node.store.sample(&pieces, SAMPLE_KEYS))?;
        Ok(pb::SampleResponse {
            keys: sample.keys.into_iter().map(|key| key.0).collect(),
            stride: sample.stride,
        })
    }
}
