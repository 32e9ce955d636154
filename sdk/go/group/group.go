package group

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"watchd"
	"watchd/group/internal/cluster"
	"watchd/group/internal/handoff"
	"watchd/group/internal/pb"
	"watchd/internal/shard"
	"watchd/internal/watched"
)

// Group is this process as a member of a cache group. It is safe for concurrent use.
type Group struct {
	address      string
	layout       *layout
	role         *pb.MemberRole
	link         *cluster.Link
	log          *slog.Logger
	timeout      time.Duration
	readTimeout  time.Duration
	budget       budget
	readsThrough chan struct{}
	// hastenDue is the clock.Moment from which hasten may take another barrier.
	hastenDue atomic.Int64

	// latest is the newest map, whether or not it has this member, and nil while the group has none.
	// revision and cuts are those of the newest that there has been.
	latest   *watched.Value[*handoff.Map]
	revision atomic.Uint64
	cuts     atomic.Pointer[[]shard.Key]
	phase    *watched.Value[phase]
	wasReady atomic.Bool

	// leaving ends when the application leaves or closes, or an operator evicts the member.
	leaving      context.Context
	beginLeaving context.CancelFunc
	// leaveErr may be read once left is closed.
	left     chan struct{}
	leaveErr error
	stop     context.CancelFunc
	tasks    sync.WaitGroup
}

// Range is one of a group's ranges, as a member last heard of it.
type Range struct {
	// Start is inclusive, and empty for the first range. End is exclusive, and empty for the last.
	Start, End Key
	// Owner is the address that its owner advertises, or empty.
	Owner string
	// Epoch is the fencing token. It rises with every change of owner or bounds.
	Epoch uint64
	// IsServed says that this member is serving the range.
	IsServed bool
}

func (g *Group) spawn(task func()) {
	g.tasks.Add(1)
	go func() {
		defer g.tasks.Done()
		task()
	}()
}

// Ranges gives the group's ranges in key order. It has none while this member has no session.
func (g *Group) Ranges() []Range {
	now, _ := g.phase.Load()
	if now.stage != active {
		return nil
	}
	var ranges []Range
	for _, r := range now.known.Ranges {
		start, _ := g.layout.codec.Decode(r.Keys.Start)
		end, _ := g.layout.codec.Decode(r.Keys.End)
		ranges = append(ranges, Range{start, end, now.known.AddressOf(r.Owner), r.Epoch, now.serving(&r) != nil})
	}
	return ranges
}

// ownerOf is only advice: a member checks for itself that it owns a key.
func (g *Group) ownerOf(key shard.Key) string {
	latest, _ := g.latest.Load()
	if known := *latest; known != nil {
		return known.AddressOf(known.ServerOf(key))
	}
	return ""
}

// IsReady is for a readiness probe: true from when this member first serves its share of the ranges,
// until it leaves or is evicted. Later handoffs and outages do not make it false.
func (g *Group) IsReady() bool {
	if now, _ := g.phase.Load(); !g.wasReady.Load() && now.isReady() {
		g.wasReady.Store(true)
	}
	return g.wasReady.Load() && g.leaving.Err() == nil
}

// Ready waits until the member [Group.IsReady]. It fails after [watchd.Config.Timeout] with no headway.
func (g *Group) Ready(ctx context.Context) error {
	checks := time.NewTicker(g.timeout)
	defer checks.Stop()
	for loaded := uint64(0); ; {
		now, changed := g.phase.Load()
		if g.IsReady() {
			return nil
		}
		select {
		case <-changed:
		case <-g.leaving.Done():
			return invalid("this member has left the group, or has been evicted")
		case <-ctx.Done():
			return errors.Join(now.trouble(), ctx.Err())
		case <-checks.C:
			if now.loaded() <= loaded && !g.IsReady() {
				why := cmp.Or(now.trouble(), errors.New("see `watchd status`"))
				return fmt.Errorf("%w: this member has not been given its ranges within %v: %w", watchd.ErrUnavailable, g.timeout, why)
			}
			loaded = now.loaded()
		}
	}
}

// Leave hands this member's ranges to the others, serving each until its next owner has loaded it.
// If none is handed off for [watchd.Config.Timeout], it leaves with an error. If ctx ends, the leaving
// goes on. Afterwards reads name the owners and [Group.Forward] reaches them, until [Group.Close].
func (g *Group) Leave(ctx context.Context) error {
	g.beginLeaving()
	if !wait(ctx, g.left) {
		return ctx.Err()
	}
	return g.leaveErr
}

// Close stops the member at once, and frees what it holds. Unless it has left, its keys are read
// through the nodes until others have loaded them.
func (g *Group) Close() {
	g.stop()
	g.tasks.Wait()
	g.link.Close()
}
