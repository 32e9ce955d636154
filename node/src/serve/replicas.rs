//! Finding and pinning the replicas that a request needs, or saying why it must wait.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout_at};
use tonic::Status;
use watchd_net::cluster::Link;
use watchd_proto::transport::HEADWAY_HEADER;
use watchd_proto::{Layout, Lsn, Span, TableId, Version};

use crate::demand::Demand;
use crate::load::{Activity, LoadStatus};
use crate::store::{Frontier, Piece, Pinned, Store};

/// After this the caller is told how far we are, and may try another replica.
const WAIT_MAX: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
pub enum Audience {
    Consumer,
    /// A peer holds a table's progress back by itself, and may be what the hold is waiting for.
    Peer,
}

pub struct LocalReplicas {
    pub store: Arc<Store>,
    pub link: Arc<Link>,
    pub loads: Arc<LoadStatus>,
    pub demand: Demand,
}

pub fn with_headway(mut status: Status, headway: u64) -> Status {
    status.metadata_mut().insert(HEADWAY_HEADER, headway.into());
    status
}

pub fn discarded() -> Status {
    Status::unavailable("its replica has been given up")
}

impl LocalReplicas {
    /// The pieces that cover `span`, or what the node is doing about it.
    /// A refusal from before `at_least` is not final, since its cause may have been mended.
    pub fn pieces_of(&self, span: &Span, at_least: Lsn) -> Result<Vec<Piece>, Status> {
        self.store.replicas().cover(span).ok_or_else(|| self.not_ready(span.table, at_least))
    }

    pub fn not_ready(&self, table: TableId, at_least: Lsn) -> Status {
        let name = self.link.topology().table_by_id(table).map(|(name, _)| name.to_string());
        let name = name.as_deref().unwrap_or("the table");
        let broken = self.store.replicas().broken(table).first().map(|it| it.replica.continuity());
        let cause = broken.and_then(|it| it.broken.clone()?.cause);
        let repair = cause.map(|it| format!(" is being repaired ({it})")).unwrap_or_default();
        let status = match self.loads.activity(table) {
            Some(Activity::Refused(problem, as_of)) if as_of.is_none_or(|at| at >= at_least) => {
                Status::failed_precondition(format!("table {name} cannot be watched: {problem}"))
            }
            Some(Activity::Busy(activity) | Activity::Refused(activity, _)) => {
                Status::unavailable(format!("{name}{repair}: {activity}"))
            }
            None => Status::unavailable(format!("{name}{repair}: it does not have these keys yet")),
        };
        with_headway(status, self.loads.headway())
    }

    /// Until then we might serve rows that a repair has voided.
    pub fn require_revision(&self, revision: u64) -> Result<(), Status> {
        let unheard = || Status::unavailable("it has not heard of the range yet");
        (self.store.frontier().revision >= revision).then_some(()).ok_or_else(unheard)
    }

    /// Pins pieces of one table at or above `at_least`. Also gives the layout of their rows, and a
    /// frontier that has reached them.
    pub async fn pin(
        &self,
        pieces: &[Piece],
        at_least: Version,
        audience: Audience,
    ) -> Result<(Pinned<'_>, Arc<Layout>, Arc<Frontier>), Status> {
        let table = pieces.first().ok_or_else(discarded)?.replica.span.table;
        let mut frontiers = self.store.frontiers();
        let deadline = Instant::now() + WAIT_MAX;
        let mut waiting = None;
        let mut waiter = None;
        loop {
            let frontier = frontiers.borrow_and_update().clone();
            if frontier.history != at_least.history
                || pieces.iter().any(|piece| !piece.replica.is_ready_for(&piece.keys))
            {
                return Err(discarded());
            }
            let reached = frontier.reached(table);
            // Rows from a version that was not observed are pinned again, unless DDL never pauses.
            if audience == Audience::Consumer && frontier.visible(table) == reached {
                waiting
                    .take_if(|it: &mut Pinned<'_>| frontier.observed_from(table, it.lsn) != it.lsn);
            }
            if waiting.is_none() && reached >= at_least.lsn {
                waiting = self.store.pin(pieces)?.filter(|it| it.history == at_least.history);
            }
            // The store can be a batch ahead of the frontier, and further ahead of a held table.
            let shown = match audience {
                Audience::Consumer => frontier.visible(table),
                Audience::Peer => reached,
            };
            if let Some(pinned) = waiting.take_if(|pinned| pinned.lsn <= shown) {
                let layout = frontier.layouts.get(&table).ok_or_else(discarded)?.clone();
                return Ok((pinned, layout, frontier));
            }
            waiter.get_or_insert_with(|| self.demand.add());
            if timeout_at(deadline, frontiers.changed()).await.is_err() {
                let visible = frontier.visible(table);
                let applied = frontier.partly_applied(table);
                let why = match applied {
                    Some(count) => format!("it is storing a large transaction, of which it has {count} changes"),
                    None if visible < reached => {
                        "it is waiting for a schema change of the table to end, and for the coordinators to log it".to_owned()
                    }
                    None => format!("it is at {visible}, and catching up to {}", at_least.lsn),
                };
                let headway =
                    visible.0.wrapping_add(applied.unwrap_or(0)).wrapping_add(self.loads.headway());
                return Err(with_headway(Status::unavailable(why), headway));
            }
        }
    }
}
