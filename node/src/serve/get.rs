//! The rows with some keys, or those that an index finds, in one message.

use std::sync::Arc;

use tonic::Status;
use watchd_proto::{
    BATCH_BYTES_TARGET, Batch, BatchBuilder, Header, Key, KeyRange, Position, Span, TableId, pb,
};

use super::choose::Chosen;
use super::filtering;
use super::replicas::LocalReplicas;

/// The entries of indexes that one call may read. More are read in turns, for a snapshot.
const ENTRIES_MAX: usize = 4096;

/// Those that it names, or for each key the span that has only its row.
pub fn spans_of(request: &pb::GetRequest) -> Vec<Span> {
    let table = TableId(request.table);
    let span = |key: &_| Span { table, keys: KeyRange::prefixed(Key(Clone::clone(key))) };
    request.keys.iter().map(span).chain(request.spans.iter().cloned().map(Span::from)).collect()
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
    let at = Position::end_of(pinned.lsn);
    let (selector, layout) = filtering::bind(request.filter.as_ref(), layout, at)?;
    let shape = layout.at(at);
    let too_much = || Status::out_of_range("the rows do not fit one message: take a snapshot");
    let header = Header { table: TableId(request.table), ..Header::default() };
    let mut rows = BatchBuilder::default();
    let mut shown = Vec::new();
    for (key, pieces) in request.keys.iter().zip(&pieces) {
        let piece = pieces.iter().find(|piece| piece.keys.contains(key));
        let piece = piece.ok_or_else(|| Status::unavailable("it does not have a key"))?;
        let cells = pinned.row(&piece.replica, key)?;
        let Some(cells) = cells.filter(|it| selector.matches(it, &mut shown)) else { continue };
        if rows.size() + cells.len() > BATCH_BYTES_TARGET {
            return Err(too_much());
        }
        rows.push(header, key, shape.show(&cells, &mut shown));
    }
    let mut span_bytes = Vec::new();
    let entries_max = ENTRIES_MAX / pieces.iter().map(Vec::len).sum::<usize>().max(1);
    for pieces in pieces.into_iter().skip(request.keys.len()) {
        let before = rows.size();
        for mut rest in pieces {
            let found = (entries_max > 0)
                .then(|| pinned.indexed_rows(&mut rest, (&selector, shape), entries_max));
            let found = found.transpose()?.flatten().filter(|_| rest.keys.is_empty());
            let fits = |found: &Batch| rows.size() + found.bytes().len() <= BATCH_BYTES_TARGET;
            rows.append(&found.filter(fits).ok_or_else(too_much)?);
        }
        span_bytes.push((rows.size() - before) as u32);
    }
    let rows = rows.finish().bytes().clone();
    Ok((pb::GetResponse { start: Some(start), rows, span_bytes }, shape.schema.clone()))
}
