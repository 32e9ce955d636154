package group

import (
	"context"
	"errors"
	"fmt"
	"time"

	"watchd"
	"watchd/internal/backoff"
)

// wait reports whether changed was closed before ctx ended.
func wait(ctx context.Context, changed <-chan struct{}) bool {
	select {
	case <-changed:
		return true
	case <-ctx.Done():
		return false
	}
}

// untilClosed gives a context that also ends when changed is closed.
func untilClosed(ctx context.Context, changed <-chan struct{}) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(ctx)
	go func() {
		wait(ctx, changed)
		cancel()
	}()
	return ctx, cancel
}

// retry repeats an attempt that fails with ErrUnavailable, for about limit.
func retry(ctx context.Context, limit time.Duration, attempt func() error) error {
	began := time.Now()
	for retries := backoff.Cluster(); ; {
		err := attempt()
		if !errors.Is(err, watchd.ErrUnavailable) || time.Since(began) >= limit {
			return err
		}
		if retries.Wait(ctx) != nil {
			return fmt.Errorf("%w: %w", err, ctx.Err())
		}
	}
}
