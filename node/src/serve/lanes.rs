//! Which logs a watch reads, and whether their repairs apply to its copy.

use std::sync::Arc;

use tonic::Status;
use watchd_proto::pb::{Reason, WatchMode};
use watchd_proto::{History, KeyRange, Lsn, Position, Span, pb};

use super::replicas::LocalReplicas;
use crate::store::{Continuity, Piece, repairs_of};

/// A log to read, for some keys.
pub struct LanePlan {
    pub piece: Piece,
    /// The plan is void once the replica has another.
    pub continuity: Arc<Continuity>,
    /// Those that lie ahead, or that the watch is in.
    pub repairs: Vec<pb::RepairWindow>,
}

pub enum Refusal {
    Resync(pb::Cause),
    Later(Status),
}

/// One span of a request.
pub struct Wanted<'a> {
    pub request: &'a pb::WatchRequest,
    pub span: Span,
    pub after: Position,
    /// The id of the repair that the copy is in, or zero.
    pub repair: u64,
}

impl Wanted<'_> {
    pub fn plan(&self, local: &LocalReplicas) -> Result<Vec<LanePlan>, Refusal> {
        let pieces = self.pieces(local)?;
        let mut plans =
            pieces.into_iter().map(|piece| self.admit(piece)).collect::<Result<Vec<_>, _>>()?;
        // Only the topology knows why an id has ended, and the caller needs that to go on.
        let topology = local.link.topology();
        for repair in plans.iter_mut().flat_map(|it| &mut it.repairs).filter(|it| it.is_final) {
            let successor = topology
                .ended_by_id(self.span.table)
                .and_then(|(name, _)| topology.tables.get(name));
            repair.cause = successor.map(|table| table.cause.clone()).or(repair.cause.take());
        }
        Ok(plans)
    }

    fn pieces(&self, local: &LocalReplicas) -> Result<Vec<Piece>, Refusal> {
        let replicas = local.store.replicas();
        let Span { table, keys } = &self.span;
        let history = History(self.request.history);
        let current = local.store.frontier().history;
        let topology = local.link.topology();
        let has_ended = topology.ended_by_id(*table).is_some();
        let reads_past = match history == current {
            true => has_ended && self.request.mode() != WatchMode::Unspecified,
            false => history < current && self.request.mode() >= WatchMode::Patches,
        };
        // After a failover the caller goes on in the present history, once it has heard of that.
        if history != current && (!reads_past || topology.branch_of(history).is_some()) {
            return Err(Refusal::Later(Status::unavailable("it is in another history")));
        }
        let mut pieces = Vec::new();
        if reads_past {
            let is_of_history = |it: &Continuity| {
                it.past
                    .as_ref()
                    .is_some_and(|past| past.history == history && past.lost_through.is_none())
            };
            let is_wanted = |Piece { replica, .. }: &&Piece| {
                replica.span.table == *table && is_of_history(&replica.continuity())
            };
            pieces.extend(replicas.past_pieces.iter().filter(is_wanted).cloned());
        } else if let Some(ready) = replicas.cover(&self.span) {
            return Ok(ready);
        } else {
            pieces = replicas.fed(*table);
        }
        cover(keys, pieces).ok_or_else(|| {
            match topology.source.as_ref().and_then(|it| it.cause.clone()) {
                Some(cause) if history < current => Refusal::Resync(cause),
                // The store may have yet to follow the topology.
                _ if has_ended
                    && replicas
                        .loaded
                        .iter()
                        .all(|it| it.span.table != *table || it.continuity().is_former()) =>
                {
                    Refusal::Resync(
                        Reason::SchemaChanged
                            .because("the table has been seeded again, or has gone"),
                    )
                }
                _ => Refusal::Later(local.not_ready(*table, Lsn(0))),
            }
        })
    }

    /// A repair applies only to a copy that the log brings to its base, or that is in that very repair.
    fn admit(&self, piece: Piece) -> Result<LanePlan, Refusal> {
        let continuity = piece.replica.continuity();
        if continuity.rolled_into.0 > self.request.history {
            return Err(Refusal::Later(Status::unavailable("it is in another history")));
        }
        let mode = self.request.mode();
        let mut repairs = repairs_of(&continuity, &piece, self.after);
        repairs.retain(|it| self.request.old || !it.is_quiet);
        let refuse =
            |cause: &Option<pb::Cause>| Err(Refusal::Resync(cause.clone().unwrap_or_default()));
        if let Some(first) =
            repairs.iter().find(|it| !it.is_final).filter(|_| mode < WatchMode::Patches)
        {
            return refuse(&first.cause);
        }
        for repair in repairs.iter().filter(|it| self.after > Position::end_of(Lsn(it.after))) {
            let may_join = mode == WatchMode::Events && repair.missed() != pb::Missed::Any;
            if repair.id != self.repair && !may_join {
                return refuse(&repair.cause);
            }
        }
        if mode == WatchMode::Patches
            && self.repair != 0
            && repairs.iter().all(|it| it.id != self.repair)
        {
            let why = "the node that was sending a repair has failed, and no other has that repair";
            return refuse(&Some(Reason::Reseeded.because(why)));
        }
        let Some(past) = continuity.past.as_ref() else {
            return Ok(LanePlan { piece, continuity, repairs });
        };
        let cause =
            continuity.repairs.last().map(|it| &it.cause).filter(|_| continuity.is_former());
        let cause = cause.or(continuity.broken.as_ref().map(|it| &it.cause)).unwrap_or(&None);
        // A copy from another run of the source may have commits that this log has not.
        if past.run != self.request.run && (self.request.run != 0 || mode == WatchMode::Patches) {
            return refuse(cause);
        }
        if past.is_forked {
            // Any commit may be one that the source has lost, so the last repair begins at once.
            let base = self.after.lsn.0 - u64::from(self.after != Position::end_of(self.after.lsn));
            if repairs.len() > 1 || mode != WatchMode::Patches {
                return refuse(cause);
            }
            repairs.iter_mut().for_each(|it| it.after = it.after.min(base));
        }
        Ok(LanePlan { piece, continuity, repairs })
    }
}

/// The parts of `pieces` within `keys`, if they have all of those. Where two overlap, the later counts.
pub fn cover(keys: &KeyRange, pieces: Vec<Piece>) -> Option<Vec<Piece>> {
    if keys.is_empty() {
        let piece = pieces.into_iter().rfind(|piece| piece.keys.contains(&keys.start.0))?;
        return Some(vec![Piece { keys: keys.clone(), ..piece }]);
    }
    let mut rest = vec![keys.clone()];
    let mut found = Vec::new();
    for piece in pieces.into_iter().rev() {
        let within = rest.iter().filter_map(|keys| keys.intersect(&piece.keys));
        found.extend(within.map(|keys| Piece { keys, replica: piece.replica.clone() }));
        rest = rest.iter().flat_map(|keys| keys.without([&piece.keys])).collect();
    }
    rest.is_empty().then_some(found)
}
