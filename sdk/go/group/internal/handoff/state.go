// Package handoff has a member's decisions: what it does next for a range, and whether it may serve.
// It has no clock and no connection. docs/handoff.md argues why the decisions are right.
package handoff

import "watchd/group/internal/clock"

// Version is ordered within one history only.
type Version struct{ History, LSN uint64 }

// Ownership is one range as the coordinator has it. A session of zero is nobody.
type Ownership struct {
	ID uint64
	// Epoch rises whenever Owner changes.
	Epoch uint64
	Owner uint64
	// Next is asked to load the range, and IsPrepared once it has.
	Next       uint64
	IsPrepared bool
	// IsReleasing tells Owner to stop serving. It stays set until the epoch rises.
	IsReleasing bool
	// Floor is inclusive: no earlier owner served anything above it. It counts only with HasFloor.
	Floor    Version
	HasFloor bool
}

func (o *Ownership) isGrantedTo(member, epoch uint64) bool {
	return o.Owner == member && !o.IsReleasing && o.Epoch == epoch
}

// MayServe is the serve check, which an answer must pass both before and after it is read.
// serving is the member's [State.Serving].
func (o *Ownership) MayServe(member, serving uint64, lease *Lease, now clock.Moment) bool {
	return serving != 0 && o.isGrantedTo(member, serving) && lease.IsValid(now)
}

// Action is what the member should do next. Each may be asked for again, and doing it twice is harmless.
type Action interface{ isAction() }

// Prepare tells the coordinator that the range is loaded.
type Prepare struct{}

// Barrier takes one, and passes it to [State.RecordBarrier].
type Barrier struct{ Epoch uint64 }

// Release tells the coordinator that serving has stopped. Served is nil if it never began.
type Release struct {
	Epoch  uint64
	Served *Version
}

func (Prepare) isAction() {}
func (Barrier) isAction() {}
func (Release) isAction() {}

// State is one member's progress through the handoffs of one range. No epoch is zero.
type State struct {
	serving uint64
	// served is the last epoch under which any read may have been answered.
	served uint64
	// barrier was begun after barrierEpoch was granted.
	barrier      Version
	barrierEpoch uint64
}

// Serving is the epoch under which the member has reached the floor and not stopped since, or zero.
func (s *State) Serving() uint64 { return s.serving }

// RecordBarrier takes a barrier that was begun after the member saw the epoch.
func (s *State) RecordBarrier(epoch uint64, barrier Version) {
	s.barrierEpoch = epoch
	s.barrier = barrier
}

// Fence stops serving if the range no longer allows it. Call it before reading the copy's version for
// [State.Decide], so that this version is at or above all that was served.
func (s *State) Fence(me uint64, o *Ownership) {
	if !o.isGrantedTo(me, s.serving) {
		s.serving = 0
	}
}

// Decide returns nil if there is nothing to do. loaded is the version of the copy, once it has one.
func (s *State) Decide(me uint64, o *Ownership, loaded *Version) Action {
	s.Fence(me, o)
	switch {
	case o.Owner != me && o.Next == me && !o.IsPrepared && loaded != nil:
		return Prepare{}
	case o.Owner != me:
		return nil
	case o.IsReleasing && s.served == o.Epoch:
		return Release{o.Epoch, loaded}
	case o.IsReleasing:
		return Release{o.Epoch, nil}
	case s.serving != 0 || loaded == nil:
		return nil
	}
	floor := o.Floor
	if !o.HasFloor || floor.History != loaded.History {
		if s.barrierEpoch != o.Epoch || s.barrier.History < loaded.History {
			return Barrier{o.Epoch}
		}
		floor = s.barrier
	}
	if loaded.History == floor.History && loaded.LSN >= floor.LSN {
		s.serving = o.Epoch
		s.served = o.Epoch
	}
	return nil
}
