package watchd

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"watchd/internal/watched"
)

// rebuildPauseMax is the longest wait before a view starts again, after a lasting error.
const rebuildPauseMax = time.Minute

// State is what a [View] holds. [Rows] is one, and a struct of several is easily another.
//
// It begins as its zero value, or as given to [StartView], and gets every signal but [Progress].
// Apply must leave its receiver as it was, because readers may still hold that.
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

	published *watched.Value[published[S]]
	// proof is a barrier that what was published has covered.
	proof atomic.Pointer[barrier]
}

type published[S any] struct {
	// held is nil until the first progress.
	held *Answer[S]
	// trouble is the watch's last error, until it makes progress again.
	trouble error
}

// ViewStatus is how far a [View] has come.
type ViewStatus struct {
	// IsLoaded says that the view has a version.
	IsLoaded bool
	// Version is at or above that of every answer so far, within its history.
	Version Version
	// Trouble is what keeps the view from being up to date, as far as is known. It may be nil.
	Trouble error
	// Changed is closed once there is a newer status.
	Changed <-chan struct{}
}

// NewView loads selection, and keeps it up until Close. ctx bounds only the loading.
func NewView[S State[S]](ctx context.Context, client *Client, selection Selection) (*View[S], error) {
	var empty S
	v, err := StartView(client, selection, empty)
	if err != nil {
		return nil, err
	}
	if err := v.Loaded(ctx); err != nil {
		v.Close()
		return nil, err
	}
	return v, nil
}

// StartView is [NewView] with no wait, for a state that begins as empty. Reads wait for the load.
func StartView[S State[S]](client *Client, selection Selection, empty S) (*View[S], error) {
	selection, err := selection.resolve()
	if err != nil {
		return nil, err
	}
	selection.Patch = true
	ctx, stop := context.WithCancel(context.Background())
	v := &View[S]{client: client, stop: stop, done: make(chan struct{}), published: watched.New(published[S]{})}
	v.proof.Store(&barrier{})
	go v.keep(ctx, selection, empty)
	return v, nil
}

// Loaded waits until the view has a version. It fails at an error that waiting would not mend, or
// after [Config.Timeout] with no headway. The view goes on trying all the same.
func (v *View[S]) Loaded(ctx context.Context) error {
	for headway, loaded := time.Now(), uint64(0); ; {
		held, changed, trouble := v.now()
		if now := v.signals.Load(); now != loaded {
			headway, loaded = time.Now(), now
		}
		if held != nil {
			return nil
		}
		if trouble != nil && (!errors.Is(trouble, ErrUnavailable) || time.Since(headway) >= v.client.config.Timeout) {
			return trouble
		}
		select {
		case <-changed:
		case <-v.done:
			return &StaleError{Reason: Closed}
		case <-ctx.Done():
			return errors.Join(trouble, ctx.Err())
		}
	}
}

// Status says where the copy is, and nothing of where the source is.
func (v *View[S]) Status() ViewStatus {
	held, changed, trouble := v.now()
	status := ViewStatus{IsLoaded: held != nil, Trouble: trouble, Changed: changed}
	if held != nil {
		status.Version = held.Version
	}
	return status
}

// Close ends the watch. Later reads fail.
func (v *View[S]) Close() {
	v.stop()
	<-v.done
}

func (v *View[S]) now() (*Answer[S], <-chan struct{}, error) {
	now, changed := v.published.Load()
	return now.held, changed, now.trouble
}

// publish keeps what it has if held is nil or older, as it can be after starting again.
func (v *View[S]) publish(held *Answer[S], trouble error) {
	v.published.Update(func(last published[S]) published[S] {
		if held == nil || (last.held != nil && held.Version.precedes(last.held.Version)) {
			return published[S]{last.held, trouble}
		}
		return published[S]{held, trouble}
	})
}

func (v *View[S]) keep(ctx context.Context, selection Selection, empty S) {
	defer close(v.done)
	for pause := time.Second; ; pause = min(2*pause, rebuildPauseMax) {
		began := time.Now()
		v.follow(ctx, selection, empty)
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
func (v *View[S]) follow(ctx context.Context, selection Selection, working S) {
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
	if held := v.atOnce(fresh, began); held != nil {
		return *held, nil
	}
	ctx, cancel := context.WithTimeout(ctx, v.client.config.ReadTimeout)
	defer cancel()
	if fresh.version != nil {
		return v.reach(ctx, *fresh.version)
	}
	if fresh.isUnproved {
		if err := v.Loaded(ctx); err != nil {
			return v.stale(Behind, err)
		}
		held, _, _ := v.now()
		return *held, nil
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

// atOnce returns nil if the read must wait. It takes no lock unless the proof is due for renewal.
func (v *View[S]) atOnce(fresh Fresh, began time.Time) *Answer[S] {
	held, _, _ := v.now()
	switch {
	case held == nil || fresh.isUnproved:
		return held
	case fresh.version != nil && held.Version.Covers(*fresh.version):
		return held
	case fresh.age == 0:
		return nil
	}
	proves := func(b *barrier, age time.Duration) bool {
		return b.askedAfter(began.Add(-age)) && held.Version.Covers(b.version)
	}
	proof := v.proof.Load()
	if proves(proof, fresh.age/2) {
		return held
	}
	latest := v.client.latestBarrier()
	if !latest.askedAfter(began.Add(-fresh.age / 2)) {
		v.client.refreshBarrier()
	}
	if latest.asked.After(proof.asked) && held.Version.Covers(latest.version) {
		newer := latest
		v.proof.CompareAndSwap(proof, &newer)
		proof = &newer
	}
	if !proves(proof, fresh.age) {
		return nil
	}
	return held
}

func (v *View[S]) reach(ctx context.Context, wanted Version) (Answer[S], error) {
	for {
		held, changed, trouble := v.now()
		if held != nil && held.Version.Covers(wanted) {
			return *held, nil
		}
		if held != nil && held.Version.history > wanted.history {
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
	return Answer[S]{}, &StaleError{Reason: reason, Held: v.Status().Version, Cause: cause}
}
