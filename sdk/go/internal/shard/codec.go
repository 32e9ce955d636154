package shard

import (
	"fmt"
	"slices"
)

// Kind is a number of the protocol's enum of that name.
type Kind int32

// The kinds. Text is every type that has no kind of its own, and every array.
const (
	Text Kind = iota
	Bool
	Integer
	Float
	Numeric
	PaddedText
	Bytea
	UUID
	Date
	Time
	Timestamp
	Timestamptz
	JSON
)

// Codec is the kinds of a shard key's columns. Its methods need kinds that are known: see [Codec.IsKnown].
type Codec []Kind

// IsKnown reports whether this release can encode each of the kinds.
func (c Codec) IsKnown() bool {
	return !slices.ContainsFunc(c, func(kind Kind) bool { return kind < Text || kind > JSON })
}

// Encode takes the text of every column.
func (c Codec) Encode(values []string) (Key, error) {
	if len(values) != len(c) {
		return "", fmt.Errorf("the shard key has %d columns, and %d values were given", len(c), len(values))
	}
	key := make([]byte, 0, 16*len(c))
	for i, kind := range c {
		var isValue bool
		if key, isValue = encodings[kind].write(key, values[i]); !isValue {
			return "", fmt.Errorf("%.160q does not fit column %d of the shard key: expected %s", values[i], i+1, encodings[kind].expected)
		}
	}
	return Key(key), nil
}

// Decode returns the text of each column that key starts with, and the part of key that they take.
func (c Codec) Decode(key Key) (values []string, taken Key) {
	rest := key
	for _, kind := range c {
		text, length := encodings[kind].read(rest)
		if length == 0 {
			break
		}
		values = append(values, text)
		rest = rest[length:]
	}
	return values, key[:len(key)-len(rest)]
}
