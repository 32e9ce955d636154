package group

import (
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"watchd"
)

const loadWindow = 2 * time.Second

var errNoRoom = fmt.Errorf("%w: the member's capacity is used up: raise Config.Capacity, or add members", watchd.ErrUnavailable)

// budget is what all of a member's copies may take together. A capacity of zero is no limit.
type budget struct {
	capacity uint64
	used     atomic.Uint64
}

// meter is what a copy takes and how busy it is, for the member's capacity and the group's balance.
type meter struct {
	budget *budget
	// work counts reads and changes.
	work atomic.Uint64

	mutex sync.Mutex
	bytes uint64
	// needs is the size at which the copy last ran out of room, and so the least that it takes.
	needs    uint64
	isLoaded bool
	// windowBegan is zero until the copy is first served, and rate is nil for a window more.
	windowBegan time.Time
	rate        *uint64
}

func newMeter(budget *budget) *meter { return &meter{budget: budget} }

// grow fails a first load that the member has no room for. A copy that may be served is never
// dropped: the coordinator moves a range instead.
func (m *meter) grow(bytes uint64) error {
	m.mutex.Lock()
	defer m.mutex.Unlock()
	others := m.setBytes(bytes) - bytes
	needs := max(m.needs, bytes)
	if m.isLoaded || needs == 0 || m.budget.capacity == 0 || others+needs <= m.budget.capacity {
		return nil
	}
	m.needs = needs
	m.setBytes(0)
	return errNoRoom
}

// setBytes needs the mutex held. It returns what the member takes now.
func (m *meter) setBytes(bytes uint64) uint64 {
	change := bytes - m.bytes
	m.bytes = bytes
	return m.budget.used.Add(change)
}

func (m *meter) noteLoaded() {
	m.mutex.Lock()
	defer m.mutex.Unlock()
	m.isLoaded = true
	m.needs = 0
}

func (m *meter) release() {
	m.mutex.Lock()
	defer m.mutex.Unlock()
	m.setBytes(0)
}

func (m *meter) size() uint64 {
	m.mutex.Lock()
	defer m.mutex.Unlock()
	return max(m.bytes, m.needs)
}

// load is the work a second, smoothed. It is counted from the first call.
func (m *meter) load(now time.Time) *uint64 {
	m.mutex.Lock()
	defer m.mutex.Unlock()
	elapsed := now.Sub(m.windowBegan)
	if elapsed < loadWindow {
		return m.rate
	}
	rate := uint64(float64(m.work.Swap(0)) / elapsed.Seconds())
	if m.rate != nil {
		rate = (*m.rate + rate) / 2
	}
	if !m.windowBegan.IsZero() {
		m.rate = &rate
	}
	m.windowBegan = now
	return m.rate
}
