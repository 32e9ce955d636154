package watchd

import (
	"encoding/json"
	"fmt"
	"iter"
	"strings"
)

// Rows is one table's rows at one version, each decoded into T by [encoding/json]. It never changes,
// and a newer one shares all rows that are the same, so treat what they point to as read-only.
//
// Keys are PostgreSQL's text of each key column: "42", "t", or a uuid in lower case.
type Rows[T any] struct {
	table      string
	keyColumns []string
	root       *tree[T]
}

// join ends each part with a byte that no text of PostgreSQL's has.
func join(key []string) string {
	var joined strings.Builder
	for _, part := range key {
		joined.WriteString(part)
		joined.WriteByte(0)
	}
	return joined.String()
}

// Get returns the row with this key, or [ErrNoRow] if the selection has none.
func (r Rows[T]) Get(key ...string) (T, error) {
	var none T
	if len(key) != len(r.keyColumns) {
		return none, fmt.Errorf("%w: the key of %s is %q, so %q is not one", ErrInvalid, r.table, r.keyColumns, key)
	}
	if found := r.root.find(join(key)); found != nil {
		return found.value, nil
	}
	return none, ErrNoRow
}

// All gives the rows whose leading key columns are prefix, which with none is every row.
// They come in the order of their keys' text, so "10" is before "9".
func (r Rows[T]) All(prefix ...string) iter.Seq[T] {
	return func(yield func(T) bool) { r.root.walk(join(prefix), yield) }
}

// Apply implements [State]. It refuses a second table.
func (r Rows[T]) Apply(signal Signal) (Rows[T], error) {
	if r.table == "" {
		r.table = signal.Table
	} else if signal.Table != "" && signal.Table != r.table {
		return r, fmt.Errorf("%w: these are the rows of %s: give each table its own", ErrInvalid, r.table)
	}
	switch signal.Kind {
	case Schema:
		r.keyColumns = signal.KeyColumns
	case Resync, Truncate:
		r.root = nil
	case Delete:
		r.root = r.root.without(join(signal.Key))
	case Row, Insert, Update:
		var value T
		if err := json.Unmarshal(signal.Row, &value); err != nil {
			return r, err
		}
		r.root = r.root.with(join(signal.Key), value)
	}
	return r, nil
}
