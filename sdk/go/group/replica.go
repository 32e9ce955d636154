package group

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"time"

	"watchd"
	"watchd/group/internal/clock"
	"watchd/group/internal/cluster"
	"watchd/group/internal/handoff"
	"watchd/group/internal/pb"
	"watchd/internal/backoff"
	"watchd/internal/watched"
)

const retryPause = 100 * time.Millisecond

// replica is this member's copy of one range. It lasts while the range stays with the member, and is
// then dropped with its watch, so whatever was still on its way there reaches nothing.
type replica struct {
	view      *watchd.View[contents]
	meter     *meter
	ownership *watched.Value[handoff.Ownership]
	// serving is [handoff.State.Serving], where reads can load it with no lock.
	serving atomic.Uint64
	drop    context.CancelFunc
}

// drive takes r through its handoffs by performing what [handoff.State] decides, until ctx ends.
func (g *Group) drive(ctx context.Context, session *cluster.Session, r *replica) {
	defer r.meter.release()
	defer r.view.Close()
	var state handoff.State
	showServing := func() {
		if r.serving.Swap(state.Serving()) != state.Serving() {
			g.phase.Notify()
		}
	}
	for ctx.Err() == nil {
		ownership, reassigned := r.ownership.Load()
		// Serving stops before the version is read, so a release vouches for all that was served.
		state.Fence(session.ID, ownership)
		showServing()
		status := r.view.Status()
		loaded := versionOf(status)
		if loaded != nil {
			r.meter.noteLoaded()
		}
		action := state.Decide(session.ID, ownership, loaded)
		showServing()

		step, endStep := untilClosed(ctx, reassigned)
		switch {
		case action != nil:
			g.perform(step, session, ownership.ID, action, &state)
		case state.Serving() != 0:
			<-step.Done()
		case ownership.Owner == session.ID && loaded != nil:
			g.hasten(step, status.Changed)
		default:
			wait(step, status.Changed)
		}
		endStep()
	}
}

// perform ignores failures: the action is asked for again, until the map shows that it was taken.
func (g *Group) perform(ctx context.Context, session *cluster.Session, id uint64, action handoff.Action, state *handoff.State) {
	switch action := action.(type) {
	case handoff.Prepare:
		_ = session.Prepared(ctx, id)
	case handoff.Release:
		_ = session.Released(ctx, id, action)
	case handoff.Barrier:
		if barrier, err := g.layout.client.Barrier(ctx); err == nil {
			state.RecordBarrier(action.Epoch, numbered(barrier))
			return
		}
	}
	_ = backoff.Sleep(ctx, retryPause)
}

// hasten waits a while for a copy that is below its floor. A barrier brings a quiet watch's progress
// at once. Each is a query on the source, so all of the member's replicas share one per pause.
func (g *Group) hasten(ctx context.Context, progressed <-chan struct{}) {
	ctx, cancel := untilClosed(ctx, progressed)
	defer cancel()
	now := int64(clock.Now())
	if due := g.hastenDue.Load(); now >= due && g.hastenDue.CompareAndSwap(due, now+int64(retryPause)) {
		_, _ = g.layout.client.Barrier(ctx)
	}
	_ = backoff.Sleep(ctx, retryPause)
}

func (r *replica) report(ctx context.Context) *pb.CopyReport {
	status := r.view.Status()
	report := &pb.CopyReport{
		Version: cluster.EncodeVersion(versionOf(status)),
		Bytes:   r.meter.size(),
		Serving: r.serving.Load() != 0,
	}
	if status.Trouble != nil {
		report.Problem = fmt.Sprintf("%.500s", strings.ToValidUTF8(status.Trouble.Error(), "?"))
	}
	if report.Serving {
		report.Load = r.meter.load(time.Now())
	}
	// A view that is loaded answers at once.
	if status.IsLoaded {
		if held, err := r.view.Read(ctx, watchd.Any()); err == nil {
			all, shared := held.Value.bytes()
			report.Bytes = max(report.Bytes, all)
			report.SharedBytes = shared
			report.Middle = []byte(held.Value.middle())
		}
	}
	return report
}

// versionOf returns nil if the view is not loaded.
func versionOf(status watchd.ViewStatus) *handoff.Version {
	if !status.IsLoaded {
		return nil
	}
	version := numbered(status.Version)
	return &version
}

func numbered(version watchd.Version) (numbers handoff.Version) {
	if _, err := fmt.Sscanf(version.String(), "%x-%x", &numbers.History, &numbers.LSN); err != nil {
		panic("watchd: a version's text is two numbers in hex: " + err.Error())
	}
	return numbers
}
