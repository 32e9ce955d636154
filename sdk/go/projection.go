package watchd

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"
)

// rebuildPauseMax is the longest wait before a projection starts again, after a lasting error.
const rebuildPauseMax = time.Minute

// State is what a [Projection] holds. [Rows] is one, and a struct of several is easily another.
//
// It begins as its zero value, and gets every signal but [Progress]. Apply must leave its receiver
// as it was, because readers may still hold that.
type State[S any] interface {
	Apply(Signal) (S, error)
}

// Answer is a value, and the version at which the source held exactly that.
type Answer[S any] struct {
	Value   S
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

// Projection is a state in memory that a watch keeps. Changes go to a working state, which is swapped
// in whole at each progress. So a read never meets half a transaction or half a snapshot, and within
// a history its version never falls. It is safe for concurrent use.
type Projection[S State[S]] struct {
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

// Project loads selection, and keeps it up until Close. ctx bounds only the loading.
func Project[S State[S]](ctx context.Context, client *Client, selection Selection) (*Projection[S], error) {
	keeping, stop := context.WithCancel(context.WithoutCancel(ctx))
	p := &Projection[S]{client: client, stop: stop, done: make(chan struct{}), changed: make(chan struct{})}
	go p.keep(keeping, selection)
	for headway, loaded := time.Now(), uint64(0); ; {
		held, changed, trouble := p.now()
		if now := p.signals.Load(); now != loaded {
			headway, loaded = time.Now(), now
		}
		if held != nil {
			return p, nil
		}
		if trouble != nil && (!errors.Is(trouble, ErrUnavailable) || time.Since(headway) >= client.config.Timeout) {
			p.Close()
			return nil, trouble
		}
		select {
		case <-changed:
		case <-ctx.Done():
			p.Close()
			return nil, errors.Join(trouble, ctx.Err())
		}
	}
}

// Close ends the watch. Later reads fail.
func (p *Projection[S]) Close() {
	p.stop()
	<-p.done
}

func (p *Projection[S]) now() (*Answer[S], <-chan struct{}, error) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	return p.held, p.changed, p.trouble
}

// publish keeps what it has if held is nil or older, as it can be after starting again.
func (p *Projection[S]) publish(held *Answer[S], trouble error) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	if held != nil && (p.held == nil || !held.Version.precedes(p.held.Version)) {
		p.held = held
	}
	p.trouble = trouble
	close(p.changed)
	p.changed = make(chan struct{})
}

func (p *Projection[S]) keep(ctx context.Context, selection Selection) {
	defer close(p.done)
	for pause := time.Second; ; pause = min(2*pause, rebuildPauseMax) {
		began := time.Now()
		p.follow(ctx, selection)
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
func (p *Projection[S]) follow(ctx context.Context, selection Selection) {
	var working S
	for signal, err := range p.client.attempts(ctx, selection, "") {
		switch {
		case err != nil:
			p.publish(nil, err)
		case signal.Kind == Progress:
			p.publish(&Answer[S]{working, signal.Version}, nil)
		default:
			p.signals.Add(1)
			if working, err = working.Apply(signal); err != nil {
				p.publish(nil, fmt.Errorf("watchd: cannot apply %s of %s %q: %w", signal.Kind, signal.Table, signal.Key, err))
				return
			}
		}
	}
}

// Read returns the state, if it is as fresh as asked or becomes so within [Config.ReadTimeout].
// Every error is a [*StaleError].
func (p *Projection[S]) Read(ctx context.Context, fresh Fresh) (Answer[S], error) {
	select {
	case <-p.done:
		return p.stale(Closed, nil)
	default:
	}
	began := time.Now()
	if held, isFresh := p.atOnce(fresh, began); isFresh {
		return held, nil
	}
	ctx, cancel := context.WithTimeout(ctx, p.client.config.ReadTimeout)
	defer cancel()
	if fresh.version != nil {
		return p.reach(ctx, *fresh.version)
	}
	for since := began.Add(-fresh.age); ; since = time.Now() {
		taken, err := p.client.barrierSince(ctx, since)
		if err != nil {
			return p.stale(NoBarrier, err)
		}
		answer, err := p.reach(ctx, taken.version)
		// After a barrier whose history has ended, a new one will do.
		if stale := new(StaleError); !errors.As(err, &stale) || stale.Reason != OtherHistory {
			return answer, err
		}
	}
}

func (p *Projection[S]) atOnce(fresh Fresh, began time.Time) (Answer[S], bool) {
	latest := p.client.latestBarrier()
	if fresh.age > 0 && !latest.askedAfter(began.Add(-fresh.age/2)) {
		p.client.refreshBarrier()
	}
	p.mutex.Lock()
	defer p.mutex.Unlock()
	if p.held.Version.Covers(latest.version) && latest.asked.After(p.proof.asked) {
		p.proof = latest
	}
	if fresh.version != nil {
		return *p.held, p.held.Version.Covers(*fresh.version)
	}
	return *p.held, fresh.isUnproved || (p.proof.askedAfter(began.Add(-fresh.age)) && p.held.Version.Covers(p.proof.version))
}

func (p *Projection[S]) reach(ctx context.Context, wanted Version) (Answer[S], error) {
	for {
		held, changed, trouble := p.now()
		if held.Version.Covers(wanted) {
			return *held, nil
		}
		if held.Version.history > wanted.history {
			return p.stale(OtherHistory, nil)
		}
		select {
		case <-changed:
		case <-p.done:
			return p.stale(Closed, nil)
		case <-ctx.Done():
			return p.stale(Behind, errors.Join(trouble, ctx.Err()))
		}
	}
}

func (p *Projection[S]) stale(reason StaleReason, cause error) (Answer[S], error) {
	held, _, _ := p.now()
	return Answer[S]{}, &StaleError{Reason: reason, Held: held.Version, Cause: cause}
}
