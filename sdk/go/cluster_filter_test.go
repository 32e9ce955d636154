//go:build cluster

package watchd_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"watchd"
)

type directory struct {
	people watchd.Rows[map[string]any]
	teams  watchd.Rows[map[string]any]
}

func (d directory) Apply(signal watchd.Signal) (_ directory, err error) {
	if signal.Table == "public.people" {
		d.people, err = d.people.Apply(signal)
	} else {
		d.teams, err = d.teams.Apply(signal)
	}
	return d, err
}

func TestAViewFiltersAndIndexesEachTableByItsOwnColumns(t *testing.T) {
	const token = "A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11"
	sql(t, `CREATE TABLE people (id int PRIMARY KEY, tenant int, "e,=""mail" text, gone date, secret text);
		CREATE TABLE "Teams" (id int PRIMARY KEY, name text, token uuid);
		INSERT INTO people VALUES (1, 1, 'ann', NULL, 's'), (2, 2, 'bob', NULL, 's'), (3, 3, 'ann', NULL, 's'), (4, 1, 'ann', '2024-01-31', 's');
		INSERT INTO "Teams" VALUES (1, ' a=&"b', '`+token+`'), (2, 'c', '`+token+`');
		ALTER PUBLICATION watchd ADD TABLE people, "Teams"`)
	const email = `e,="mail`
	client, _ := watchd.NewClient(watchd.Config{Endpoints: strings.Split(setting(t, "ENDPOINTS"), ","), ReadTimeout: patience, Timeout: patience})
	selection := watchd.Tables("people", `"Teams"`)
	selection.Filters = map[string]watchd.Filter{
		"people": {
			Where:   []watchd.Condition{watchd.In("tenant", "1", "2"), watchd.Null("gone")},
			Columns: []string{"tenant"},
			Indexes: []string{email},
		},
		`"Teams"`: {Where: []watchd.Condition{watchd.Eq("name", ` a=&"b`)}, Indexes: []string{"token"}},
	}
	view, err := watchd.NewView[directory](t.Context(), client, selection)
	if err != nil {
		t.Fatal(err)
	}
	defer view.Close()
	after := func(statement string) directory {
		t.Helper()
		sql(t, statement)
		answer, err := view.Read(t.Context(), watchd.Linearizable())
		if err != nil {
			t.Fatal(err)
		}
		return answer.Value
	}
	for _, step := range [][2]string{
		{"SELECT", `[map[e,="mail:ann id:1 tenant:1]]`},
		{`UPDATE people SET "e,=""mail" = CASE id WHEN 1 THEN 'bob' ELSE 'ann' END`, `[map[e,="mail:ann id:2 tenant:2]]`},
		{"UPDATE people SET tenant = 5 - tenant WHERE id IN (2, 3)", `[map[e,="mail:ann id:3 tenant:2]]`},
	} {
		if found, err := after(step[0]).people.Find(email, "ann"); err != nil || fmt.Sprint(found) != step[1] {
			t.Errorf("after %s, it finds %v: %v", step[0], found, err)
		}
	}
	if found, err := after(`ALTER TABLE "Teams" ADD seats int DEFAULT 7`).teams.Find("token", token); len(found) != 1 || found[0]["seats"] != 7.0 {
		t.Errorf("after an alter, it finds %v: %v", found, err)
	}
	if _, err := after(`ALTER TABLE "Teams" DROP token`).teams.Find("token", token); !errors.Is(err, watchd.ErrInvalid) {
		t.Errorf("a dropped column gave %v", err)
	}

	for column, filter := range map[string]watchd.Filter{
		"tenant":    {Where: []watchd.Condition{watchd.Eq("tenant", "abc")}},
		"unlisted":  {Columns: []string{"unlisted"}},
		"unindexed": {Indexes: []string{"unindexed"}},
	} {
		selection.Filters = map[string]watchd.Filter{"people": filter}
		if _, err := watchd.NewView[directory](t.Context(), client, selection); !errors.Is(err, watchd.ErrInvalid) || !strings.Contains(err.Error(), column) {
			t.Errorf("a mistake in %s gave %v", column, err)
		}
	}
}
