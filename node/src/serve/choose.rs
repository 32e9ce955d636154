//! Which version of a table's rows answers a read: the present one, or the frozen one.

use std::sync::Arc;

use tonic::Status;
use watchd_proto::{Layout, Lsn, Span, Version, pb};

use super::replicas::{Audience, LocalReplicas};
use crate::store::{Piece, Pinned};

pub struct Chosen<'a> {
    pub pinned: Pinned<'a>,
    pub layout: Arc<Layout>,
    /// For each span.
    pub pieces: Vec<Vec<Piece>>,
    /// Without its schema.
    pub start: pb::SnapshotStart,
}

impl LocalReplicas {
    /// `spans` are of one table, and there is at least one.
    pub(super) async fn choose(
        &self,
        spans: &[Span],
        at_least: Version,
        frozen: pb::Frozen,
    ) -> Result<Chosen<'_>, Status> {
        match self.choose_frozen(spans, at_least, frozen) {
            Some(chosen) => Ok(chosen),
            None if frozen == pb::Frozen::Required => Err(Status::unavailable(
                "another node is repairing the table, and this one has no rows from before",
            )),
            None => tokio::select! {
                biased;
                chosen = self.choose_current(spans, at_least) => chosen,
                Some(chosen) = self.await_frozen(spans, at_least, frozen) => Ok(chosen),
            },
        }
    }

    /// The rows from before a hold or a break, if they will do and there are no better.
    fn choose_frozen(
        &self,
        spans: &[Span],
        at_least: Version,
        frozen: pb::Frozen,
    ) -> Option<Chosen<'_>> {
        let store = &self.store;
        let frontier = store.frontier();
        let table = spans[0].table;
        let rows = frontier
            .frozen
            .get(&table)
            .filter(|rows| at_least.lsn == Lsn(0) || rows.version >= at_least)?;
        let is_current = frontier.history == at_least.history
            && frontier.visible(table) == frontier.reached(table)
            && frontier.partly_applied(table).is_none()
            && spans.iter().all(|span| store.replicas().cover(span).is_some());
        if frozen == pb::Frozen::Unspecified || (frozen == pb::Frozen::Allowed && is_current) {
            return None;
        }
        let start = pb::SnapshotStart {
            lsn: rows.version.lsn.0,
            sighting: rows.sighting,
            frozen_history: rows.version.history.0,
            ..Default::default()
        };
        let pieces = spans.iter().map(|span| rows.cover(span)).collect::<Option<_>>()?;
        Some(Chosen { pinned: store.pin_frozen(rows), layout: rows.layout.clone(), pieces, start })
    }

    /// Between two large transactions, a table's rows may be whole too briefly to be pinned.
    async fn await_frozen(
        &self,
        spans: &[Span],
        at_least: Version,
        frozen: pb::Frozen,
    ) -> Option<Chosen<'_>> {
        let mut frontiers = self.store.frontiers();
        while frontiers.changed().await.is_ok() {
            if let Some(chosen) = self.choose_frozen(spans, at_least, frozen) {
                return Some(chosen);
            }
        }
        None
    }

    async fn choose_current(
        &self,
        spans: &[Span],
        at_least: Version,
    ) -> Result<Chosen<'_>, Status> {
        let pieces = spans.iter().map(|span| self.pieces_of(span, at_least.lsn));
        let pieces = pieces.collect::<Result<Vec<_>, _>>()?;
        let (pinned, layout, frontier) =
            self.pin(&pieces.concat(), at_least, Audience::Consumer).await?;
        let start = pb::SnapshotStart {
            lsn: pinned.lsn.0,
            sighting: frontier.sighting(),
            observed_lsn: frontier.observed_from(spans[0].table, pinned.lsn).0,
            ..Default::default()
        };
        Ok(Chosen { pinned, layout, pieces, start })
    }
}
