// Package watched has a value that readers load with no lock, and can wait on.
package watched

import (
	"sync"
	"sync/atomic"
)

// Value is safe for concurrent use.
type Value[T any] struct {
	writer  sync.Mutex
	current atomic.Pointer[revision[T]]
}

type revision[T any] struct {
	value    T
	replaced chan struct{}
}

// New returns a Value that holds first.
func New[T any](first T) *Value[T] {
	v := &Value[T]{}
	v.current.Store(&revision[T]{first, make(chan struct{})})
	return v
}

// Load returns the value, which must not be changed, and a channel that is closed once it is replaced.
func (v *Value[T]) Load() (*T, <-chan struct{}) {
	current := v.current.Load()
	return &current.value, current.replaced
}

// Update replaces the value with what change makes of it.
func (v *Value[T]) Update(change func(T) T) {
	v.writer.Lock()
	defer v.writer.Unlock()
	old := v.current.Load()
	v.current.Store(&revision[T]{change(old.value), make(chan struct{})})
	close(old.replaced)
}

// Store replaces the value.
func (v *Value[T]) Store(value T) { v.Update(func(T) T { return value }) }

// Notify wakes those who wait, for a change in something that the value points to.
func (v *Value[T]) Notify() { v.Update(func(same T) T { return same }) }
