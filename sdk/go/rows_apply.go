package watchd

import (
	"encoding/json"
	"fmt"
	"reflect"
	"slices"

	"watchd/internal/shard"
)

// What a row takes beyond its text and its type's own size, and what each index adds.
const (
	entryBytes      = 300
	indexEntryBytes = 100
)

// entry is one row, which the trees by key and every index share.
type entry[T any] struct {
	key   string
	value T
	// misfit is set in place of value.
	misfit *RowError
	// shard is empty outside a cache group.
	shard shard.Key
	// cells has the row's JSON in each index's column, since T may lack that column.
	cells []json.RawMessage
	bytes uint64
}

// place keeps the rows of one shard key together.
func (e *entry[T]) place() string { return string(e.shard) + e.key }

// Apply implements [State]. It refuses a second table. It also refuses an [Alter], since it keeps only
// decoded rows: a [View] turns that into a resync from memory.
//
// It fails if the first [Schema] has no column for a field of T. After a later one, the rows do not fit.
func (r Rows[T]) Apply(signal Signal) (Rows[T], error) {
	if r.table == "" {
		r.table = signal.Table
	} else if signal.Table != "" && signal.Table != r.table {
		return r, fmt.Errorf("%w: these are the rows of %s: give each table its own", ErrInvalid, r.table)
	}
	switch signal.Kind {
	case Schema:
		return r.withSchema(signal)
	case Alter:
		return r, fmt.Errorf("%w: Rows cannot apply an alter: keep them in a View, or watch without Patch", ErrInvalid)
	case Resync, Truncate:
		r.clear()
	case Delete:
		r.indexes = slices.Clone(r.indexes)
		r.remove(r.byKey.find(join(signal.Key)))
	case Row, Insert, Update:
		row, err := r.newEntry(signal)
		if err != nil {
			return r, err
		}
		r.indexes = slices.Clone(r.indexes)
		r.put(row)
	}
	return r, nil
}

func (r Rows[T]) withSchema(schema Signal) (Rows[T], error) {
	strict, missingColumn := strictColumns[T](schema.Columns)
	if missingColumn != nil && r.columns == nil {
		return r, fmt.Errorf("%w: %w", ErrInvalid, missingColumn)
	}
	indexes, err := r.reindexed(schema)
	if err != nil {
		return r, err
	}
	r.selection, r.conditions, r.selector = schema.selection, schema.conditions, schema.selector
	r.columns, r.keyColumns = schema.Columns, schema.KeyColumns
	r.strict, r.missingColumn = strict, missingColumn
	r.indexes = indexes
	return r, nil
}

func (r Rows[T]) newEntry(signal Signal) (*entry[T], error) {
	row := &entry[T]{key: join(signal.Key)}
	// The text counts twice: a view keeps it, and the decoded strings are copies.
	row.bytes = uint64(2*len(signal.Row)+entryBytes+indexEntryBytes*len(r.indexes)) + uint64(reflect.TypeFor[T]().Size())
	err := r.missingColumn
	if err == nil {
		row.value, err = decode[T](signal.Row, r.strict)
	}
	if err != nil {
		row.misfit = &RowError{Table: r.table, Key: slices.Clone(signal.Key), Cause: err}
	}

	var cells map[string]json.RawMessage
	if len(r.indexes) > 0 {
		if err := json.Unmarshal(signal.Row, &cells); err != nil {
			return nil, err
		}
	}
	for _, x := range r.indexes {
		row.cells = append(row.cells, cells[x.column.Name])
	}
	if r.selector != nil {
		if row.shard, err = r.selector.KeyOfRow(signal.Key, signal.Row); err != nil {
			return nil, err
		}
	}
	return row, nil
}

func (r *Rows[T]) clear() {
	r.byKey, r.ordered, r.misfits = nil, nil, nil
	r.count, r.bytes = 0, 0
	r.indexes = slices.Clone(r.indexes)
	for i := range r.indexes {
		r.indexes[i].root = nil
	}
}

// put needs indexes that no other Rows share, as does remove.
func (r *Rows[T]) put(row *entry[T]) {
	r.remove(r.byKey.find(row.key))
	r.byKey = r.byKey.with(row.key, row, 0)
	r.ordered = r.ordered.with(row.place(), row)
	if row.misfit != nil {
		r.misfits = r.misfits.with(row.place(), row)
	}
	for i, cell := range row.cells {
		r.indexes[i].add(cell, row)
	}
	r.count++
	r.bytes += row.bytes
}

func (r *Rows[T]) remove(row *entry[T]) {
	if row == nil {
		return
	}
	r.byKey = r.byKey.with(row.key, nil, 0)
	r.ordered = r.ordered.without(row.place())
	if row.misfit != nil {
		r.misfits = r.misfits.without(row.place())
	}
	for i, cell := range row.cells {
		r.indexes[i].remove(cell, row)
	}
	r.count--
	r.bytes -= row.bytes
}

// reindexed builds the indexes anew, since a schema can change how a column's values compare.
func (r Rows[T]) reindexed(schema Signal) ([]index[T], error) {
	isOn := func(x index[T], name string) bool { return x.column.Name == name }
	if r.ordered != nil && !slices.EqualFunc(r.indexes, schema.Indexes, isOn) {
		return nil, fmt.Errorf("%w: the indexes of %s can change only after a resync", ErrInvalid, r.table)
	}
	indexes := make([]index[T], len(schema.Indexes))
	for i, name := range schema.Indexes {
		indexes[i] = newIndex[T](schema, name)
		r.ordered.walk("", func(row *entry[T]) bool {
			indexes[i].add(row.cells[i], row)
			return true
		})
	}
	return indexes, nil
}
