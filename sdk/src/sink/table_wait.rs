//! A sink that cannot start until one of its tables is fixed.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};
use watchd_net::cluster::Session;
use watchd_proto::pb::open_session_request::Role;
use watchd_proto::pb::renew_request::Report;
use watchd_proto::{Table, TableName, Topology, pb};

use super::{SinkRecord, predecessor};
use crate::error::AttemptError;
use crate::stream::refusal::is_absence;
use crate::{Client, Error};

/// How often a refused table is asked for again. Each time costs the source a barrier.
pub const REFUSAL_PAUSE: Duration = Duration::from_secs(2);

/// Shows operators why the sink waits, until it is closed or dropped.
#[derive(Default)]
pub struct TableWait {
    /// `None` until the sink has had to wait.
    reason: Option<String>,
    session: Option<(DropGuard, JoinHandle<()>)>,
}

/// The table of that name, or else the last one that had it.
pub fn latest<'a>(topology: &'a Topology, name: &TableName) -> Result<&'a Table, Error> {
    let ended = || Some(&topology.ended.iter().rfind(|(ended, _)| ended == name)?.1);
    let table = topology.tables.get(name).or_else(ended);
    table.ok_or_else(|| Error::Unavailable(format!("the cluster does not know {name}")))
}

impl TableWait {
    /// Returns a topology that has all of the sink's tables. With `takes_ended`, one that has ended
    /// will do, since its log may have events left. `limit` bounds the wait for a refused one.
    pub async fn for_tables(
        &mut self,
        record: &SinkRecord,
        role: &pb::MemberRole,
        takes_ended: bool,
        limit: Option<Duration>,
    ) -> Result<Arc<Topology>, Error> {
        let client = &record.client;
        let selections = record.tables.clone();
        let mut retry = client.retry();
        let began = Instant::now();
        loop {
            let mut topologies = client.link().topologies();
            let refusal = match client.resolve(&Vec::from_iter(&selections)).await {
                Ok((topology, _)) => return Ok(topology),
                Err(AttemptError::Fatal(error)) if is_absence(client, &selections, &error) => error,
                Err(failure) => {
                    match retry.pause_after(client.link(), failure).await {
                        // Like a sink that has started, one that waits outlasts outages.
                        Err(Error::Unavailable(why)) if self.has_begun() && limit.is_none() => {
                            tracing::warn!("{why}");
                        }
                        paused => paused?,
                    }
                    continue;
                }
            };
            check_names(record, role).await?;
            // The sink has no position yet, so it could never tell what it had missed while it waited.
            let keeps_history = role.sink.as_ref().is_some_and(|sink| sink.keeps_history);
            if keeps_history && !record.has_position().await? {
                return Err(refusal);
            }
            let topology = client.link().topology();
            let names = record.table_names()?;
            if takes_ended && names.iter().all(|name| latest(&topology, name).is_ok()) {
                return Ok(topology);
            }
            if let Some(limit) = limit.filter(|limit| began.elapsed() > *limit) {
                return Err(Error::Unavailable(format!("no headway for {limit:?}: {refusal}")));
            }
            self.announce(client, role, refusal.to_string()).await;
            _ = timeout(REFUSAL_PAUSE, topologies.changed()).await;
            retry.note_headway();
        }
    }

    pub fn has_begun(&self) -> bool {
        self.reason.is_some()
    }

    pub async fn close(&mut self) {
        if let Some((guard, task)) = self.session.take() {
            drop(guard);
            _ = task.await;
        }
    }

    async fn announce(&mut self, client: &Client, role: &pb::MemberRole, reason: String) {
        if self.reason.as_ref() != Some(&reason) {
            tracing::warn!("{reason}; waiting until that is mended");
        } else if self.session.as_ref().is_some_and(|(_, task)| !task.is_finished()) {
            return;
        }
        let sink = role.sink.clone().map(|sink| pb::SinkRole { refusal: reason.clone(), ..sink });
        let role = Role::Member(pb::MemberRole { sink, ..role.clone() });
        self.reason = Some(reason);
        // The next round tries again.
        let opened = Session::open(client.link(), &predecessor::own_address(), role, 0).await;
        self.session = opened.ok().map(|session| {
            let closing = CancellationToken::new();
            (
                closing.clone().drop_guard(),
                tokio::spawn(keep_open(client.clone(), session, closing)),
            )
        });
    }
}

/// A table that the cluster does not know is a misspelt name, unless this sink has run before.
async fn check_names(record: &SinkRecord, role: &pb::MemberRole) -> Result<(), Error> {
    let work = role.sink.as_ref().map(|sink| sink.work);
    if Some(record.recall().await?.work) == work {
        return Ok(());
    }
    let topology = record.client.link().topology();
    for name in record.table_names()? {
        if !topology.tables.contains_key(&name) && !topology.refused.contains_key(&name) {
            record.client.table(&name.to_string()).await?;
        }
    }
    Ok(())
}

async fn keep_open(client: Client, session: Session, closing: CancellationToken) {
    let never = Notify::new();
    let report = || Report::Member(pb::MemberReport::default());
    closing.run_until_cancelled(session.keep_alive(client.link(), &never, report)).await;
    // If this fails, the session expires.
    _ = session.close(client.link()).await;
}
