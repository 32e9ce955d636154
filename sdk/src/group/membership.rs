//! Keeps this process in its group, one session after another. Caches and sinks share it.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;
use tonic::Code;
use watchd_net::cluster::{CALL_TIMEOUT, Session};
use watchd_proto::pb::handoff_request::Step;
use watchd_proto::pb::open_session_request::Role;
use watchd_proto::pb::renew_request::Report;
use watchd_proto::{GroupMap, SessionId, pb};

use super::Router;
use crate::error::AttemptError;
use crate::{Client, Error};

const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// What a member does with the ranges that it is given.
pub trait RangeHandler: Send + Sync {
    /// What the handler keeps for one session, and drops when that ends.
    type SessionState: Default + Send;
    /// Whether a member that leaves must keep its ranges until their next owners have loaded them.
    const WAITS_FOR_HANDOFF: bool;

    fn apply_map(
        &self,
        session: &Session,
        map: &Arc<GroupMap>,
        state: &mut Self::SessionState,
    ) -> Result<(), Error>;

    fn report(&self) -> pb::MemberReport;

    /// Called when the member has no session, or no map for a new one.
    fn deactivate(&self, why: Inactive);
}

/// Why a member has no ranges.
pub enum Inactive {
    Joining,
    Lapsed,
    Left,
}

pub struct Membership<H> {
    pub client: Client,
    pub address: String,
    pub role: pb::MemberRole,
    pub router: Router,
    pub handler: H,
    /// An epoch that the member knows of from elsewhere. The epochs that it is granted will be higher.
    pub highest_seen: u64,
    /// Cancelled when the application leaves, or an operator evicts the member.
    pub leaving: CancellationToken,
}

pub async fn report(client: &Client, session: SessionId, step: Step) -> Result<(), tonic::Status> {
    let request = pb::HandoffRequest { session: session.0, step: Some(step) };
    client
        .link()
        .call_leader(CALL_TIMEOUT, |mut leader| async move { leader.handoff(request).await })
        .await?;
    Ok(())
}

impl<H: RangeHandler> Membership<H> {
    pub async fn open_session(&self) -> Result<Session, AttemptError> {
        let link = self.client.link();
        let revision = self.router.maps.borrow().as_ref().map_or(0, |map| map.revision);
        let role = Role::Member(self.role.clone());
        let highest_seen = revision.max(link.topology().revision).max(self.highest_seen);
        let opened = Session::open(link, &self.address, role, highest_seen);
        opened.await.map_err(|status| match status.code() {
            Code::FailedPrecondition | Code::InvalidArgument => {
                Error::Invalid(status.message().into()).into()
            }
            _ => AttemptError::leader(&status),
        })
    }

    /// Returns once the member has left.
    pub async fn run(self, mut session: Session) -> Result<(), Error> {
        let link = self.client.link();
        let never = Notify::new();
        loop {
            let left = tokio::select! {
                () = session.keep_alive(link, &never, || self.report(&session)) => None,
                () = self.follow_group(&session) => None,
                handed_off = self.hand_off(session.id) => Some(handed_off),
            };
            self.handler.deactivate(if self.leaving.is_cancelled() {
                Inactive::Left
            } else {
                Inactive::Lapsed
            });
            // Also after a refused renewal: the others need not wait for the lease to run out.
            let closed = session.close(link).await;
            if let Some(handed_off) = left {
                return handed_off
                    .and(closed.map_err(|status| Error::Unavailable(status.message().into())));
            }
            let Some(next) = self.leaving.run_until_cancelled(self.rejoin()).await else {
                self.handler.deactivate(Inactive::Left);
                return Err(Error::Unavailable(
                    "left with no handoff: the session had ended".into(),
                ));
            };
            session = next;
            self.handler.deactivate(Inactive::Joining);
        }
    }

    fn report(&self, session: &Session) -> Report {
        let lease_used_percent = session.lease_used_percent();
        Report::Member(pb::MemberReport { lease_used_percent, ..self.handler.report() })
    }

    async fn rejoin(&self) -> Session {
        tracing::warn!(group = self.role.group, "the session has ended: joining again");
        self.client.instruments().sessions_lost.with_label_values(&[&self.role.group]).inc();
        let mut retry = self.client.retry();
        loop {
            match self.open_session().await {
                Ok(session) => return session,
                Err(failure) => {
                    if let Err(error) = retry.pause_after(self.client.link(), failure).await {
                        tracing::warn!(group = self.role.group, "cannot join: {error}");
                        tokio::time::sleep(CALL_TIMEOUT).await;
                    }
                }
            }
        }
    }

    /// Once asked to leave, returns when we own nothing more.
    async fn hand_off(&self, me: SessionId) -> Result<(), Error> {
        self.leaving.cancelled().await;
        if !H::WAITS_FOR_HANDOFF {
            return Ok(());
        }
        let limit = self.client.timeout();
        let late =
            |_| Error::Unavailable(format!("left, but no range was handed off for {limit:?}"));
        let announce = async {
            while report(&self.client, me, Step::Leave(true)).await.is_err() {
                tokio::time::sleep(RETRY_PAUSE).await;
            }
        };
        tokio::time::timeout(limit, announce).await.map_err(late)?;
        let owned = |map: &Option<Arc<GroupMap>>| {
            let map = map.as_ref()?;
            let count = map.ranges.values().filter(|range| range.owner == Some(me)).count();
            map.members.get(&me)?.leaving.then_some(count)
        };
        let mut maps = self.router.maps.clone();
        let mut left = usize::MAX;
        while left > 0 {
            let fewer = maps.wait_for(|map| owned(map).is_some_and(|count| count < left));
            left = tokio::time::timeout(limit, fewer)
                .await
                .map_err(late)?
                .ok()
                .and_then(|map| owned(&map))
                .unwrap_or(0);
        }
        Ok(())
    }

    /// Returns when the map shows that the session has ended.
    async fn follow_group(&self, session: &Session) {
        let mut state = H::SessionState::default();
        let mut maps = self.router.maps.clone();
        maps.mark_changed();
        while maps.changed().await.is_ok() {
            let Some(map) =
                maps.borrow_and_update().clone().filter(|map| map.revision > session.id.0)
            else {
                continue;
            };
            match map.members.get(&session.id) {
                None => return,
                Some(me) if me.leaving && !self.leaving.is_cancelled() => {
                    tracing::warn!(group = self.role.group, "an operator has evicted this member");
                    self.leaving.cancel();
                }
                Some(_) => {}
            }
            if let Err(error) = self.handler.apply_map(session, &map, &mut state) {
                return tracing::warn!(group = self.role.group, "cannot load a range: {error}");
            }
        }
    }
}
