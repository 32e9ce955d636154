// Package shard has a cache group's keys, in the encoding that docs/protocol.md describes, and the
// part of a table that a range of them selects.
package shard

import (
	"encoding/json"
	"fmt"

	"watchd/internal/sqltext"
)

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

// KeyOfRow gives the shard key of a row that a node has sent for the selector. It fails unless the
// key is in the range: a row that was filed under another key would be missed by its own key's reads.
func (s *Selector) KeyOfRow(rowKey []string, row json.RawMessage) (Key, error) {
	values := rowKey[:min(len(rowKey), len(s.Codec))]
	if s.Column != "" {
		var cells map[string]json.RawMessage
		if err := json.Unmarshal(row, &cells); err != nil {
			return "", err
		}
		cell := cells[s.Column]
		text, hasValue := sqltext.Cell(cell)
		if !hasValue || cell[0] == '[' || cell[0] == '{' {
			return "", fmt.Errorf("the row has no single value in its shard column %q", s.Column)
		}
		values = []string{text}
	}
	key, err := s.Codec.Encode(values)
	if err == nil && !s.Range.Contains(key) {
		return "", fmt.Errorf("the shard key %q is outside the range that was asked for", values)
	}
	return key, err
}

// Sample is a shard key that stands for some rows.
type Sample struct {
	Key  Key
	Rows uint64
}
