package handoff

import (
	"sync/atomic"
	"time"

	"watchd/group/internal/clock"
)

// Lease is until when, on this process's clock, nobody else can be given what a session has.
// One goroutine extends it, and any may ask about it.
type Lease struct {
	// until is exclusive.
	until atomic.Int64
}

// Extend counts from before the request left, since the leader starts counting later than that.
func (l *Lease) Extend(sent clock.Moment, length time.Duration) {
	l.until.Store(max(l.until.Load(), int64(sent+length)))
}

// IsValid reports whether the lease holds at now.
func (l *Lease) IsValid(now clock.Moment) bool { return l.Remaining(now) > 0 }

// Remaining is how long the lease holds if it is not renewed.
func (l *Lease) Remaining(now clock.Moment) time.Duration {
	return max(clock.Moment(l.until.Load())-now, 0)
}
