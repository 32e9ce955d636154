//! A table's rows at one version, in key order, from nodes that are each at their own.
//!
//! Every node first pins a snapshot. The newest of their versions is the target. The events that
//! take the others there are collected by key, and laid over their rows as those stream past.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join_all;
use tonic::{Status, Streaming};
use watchd_net::cluster::{Retry, within};
use watchd_proto::pb::snapshot_response::Part;
use watchd_proto::{
    Assembler, Batch, BatchBuilder, History, Key, KeyRange, Lsn, Malformed, Op, Position, Span,
    Table, Topology, Version, pb,
};

use super::follow::{FollowEvent, Follower, Piece};
use super::lineage::Lineage;
use super::{by_node, route, widen};
use crate::Client;
use crate::error::AttemptError;

/// Past this, the nodes are asked again, for snapshots that hold those changes.
const OVERLAY_BYTES_MAX: usize = 32 << 20;
pub const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

/// Which rows will do.
#[derive(Clone, Copy)]
pub struct Wanted {
    /// Inclusive. With zero, frozen rows may be of an earlier history.
    pub at_least: Lsn,
    /// Only for the nodes' metrics.
    pub reason: pb::Reason,
    /// Whether the rows from before a schema change or a repair that is under way will do.
    pub takes_frozen: bool,
}

pub struct Snapshot {
    pub version: Version,
    /// The run that the rows are from. Zero: unknown.
    run: u64,
    pub schema: Arc<pb::Schema>,
    nodes: BTreeMap<String, NodeSnapshot>,
    /// Which node's span comes next.
    order: VecDeque<String>,
    /// The last event for each key that changed between its node's version and ours.
    overlay: BTreeMap<Key, Batch>,
}

struct NodeSnapshot {
    lsn: Lsn,
    frozen_history: u64,
    stream: Streaming<pb::SnapshotResponse>,
    assembler: Assembler,
}

async fn next_part(stream: &mut Streaming<pb::SnapshotResponse>) -> Result<Part, Status> {
    let message = within(ANSWER_TIMEOUT, stream.message()).await?;
    message
        .and_then(|message| message.part)
        .ok_or_else(|| Status::unavailable("it cut a snapshot short"))
}

impl Snapshot {
    /// The ranges of keys must be sorted and disjoint.
    pub async fn open(
        client: &Client,
        topology: &Topology,
        (table, keys): (&Table, &[KeyRange]),
        Wanted { mut at_least, mut reason, takes_frozen }: Wanted,
        retry: &Retry,
        lineage: &mut Lineage,
    ) -> Result<Self, AttemptError> {
        let mut pieces = Vec::new();
        for keys in keys {
            let routed = route(topology, table, keys, retry)?.into_iter();
            pieces.extend(routed.map(|(node, keys)| (node, Span { table: table.id, keys })));
        }
        let mut frozen = if takes_frozen { pb::Frozen::Allowed } else { pb::Frozen::Unspecified };
        loop {
            let version = Version { history: topology.history(), lsn: at_least };
            let request = pb::SnapshotRequest {
                spans: Vec::new(),
                at_least: Some(version.into()),
                reason: reason.into(),
                revision: 0,
                frozen: frozen.into(),
            };
            let mut snapshot =
                Self::pin(client, topology, (table, &pieces), &request, lineage).await?;
            reason = pb::Reason::Unspecified;
            let histories =
                BTreeSet::from_iter(snapshot.nodes.values().map(|it| it.frozen_history));
            let is_frozen = histories != [0].into();
            if histories.len() == 1 && snapshot.align(client, topology, &pieces, lineage).await? {
                return Ok(snapshot);
            } else if !is_frozen {
                at_least = snapshot.version.lsn;
            } else if histories.contains(&0) {
                frozen = pb::Frozen::Required;
            } else {
                frozen = pb::Frozen::Unspecified;
            }
        }
    }

