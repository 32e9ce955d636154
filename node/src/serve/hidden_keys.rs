//! Serving a token that may not see where ranges start, since those are other rows' keys.
//!
//! It names ranges by their ids, and the spans that it is sent have no keys.

use tonic::Status;
use watchd_net::server::Grant;
use watchd_proto::{KeyRange, Span, TableId, TableName, Topology, pb};

fn table_of(topology: &Topology, id: u64) -> Option<(&TableName, &watchd_proto::Table)> {
    topology.table_by_id(TableId(id)).or_else(|| topology.ended_by_id(TableId(id)))
}

/// Cuts a span that names a range down to that range's keys. An id always has the same keys.
pub fn resolve(topology: &Topology, span: &mut pb::Span) -> Result<(), Status> {
    if span.range == 0 {
        return Ok(());
    }
    let mut ranges =
        table_of(topology, span.table).into_iter().flat_map(|(_, it)| it.ranges.iter());
    let (keys, _) = (ranges.find(|(_, range)| range.id.0 == span.range))
        .ok_or_else(|| Status::unavailable("it does not know the range"))?;
    let asked = Span::from(span.clone());
    let nothing = || KeyRange { start: keys.start.clone(), end: Some(keys.start.clone()) };
    *span = Span { keys: keys.intersect(&asked.keys).unwrap_or_else(nothing), ..asked }.into();
    Ok(())
}

/// Takes from a watch's message what could tell of rows that the token may not read.
/// False if nothing may follow it.
pub fn conceal(grant: &Grant, topology: &Topology, message: &mut pb::WatchResponse) -> bool {
    let conceal = |span: &mut Option<pb::Span>, cause: &mut Option<pb::Cause>| {
        let span = span.get_or_insert_default();
        let name = table_of(topology, span.table).map(|(name, _)| name);
        let detail = &mut cause.get_or_insert_default().detail;
        match name {
            Some(name) => grant.withhold(name, detail),
            None => detail.clear(),
        }
        let is_hidden = name.is_none_or(|name| grant.hides_keys(name));
        if is_hidden {
            *span = pb::Span { table: span.table, ..Default::default() };
        }
        is_hidden
    };
    for pb::Resync { span, cause } in &mut message.resyncs {
        conceal(span, cause);
    }
    for pb::RepairWindow { span, cause, next, .. } in &mut message.repairs {
        // Each range arrives in the next history at a version of its own, which takes its keys to tell.
        if conceal(span, cause) && next.is_some() {
            message.resyncs.push(pb::Resync { span: span.clone(), cause: cause.clone() });
        }
    }
    if !message.resyncs.is_empty() {
        message.repairs.clear();
    }
    message.resyncs.is_empty()
}
