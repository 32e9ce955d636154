//! A table's rows at one version, in key order, from nodes that are each at their own.
//!
//! Every node first pins a snapshot. The newest of their versions is the target. The events that
//! take the others there are collected by key, and laid over their rows as those stream past.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use futures::future::try_join_all;
use watchd_net::cluster::{Retry, within};
use watchd_proto::{
    Batch, BatchBuilder, History, Key, KeyRange, Lsn, Malformed, Op, Position, Table, TableId,
    Topology, Version, pb,
};

use super::follow::{FollowEvent, Follower, Piece};
use super::lineage::Lineage;
use super::node_snapshot::{ANSWER_TIMEOUT, NodeSnapshot};
use super::{Route, by_node, route, route_by, widen};
use crate::Client;
use crate::error::AttemptError;

/// Past this, the nodes are asked again, for snapshots that hold those changes.
const OVERLAY_BYTES_MAX: usize = 32 << 20;

/// Which rows will do.
#[derive(Clone, Copy)]
pub struct Wanted<'a> {
    /// Inclusive. With zero, frozen rows may be of an earlier history.
    pub at_least: Lsn,
    /// Only for the nodes' metrics.
    pub reason: pb::Reason,
    /// Whether the rows from before a schema change or a repair that is under way will do.
    pub takes_frozen: bool,
    pub filter: &'a pb::Filter,
    /// An index finds the rows, so each node may be able to give them in one answer.
    pub is_lookup: bool,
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

/// Through as few nodes as it can, and first the one in this process: rows from one need no aligning.
fn route_lookup(
    client: &Client,
    topology: &Topology,
    (table, keys): (&Table, &KeyRange),
    retry: &Retry,
) -> Result<Vec<Route>, AttemptError> {
    let local = client.link().local().filter(|local| local.is_fed(topology));
    let mut chosen = Vec::from_iter(local.as_ref().map(|local| local.name()));
    route_by(table, keys, |replicas| {
        let known = chosen.iter().filter_map(|node| replicas.iter().find(|it| it == node));
        let node = retry.choose_replica(topology, known.chain(replicas))?;
        chosen.extend((!chosen.contains(&node)).then_some(node));
        Some(node)
    })
}

impl Snapshot {
    /// The ranges of keys must be sorted and disjoint.
    pub async fn open(
        client: &Client,
        topology: &Topology,
        (table, keys): (&Table, &[KeyRange]),
        Wanted { mut at_least, mut reason, takes_frozen, filter, is_lookup }: Wanted<'_>,
        retry: &Retry,
        lineage: &mut Lineage,
    ) -> Result<Self, AttemptError> {
        let mut pieces = Vec::new();
        for keys in keys {
            pieces.extend(match is_lookup {
                true => route_lookup(client, topology, (table, keys), retry)?,
                false => route(topology, table, keys, retry)?,
            });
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
                filter: filter.or_none().cloned(),
            };
            let asked = (&request, is_lookup && frozen == pb::Frozen::Allowed);
            let pieces = (table.id, &*pieces);
            let mut snapshot = Self::pin(client, topology, pieces, asked, lineage).await?;
            reason = pb::Reason::Unspecified;
            let histories =
                BTreeSet::from_iter(snapshot.nodes.values().map(|it| it.start.frozen_history));
            let is_frozen = histories != [0].into();
            if histories.len() == 1
                && (snapshot.is_aligned()
                    || Box::pin(snapshot.align(client, topology, (pieces, filter), lineage))
                        .await?)
            {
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
        (table, pieces): (TableId, &[Route]),
        (request, is_lookup): (&pb::SnapshotRequest, bool),
        lineage: &mut Lineage,
    ) -> Result<Self, AttemptError> {
        let nodes = by_node(pieces.iter().map(|route| (route.node.clone(), route)));
        let opened = try_join_all(nodes.into_iter().map(|(node, routes)| async move {
            let request = || pb::SnapshotRequest {
                spans: routes.iter().map(|route| route.span(table)).collect(),
                revision: routes.iter().map(|route| route.repaired).max().unwrap_or(0),
                ..request.clone()
            };
            let at = (client.link(), topology, &*node);
            let open = async {
                if is_lookup && let Some(found) = NodeSnapshot::look_up(at, request()).await? {
                    return Ok(found);
                }
                Box::pin(NodeSnapshot::stream(at, request())).await
            };
            match within(ANSWER_TIMEOUT, open).await {
                Ok(opened) => Ok((node, opened)),
                Err(status) => Err(AttemptError::node(&node, status)),
            }
        }))
        .await?;

        let order = pieces.iter().map(|route| route.node.clone()).collect();
        let mut snapshot = Self {
            version: request.at_least.unwrap_or_default().into(),
            run: 0,
            schema: Arc::default(),
            nodes: BTreeMap::new(),
            order,
            overlay: BTreeMap::new(),
        };
        for (node, opened) in opened {
            let start = &opened.start;
            let frozen_history = start.frozen_history;
            if [0, topology.history().0].contains(&frozen_history) {
                lineage.admit(client, topology.history(), start.sighting).await?;
            } else {
                snapshot.version.history = History(frozen_history);
                snapshot.run = start.sighting.unwrap_or_default().run;
            }
            let lsn = Lsn(start.lsn);
            snapshot.version.lsn = snapshot.version.lsn.max(lsn).max(Lsn(start.observed_lsn));
            if opened.schema.columns.len() > snapshot.schema.columns.len() {
                snapshot.schema = opened.schema.clone();
            }
            snapshot.nodes.insert(node, opened);
        }
        Ok(snapshot)
    }

    fn is_aligned(&self) -> bool {
        self.nodes.values().all(|node| node.start.lsn == self.version.lsn.0)
    }

    /// Fills the overlay. False if the changes in between do not fit one.
    async fn align(
        &mut self,
        client: &Client,
        topology: &Topology,
        ((table, pieces), filter): ((TableId, &[Route]), &pb::Filter),
        lineage: &mut Lineage,
    ) -> Result<bool, AttemptError> {
        let target = Position::end_of(self.version.lsn);
        let behind = pieces.iter().filter_map(|route| {
            let after = Position::end_of(Lsn(self.nodes[&route.node].start.lsn));
            let span = Some(route.span(table));
            let watched = pb::WatchedSpan { span, after: Some(after.into()), repair: 0 };
            (after < target).then(|| Piece { node: route.node.clone(), watched, repaired: 0 })
        });
        let behind = Vec::from_iter(behind);
        let request = pb::WatchRequest {
            history: self.version.history.0,
            mode: pb::WatchMode::Patches.into(),
            run: self.run,
            eager_progress: true,
            filters: filter.or_none().map(|it| (table.0, it.clone())).into_iter().collect(),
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
                FollowEvent::Sighting(new) => {
                    lineage.admit(client, self.version.history, Some(new)).await?
                }
                // Another node has vouched for the target.
                FollowEvent::Unobserved(_) | FollowEvent::Heartbeat => {}
            }
        }
    }

    /// The next rows, or `None` after the last. A batch may be empty.
    pub async fn next(&mut self) -> Result<Option<Batch>, AttemptError> {
        while let Some(node) = self.order.front() {
            let pinned = self.nodes.get_mut(node).ok_or(Malformed("snapshot"))?;
            match pinned.next().await.map_err(|status| AttemptError::node(node, status))? {
                Some(rows) => return Ok(Some(patch(rows, &mut self.overlay))),
                None => _ = self.order.pop_front(),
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
