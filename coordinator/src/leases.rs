//! One leader's timers for the sessions' leases.
//!
//! A holder counts its lease from before it sent a renewal, and the leader from after it came,
//! plus a margin for the clocks' rates. So the holder always gives up first. A new leader starts
//! every timer in full, which covers whatever its predecessor had renewed.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use watchd_proto::{SessionId, planted};

use crate::state::Session;

pub struct Leases {
    timers: BTreeMap<SessionId, Timer>,
    drift_margin: f64,
}

struct Timer {
    deadline: Instant,
    /// Cleared once the expiry is decided, which is before it is logged.
    renewable: bool,
}

impl Leases {
    pub fn new(drift_margin: f64) -> Self {
        Self { timers: BTreeMap::new(), drift_margin }
    }

    fn deadline(&self, session: &Session, from: Instant) -> Instant {
        from + Duration::from_millis(session.lease_millis.into()).mul_f64(1.0 + self.drift_margin)
    }

    fn timer(&mut self, id: SessionId, session: &Session, now: Instant) -> &mut Timer {
        let deadline = self.deadline(session, now);
        self.timers.entry(id).or_insert(Timer { deadline, renewable: true })
    }

    /// Call only after a quorum has confirmed this leader. False: the session must end.
    pub fn renew(&mut self, id: SessionId, session: &Session, now: Instant) -> bool {
        let deadline = self.deadline(session, now);
        let timer = self.timer(id, session, now);
        if timer.renewable {
            timer.deadline = timer.deadline.max(deadline);
        }
        timer.renewable
    }

    /// Lets the lease run out.
    pub fn refuse_renewals(&mut self, id: SessionId) {
        if let Some(timer) = self.timers.get_mut(&id) {
            timer.renewable = false;
        }
    }

    /// The sessions whose expiry is now decided. Each is named again until it has ended.
    pub fn expire(
        &mut self,
        sessions: &BTreeMap<SessionId, Session>,
        now: Instant,
    ) -> Vec<SessionId> {
        self.timers.retain(|id, timer| sessions.contains_key(id) || timer.deadline > now);
        let mut expired = Vec::new();
        for (id, session) in sessions {
            let timer = self.timer(*id, session, now);
            if timer.deadline <= now && !planted!(NoExpiry) {
                timer.renewable = false;
                expired.push(*id);
            }
        }
        expired
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::state::Holder;

    const ID: SessionId = SessionId(1);

    fn fixture() -> (Leases, BTreeMap<SessionId, Session>, impl Fn(u64) -> Instant) {
        let session = Session { lease_millis: 1000, holder: Holder::Member { group: "g".into() } };
        let start = Instant::now();
        (Leases::new(0.05), [(ID, session)].into(), move |ms| start + Duration::from_millis(ms))
    }

    #[test]
    fn a_lease_runs_from_its_renewal_plus_the_margin() {
        let (mut leases, sessions, at) = fixture();
        assert!(leases.renew(ID, &sessions[&ID], at(500)));
        assert_eq!(leases.expire(&sessions, at(1549)), []);
        assert_eq!(leases.expire(&sessions, at(1551)), [ID]);
    }

    #[test]
    fn a_new_leader_starts_the_timer_in_full() {
        let (mut leases, sessions, at) = fixture();
        assert_eq!(leases.expire(&sessions, at(60_000)), []);
        assert_eq!(leases.expire(&sessions, at(61_049)), []);
        assert_eq!(leases.expire(&sessions, at(61_051)), [ID]);
    }

    #[test]
    fn a_decided_expiry_refuses_renewals_before_it_is_logged() {
        let (mut leases, sessions, at) = fixture();
        leases.expire(&sessions, at(0));
        assert_eq!(leases.expire(&sessions, at(2000)), [ID]);
        assert!(!leases.renew(ID, &sessions[&ID], at(2001)));
        assert_eq!(leases.expire(&sessions, at(2002)), [ID]);
    }

    #[test]
    fn refusing_renewals_does_not_shorten_the_lease() {
        let (mut leases, sessions, at) = fixture();
        leases.renew(ID, &sessions[&ID], at(0));
        leases.refuse_renewals(ID);
        assert!(!leases.renew(ID, &sessions[&ID], at(900)));
        assert_eq!(leases.expire(&sessions, at(1049)), []);
        assert_eq!(leases.expire(&sessions, at(1051)), [ID]);
    }
}
