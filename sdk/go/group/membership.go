package group

import (
	"context"
	"errors"
	"fmt"
	"math"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"

	"watchd"
	"watchd/group/internal/cluster"
	"watchd/group/internal/handoff"
	"watchd/group/internal/pb"
	"watchd/internal/backoff"
	"watchd/internal/watched"
)

// rejoinPause follows a refusal that will not pass by itself.
const rejoinPause = 2500 * time.Millisecond

var errNoHandoff = fmt.Errorf("%w: left with no handoff, since the session had ended", watchd.ErrUnavailable)

func (g *Group) openSession(ctx context.Context) (*cluster.Session, error) {
	role := proto.CloneOf(g.role)
	for _, cut := range *g.cuts.Load() {
		role.Cuts = append(role.Cuts, []byte(cut))
	}
	return g.link.OpenSession(ctx, g.address, role, g.revision.Load())
}

// followMaps keeps the latest map until ctx ends, also with no session.
func (g *Group) followMaps(ctx context.Context) {
	for pause := time.Duration(0); backoff.Sleep(ctx, pause) == nil; pause = retryPause {
		// The session's renewals meet the same failures, and report those that last.
		_ = g.link.WatchGroup(ctx, g.role.Group, g.noteMap)
	}
}

// noteMap reports whether the stream that sent group is still of use.
func (g *Group) noteMap(group *pb.Group) bool {
	if group == nil {
		g.latest.Store(nil)
		return true
	}
	known, err := handoff.NewMap(group)
	if err != nil {
		g.log.Warn("the leader sent a map that cannot be used", "error", err)
		return false
	}
	if known.Revision > g.revision.Load() {
		cuts := cutsOf(known)
		g.cuts.Store(&cuts)
		g.revision.Store(known.Revision)
		g.latest.Store(known)
	}
	return true
}

// remain keeps the member in its group, one session after another, and returns once it has left.
func (g *Group) remain(ctx context.Context, session *cluster.Session) error {
	defer g.phase.Store(phase{stage: left})
	for {
		outcome := g.runSession(ctx, session)
		// Also after a refused renewal: the others need not wait for the lease to run out.
		closed := session.Close()
		if g.leaving.Err() != nil {
			return errors.Join(outcome, closed)
		}
		g.log.Warn("the session has ended: joining again")
		if session = g.rejoin(); session == nil {
			return errNoHandoff
		}
		g.phase.Store(phase{stage: joining})
	}
}

// rejoin returns nil if the member leaves first.
func (g *Group) rejoin() *cluster.Session {
	for g.leaving.Err() == nil {
		var session *cluster.Session
		err := retry(g.leaving, g.timeout, func() (err error) {
			session, err = g.openSession(g.leaving)
			return err
		})
		if err == nil {
			return session
		}
		if g.leaving.Err() == nil {
			g.log.Warn("cannot join", "error", err)
		}
		_ = backoff.Sleep(g.leaving, rejoinPause)
	}
	return nil
}

// runSession returns once the member has stopped serving under the session: with nil if it has
// handed its ranges off.
func (g *Group) runSession(ctx context.Context, session *cluster.Session) error {
	ctx, end := context.WithCancel(ctx)
	defer end()
	var tasks sync.WaitGroup
	tasks.Add(2)
	go func() {
		defer tasks.Done()
		defer end()
		session.KeepAlive(ctx, g.log, func() map[uint64]*pb.CopyReport { return g.report(ctx) })
	}()
	outcome := errNoHandoff
	go func() {
		defer tasks.Done()
		defer end()
		if wait(ctx, g.leaving.Done()) {
			outcome = g.handOff(ctx, session)
		}
	}()

	replicas := g.applyMaps(ctx, session)
	if g.leaving.Err() != nil {
		g.phase.Store(phase{stage: left})
	} else {
		g.phase.Store(phase{stage: lapsed})
	}
	for _, held := range replicas {
		held.drop()
	}
	end()
	tasks.Wait()
	return outcome
}

// applyMaps returns the replicas that are left, when ctx ends or a map lacks the session.
func (g *Group) applyMaps(ctx context.Context, session *cluster.Session) (replicas map[uint64]*replica) {
	for {
		latest, changed := g.latest.Load()
		if known := *latest; known != nil && known.Revision > session.ID {
			me := known.Members[session.ID]
			if me == nil {
				return replicas
			}
			if me.Leaving && g.leaving.Err() == nil {
				g.log.Warn("an operator has evicted this member")
				g.beginLeaving()
			}
			replicas = g.applyMap(session, known, replicas)
		}
		if !wait(ctx, changed) {
			return replicas
		}
	}
}

func (g *Group) applyMap(session *cluster.Session, known *handoff.Map, before map[uint64]*replica) map[uint64]*replica {
	assigned := known.AssignedTo(session.ID)
	replicas := map[uint64]*replica{}
	for _, r := range assigned {
		if replicas[r.ID] = before[r.ID]; replicas[r.ID] == nil {
			replicas[r.ID] = g.startReplica(session, r)
		}
	}
	// Reads must go by this map before any replica acts on it.
	g.phase.Store(phase{active, session, known, replicas})
	for _, r := range assigned {
		ownership := replicas[r.ID].ownership
		if last, _ := ownership.Load(); *last != r.Ownership {
			ownership.Store(r.Ownership)
		}
	}
	for id, held := range before {
		if replicas[id] == nil {
			held.drop()
		}
	}
	return replicas
}

// startReplica begins to load r. The replica does nothing else until it is given its ownership.
func (g *Group) startReplica(session *cluster.Session, r handoff.Range) *replica {
	meter := newMeter(&g.budget)
	view, err := g.layout.startCopy(r.Keys, nil, meter)
	if err != nil {
		panic("watchd: a group's filters were changed after Join: " + err.Error())
	}
	ctx, drop := context.WithCancel(context.Background())
	held := &replica{view: view, meter: meter, ownership: watched.New(handoff.Ownership{}), drop: drop}
	g.spawn(func() { g.drive(ctx, session, held) })
	return held
}

func (g *Group) report(ctx context.Context) map[uint64]*pb.CopyReport {
	now, _ := g.phase.Load()
	copies := map[uint64]*pb.CopyReport{}
	for id, held := range now.replicas {
		copies[id] = held.report(ctx)
	}
	return copies
}

// handOff asks to leave, and returns when the member owns nothing more.
func (g *Group) handOff(ctx context.Context, session *cluster.Session) error {
	if err := retry(ctx, g.timeout, func() error { return session.Leave(ctx) }); err != nil {
		return fmt.Errorf("%w: left with no handoff: %v", watchd.ErrUnavailable, err)
	}
	late := time.NewTimer(g.timeout)
	defer late.Stop()
	for fewest := math.MaxInt; ; {
		now, changed := g.phase.Load()
		if now.stage == active && now.known.Members[session.ID].Leaving {
			if owned := now.known.CountOwned(session.ID); owned == 0 {
				return nil
			} else if owned < fewest {
				fewest = owned
				late.Reset(g.timeout)
			}
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return errNoHandoff
		case <-late.C:
			return fmt.Errorf("%w: left, but no range was handed off for %v", watchd.ErrUnavailable, g.timeout)
		}
	}
}
