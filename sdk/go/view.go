package watchd

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"
)

// rebuildPauseMax is the longest wait before a view starts again, after a lasting error.
const rebuildPauseMax = time.Minute

// State is what a [View] holds. [Rows] is one, and a struct of several is easily another.
//
// It begins as its zero value, and gets every signal but [Progress]. Apply must leave its receiver
// as it was, because readers may still hold that.
//
// It never gets an [Alter] or a [Repair]. The view applies those to its own copy of each row's JSON,
// and then gives the state a [Resync] from that copy, in the order of the keys' text.
type State[S any] interface {
	// Apply returns the state after the signal. After an error the view stays at its last version,
	// and starts again from a snapshot.
	Apply(Signal) (S, error)
}

// Answer is a value, and the version at which the source held exactly that.
type Answer[S any] struct {
	// Value is shared with other readers, so do not change it.
	Value S
	// Version can be sent to another service, for a read with [AtLeast].
	Version Version
}

// Fresh is how fresh a read must be. Its zero value is [Linearizable].
type Fresh struct {
	isUnproved bool
	age        time.Duration
	version    *Version
}

// Linearizable sees every commit that was visible when the read began.
func Linearizable() Fresh { return Fresh{} }

// Within sees every commit that was visible this long before the read began. While such reads come,
// the proof is renewed in the background, so that they do not wait.
func Within(age time.Duration) Fresh { return Fresh{age: max(age, 0)} }

// AtLeast sees this version or a later one, as for reading your own writes.
func AtLeast(version Version) Fresh { return Fresh{version: &version} }

// Any sees whatever is held. It is consistent, and may be old.
func Any() Fresh { return Fresh{isUnproved: true} }

// View is a state in memory that a watch keeps. Changes go to a working state, which is swapped
// in whole at each progress. So a read never meets half a transaction or half a snapshot, and within
// a history its version never falls. It is safe for concurrent use.
type View[S State[S]] struct {
	client *Client
	stop   context.CancelFunc
	done   chan struct{}
	// signals counts those that have been applied.
	signals atomic.Uint64

	mutex sync.Mutex
	held  *Answer[S]
	// trouble is the watch's last error, until it makes progress again.
	trouble error
	// changed is closed and replaced whenever held or trouble is.
	changed chan struct{}
	// proof is the newest barrier that held is known to cover.
	proof barrier
}

// NewView loads selection, and keeps it up until Close. ctx bounds only the loading.
func NewView[S State[S]](ctx context.Context, client *Client, selection Selection) (*View[S], error) {
	selection, err := selection.resolve()
	if err != nil {
		return nil, err
	}
	keeping, stop := context.WithCancel(context.WithoutCancel(ctx))
	v := &View[S]{client: client, stop: stop, done: make(chan struct{}), changed: make(chan struct{})}
	selection.Patch = true
	go v.keep(keeping, selection)
	for headway, loaded := time.Now(), uint64(0); ; {
		held, changed, trouble := v.now()
		if now := v.signals.Load(); now != loaded {
			headway, loaded = time.Now(), now
		}
		if held != nil {
			return v, nil
		}
		if trouble != nil && (!errors.Is(trouble, ErrUnavailable) || time.Since(headway) >= client.config.Timeout) {
			v.Close()
			return nil, trouble
		}
		select {
		case <-changed:
		case <-ctx.Done():
			v.Close()
			return nil, errors.Join(trouble, ctx.Err())
		}
	}
}

// Close ends the watch. Later reads fail.
func (v *View[S]) Close() {
	v.stop()
	<-v.done
}

func (v *View[S]) now() (*Answer[S], <-chan struct{}, error) {
	v.mutex.Lock()
	defer v.mutex.Unlock()
	return v.held, v.changed, v.trouble
}

// publish keeps what it has if held is nil or older, as it can be after starting again.
func (v *View[S]) publish(held *Answer[S], trouble error) {
	v.mutex.Lock()
	defer v.mutex.Unlock()
	if held != nil && (v.held == nil || !held.Version.precedes(v.held.Version)) {
		v.held = held
	}
	v.trouble = trouble
	close(v.changed)
	v.changed = make(chan struct{})
}

