//go:build cluster

package group_test

import (
	"errors"
	"slices"
	"strings"
	"testing"

	"watchd"
	"watchd/group"
)

func TestAReadSeesItsShardKeysRowsAndTheSharedOnes(t *testing.T) {
	t.Parallel()
	tenants := items(t, "tenants")
	tenants.ShardBy = "id"
	plans := items(t, "plans")
	plans.Shared = true
	publish(t, "users", "id int PRIMARY KEY, tenant int, n int", "VALUES (1, 1, 1), (2, 1, 2), (3, 30, 3), (4, 31, NULL), (5, NULL, 5)")
	users := &group.Table[item]{Name: "users"}
	member := join(t, connect(t, nil), group.Config{Advertise: "a", Tables: []group.AnyTable{tenants, users, plans}, ShardBy: "tenant"})
	read := func(tenant string, table *group.Table[item]) ([]item, error) {
		answer, err := group.Read(t.Context(), member, group.Key{tenant}, watchd.Linearizable(), scan(table))
		return answer.Value, err
	}

	sql(t, "UPDATE users SET tenant = 30 WHERE id = 2")
	for tenant, wanted := range map[string][]item{"1": {{1, 1}}, "030": {{2, 2}, {3, 3}}, "2": nil} {
		if rows, err := read(tenant, users); err != nil || !slices.Equal(rows, wanted) {
			t.Errorf("tenant %s has the users %v: %v", tenant, rows, err)
		}
	}
	if _, err := read("31", users); !errors.Is(err, watchd.ErrRow) {
		t.Errorf("a row that does not fit gave %v", err)
	}
	if rows, err := read("31", tenants); err != nil || !slices.Equal(rows, []item{{31, 31}}) {
		t.Errorf("the tenant is %v: %v", rows, err)
	}
	if rows, err := read("31", plans); err != nil || len(rows) != 40 {
		t.Errorf("there are %d plans: %v", len(rows), err)
	}
	if _, err := read("abc", users); !errors.Is(err, watchd.ErrInvalid) {
		t.Errorf("a key that does not fit gave %v", err)
	}
}

// The nodes pick a range's rows by their own encoding, so a row is found only if both agree.
func TestEachKindOfShardKeyFindsItsRows(t *testing.T) {
	t.Parallel()
	for name, kind := range map[string]struct {
		sqlType string
		values  []string
	}{
		"flag":    {"bool", []string{"f", "t"}},
		"big":     {"bigint", []string{"-9007199254740993", "0", "9007199254740993"}},
		"number":  {"numeric", []string{"-10.50", "-0.001", "0", "1e30", "NaN"}},
		"word":    {"text", []string{"", "null", "[1]", `a"\é`}},
		"padded":  {"char(4)", []string{"a", "a b"}},
		"bytes":   {"bytea", []string{`\x`, `\x0001`, `\xff`}},
		"id":      {"uuid", []string{"00000000-0000-0000-0000-000000000000", "FFFFFFFF-FFFF-FFFF-FFFF-FFFFFFFFFFFF"}},
		"day":     {"date", []string{"0044-03-15 BC", "1999-12-31", "infinity"}},
		"hour":    {"time", []string{"00:00:00.5", "24:00:00"}},
		"local":   {"timestamp", []string{"0044-03-15 12:00:00 BC", "1999-12-31 23:59:59.25", "12000-01-01 00:00:00"}},
		"instant": {"timestamptz", []string{"-infinity", "1969-12-31 23:00:00.5+02", "2030-01-01 00:00:00+00"}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			values := "unnest(ARRAY['" + strings.Join(kind.values, "', '") + "']::" + kind.sqlType + "[]) WITH ORDINALITY AS v (value, n)"
			publish(t, "by_key_"+name, "value "+kind.sqlType+" PRIMARY KEY, n int", "SELECT * FROM "+values)
			publish(t, "by_column_"+name, "value "+kind.sqlType+", n int PRIMARY KEY", "SELECT * FROM "+values)
			type row struct{ N int }
			byKey := &group.Table[row]{Name: "by_key_" + name}
			byColumn := &group.Table[row]{Name: "by_column_" + name, ShardBy: "value"}
			member := join(t, connect(t, nil), group.Config{Advertise: "a", Tables: []group.AnyTable{byColumn, byKey}})
			if ranges := member.Ranges(); len(ranges) != len(kind.values) {
				t.Errorf("the ranges are %v", ranges)
			}
			for i, value := range kind.values {
				for _, table := range []*group.Table[row]{byKey, byColumn} {
					answer, err := group.Read(t.Context(), member, group.Key{value}, watchd.Any(), scan(table))
					if err != nil || !slices.Equal(answer.Value, []row{{i + 1}}) {
						t.Errorf("%q of %s gave %+v: %v", value, table.Name, answer, err)
					}
				}
			}
		})
	}
}

func TestAMistakeFailsJoinAndSaysWhatToMend(t *testing.T) {
	t.Parallel()
	publish(t, "mistaken", "id int PRIMARY KEY, n int, name text, tags text[]", "VALUES (1, 1, 'a', '{}')")
	table := &group.Table[item]{Name: "mistaken"}
	client := connect(t, nil)
	config := func(shardBy string, tables ...group.AnyTable) group.Config {
		return group.Config{Name: "mistaken", Advertise: "a", Tables: tables, ShardBy: shardBy}
	}
	first, err := group.Join(t.Context(), client, config("", table))
	if err != nil {
		t.Fatal(err)
	}
	defer first.Close()
	for words, mistake := range map[string]group.Config{
		"Config.Advertise":   {Name: "mistaken", Tables: []group.AnyTable{table}},
		"not shared":         config("", &group.Table[item]{Name: "mistaken", Shared: true}),
		"twice":              config("", table, &group.Table[item]{Name: "public.mistaken"}),
		"publication":        config("", &group.Table[item]{Name: "nothing"}),
		`no column "tenant"`: config("tenant", table),
		"no array":           config("tags", table),
		"field Owner":        config("", &group.Table[struct{ Owner string }]{Name: "mistaken"}),
		`"email"`:            config("", &group.Table[item]{Name: "mistaken", Filter: watchd.Filter{Indexes: []string{"email"}}}),
		"the same shard key": config("name", table),
	} {
		_, err := group.Join(t.Context(), client, mistake)
		if (!errors.Is(err, watchd.ErrInvalid) && !errors.Is(err, watchd.ErrTable)) || !strings.Contains(err.Error(), words) {
			t.Errorf("%v does not say %s", err, words)
		}
	}
}
