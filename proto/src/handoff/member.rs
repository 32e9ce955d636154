//! A member's side of a handoff: what it does next, and whether it may serve.

use crate::{Epoch, Floor, Lease, Moment, Ownership, SessionId, Version, pb, planted};

impl Ownership {
    /// The serve check: whether `member` may answer a read of this range at `now`.
    ///
    /// `serving` is the member's [`HandoffState::serving`], which is set only once its copy has
    /// reached the floor. An answer must pass this both before and after it is read.
    #[inline]
    pub fn may_serve(
        &self,
        member: SessionId,
        serving: Option<Epoch>,
        lease: &Lease,
        now: Moment,
    ) -> bool {
        serving.is_some_and(|epoch| self.is_granted_to(member, epoch)) && lease.is_valid(now)
    }

    /// Whether `member` owns the range under `epoch`, and has not been told to release it.
    /// That is enough for a sink, which its target fences. A cache needs [`Self::may_serve`].
    #[inline]
    pub fn is_granted_to(&self, member: SessionId, epoch: Epoch) -> bool {
        self.owner == Some(member) && !self.releasing && self.epoch == epoch
    }
}

/// What the member should do next. Each may be asked for again, and doing it twice is harmless.
#[derive(Debug, PartialEq)]
pub enum HandoffAction {
    /// Tell the coordinator that the range is loaded.
    Prepare,
    /// Take a barrier, and pass it to [`HandoffState::record_barrier`].
    Barrier(Epoch),
    /// Tell the coordinator that serving has stopped.
    Release(pb::Released),
}

/// One member's progress through the handoffs of one range.
#[derive(Clone, Debug, Default)]
pub struct HandoffState {
    serving: Option<Epoch>,
    /// The last epoch under which any read may have been answered. Equal to `serving`, if that is set.
    pub(super) served: Option<Epoch>,
    /// A barrier begun after this epoch was granted.
    pub(super) barrier: Option<(Epoch, Version)>,
}

impl HandoffState {
    /// The epoch under which the member has reached the floor, and has not stopped serving.
    pub fn serving(&self) -> Option<Epoch> {
        self.serving
    }

    pub fn record_barrier(&mut self, granted: Epoch, version: Version) {
        self.barrier = Some((granted, version));
    }

    /// Stops serving if `range` no longer allows it. Call it before reading the copy's version for
    /// [`Self::decide`], so that this version is at or above all that was served.
    pub fn fence(&mut self, me: SessionId, range: &Ownership) {
        self.serving.take_if(|epoch| !range.is_granted_to(me, *epoch));
    }

    /// `loaded` is the version of the member's copy, once it has one.
    pub fn decide(
        &mut self,
        me: SessionId,
        range: &Ownership,
        loaded: Option<Version>,
    ) -> Option<HandoffAction> {
        self.fence(me, range);
        if range.owner != Some(me) {
            let is_due = range.next == Some(me) && !range.prepared && loaded.is_some();
            return is_due.then_some(HandoffAction::Prepare);
        }
        if range.releasing {
            assert!(self.serving.is_none(), "a member stops serving before it releases");
            let served = loaded.filter(|_| self.served == Some(range.epoch)).map(Into::into);
            let released = pb::Released { range: range.id.0, epoch: range.epoch.0, served };
            return Some(HandoffAction::Release(released));
        }
        if self.serving.is_some() {
            assert_eq!(
                self.served,
                Some(range.epoch),
                "a release must report what is being served"
            );
            return None;
        }
        let loaded = loaded?;
        let floor = match (range.floor, self.barrier) {
            _ if planted!(IgnoredFloor) => loaded,
            (Floor::Version(floor), _) if floor.history == loaded.history => floor,
            (_, Some((epoch, barrier)))
                if epoch == range.epoch && barrier.history >= loaded.history =>
            {
                barrier
            }
            _ => return Some(HandoffAction::Barrier(range.epoch)),
        };
        if loaded >= floor {
            self.serving = Some(range.epoch);
            self.served = self.serving;
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{History, Lsn};

    const ME: SessionId = SessionId(1);

    fn at(lsn: u64) -> Version {
        Version { history: History(1), lsn: Lsn(lsn) }
    }

    fn granted(epoch: u64, floor: Floor) -> Ownership {
        Ownership { epoch: Epoch(epoch), owner: Some(ME), floor, ..Ownership::default() }
    }

    fn released(epoch: u64, served: Option<Version>) -> Option<HandoffAction> {
        Some(HandoffAction::Release(pb::Released {
            range: 0,
            epoch,
            served: served.map(Into::into),
        }))
    }

    #[test]
    fn the_next_owner_prepares_once_loaded_and_does_not_serve() {
        let range = Ownership { next: Some(ME), owner: Some(SessionId(2)), ..Ownership::default() };
        let mut handoff = HandoffState::default();
        assert_eq!(handoff.decide(ME, &range, None), None);
        assert_eq!(handoff.decide(ME, &range, Some(at(5))), Some(HandoffAction::Prepare));
        assert_eq!(handoff.serving, None);
    }

    #[test]
    fn an_owner_serves_from_the_floor_and_stops_before_it_releases() {
        let mut handoff = HandoffState::default();
        let range = granted(7, Floor::Version(at(10)));
        assert_eq!((handoff.decide(ME, &range, Some(at(9))), handoff.serving), (None, None));
        assert_eq!(
            (handoff.decide(ME, &range, Some(at(10))), handoff.serving),
            (None, Some(Epoch(7)))
        );
        let range = Ownership { releasing: true, ..range };
        assert_eq!(
            (handoff.decide(ME, &range, Some(at(12))), handoff.serving),
            (released(7, Some(at(12))), None)
        );
    }

    #[test]
    fn an_owner_that_never_reached_its_floor_vouches_for_no_version() {
        let range = Ownership { releasing: true, ..granted(7, Floor::NeedsBarrier) };
        assert_eq!(HandoffState::default().decide(ME, &range, Some(at(3))), released(7, None));
    }

    #[test]
    fn a_range_regained_needs_a_barrier_of_its_own() {
        let mut handoff = HandoffState::default();
        let range = granted(7, Floor::NeedsBarrier);
        assert_eq!(handoff.decide(ME, &range, Some(at(9))), Some(HandoffAction::Barrier(Epoch(7))));
        handoff.record_barrier(Epoch(7), at(10));
        assert_eq!((handoff.decide(ME, &range, Some(at(9))), handoff.serving), (None, None));
        assert_eq!(
            (handoff.decide(ME, &range, Some(at(10))), handoff.serving),
            (None, Some(Epoch(7)))
        );

        let regained = granted(9, Floor::NeedsBarrier);
        assert_eq!(
            (handoff.decide(ME, &regained, Some(at(99))), handoff.serving),
            (Some(HandoffAction::Barrier(Epoch(9))), None)
        );
    }

    #[test]
    fn a_floor_of_another_history_proves_nothing() {
        let loaded = Version { history: History(2), lsn: Lsn(99) };
        let action =
            HandoffState::default().decide(ME, &granted(7, Floor::Version(at(10))), Some(loaded));
        assert_eq!(action, Some(HandoffAction::Barrier(Epoch(7))));
    }
}
