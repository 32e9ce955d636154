package watchd

import (
	"errors"
	"net/url"
	"reflect"
	"strconv"
	"testing"

	"watchd/internal/shard"
)

func TestOnlyAKeyOfItsOwnShardIsSaidToHaveNoRow(t *testing.T) {
	codec := shard.Codec{shard.Integer}
	one, _ := codec.Encode([]string{"1"})
	for _, column := range []string{"", "a"} {
		schema := Signal{Kind: Schema, KeyColumns: []string{"a", "b"}, selector: &shard.Selector{Codec: codec, Column: column}}
		rows, _ := Rows[any]{}.Apply(schema)
		for _, a := range []string{"1", "2"} {
			rows, _ = rows.Apply(Signal{Kind: Row, Key: []string{a, "x"}, Row: []byte(`{"a":` + a + `}`)})
		}
		rows = rows.UnderShard(one)
		for key, wanted := range map[[2]string]error{{"1", "x"}: nil, {"1", "y"}: ErrNoRow, {"2", "x"}: ErrNotSelected, {"3", "x"}: ErrNotSelected} {
			if _, err := rows.Get(key[:]...); !errors.Is(err, wanted) {
				t.Errorf("by column %q, %v gave %v", column, key, err)
			}
		}
		if _, err := rows.Prefixed("2"); !errors.Is(err, ErrNotSelected) {
			t.Errorf("by column %q, another shard's rows gave %v", column, err)
		}
	}
}

func TestOneShardKeyIsNeverAskedForAsAnAlternative(t *testing.T) {
	selector := shard.Selector{Codec: shard.Codec{shard.Bool}, Column: "c", Range: shard.Prefixed("\x01"), Only: []string{"t"}}
	bounds := `{"table":"t","column":"c","kinds":[1],"start":"01","end":"02"}`
	for _, story := range []struct {
		filter Filter
		wanted url.Values
	}{
		{Filter{Columns: []string{"d"}}, url.Values{"where": {`t."c"=t`}, "columns": {`t."d",t."c"`}}},
		{Filter{Where: []Condition{Eq("c", "f")}}, url.Values{"where": {`t."c"=f`}, "shard": {bounds}}},
	} {
		query := url.Values{}
		if story.filter.WithShard(selector).addTo(query, "t"); !reflect.DeepEqual(query, story.wanted) {
			t.Errorf("it asks for %v", query)
		}
	}
}

func TestASampleAndASizeFollowTheRows(t *testing.T) {
	const count = 6400
	rows, _ := Rows[int]{}.Apply(Signal{Kind: Schema, selector: &shard.Selector{Codec: shard.Codec{shard.Integer}}})
	apply := func(kind Kind) {
		for id := range count {
			rows, _ = rows.Apply(Signal{Kind: kind, Key: []string{strconv.Itoa(id)}, Row: []byte("1")})
		}
	}
	apply(Row)
	loaded := rows.Bytes()
	apply(Update)
	// It has 64 rows on average, give or take 8.
	if samples := rows.SampleShards(); len(samples) < 16 || len(samples) > 128 || samples[0].Rows != count/sampleRows {
		t.Errorf("the sample is %v", samples)
	}
	if loaded == 0 || rows.Bytes() != loaded {
		t.Errorf("updates took the size from %d to %d", loaded, rows.Bytes())
	}
	apply(Delete)
	if rows.Bytes() != 0 || rows.byKey != nil || len(rows.SampleShards()) != 0 {
		t.Errorf("with no rows, it has %d bytes", rows.Bytes())
	}
}