func (v *View[S]) keep(ctx context.Context, selection Selection) {
	defer close(v.done)
	for pause := time.Second; ; pause = min(2*pause, rebuildPauseMax) {
		began := time.Now()
		v.follow(ctx, selection)
		if time.Since(began) > rebuildPauseMax {
			pause = time.Second
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return
		}
	}
}

// follow returns after an error that another connection would not mend.
func (v *View[S]) follow(ctx context.Context, selection Selection) {
	var working S
	apply := func(signal Signal) (err error) {
		v.signals.Add(1)
		// A wrong index fails NewView. One whose column goes later fails only its own lookups.
		if signal.Kind == Schema {
			if held, _, _ := v.now(); held == nil {
				if err := checkIndexes(signal); err != nil {
					return err
				}
			}
		}
		if working, err = working.Apply(signal); err != nil {
			return fmt.Errorf("watchd: cannot apply %s of %s %q: %w", signal.Kind, signal.Table, signal.Key, err)
		}
		return nil
	}
	tables := mirror{}
	for signal, err := range v.client.attempts(ctx, selection, "") {
		if err != nil {
			v.publish(nil, err)
		} else if err := tables.apply(signal, apply); err != nil {
			v.publish(nil, err)
			return
		} else if signal.Kind == Progress {
			v.publish(&Answer[S]{working, signal.Version}, nil)
		}
	}
}

// Read returns the state, if it is as fresh as asked or becomes so within [Config.ReadTimeout].
// Every error is a [*StaleError].
func (v *View[S]) Read(ctx context.Context, fresh Fresh) (Answer[S], error) {
	select {
	case <-v.done:
		return v.stale(Closed, nil)
	default:
	}
	began := time.Now()
	if held, isFresh := v.atOnce(fresh, began); isFresh {
		return held, nil
	}
	ctx, cancel := context.WithTimeout(ctx, v.client.config.ReadTimeout)
	defer cancel()
	if fresh.version != nil {
		return v.reach(ctx, *fresh.version)
	}
	for since := began.Add(-fresh.age); ; since = time.Now() {
		taken, err := v.client.barrierSince(ctx, since)
		if err != nil {
			return v.stale(NoBarrier, err)
		}
		answer, err := v.reach(ctx, taken.version)
		// After a barrier whose history has ended, a new one will do.
		if stale := new(StaleError); !errors.As(err, &stale) || stale.Reason != OtherHistory {
			return answer, err
		}
	}
}

func (v *View[S]) atOnce(fresh Fresh, began time.Time) (Answer[S], bool) {
	latest := v.client.latestBarrier()
	if fresh.age > 0 && !latest.askedAfter(began.Add(-fresh.age/2)) {
		v.client.refreshBarrier()
	}
	v.mutex.Lock()
	defer v.mutex.Unlock()
	if v.held.Version.Covers(latest.version) && latest.asked.After(v.proof.asked) {
		v.proof = latest
	}
	if fresh.version != nil {
		return *v.held, v.held.Version.Covers(*fresh.version)
	}
	return *v.held, fresh.isUnproved || (v.proof.askedAfter(began.Add(-fresh.age)) && v.held.Version.Covers(v.proof.version))
}

func (v *View[S]) reach(ctx context.Context, wanted Version) (Answer[S], error) {
	for {
		held, changed, trouble := v.now()
		if held.Version.Covers(wanted) {
			return *held, nil
		}
		if held.Version.history > wanted.history {
			return v.stale(OtherHistory, nil)
		}
		select {
		case <-changed:
		case <-v.done:
			return v.stale(Closed, nil)
		case <-ctx.Done():
			return v.stale(Behind, errors.Join(trouble, ctx.Err()))
		}
	}
}

func (v *View[S]) stale(reason StaleReason, cause error) (Answer[S], error) {
	held, _, _ := v.now()
	return Answer[S]{}, &StaleError{Reason: reason, Held: held.Version, Cause: cause}
}
