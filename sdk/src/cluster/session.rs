//! A session and its lease, for nodes and caches alike.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio::sync::Notify;
use tonic::{Code, Status};
use watchd_proto::pb::open_session_request::Role;
use watchd_proto::pb::renew_request::Report;
use watchd_proto::{SessionId, pb, planted};

use super::clock::Moment;
use super::link::{CALL_TIMEOUT, Link};

const RETRY_PAUSE: Duration = Duration::from_millis(50);

/// Until when, on this process's clock, nobody else can be given what a session holds.
#[derive(Debug, Default)]
pub struct Lease {
    until: AtomicU64,
}

impl Lease {
    /// `sent` is from before the request left: the leader starts counting later than that.
    pub fn extend(&self, sent: Moment, length: Duration) {
        self.until.fetch_max(sent.plus(length).0, Ordering::SeqCst);
    }

    pub fn holds_at(&self, now: Moment) -> bool {
        now.0 < self.until.load(Ordering::SeqCst) || planted!(PausedOwner)
    }

    /// How long it holds if it is not renewed.
    pub fn remaining(&self) -> Duration {
        Moment(self.until.load(Ordering::SeqCst)).since(Moment::now())
    }

    pub fn used_percent(&self, now: Moment, length: Duration) -> u32 {
        let remaining = Moment(self.until.load(Ordering::SeqCst)).since(now);
        (100.0 - 100.0 * remaining.div_duration_f64(length)) as u32
    }

    pub fn holds(&self) -> bool {
        self.holds_at(Moment::now())
    }
}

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
        let sent = Moment::now();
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
        self.lease.used_percent(Moment::now(), self.length)
    }

    /// Renews the lease, early when `hurry` is notified. Returns when the session has ended.
    pub async fn keep_alive(&self, link: &Link, hurry: &Notify, report: impl Fn() -> Report) {
        loop {
            let request = &pb::RenewRequest { session: self.id.0, report: Some(report()) };
            let sent = Moment::now();
            let renew = link.call_leader(self.length / 3, |mut leader| async move {
                leader.renew(request.clone()).await
            });
            match renew.await {
                Ok(_) => {
                    self.lease.extend(sent, self.length);
                    _ = tokio::time::timeout(self.renewal, hurry.notified()).await;
                }
                Err(status) if status.code() == Code::NotFound => return,
                Err(status) if watchd_net::denial(&status).is_some() => {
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
        self.lease.until.store(0, Ordering::SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lease_counts_from_the_request_and_a_late_answer_cannot_shorten_it() {
        let (lease, length) = (Lease::default(), Duration::from_nanos(100));
        assert!(!lease.holds_at(Moment(1)));
        lease.extend(Moment(50), length);
        lease.extend(Moment(10), length);
        assert!(lease.holds_at(Moment(149)));
        assert!(!lease.holds_at(Moment(150)));
    }
}