    async fn pin(
        client: &Client,
        topology: &Topology,
        (table, pieces): (&Table, &[(String, Span)]),
        request: &pb::SnapshotRequest,
        lineage: &mut Lineage,
    ) -> Result<Self, AttemptError> {
        let link = client.link();
        let nodes = by_node(pieces.iter().map(|(node, span)| (node.clone(), span.clone().into())));
        let opened = try_join_all(nodes.into_iter().map(|(node, spans)| async move {
            let repaired = |span: &pb::Span| table.ranges.get(&span.start).last_repair;
            let revision = spans.iter().map(repaired).max().unwrap_or(0);
            let request = pb::SnapshotRequest { spans, revision, ..request.clone() };
            let open = async {
                let mut stream = link.data(topology, &node)?.snapshot(request).await?.into_inner();
                match next_part(&mut stream).await? {
                    Part::Start(start) => Ok((start, stream)),
                    _ => Err(Malformed("snapshot").into()),
                }
            };
            match within(ANSWER_TIMEOUT, open).await {
                Ok((start, stream)) => Ok((node, start, stream)),
                Err(status) => Err(AttemptError::node(&node, status)),
            }
        }))
        .await?;

        let order = pieces.iter().map(|(node, _)| node.clone()).collect();
        let mut snapshot = Self {
            version: request.at_least.unwrap_or_default().into(),
            run: 0,
            schema: Arc::default(),
            nodes: BTreeMap::new(),
            order,
            overlay: BTreeMap::new(),
        };
        for (node, start, stream) in opened {
            let frozen_history = start.frozen_history;
            if [0, topology.history().0].contains(&frozen_history) {
                lineage.admit(client, topology, start.sighting).await?;
            } else {
                snapshot.version.history = History(frozen_history);
                snapshot.run = start.sighting.unwrap_or_default().run;
            }
            let lsn = Lsn(start.lsn);
            snapshot.version.lsn = snapshot.version.lsn.max(lsn).max(Lsn(start.observed_lsn));
            widen(&mut snapshot.schema, start.schema.unwrap_or_default());
            snapshot.nodes.insert(
                node,
                NodeSnapshot { lsn, frozen_history, stream, assembler: Assembler::default() },
            );
        }
        Ok(snapshot)
    }

    /// Fills the overlay. False if the changes in between do not fit one.
    async fn align(
        &mut self,
        client: &Client,
        topology: &Topology,
        pieces: &[(String, Span)],
        lineage: &mut Lineage,
    ) -> Result<bool, AttemptError> {
        let target = Position::end_of(self.version.lsn);
        let behind: Vec<_> = (pieces.iter())
            .filter(|(node, _)| self.nodes[node].lsn < self.version.lsn)
            .map(|(node, span)| {
                let after = Some(Position::end_of(self.nodes[node].lsn).into());
                let watched = pb::WatchedSpan { span: Some(span.clone().into()), after, repair: 0 };
                Piece { node: node.clone(), watched, repaired: 0 }
            })
            .collect();
        if behind.is_empty() {
            return Ok(true);
        }
        let request = pb::WatchRequest {
            history: self.version.history.0,
            mode: pb::WatchMode::Patches.into(),
            run: self.run,
            eager_progress: true,
            ..Default::default()
        };
        let mut follower = Follower::open(client.link(), topology, &request, behind).await?;
        let mut bytes = 0;
        loop {
            match follower.next().await? {
                FollowEvent::Step(mut step) => {
                    let mut events = step.events.split_through(target);
                    bytes += events.bytes().len();
                    if bytes > OVERLAY_BYTES_MAX
                        || events.frames().any(|frame| frame.is_table_wide())
                    {
                        return Ok(false);
                    }
                    while let Some(event) = events.pop_front() {
                        let key = event.first().map_or(&[][..], |frame| frame.key());
                        self.overlay.insert(key.to_vec().into(), event);
                    }
                    if step.through >= target {
                        return Ok(true);
                    }
                }
                FollowEvent::Schemas(schemas) => {
                    for schema in schemas.into_iter().filter_map(|table| table.schema) {
                        widen(&mut self.schema, schema);
                    }
                }
                FollowEvent::Resyncs(_) => return Ok(false),
                FollowEvent::Alters(alters) => {
                    if alters.iter().any(|it| Position::from(it.at.unwrap_or_default()) <= target) {
                        return Ok(false);
                    }
                }
                FollowEvent::Repairs(repairs) => {
                    if repairs.iter().any(|repair| repair.after < target.lsn.0) {
                        return Ok(false);
                    }
                }
                FollowEvent::Sighting(new) => lineage.admit(client, topology, Some(new)).await?,
                // Another node has vouched for the target.
                FollowEvent::Unobserved(_) | FollowEvent::Heartbeat => {}
            }
        }
    }

