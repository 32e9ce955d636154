package watchd

import (
	"errors"
	"net/url"
	"reflect"
	"strings"
	"testing"

	"watchd/internal/sqltext"
)

func TestColumnsAreQuotedAndQualifiedAndValuesAreLeftAlone(t *testing.T) {
	filter := Filter{
		Where:   []Condition{In(`a="b`, ` x,"=&y`, ""), Null("c.d")},
		Columns: []string{"e,f"},
		Indexes: []string{"G", "G"},
	}
	selection := Selection{Tables: []string{"Users", "plans"}, Filters: map[string]Filter{"public.users": filter, "plans": {Indexes: []string{"h"}}}}
	resolved, err := selection.resolve()
	filter.Columns[0] = "changed later"
	wanted := url.Values{
		"table":      {"Users", "plans"},
		"text":       {"false"},
		"where":      {`"public"."users"."a=""b"= x,"=&y`, `"public"."users"."a=""b"=`},
		"where-null": {`"public"."users"."c.d"`},
		"columns":    {`"public"."users"."e,f","public"."users"."G"`},
	}
	if query := resolved.query(""); err != nil || !reflect.DeepEqual(query, wanted) {
		t.Errorf("it asks for %q: %v", query, err)
	}
}

func TestTablesAreReadAsSQLReadsThem(t *testing.T) {
	for name, wanted := range map[string]string{
		" Billing . _t1 ": `"billing"."_t1"`,
		"ÉtÉ$A":           `"public"."ÉtÉ$a"`,
		`"a.B"`:           `"public"."a.B"`,
		`"1"."x""y"`:      `"1"."x""y"`,
		"a.b.c":           "",
		`"a`:              "",
		"":                "",
	} {
		if got := sqltext.QuoteTable(name); got != wanted {
			t.Errorf("%s is read as %s", name, got)
		}
	}
}

func TestAFilterThatWouldBeLostIsRefused(t *testing.T) {
	for complaint, filters := range map[string]map[string]Filter{
		`column "tenant" of users has no values`: {"users": {Where: []Condition{In("tenant")}}},
		`column "" of users has no values`:       {"users": {Where: []Condition{{}}}},
		`names "user",`:                          {"user": {}},
		`twice`:                                  {"users": {}, "public.users": {}},
	} {
		// With no endpoint, a request would panic.
		client, selection := new(Client), Selection{Tables: []string{"users"}, Filters: filters}
		_, viewErr := NewView[Rows[int]](t.Context(), client, selection)
		errs := []error{viewErr}
		for _, err := range client.Watch(t.Context(), selection, "") {
			errs = append(errs, err)
		}
		for _, err := range errs {
			if len(errs) != 2 || !errors.Is(err, ErrInvalid) || !strings.Contains(err.Error(), complaint) {
				t.Errorf("expected %s, got %v", complaint, errs)
			}
		}
	}
}

func TestNothingIsGuessedOfRowsThatAConditionRulesOut(t *testing.T) {
	schema := Signal{Kind: Schema, KeyColumns: []string{"tenant", "id"}, Indexes: []string{"tenant"}}
	schema.Columns = []Column{{"tenant", "integer"}, {"id", "integer"}}
	schema.conditions = []Condition{Eq("tenant", "01"), Eq("tenant", "2")}
	byKey, _ := Rows[int]{}.Apply(schema)
	schema.conditions = append(schema.conditions, Null("deleted_at"))
	byOther, _ := Rows[int]{}.Apply(schema)
	for name, outcome := range map[string][2]error{
		"a selected key":            {errorOf(byKey.Get("1", "5")), ErrNoRow},
		"another tenant's key":      {errorOf(byKey.Get("3", "5")), ErrNotSelected},
		"a key that may be deleted": {errorOf(byOther.Get("1", "5")), ErrNotSelected},
		"a selected prefix":         {errorOf(byOther.Prefixed("2")), nil},
		"another tenant's prefix":   {errorOf(byOther.Prefixed("3")), ErrNotSelected},
		"a selected value":          {errorOf(byOther.Find("tenant", "+1")), nil},
		"another tenant's value":    {errorOf(byOther.Find("tenant", "3")), ErrNotSelected},
	} {
		if !errors.Is(outcome[0], outcome[1]) {
			t.Errorf("%s gave %v", name, outcome[0])
		}
	}
}

func errorOf[T any](_ T, err error) error { return err }
