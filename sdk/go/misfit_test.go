package watchd

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"

	"watchd/internal/shard"
)

type scored struct{ ID, Team, Score int }

func scoredSchema(score ...string) Signal {
	columns := []Column{{"id", "integer"}, {"team", "integer"}, {"parity", "integer"}}
	for _, name := range score {
		columns = append(columns, Column{name, "integer"})
	}
	return Signal{Kind: Schema, Table: "t", Columns: columns, KeyColumns: []string{"id"}, Indexes: []string{"parity"}}
}

// scoredRow has a null score in place of a negative one.
func scoredRow(row scored) Signal {
	score := "null"
	if row.Score >= 0 {
		score = strconv.Itoa(row.Score)
	}
	text := fmt.Appendf(nil, `{"id":%d,"team":%d,"parity":%d,"score":%s}`, row.ID, row.Team, row.ID%2, score)
	return Signal{Kind: Update, Table: "t", Key: []string{strconv.Itoa(row.ID)}, Row: text}
}

func TestAReadFailsExactlyIfItWouldIncludeARowThatDoesNotFit(t *testing.T) {
	for _, isSharded := range []bool{false, true} {
		random := rand.New(rand.NewPCG(7, 8))
		schema := scoredSchema("score")
		if isSharded {
			schema.selector = &shard.Selector{Codec: shard.Codec{shard.Integer}, Column: "team"}
		}
		rows, _ := Rows[scored]{}.Apply(schema)
		var twin [10]*scored
		for step := range 2000 {
			row := scored{random.IntN(len(twin)), random.IntN(3), random.IntN(8) - 1}
			signal := scoredRow(row)
			twin[row.ID] = &row
			switch draw := random.IntN(100); {
			case draw == 0:
				signal.Kind = Truncate
				clear(twin[:])
			case draw < 25:
				signal.Kind = Delete
				twin[row.ID] = nil
			}
			rows, _ = rows.Apply(signal)

			seen := rows
			if isSharded {
				key, _ := schema.selector.Codec.Encode([]string{"1"})
				seen = rows.UnderShard(key)
			}
			check := func(call string, got []scored, err error, includes func(scored) bool) {
				var wanted []scored
				for _, row := range twin {
					if row != nil && includes(*row) && (!isSharded || row.Team == 1) {
						wanted = append(wanted, *row)
					}
				}
				hasMisfit := slices.ContainsFunc(wanted, func(row scored) bool { return row.Score < 0 })
				if errors.Is(err, ErrRow) != hasMisfit || (!hasMisfit && !slices.Equal(got, wanted)) {
					t.Fatalf("at step %d, %s gave %v and not %v: %v", step, call, got, wanted, err)
				}
			}
			var got []scored
			all, err := seen.Scan()
			if err == nil {
				got = slices.Collect(all)
			}
			check("Scan", got, err, func(scored) bool { return true })
			got, err = seen.Find("parity", "1")
			check("Find", got, err, func(row scored) bool { return row.ID%2 == 1 })
			one, err := seen.Get("4")
			if got = nil; err == nil {
				got = []scored{one}
			}
			check("Get", got, err, func(row scored) bool { return row.ID == 4 })
			if isSharded && errors.Is(err, ErrNoRow) {
				t.Fatal("a row that another team may have was said not to exist")
			}
		}
	}
}

func TestAllNeverSkipsARowThatDoesNotFit(t *testing.T) {
	rows, _ := Rows[scored]{}.Apply(scoredSchema("score"))
	rows, _ = rows.Apply(scoredRow(scored{ID: 3, Score: -1}))
	defer func() {
		err, _ := recover().(error)
		if misfit := new(RowError); !errors.As(err, &misfit) || misfit.Table != "t" || misfit.Key[0] != "3" {
			t.Errorf("it panicked with %v", err)
		}
	}()
	rows.All()
}

func TestRowsFitAgainOnceTheirColumnsDo(t *testing.T) {
	var rows Rows[scored]
	tables := mirror{}
	rename := func(from, to string) Signal {
		return Signal{Kind: Alter, Table: "t", Rename: map[string]string{from: to}, Add: []byte("{}")}
	}
	drop := Signal{Kind: Alter, Table: "t", Drop: []string{"score"}, Add: []byte("{}")}
	for _, step := range []struct {
		name    string
		signals []Signal
		// score is negative if the row must not fit.
		score int
	}{
		{"a snapshot", []Signal{scoredSchema("score"), scoredRow(scored{1, 1, 5})}, 5},
		{"a rename", []Signal{rename("score", "points"), scoredSchema("points")}, -1},
		{"its undoing", []Signal{rename("points", "score"), scoredSchema("score")}, 5},
		{"a connection that repeats older columns", []Signal{scoredSchema(), scoredSchema("score")}, 5},
		{"a drop", []Signal{drop, scoredSchema()}, -1},
		{"a new column, in which the row is null", []Signal{scoredSchema("score")}, -1},
		{"an update", []Signal{scoredRow(scored{1, 1, 6})}, 6},
	} {
		for _, signal := range append(step.signals, Signal{Kind: Progress}) {
			if err := tables.apply(signal, func(signal Signal) (err error) {
				rows, err = rows.Apply(signal)
				return err
			}); err != nil {
				t.Fatalf("%s stopped the view: %v", step.name, err)
			}
		}
		if row, err := rows.Get("1"); errors.Is(err, ErrRow) != (step.score < 0) || row.Score != max(step.score, 0) {
			t.Errorf("after %s, the row is %v: %v", step.name, row, err)
		}
	}
}
