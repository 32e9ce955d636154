//go:build !linux

package clock

import (
	"sync"
	"time"
)

var (
	origin = time.Now()
	mutex  sync.Mutex
	// suspended is the most that the time of day has gained on the monotonic clock.
	suspended time.Duration
)

// Now misses a suspend only by as much as the time of day has been set back.
func Now() Moment {
	mutex.Lock()
	defer mutex.Unlock()
	now := time.Now()
	awake := now.Sub(origin)
	suspended = max(suspended, now.Round(0).Sub(origin)-awake)
	return awake + suspended
}
