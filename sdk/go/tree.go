package watchd

import (
	"math/rand/v2"
	"strings"
)

// tree is a treap that never changes: an edit copies only the path to its key. nil is the empty one.
type tree[T any] struct {
	key         string
	value       T
	priority    uint64
	left, right *tree[T]
}

// with always returns a new root, which the caller may therefore still change.
func (t *tree[T]) with(key string, value T) *tree[T] {
	if t == nil {
		return &tree[T]{key: key, value: value, priority: rand.Uint64()}
	}
	root := *t
	switch {
	case key < t.key:
		root.left = t.left.with(key, value)
		if risen := root.left; risen.priority > root.priority {
			root.left, risen.right = risen.right, &root
			return risen
		}
	case key > t.key:
		root.right = t.right.with(key, value)
		if risen := root.right; risen.priority > root.priority {
			root.right, risen.left = risen.left, &root
			return risen
		}
	default:
		root.value = value
	}
	return &root
}

func (t *tree[T]) without(key string) *tree[T] {
	if t == nil {
		return nil
	}
	root := *t
	switch {
	case key < t.key:
		root.left = t.left.without(key)
	case key > t.key:
		root.right = t.right.without(key)
	default:
		return concatenate(t.left, t.right)
	}
	return &root
}

// concatenate needs every key of low to be below every key of high.
func concatenate[T any](low, high *tree[T]) *tree[T] {
	switch {
	case low == nil:
		return high
	case high == nil:
		return low
	case low.priority > high.priority:
		root := *low
		root.right = concatenate(low.right, high)
		return &root
	default:
		root := *high
		root.left = concatenate(low, high.left)
		return &root
	}
}

// walk yields the values whose keys start with prefix, in order, and reports whether to go on.
func (t *tree[T]) walk(prefix string, yield func(T) bool) bool {
	switch {
	case t == nil:
		return true
	case strings.HasPrefix(t.key, prefix):
		return t.left.walk(prefix, yield) && yield(t.value) && t.right.walk(prefix, yield)
	case t.key < prefix:
		return t.right.walk(prefix, yield)
	default:
		return t.left.walk(prefix, yield)
	}
}

// walkAbove visits, in order, the values whose priorities are at least lowest. Those are drawn at random.
func (t *tree[T]) walkAbove(lowest uint64, visit func(T)) {
	if t != nil && t.priority >= lowest {
		t.left.walkAbove(lowest, visit)
		visit(t.value)
		t.right.walkAbove(lowest, visit)
	}
}