    /// The next rows, or `None` after the last. A batch may be empty.
    pub async fn next(&mut self) -> Result<Option<Batch>, AttemptError> {
        while let Some(node) = self.order.front() {
            let pinned = self.nodes.get_mut(node).ok_or(Malformed("snapshot"))?;
            match next_part(&mut pinned.stream)
                .await
                .map_err(|status| AttemptError::node(node, status))?
            {
                Part::Rows(piece) => {
                    return Ok(Some(patch(pinned.assembler.push(piece)?, &mut self.overlay)));
                }
                Part::SpanEnd(_) => _ = self.order.pop_front(),
                Part::Start(_) => return Err(Malformed("snapshot").into()),
            }
        }
        let mut rest = BatchBuilder::default();
        while !rest.is_full()
            && let Some((_, event)) = self.overlay.pop_first()
        {
            copy_unless_deleted(&event, &mut rest);
        }
        Ok(Some(rest.finish()).filter(|rest| !rest.is_empty()))
    }
}

fn copy_unless_deleted(event: &Batch, rows: &mut BatchBuilder) {
    event.frames().filter(|frame| frame.op() != Op::Delete).for_each(|frame| rows.copy(frame));
}

/// Applies the overlay's events up to the last key of `rows`, and removes them from it.
fn patch(rows: Batch, overlay: &mut BTreeMap<Key, Batch>) -> Batch {
    let first_changed = overlay.first_key_value().map(|(key, _)| &*key.0);
    if first_changed.zip(rows.last()).is_none_or(|(changed, last)| changed > last.key()) {
        return rows;
    }
    let mut patched = BatchBuilder::default();
    for row in rows.frames() {
        let mut superseded = false;
        while let Some(change) =
            overlay.first_entry().filter(|change| *change.key().0 <= *row.key())
        {
            superseded = *change.key().0 == *row.key();
            copy_unless_deleted(&change.remove(), &mut patched);
        }
        if !superseded {
            patched.copy(row);
        }
    }
    patched.finish()
}

#[cfg(test)]
mod tests {
    use watchd_proto::Header;

    use super::*;

    fn batch(frames: &[(Op, u8)]) -> Batch {
        let mut builder = BatchBuilder::default();
        for (op, key) in frames {
            builder.push(Header { op: *op, ..Header::default() }, &[*key], &[]);
        }
        builder.finish()
    }

    #[test]
    fn the_overlay_inserts_replaces_and_deletes_in_key_order() {
        let events =
            [(Op::Insert, 1), (Op::Update, 2), (Op::Delete, 3), (Op::Delete, 6), (Op::Insert, 9)];
        let mut overlay =
            events.iter().map(|event| (vec![event.1].into(), batch(&[*event]))).collect();
        let patched = patch(batch(&[(Op::Row, 2), (Op::Row, 4), (Op::Row, 6)]), &mut overlay);
        assert_eq!(patched, batch(&[(Op::Insert, 1), (Op::Update, 2), (Op::Row, 4)]));
        assert_eq!(overlay.into_keys().collect::<Vec<_>>(), [Key::from(vec![9])]);
    }
}
