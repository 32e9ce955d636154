// Package clock reads the clock on which leases are counted. Unlike Go's own monotonic clock, it
// runs while the machine is suspended.
package clock

import "time"

// Moment is the time since an origin that is fixed for the process.
type Moment = time.Duration
