//! The rows with some keys, in one message.

use std::sync::Arc;

use tonic::Status;
use watchd_proto::{
    BATCH_BYTES_TARGET, BatchBuilder, Header, Key, KeyRange, Position, Span, TableId, pb,
};

use super::choose::Chosen;
use super::replicas::LocalReplicas;

/// For each key, the span that has only its row.
pub fn spans_of(request: &pb::GetRequest) -> Vec<Span> {
    let table = TableId(request.table);
    let span = |key: &_| Span { table, keys: KeyRange::prefixed(Key(Clone::clone(key))) };
    request.keys.iter().map(span).collect()
}

/// The answer's `start` lacks the schema, which comes beside it.
pub async fn serve(
    replicas: &LocalReplicas,
    request: pb::GetRequest,
) -> Result<(pb::GetResponse, Arc<pb::Schema>), Status> {
    replicas.require_revision(request.revision)?;
    let spans = spans_of(&request);
    let at_least = request.at_least.unwrap_or_default().into();
    let Chosen { pinned, layout, pieces, start } =
        replicas.choose(&spans, at_least, pb::Frozen::Allowed).await?;
    let shape = layout.at(Position::end_of(pinned.lsn));
    let header = Header { table: TableId(request.table), ..Header::default() };
    let mut rows = BatchBuilder::default();
    let mut shown = Vec::new();
    for (key, pieces) in request.keys.iter().zip(&pieces) {
        let piece = pieces.iter().find(|piece| piece.keys.contains(key));
        let piece = piece.ok_or_else(|| Status::unavailable("it does not have a key"))?;
        let Some(cells) = pinned.row(&piece.replica, key)? else { continue };
        if rows.size() + cells.len() > BATCH_BYTES_TARGET {
            return Err(Status::out_of_range("the rows do not fit one message: take a snapshot"));
        }
        rows.push(header, key, shape.show(&cells, &mut shown));
    }
    let rows = rows.finish().bytes().clone();
    Ok((pb::GetResponse { start: Some(start), rows }, shape.schema.clone()))
}
