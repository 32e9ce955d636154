package watchd

import (
	"fmt"
	"net/url"
	"slices"
	"strings"

	"watchd/internal/shard"
	"watchd/internal/sqltext"
)

// Filter is which rows and columns of one table are wanted, and by which columns they are found.
// A column is named exactly as the table has it, with no quotes.
//
// A row that comes to meet the conditions is an [Insert], and one that ceases to is a [Delete].
// A [Cursor] that was given under other conditions or columns leads to a [Resync]. So does an alter of
// a column in Where or Columns, or in Indexes if Columns is set. If that column is gone, the watch then
// fails with [ErrInvalid], and a [View] stays at its last version.
type Filter struct {
	// Where keeps only some rows. Conditions on different columns must all hold, and those on one
	// column are alternatives. A table takes 1,000 values and 128 KiB, on at most 32 columns.
	Where []Condition
	// Columns keeps only these columns, with the key's and those of Indexes. Empty keeps all.
	Columns []string
	// Indexes are the columns that [Rows.Find] takes. They are kept in this process, apart from any
	// index on the nodes. An array or a JSON column cannot have one.
	Indexes []string

	selector *shard.Selector
}

// Condition is what one column may hold. [Eq], [In] and [Null] make one.
type Condition struct {
	column string
	values []string
	isNull bool
}

// Eq holds where the column has this value, which is given as its text: "42", "true" or a uuid.
func Eq(column, value string) Condition { return In(column, value) }

// In holds where the column has one of these values. With none, the watch fails with [ErrInvalid].
func In(column string, values ...string) Condition {
	return Condition{column: column, values: slices.Clone(values)}
}

// Null holds where the column is NULL.
func Null(column string) Condition { return Condition{column: column, isNull: true} }

// resolve checks the filters, and returns a copy that shares nothing with the caller's. Its filters
// are keyed by sqltext.QuoteTable.
func (s Selection) resolve() (Selection, error) {
	selected := map[string]bool{}
	for _, table := range s.Tables {
		selected[sqltext.QuoteTable(table)] = true
	}
	filters := map[string]Filter{}
	for name, filter := range s.Filters {
		table := sqltext.QuoteTable(name)
		if table == "" || !selected[table] {
			return s, fmt.Errorf("%w: Filters names %q, which is not a table in Tables", ErrInvalid, name)
		}
		if _, isRepeated := filters[table]; isRepeated {
			return s, fmt.Errorf("%w: Filters names %s twice", ErrInvalid, table)
		}
		for _, condition := range filter.Where {
			// It would put nothing on the wire, and so select every row.
			if len(condition.values) == 0 && !condition.isNull {
				return s, fmt.Errorf("%w: the condition on column %q of %s has no values", ErrInvalid, condition.column, name)
			}
		}
		filters[table] = Filter{
			Where:    slices.Clone(filter.Where),
			Columns:  slices.Clone(filter.Columns),
			Indexes:  slices.Compact(slices.Sorted(slices.Values(filter.Indexes))),
			selector: filter.selector,
		}
	}
	s.Filters = filters
	s.Tables, s.Prefix = slices.Clone(s.Tables), slices.Clone(s.Prefix)
	s.From, s.To = slices.Clone(s.From), slices.Clone(s.To)
	return s, nil
}

// addTo takes the table's name from sqltext.QuoteTable.
func (f Filter) addTo(query url.Values, table string) {
	qualify := func(column string) string { return table + "." + sqltext.Quote(column) }
	for _, condition := range f.Where {
		for _, value := range condition.values {
			query.Add("where", qualify(condition.column)+"="+value)
		}
		if condition.isNull {
			query.Add("where-null", qualify(condition.column))
		}
	}
	if f.selector != nil {
		f.addShardTo(query, table)
	}
	if len(f.Columns) > 0 {
		var names []string
		for _, column := range slices.Concat(f.Columns, f.Indexes) {
			names = append(names, qualify(column))
		}
		if f.selector != nil && f.selector.Column != "" {
			names = append(names, qualify(f.selector.Column))
		}
		query.Add("columns", strings.Join(names, ","))
	}
}
