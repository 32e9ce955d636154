//! The events that a failover has lost, for a consumer that must undo them.

use tonic::Status;
use watchd_proto::{BATCH_BYTES_TARGET, Batch, BatchBuilder, History, Position, Span, pb};

use super::filtering;
use super::lanes::cover;
use super::replicas::LocalReplicas;
use crate::outbox::Outbox;
use crate::store::{LogRead, Piece};

pub async fn serve(
    local: &LocalReplicas,
    request: pb::LostEventsRequest,
    outbox: Outbox<pb::LostEventsResponse>,
) -> Result<(), Status> {
    let span = Span::from(request.span.unwrap_or_default());
    let history = History(request.history);
    let through = request.through.map(Position::from);
    let unknown = || Status::not_found("it does not have what the failover lost of these keys");
    let topology = local.link.topology();
    if local.store.frontier().history <= history {
        return Err(Status::unavailable("it has not heard of the failover yet"));
    }
    let (branch, _) = topology.branch_of(history).ok_or_else(unknown)?;

    let mut layout = None;
    let mut pieces = Vec::new();
    for replica in local.store.replicas().past.iter().filter(|it| it.span.table == span.table) {
        let past = replica.continuity().past.clone().filter(|it| it.history == history);
        if let Some(past) =
            past.filter(|it| it.lost_through.is_some() && it.lost_through >= through)
        {
            layout = Some(past.layout);
            pieces.extend(
                replica.parts().into_iter().map(|keys| Piece { replica: replica.clone(), keys }),
            );
        }
    }
    let (pieces, layout) = cover(&span.keys, pieces).zip(layout).ok_or_else(unknown)?;
    let (selector, layout) =
        filtering::bind(request.filter.as_ref(), layout, branch.end()).map_err(|_| unknown())?;
    let shape = layout.at(branch.end());
    let schema = Some((*shape.schema).clone());
    outbox.send(pb::LostEventsResponse { schema, events: None }).await?;

    let [mut cells, mut stored_old, mut old] = Default::default();
    let mut buffers = Default::default();
    for piece in pieces {
        let mut after = branch.end();
        let mut is_done = false;
        while !is_done {
            let read = piece.replica.read_after(&piece.keys, after, BATCH_BYTES_TARGET, true)?;
            let LogRead::Events { batches, are_all } = read else { return Err(unknown()) };
            let mut selected = BatchBuilder::default();
            for event in batches.iter().flat_map(Batch::frames) {
                after = event.position();
                if !piece.keys.contains(event.key()) || through.is_some_and(|it| after > it) {
                } else if selector.tests.is_empty() {
                    selected.copy(event);
                } else {
                    let outcome =
                        selector.select((event, shape), false, &mut buffers, &mut selected);
                    outcome.map_err(|_| unknown())?;
                }
            }
            let mut shown = BatchBuilder::default();
            for event in selected.finish().frames() {
                let old = event.whole_old(&mut stored_old).map(|it| shape.show(it, &mut old));
                let cells = shape.show(event.cells(), &mut cells);
                shown.push_with_old(event.header(), event.key(), cells, old);
            }
            for events in shown.finish().pieces() {
                outbox.send(pb::LostEventsResponse { schema: None, events: Some(events) }).await?;
            }
            is_done = are_all || through.is_some_and(|it| after >= it);
        }
    }
    Ok(())
}
