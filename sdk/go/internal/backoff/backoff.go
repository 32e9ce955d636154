// Package backoff spaces attempts out.
package backoff

import (
	"context"
	"math/rand/v2"
	"time"
)

// Backoff gives pauses that double from Min to Max, with jitter.
type Backoff struct {
	Min, Max time.Duration
	pause    time.Duration
}

// Cluster returns the backoff for calls to a cluster.
func Cluster() Backoff { return Backoff{Min: 20 * time.Millisecond, Max: time.Second} }

// Next returns the next pause.
func (b *Backoff) Next() time.Duration {
	b.pause = min(max(2*b.pause, b.Min), b.Max)
	return b.pause/2 + rand.N(b.pause/2)
}

// Wait sleeps for the next pause.
func (b *Backoff) Wait(ctx context.Context) error { return Sleep(ctx, b.Next()) }

// Sleep fails if ctx ends before the pause does.
func Sleep(ctx context.Context, pause time.Duration) error {
	select {
	case <-time.After(pause):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
