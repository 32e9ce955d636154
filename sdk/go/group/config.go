package group

import (
	"cmp"
	"log/slog"
	"slices"

	"watchd/internal/sqltext"
)

// Config describes a member. Name, Advertise and Tables are required.
// Name the fields that you set: more may be added.
type Config struct {
	// Name is the group's. A member whose shard key has other types than the group's cannot join.
	Name string
	// Advertise is where others send requests for this member's keys. [Group.Forward] needs HOST:PORT.
	Advertise string
	// Tables are pointers to a [Table] each. Members need not agree on them.
	Tables []AnyTable
	// ShardBy is the column that holds the shard key, in every table that is not shared. A row in which
	// it is NULL has no owner. If it is empty, the shard key is the leading columns of the tables' keys.
	ShardBy string
	// ShardColumns is how many leading columns those are. The default is one.
	ShardColumns int
	// Capacity is how many bytes the member may hold, as estimated from its rows. Ranges that fit no
	// member are read through the nodes. The default is no limit.
	Capacity uint64
	// Logger hears of lost sessions and evictions. The default is [slog.Default].
	Logger *slog.Logger
}

// check gives each table with its shard column, and with its name from sqltext.QuoteTable.
func (c Config) check() ([]tableSpec, error) {
	var tables []tableSpec
	for _, handle := range c.Tables {
		table := handle.describe()
		name := sqltext.QuoteTable(table.name)
		switch {
		case name == "":
			return nil, invalid("%q is not a table's name: spell it as in SQL", table.name)
		case slices.ContainsFunc(tables, func(other tableSpec) bool { return other.name == name }):
			return nil, invalid("Config.Tables names %s twice", name)
		case table.isShared && table.column != "":
			return nil, invalid("%s is shared, so it has no shard key: leave out its ShardBy", name)
		case !table.isShared:
			table.column = cmp.Or(table.column, c.ShardBy)
		}
		table.name = name
		tables = append(tables, table)
	}
	switch {
	case c.Name == "":
		return nil, invalid("set Config.Name to the group's name")
	case c.Advertise == "":
		return nil, invalid("set Config.Advertise to the address at which others reach this member")
	case !slices.ContainsFunc(tables, tableSpec.isSharded):
		return nil, invalid("name at least one table that is not shared in Config.Tables")
	case c.ShardColumns > 1 && slices.ContainsFunc(tables, tableSpec.hasShardColumn):
		return nil, invalid("ShardBy names the one column of the shard key: leave out ShardColumns")
	}
	return tables, nil
}

func (t tableSpec) isSharded() bool      { return !t.isShared }
func (t tableSpec) hasShardColumn() bool { return t.column != "" }
