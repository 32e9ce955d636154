package group

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"watchd"
	"watchd/internal/shard"
)

const readsThroughMax = 1024

var errIncoming = errors.New("it waits for the last owner's release and version, or for a barrier")

// Key is a shard key: the text of each of its columns, such as "42" or a uuid.
type Key []string

// Answer is what a read computed, and from which state of the source.
type Answer[T any] struct {
	Value T
	// Version can be sent to another service, for a read with [watchd.AtLeast].
	Version watchd.Version
	// Epoch is the fencing token of the key's owner. It is zero if the key had no owner, and was read
	// through the nodes.
	Epoch uint64
}

// Read calls read on the rows under key, if this member owns it and is as fresh as asked.
//
// Ownership and the lease are checked again afterwards. If either was lost meanwhile, the result is
// dropped, and read may be called again. So it should only compute its result, and leave effects to
// the caller, under the answer's epoch. Its error is returned as it is, with that version and epoch.
//
// A key that no member has loaded is read through the nodes, after a barrier. Read fails with
// [ErrNotOwner], [ErrLeaseLapsed], [watchd.ErrStale], [watchd.ErrUnavailable] or [watchd.ErrInvalid].
func Read[T any](ctx context.Context, g *Group, key Key, fresh watchd.Fresh, read func(Snapshot) (T, error)) (Answer[T], error) {
	encoded, err := g.layout.codec.Encode(key)
	if err != nil {
		return Answer[T]{}, invalid("%v", err)
	}
	answer := func(held watchd.Answer[contents], epoch uint64) (Answer[T], error) {
		value, err := read(Snapshot{held.Value, encoded})
		return Answer[T]{value, held.Version, epoch}, err
	}
	began := time.Now()
	for attempt := 0; ; attempt++ {
		now, changed := g.phase.Load()
		route, held, epoch := now.route(encoded)
		// A timer would be much of a quick read's cost, and a view keeps to the same limit by itself.
		if route != local || attempt > 0 {
			var cancel context.CancelFunc
			ctx, cancel = g.limit(ctx, began)
			defer cancel()
		}
		switch route {
		case local:
			held.meter.work.Add(1)
			var result Answer[T]
			rows, err := held.view.Read(ctx, fresh)
			if err == nil {
				result, err = answer(rows, epoch)
			}
			if g.stillServes(encoded, epoch) {
				return result, err
			}
			if attempt > 0 && ctx.Err() != nil {
				return Answer[T]{}, &NotOwnerError{}
			}
		case incoming:
			if !wait(ctx, changed) {
				why := fmt.Errorf("the key's range is still being handed to this member: %w", cmp.Or(now.trouble(), errIncoming))
				return Answer[T]{}, &watchd.StaleError{Reason: watchd.Behind, Cause: errors.Join(why, ctx.Err())}
			}
		case unowned:
			rows, err := g.readThrough(ctx, encoded, fresh)
			if err != nil {
				return Answer[T]{}, err
			}
			return answer(rows, 0)
		case remote:
			return Answer[T]{}, &NotOwnerError{g.ownerOf(encoded)}
		case unknown:
			return Answer[T]{}, ErrLeaseLapsed
		}
	}
}

// limit gives ctx back if it already ends in time.
func (g *Group) limit(ctx context.Context, began time.Time) (context.Context, context.CancelFunc) {
	deadline := began.Add(g.readTimeout)
	if sooner, isSet := ctx.Deadline(); isSet && !sooner.After(deadline) {
		return ctx, func() {}
	}
	return context.WithDeadline(ctx, deadline)
}

func (g *Group) stillServes(key shard.Key, epoch uint64) bool {
	now, _ := g.phase.Load()
	route, _, present := now.route(key)
	return route == local && present == epoch
}

// readThrough holds one key for one read. It takes a barrier, so that the answer is no older than
// anything that an owner has served.
func (g *Group) readThrough(ctx context.Context, key shard.Key, fresh watchd.Fresh) (watchd.Answer[contents], error) {
	select {
	case g.readsThrough <- struct{}{}:
		defer func() { <-g.readsThrough }()
	default:
		return watchd.Answer[contents]{}, fmt.Errorf("%w: %d reads through the nodes are under way already", watchd.ErrUnavailable, readsThroughMax)
	}
	only, _ := g.layout.codec.Decode(key)
	view, err := g.layout.startCopy(shard.Prefixed(key), only, newMeter(&budget{}))
	if err != nil {
		return watchd.Answer[contents]{}, err
	}
	defer view.Close()
	rows, err := view.Read(ctx, watchd.Linearizable())
	if err != nil || fresh == watchd.Linearizable() {
		return rows, err
	}
	// The read may ask for a version that the barrier does not cover.
	return view.Read(ctx, fresh)
}
