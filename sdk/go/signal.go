package watchd

import (
	"encoding/json"
	"time"

	"watchd/internal/shard"
)

// Kind is what a [Signal] says. More may be added.
type Kind string

// The kinds of signal.
const (
	// Resync tells you to replace your copy of Table with the rows that follow.
	Resync Kind = "resync"
	// Schema gives a table's columns, before its first row and when they change.
	// Earlier rows are null in a new column, unless an Alter has just said otherwise.
	Schema Kind = "schema"
	// Row is a row of a snapshot, or one that a Repair inserts or replaces.
	Row Kind = "row"
	// SnapshotEnd follows a snapshot's last row.
	SnapshotEnd Kind = "snapshot_end"
	// Insert has the new row, or one that has come to meet the conditions of a [Filter].
	Insert Kind = "insert"
	// Update has the whole row as it now is. A change of key is a Delete and an Insert.
	Update Kind = "update"
	// Delete has the key of a row that is gone, or no longer meets the conditions of a [Filter].
	// One with a zero Version is part of a Repair, and its row may be absent.
	Delete Kind = "delete"
	// Truncate means that every row of Table is gone.
	Truncate Kind = "truncate"
	// Progress means that all that was asked for now equals the source at Version.
	Progress Kind = "progress"
	// Alter tells you to change every row that you hold: Drop, then Rename all at once, then Add.
	// A Schema follows. It comes only with [Selection.Patch].
	Alter Kind = "alter"
	// Repair means that rows of Table have changed with no event. Keep your copy: the Row and Delete
	// signals up to the next Progress mend it. Until then an Insert may find its key present, and an
	// Update may find it absent. It comes only with [Selection.Patch].
	Repair Kind = "repair"
)

// Cursor is where a watch has come to. It is valid on every node, and safe to store.
type Cursor string

// Column describes one column of a table.
type Column struct {
	// Name is as the catalog has it, with no quotes.
	Name string `json:"name"`
	// Type is as SQL spells it.
	Type string `json:"type"`
}

// Signal is one item of a watch. Ignore a Kind that you do not know.
type Signal struct {
	// Kind says which of the other fields are set.
	Kind Kind `json:"type"`
	// Table has its schema in front, as in "public.plans". Progress has none.
	Table string `json:"table"`
	// Key is PostgreSQL's text of each key column.
	Key []string `json:"key"`
	// Row is an object, by column name. Its numbers keep every digit.
	Row json.RawMessage `json:"row"`
	// Old is the whole row before an Update or a Delete, with [Selection.Old].
	Old json.RawMessage `json:"old"`

	// Version is that of a change's commit, of an Alter, or of a Progress.
	Version Version `json:"version"`
	// Ordinal rises within a transaction, and may skip numbers.
	Ordinal uint64 `json:"ordinal"`
	// XID is PostgreSQL's transaction id.
	XID uint32 `json:"xid"`
	// CommitTime is by the source's clock.
	CommitTime time.Time `json:"time"`

	// Cursor is set on a Progress.
	Cursor Cursor `json:"cursor"`
	// Reason is one word for why a Resync or a Repair is needed, such as "initial" or "slot_lost".
	Reason string `json:"reason"`
	// Detail says the same for people.
	Detail string `json:"detail"`
	// Missed says which events a Repair stands in for: "nothing", "updates" or "anything".
	Missed string `json:"missed"`
	// Drop names the columns that an Alter takes away.
	Drop []string `json:"drop"`
	// Rename has an Alter's new names, by the old ones.
	Rename map[string]string `json:"rename"`
	// Add is an object with an Alter's new columns, and the value that existing rows get in each.
	Add json.RawMessage `json:"add"`
	// Columns is set on a Schema.
	Columns []Column `json:"columns"`
	// KeyColumns is set on a Schema, in key order.
	KeyColumns []string `json:"key_columns"`
	// Indexes is set on a Schema, from [Filter.Indexes].
	Indexes []string `json:"-"`

	// selection is that of the watch, so that [Rows] knows which keys it can speak for.
	selection *Selection
	// conditions are those on Table, and are set on a Schema for the same purpose.
	conditions []Condition
	// selector is set on a Schema, if Table is sharded.
	selector *shard.Selector
}
