package group

import (
	"slices"

	"watchd/group/internal/clock"
	"watchd/group/internal/cluster"
	"watchd/group/internal/handoff"
	"watchd/internal/shard"
)

type stage int

const (
	// joining has a new session, and has not seen itself in the group's map yet.
	joining stage = iota
	active
	// lapsed has lost its session, and is asking for another.
	lapsed
	left
)

// phase is what this member knows of its group, and so where a read of each key belongs.
// It never changes. Only an active one has more than a stage.
type phase struct {
	stage   stage
	session *cluster.Session
	known   *handoff.Map
	// replicas is by range id.
	replicas map[uint64]*replica
}

type route int

const (
	local route = iota
	// incoming is being handed to this member.
	incoming
	remote
	// unowned is loaded by no member.
	unowned
	// unknown is for a lapsed lease, under which the map may be out of date.
	unknown
)

// serving returns the range's replica if it passes the serve check. Every owner's answer comes
// through here twice: before it is read, and after.
func (p *phase) serving(r *handoff.Range) *replica {
	held := p.replicas[r.ID]
	if held == nil || !r.MayServe(p.session.ID, held.serving.Load(), &p.session.Lease, clock.Now()) {
		return nil
	}
	return held
}

// route gives a replica and its epoch only for a local key.
func (p *phase) route(key shard.Key) (route, *replica, uint64) {
	switch p.stage {
	case joining:
		return incoming, nil, 0
	case lapsed:
		return unknown, nil, 0
	case left:
		return remote, nil, 0
	}
	r := p.known.RangeOf(key)
	if held := p.serving(r); held != nil {
		return local, held, r.Epoch
	}
	switch server := p.known.ServerOf(key); {
	case !p.session.Lease.IsValid(clock.Now()):
		return unknown, nil, 0
	case server == p.session.ID:
		return incoming, nil, 0
	case server == 0:
		return unowned, nil, 0
	}
	return remote, nil, 0
}

// isReady reports whether the member has been given its share, and serves all of it.
func (p *phase) isReady() bool {
	isDue := func(r handoff.Range) bool { return r.Owner == p.session.ID && !r.IsReleasing && p.serving(&r) == nil }
	return p.stage == active && p.known.Members[p.session.ID].GetSettled() && !slices.ContainsFunc(p.known.Ranges, isDue)
}

// loaded rises for as long as the member's loads make headway.
func (p *phase) loaded() (bytes uint64) {
	for _, held := range p.replicas {
		bytes += held.meter.size() + 1
	}
	return bytes
}

// trouble is what keeps one of the replicas from being up to date, if anything is known to.
func (p *phase) trouble() error {
	for _, held := range p.replicas {
		if trouble := held.view.Status().Trouble; trouble != nil {
			return trouble
		}
	}
	return nil
}
