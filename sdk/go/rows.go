package watchd

import (
	"fmt"
	"iter"
	"strings"
)

// Rows is one table's rows at one version, each decoded into T by [encoding/json]. It never changes,
// and a newer one shares all rows that are the same, so treat what they point to as read-only.
//
// Each field of a struct needs a column, and a null needs a field that can be nil. Otherwise the row
// does not fit. A field that is tagged omitempty or omitzero is exempt from both.
//
// Keys are PostgreSQL's text of each key column: "42", "t", or a uuid in lower case.
type Rows[T any] struct {
	table      string
	selection  *Selection
	keyColumns []string
	strict     []string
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

// holdsAll reports whether every row under prefix is here. Text does not sort as keys do, so
// that is not known of a selection with From or To.
func (r Rows[T]) holdsAll(prefix []string) bool {
	s := r.selection
	return s == nil || (len(s.From)+len(s.To) == 0 && strings.HasPrefix(join(prefix), join(s.Prefix)))
}

// Get returns the row with this key. If there is none, the error is [ErrNoRow] or [ErrNotSelected].
func (r Rows[T]) Get(key ...string) (T, error) {
	var none T
	if len(key) != len(r.keyColumns) {
		return none, fmt.Errorf("%w: the key of %s is %q, so %q is not one", ErrInvalid, r.table, r.keyColumns, key)
	}
	if found := r.root.find(join(key)); found != nil {
		return found.value, nil
	}
	if !r.holdsAll(key) {
		return none, ErrNotSelected
	}
	return none, ErrNoRow
}

// All gives every selected row, in the order of the keys' text: "10" is before "9".
func (r Rows[T]) All() iter.Seq[T] {
	return func(yield func(T) bool) { r.root.walk("", yield) }
}

// Prefixed gives the rows whose leading key columns are prefix, or fails with [ErrNotSelected].
func (r Rows[T]) Prefixed(prefix ...string) (iter.Seq[T], error) {
	if !r.holdsAll(prefix) {
		return nil, ErrNotSelected
	}
	return func(yield func(T) bool) { r.root.walk(join(prefix), yield) }, nil
}

// Apply implements [State]. It refuses a second table. It also refuses an [Alter], since it keeps only
// decoded rows: a [View] turns that into a resync from memory.
func (r Rows[T]) Apply(signal Signal) (Rows[T], error) {
	if r.table == "" {
		r.table = signal.Table
	} else if signal.Table != "" && signal.Table != r.table {
		return r, fmt.Errorf("%w: these are the rows of %s: give each table its own", ErrInvalid, r.table)
	}
	switch signal.Kind {
	case Schema:
		strict, err := strictColumns[T](signal.Columns)
		if err != nil {
			return r, err
		}
		r.selection, r.keyColumns, r.strict = signal.selection, signal.KeyColumns, strict
	case Alter:
		return r, fmt.Errorf("%w: Rows cannot apply an alter: keep them in a View, or watch without Patch", ErrInvalid)
	case Resync, Truncate:
		r.root = nil
	case Delete:
		r.root = r.root.without(join(signal.Key))
	case Row, Insert, Update:
		value, err := decode[T](signal.Row, r.strict)
		if err != nil {
			return r, err
		}
		r.root = r.root.with(join(signal.Key), value)
	}
	return r, nil
}
