// Package shard has a cache group's keys, in the encoding that docs/protocol.md describes, and the
// part of a table that a range of them selects.
package shard

// Key is the encodings of some columns, one after another. Keys are ordered as bytes.
type Key string

// Range is the keys from Start, inclusive, to End, exclusive. An empty End is above every key.
type Range struct{ Start, End Key }

// Contains reports whether key is in the range.
func (r Range) Contains(key Key) bool { return r.Start <= key && (r.End == "" || key < r.End) }

// Prefixed returns the range of the keys that start with prefix.
func Prefixed(prefix Key) Range {
	for last := len(prefix) - 1; last >= 0; last-- {
		if prefix[last] != 0xff {
			return Range{prefix, prefix[:last] + Key([]byte{prefix[last] + 1})}
		}
	}
	return Range{Start: prefix}
}

// Selector picks the rows of one table whose shard keys are in a range.
type Selector struct {
	Codec Codec
	// Column holds the shard key. If it is empty, the leading key columns do.
	Column string
	Range  Range
	// Only is the text of the range's one shard key, if it was made from that by [Prefixed].
	Only []string
}

// Sample is a shard key that stands for some rows.
type Sample struct {
	Key  Key
	Rows uint64
}
