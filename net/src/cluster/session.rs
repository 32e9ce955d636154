//! A session and its lease, for nodes and caches alike.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;
use tonic::{Code, Status};
use watchd_proto::pb::open_session_request::Role;
use watchd_proto::pb::renew_request::Report;
use watchd_proto::{Lease, SessionId, pb};

use super::link::{CALL_TIMEOUT, Link};
use crate::clock;

const RETRY_PAUSE: Duration = Duration::from_millis(50);

/// Its lease ends when it is dropped.
pub struct Session {
    pub id: SessionId,
    pub lease: Arc<Lease>,
    length: Duration,
    renewal: Duration,
}

impl Session {
    pub async fn open(
        link: &Link,
        address: &str,
        role: Role,
        highest_seen: u64,
    ) -> Result<Self, Status> {
        let request =
            &pb::OpenSessionRequest { address: address.to_owned(), highest_seen, role: Some(role) };
        let sent = clock::now();
        let opened = link
            .call_leader(CALL_TIMEOUT, |mut leader| async move {
                leader.open_session(request.clone()).await
            })
            .await?;
        let length = Duration::from_millis(opened.lease_millis.into());
        let renewal = Duration::from_millis(opened.renew_millis.into());
        let session =
            Self { id: SessionId(opened.session), lease: Arc::default(), length, renewal };
        session.lease.extend(sent, length);
        Ok(session)
    }

    pub fn lease_used_percent(&self) -> u32 {
        self.lease.used_percent(clock::now(), self.length)
    }

    /// Renews the lease, early when `renew_now` is notified. Returns when the session has ended.
    pub async fn keep_alive(&self, link: &Link, renew_now: &Notify, report: impl Fn() -> Report) {
        loop {
            let request = &pb::RenewRequest { session: self.id.0, report: Some(report()) };
            let sent = clock::now();
            let renew = link.call_leader(self.length / 3, |mut leader| async move {
                leader.renew(request.clone()).await
            });
            match renew.await {
                Ok(_) => {
                    self.lease.extend(sent, self.length);
                    _ = tokio::time::timeout(self.renewal, renew_now.notified()).await;
                }
                Err(status) if status.code() == Code::NotFound => return,
                Err(status) if crate::denial(&status).is_some() => {
                    tracing::warn!("the lease is not being renewed: {}", status.message());
                    tokio::time::sleep(self.renewal).await;
                }
                Err(_) => tokio::time::sleep(RETRY_PAUSE).await,
            }
        }
    }

    /// Gives up the lease, then says so. If that fails, the session expires instead.
    pub async fn close(self, link: &Link) -> Result<(), Status> {
        let request = pb::CloseSessionRequest { session: self.id.0 };
        drop(self);
        link.call_leader(
            CALL_TIMEOUT,
            |mut leader| async move { leader.close_session(request).await },
        )
        .await?;
        Ok(())
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.lease.end();
    }
}
