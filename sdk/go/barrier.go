package watchd

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/url"
	"sync"
	"time"

	"watchd/internal/backoff"
)

// refreshIntervalMin rations the barriers that nobody waits for yet: each is a query on the source.
const refreshIntervalMin = 100 * time.Millisecond

// barrier is a version that covers every commit that was visible when it was asked for.
type barrier struct {
	asked   time.Time
	version Version
}

// askedAfter goes by both clocks: the monotonic one stops while the machine sleeps, and the other can be set back.
func (b barrier) askedAfter(since time.Time) bool {
	return b.asked.After(since) && !b.asked.Round(0).Before(since.Round(0))
}

// flight is one request. Its fields may be read once done is closed.
type flight struct {
	done    chan struct{}
	barrier barrier
	err     error
}

// barriers has one request under way at a time, on behalf of all callers.
type barriers struct {
	mutex     sync.Mutex
	latest    barrier
	flight    *flight
	refreshed time.Time
}

// Barrier returns a version that covers every commit that was visible in PostgreSQL before the call.
// Take one after a commit, and read with [AtLeast] to see that commit.
func (c *Client) Barrier(ctx context.Context) (Version, error) {
	limited, cancel := context.WithTimeout(ctx, c.config.Timeout)
	defer cancel()
	taken, err := c.barrierSince(limited, time.Now())
	if err != nil && limited.Err() != nil && ctx.Err() == nil {
		err = fmt.Errorf("%w: no barrier came in %v: %v", ErrUnavailable, c.config.Timeout, err)
	}
	return taken.version, err
}

func (c *Client) latestBarrier() barrier {
	c.barriers.mutex.Lock()
	defer c.barriers.mutex.Unlock()
	return c.barriers.latest
}

// barrierSince tries until it has one that was asked for after since, or ctx ends.
func (c *Client) barrierSince(ctx context.Context, since time.Time) (barrier, error) {
	retries := backoff.Cluster()
	var trouble error
	for {
		if latest := c.latestBarrier(); latest.askedAfter(since) {
			return latest, nil
		}
		c.barriers.mutex.Lock()
		joined := c.joinOrAsk()
		c.barriers.mutex.Unlock()
		select {
		case <-joined.done:
		case <-ctx.Done():
			return barrier{}, errors.Join(trouble, ctx.Err())
		}
		switch trouble = joined.err; {
		case trouble == nil && joined.barrier.asked.After(since):
			return joined.barrier, nil
		case trouble == nil:
		case !errors.Is(trouble, ErrUnavailable):
			return barrier{}, trouble
		case retries.Wait(ctx) != nil:
			return barrier{}, errors.Join(trouble, ctx.Err())
		}
	}
}

// refreshBarrier asks for one in the background, unless that was done a moment ago.
func (c *Client) refreshBarrier() {
	c.barriers.mutex.Lock()
	defer c.barriers.mutex.Unlock()
	if time.Since(c.barriers.refreshed) >= refreshIntervalMin {
		c.barriers.refreshed = time.Now()
		c.joinOrAsk()
	}
}

// joinOrAsk needs the mutex held. The request outlives callers who give up, for those behind them.
func (c *Client) joinOrAsk() *flight {
	if c.barriers.flight == nil {
		c.barriers.flight = &flight{done: make(chan struct{})}
		go c.ask(c.barriers.flight)
	}
	return c.barriers.flight
}

func (c *Client) ask(request *flight) {
	request.barrier.asked = time.Now()
	request.err = c.call(context.Background(), "/v1/barrier", url.Values{}, func(body io.Reader) error {
		var answer struct{ Version *Version }
		if err := json.NewDecoder(body).Decode(&answer); err != nil || answer.Version == nil {
			return fmt.Errorf("%w: the answer was no barrier: %v", ErrUnavailable, err)
		}
		request.barrier.version = *answer.Version
		// To its end, so that the connection is used again.
		_, _ = io.Copy(io.Discard, body)
		return nil
	})
	c.barriers.mutex.Lock()
	defer c.barriers.mutex.Unlock()
	if request.err == nil {
		c.barriers.latest = request.barrier
	}
	c.barriers.flight = nil
	close(request.done)
}
