//! Binding a request's filter to the version that answers it.

use std::sync::Arc;

use tonic::Status;
use watchd_proto::{Layout, Position, Selector, pb};

use crate::store::Piece;

/// Also gives the layout as the caller sees it. Callers check a filter against the newest columns,
/// so one that does not fit here may a moment later.
pub fn bind(
    filter: Option<&pb::Filter>,
    layout: Arc<Layout>,
    at: Position,
) -> Result<(Selector, Arc<Layout>), Status> {
    let Some(filter) = filter else { return Ok((Selector::default(), layout)) };
    let selector = Selector::new(filter, layout.at(at));
    let selector = selector.map_err(|misfit| Status::unavailable(misfit.to_string()))?;
    let layout = selector.project(&layout);
    Ok((selector, layout))
}

/// The parts of `pieces` in which a row can match.
pub fn narrow(pieces: Vec<Piece>, selector: &Selector) -> Vec<Piece> {
    let Some(ranges) = selector.key_ranges() else { return pieces };
    let mut parts = Vec::new();
    for Piece { replica, keys } in pieces {
        let within = keys.among(&ranges, |it| it).iter().filter_map(|it| it.intersect(&keys));
        parts.extend(within.map(|keys| Piece { replica: replica.clone(), keys }));
    }
    parts
}
