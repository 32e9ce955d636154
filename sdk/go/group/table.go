package group

import (
	"fmt"
	"slices"

	"watchd"
	"watchd/internal/shard"
)

// Table is one of a group's tables, whose rows are decoded into T as [watchd.Rows] describes.
// Give a pointer to it to [Join], and read it with [Table.In].
type Table[T any] struct {
	// Name is spelled as in SQL.
	Name string
	// Filter has the table's conditions, columns and indexes.
	Filter watchd.Filter
	// ShardBy is the column that holds the shard key, if this table does not follow [Config.ShardBy].
	ShardBy string
	// Shared is for a small table with no shard key. Every range holds a copy, and every read sees it whole.
	Shared bool
}

// AnyTable is a pointer to a [Table] of any type.
type AnyTable interface {
	describe() tableSpec
}

type tableSpec struct {
	name     string
	filter   watchd.Filter
	column   string
	isShared bool
	empty    tableRows
}

func (t *Table[T]) describe() tableSpec {
	return tableSpec{t.Name, t.Filter, t.ShardBy, t.Shared, typedRows[T]{}}
}

// Snapshot is what a [Read] sees: one shard key's rows in every table, at one version.
type Snapshot struct {
	contents contents
	key      shard.Key
}

// In returns the table's rows under the snapshot's shard key, or all of them if it is shared.
// It panics if this same pointer was not in the group's [Config.Tables].
func (t *Table[T]) In(snapshot Snapshot) watchd.Rows[T] {
	layout := snapshot.contents.layout
	at := slices.Index(layout.handles, AnyTable(t))
	if at < 0 {
		panic(fmt.Sprintf("watchd: this Table of %s is not in the group's Config.Tables", t.Name))
	}
	rows := snapshot.contents.tables[at].(typedRows[T]).Rows
	if layout.tables[at].isShared {
		return rows
	}
	return rows.UnderShard(snapshot.key)
}

// tableRows is [watchd.Rows] of any type.
type tableRows interface {
	apply(watchd.Signal) (tableRows, error)
	Bytes() uint64
	SampleShards() []shard.Sample
}

type typedRows[T any] struct{ watchd.Rows[T] }

func (r typedRows[T]) apply(signal watchd.Signal) (tableRows, error) {
	rows, err := r.Apply(signal)
	return typedRows[T]{rows}, err
}
