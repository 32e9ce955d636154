package group

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"watchd"
	"watchd/group/internal/pb"
	"watchd/internal/shard"
	"watchd/internal/sqltext"
)

// layout is a member's tables, and how each is sharded. It never changes.
type layout struct {
	client *watchd.Client
	codec  shard.Codec
	// handles and tables are in the order of Config.Tables.
	handles []AnyTable
	tables  []tableSpec
	// indexOf is by a table's name as the cluster spells it.
	indexOf map[string]int
	// sampled is the first table that is sharded, and keyColumn the first column of its key.
	sampled   tableSpec
	keyColumn string
}

// newLayout checks the tables against the topology.
func newLayout(ctx context.Context, client *watchd.Client, config Config, tables []tableSpec, topology *pb.Topology) (*layout, error) {
	l := &layout{client: client, handles: slices.Clone(config.Tables), tables: tables, indexOf: map[string]int{}}
	for i, table := range tables {
		at := slices.IndexFunc(topology.GetTables(), func(known *pb.Table) bool { return sqltext.QuoteTable(known.Name) == table.name })
		if at < 0 {
			return nil, whyUnknown(ctx, client, table.name)
		}
		known := topology.Tables[at]
		l.indexOf[known.Name] = i
		if table.isShared {
			continue
		}
		codec, err := codecOf(known, table.column, cmp.Or(config.ShardColumns, 1))
		if err != nil {
			return nil, err
		}
		if l.codec == nil {
			l.codec = codec
			l.sampled = table
			l.keyColumn = known.Schema.Columns[known.Schema.Key[0]].Name
		}
		if !slices.Equal(codec, l.codec) {
			return nil, invalid("the shard key has other types in %s than in %s: give the table a ShardBy, or make it Shared", table.name, l.sampled.name)
		}
	}
	return l, nil
}

// whyUnknown asks a node, whose refusal has the SQL that mends the table.
func whyUnknown(ctx context.Context, client *watchd.Client, table string) error {
	for _, err := range client.Watch(ctx, watchd.Tables(table), "") {
		if err != nil {
			return err
		}
		break
	}
	return fmt.Errorf("%w: the topology does not have %s yet", watchd.ErrUnavailable, table)
}

func codecOf(table *pb.Table, shardColumn string, leading int) (shard.Codec, error) {
	columns := table.Schema.GetColumns()
	key := table.Schema.GetKey()
	if shardColumn != "" {
		at := slices.IndexFunc(columns, func(column *pb.Column) bool { return column.Name == shardColumn })
		if at < 0 {
			return nil, invalid("%s has no column %q to shard by: give the table its own ShardBy, or make it Shared", table.Name, shardColumn)
		}
		// A row's JSON does not spell these as PostgreSQL does, so their shard keys would not be found.
		if column := columns[at]; column.Array || column.Kind == pb.Kind_KIND_JSON || column.Kind == pb.Kind_KIND_FLOAT {
			return nil, invalid("column %q of %s is %s: shard by one that is no array, JSON or float", shardColumn, table.Name, column.TypeName)
		}
		key = []uint32{uint32(at)}
	}
	if leading < 1 || leading > len(key) {
		return nil, invalid("ShardColumns must be from 1 to %d, the key of %s", len(key), table.Name)
	}
	codec := make(shard.Codec, leading)
	for i := range codec {
		if column := columns[key[i]]; !column.Array {
			codec[i] = shard.Kind(column.Kind)
		}
	}
	if !codec.IsKnown() {
		return nil, invalid("the shard key of %s has a type that this SDK does not know: upgrade it", table.Name)
	}
	return codec, nil
}

// startCopy holds the rows of some keys. only is the text of their one shard key, if they have but one.
func (l *layout) startCopy(keys shard.Range, only []string, meter *meter) (*watchd.View[contents], error) {
	selection := watchd.Selection{Filters: map[string]watchd.Filter{}}
	empty := contents{layout: l, meter: meter}
	for _, table := range l.tables {
		filter := table.filter
		if !table.isShared {
			filter = filter.WithShard(shard.Selector{Codec: l.codec, Column: table.column, Range: keys, Only: only})
		}
		selection.Tables = append(selection.Tables, table.name)
		selection.Filters[table.name] = filter
		empty.tables = append(empty.tables, table.empty)
	}
	return watchd.StartView(l.client, selection, empty)
}

// probe loads next to nothing, so that a wrong filter, type or token fails Join and not each range.
func (l *layout) probe(ctx context.Context) error {
	view, err := l.startCopy(shard.Range{End: "\x00"}, nil, newMeter(&budget{}))
	if err != nil {
		return err
	}
	defer view.Close()
	return view.Loaded(ctx)
}

// role has no cuts yet.
func (l *layout) role(config Config) *pb.MemberRole {
	role := &pb.MemberRole{
		Group:          config.Name,
		CapacityBytes:  config.Capacity,
		HasShardColumn: slices.ContainsFunc(l.tables, tableSpec.hasShardColumn),
	}
	for _, kind := range l.codec {
		role.ShardKey = append(role.ShardKey, pb.Kind(kind))
	}
	for name, at := range l.indexOf {
		if !l.tables[at].isShared {
			role.Tables = append(role.Tables, name)
		}
	}
	slices.Sort(role.Tables)
	return role
}
