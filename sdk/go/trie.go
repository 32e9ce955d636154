package watchd

import "hash/maphash"

const (
	trieFanout = 16
	// trieDepthMax is never reached: two keys share a slot at every depth with a chance of 2^-256.
	trieDepthMax = 64
)

var trieSeeds = func() (seeds [trieDepthMax]maphash.Seed) {
	for depth := range seeds {
		seeds[depth] = maphash.MakeSeed()
	}
	return seeds
}()

// trie finds rows by a hash of their keys, with a quarter of the steps that a [tree] takes. It never
// changes: an edit copies only the path to its key. nil is the empty one.
type trie[T any] [trieFanout]struct {
	// At most one of these is set.
	row   *entry[T]
	below *trie[T]
}

func slotOf(key string, depth int) uint64 { return maphash.String(trieSeeds[depth], key) % trieFanout }

func (t *trie[T]) find(key string) *entry[T] {
	for depth := 0; t != nil; depth++ {
		slot := &t[slotOf(key, depth)]
		if slot.row != nil && slot.row.key == key {
			return slot.row
		}
		t = slot.below
	}
	return nil
}

// with puts row under key, or with nil takes the key away. The root's depth is zero.
func (t *trie[T]) with(key string, row *entry[T], depth int) *trie[T] {
	var edited trie[T]
	if t != nil {
		edited = *t
	}
	switch slot := &edited[slotOf(key, depth)]; {
	case slot.below != nil:
		slot.below = slot.below.with(key, row, depth+1)
	case slot.row == nil || slot.row.key == key:
		slot.row = row
	case row != nil:
		slot.below = slot.below.with(slot.row.key, slot.row, depth+1).with(key, row, depth+1)
		slot.row = nil
	}
	if row == nil && edited == (trie[T]{}) {
		return nil
	}
	return &edited
}
