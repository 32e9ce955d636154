package watchd

import (
	"encoding/json"
	"fmt"
	"iter"
	"slices"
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
	conditions []Condition
	columns    []Column
	keyColumns []string
	strict     []string
	root       *tree[*entry[T]]
	// indexes is shared with older Rows, so it is cloned before an edit.
	indexes []index[T]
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

// spans reports whether every key under prefix is within the bounds. Text does not sort as keys do, so
// that is not known of a selection with From or To.
func (r Rows[T]) spans(prefix []string) bool {
	s := r.selection
	return s == nil || (len(s.From)+len(s.To) == 0 && strings.HasPrefix(join(prefix), join(s.Prefix)))
}

// admits reports whether the conditions on one column let this value through.
func (r Rows[T]) admits(name, value string) bool {
	isOnColumn := func(condition Condition) bool { return condition.column == name }
	at := slices.IndexFunc(r.columns, func(column Column) bool { return column.Name == name })
	if at < 0 || !slices.ContainsFunc(r.conditions, isOnColumn) {
		return true
	}
	normalize := typeOf(r.columns[at]).normalize
	wanted, isValue := normalize(value)
	isWanted := func(allowed string) bool {
		normal, _ := normalize(allowed)
		return normal == wanted
	}
	return isValue && slices.ContainsFunc(r.conditions, func(condition Condition) bool {
		return isOnColumn(condition) && slices.ContainsFunc(condition.values, isWanted)
	})
}

// selects reports whether neither a bound nor a condition on a key column rules prefix out.
func (r Rows[T]) selects(prefix []string) bool {
	for i := range min(len(prefix), len(r.keyColumns)) {
		if !r.admits(r.keyColumns[i], prefix[i]) {
			return false
		}
	}
	return r.spans(prefix)
}

// Get returns the row with this key. If there is none, the error is [ErrNoRow] or [ErrNotSelected].
// Under a condition on a column outside the key it is always the latter, since the source may have
// a row that fails the condition.
func (r Rows[T]) Get(key ...string) (T, error) {
	var none T
	if len(key) != len(r.keyColumns) {
		return none, fmt.Errorf("%w: the key of %s is %q, so %q is not one", ErrInvalid, r.table, r.keyColumns, key)
	}
	if found := r.root.find(join(key)); found != nil {
		return found.value.value, nil
	}
	isOutsideKey := func(condition Condition) bool { return !slices.Contains(r.keyColumns, condition.column) }
	if !r.selects(key) || slices.ContainsFunc(r.conditions, isOutsideKey) {
		return none, ErrNotSelected
	}
	return none, ErrNoRow
}

// All gives every selected row, in the order of the keys' text: "10" is before "9".
func (r Rows[T]) All() iter.Seq[T] { return r.under("") }

func (r Rows[T]) under(prefix string) iter.Seq[T] {
	return func(yield func(T) bool) {
		r.root.walk(prefix, func(row *entry[T]) bool { return yield(row.value) })
	}
}

// Prefixed gives the selected rows whose leading key columns are prefix, or fails with [ErrNotSelected].
func (r Rows[T]) Prefixed(prefix ...string) (iter.Seq[T], error) {
	if !r.selects(prefix) {
		return nil, ErrNotSelected
	}
	return r.under(join(prefix)), nil
}

// Find gives the selected rows in which column has this value, in the order of [Rows.All]. The column
// must be in [Filter.Indexes]. No value finds a NULL.
//
// The value is text, and compares as the column's type does: "042" finds 42, and a uuid may be in upper
// case. Text compares byte by byte, whatever its collation. An enum, a domain or a rarer type such as
// citext compares as the rows spell it, and a value that seems to be another spelling of a held one is
// refused. A domain over a number or a boolean compares as that, unless [Selection.Text] is set.
//
// The error is [ErrInvalid] if there is no such index, if its column has gone, or if the value does not
// fit the column. It is [ErrNotSelected] if a condition on the column rules the value out.
func (r Rows[T]) Find(column, value string) ([]T, error) {
	at := slices.IndexFunc(r.indexes, func(x index[T]) bool { return x.column.Name == column })
	if at < 0 {
		return nil, fmt.Errorf("%w: there is no index on column %q of %s: add it to Filter.Indexes", ErrInvalid, column, r.table)
	}
	found, err := r.indexes[at].find(value)
	if err != nil {
		return nil, err
	}
	if len(found) == 0 && !r.admits(column, value) {
		return nil, ErrNotSelected
	}
	rows := make([]T, len(found))
	for i, row := range found {
		rows[i] = row.value
	}
	return rows, nil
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
		indexes, err := r.reindexed(signal)
		if err != nil {
			return r, err
		}
		r.selection, r.conditions = signal.selection, signal.conditions
		r.columns, r.keyColumns = signal.Columns, signal.KeyColumns
		r.strict, r.indexes = strict, indexes
	case Alter:
		return r, fmt.Errorf("%w: Rows cannot apply an alter: keep them in a View, or watch without Patch", ErrInvalid)
	case Resync, Truncate:
		r.root, r.indexes = nil, slices.Clone(r.indexes)
		for i := range r.indexes {
			r.indexes[i].root = nil
		}
	case Delete:
		key := join(signal.Key)
		r.indexes = r.indexesWithout(key)
		r.root = r.root.without(key)
	case Row, Insert, Update:
		row, err := r.newEntry(signal)
		if err != nil {
			return r, err
		}
		r.indexes = r.indexesWithout(row.key)
		for i, cell := range row.cells {
			r.indexes[i].add(cell, row)
		}
		r.root = r.root.with(row.key, row)
	}
	return r, nil
}

func (r Rows[T]) newEntry(signal Signal) (*entry[T], error) {
	value, err := decode[T](signal.Row, r.strict)
	row := &entry[T]{key: join(signal.Key), value: value}
	if err != nil || len(r.indexes) == 0 {
		return row, err
	}
	var cells map[string]json.RawMessage
	if err := json.Unmarshal(signal.Row, &cells); err != nil {
		return nil, err
	}
	row.cells = make([]json.RawMessage, len(r.indexes))
	for i, x := range r.indexes {
		row.cells[i] = cells[x.column.Name]
	}
	return row, nil
}

// indexesWithout returns a clone of the indexes, less the row that has this key now.
func (r Rows[T]) indexesWithout(key string) []index[T] {
	if len(r.indexes) == 0 {
		return nil
	}
	indexes := slices.Clone(r.indexes)
	if held := r.root.find(key); held != nil {
		for i, cell := range held.value.cells {
			indexes[i].remove(cell, held.value)
		}
	}
	return indexes
}

// reindexed builds the indexes anew, since a schema can change how a column's values compare.
func (r Rows[T]) reindexed(schema Signal) ([]index[T], error) {
	isOn := func(x index[T], name string) bool { return x.column.Name == name }
	if r.root != nil && !slices.EqualFunc(r.indexes, schema.Indexes, isOn) {
		return nil, fmt.Errorf("%w: the indexes of %s can change only after a resync", ErrInvalid, r.table)
	}
	indexes := make([]index[T], len(schema.Indexes))
	for i, name := range schema.Indexes {
		indexes[i] = newIndex[T](schema, name)
		r.root.walk("", func(row *entry[T]) bool {
			indexes[i].add(row.cells[i], row)
			return true
		})
	}
	return indexes, nil
}
