//go:build resume

// The repository's `make test` runs this against a cluster with many tables, and one insert after the cursor.

package watchd_test

import (
	"os"
	"strings"
	"testing"

	"watchd"
)

func TestResume(t *testing.T) {
	names, err := os.ReadFile(os.Getenv("WATCHD_TEST_TABLES_FILE"))
	if err != nil {
		t.Fatal(err)
	}
	client, err := watchd.NewClient(watchd.Config{Endpoints: []string{os.Getenv("WATCHD_TEST_ENDPOINTS")}})
	if err != nil {
		t.Fatal(err)
	}
	tables := watchd.Tables(strings.Fields(string(names))...)
	for signal, err := range client.Watch(t.Context(), tables, watchd.Cursor(os.Getenv("WATCHD_TEST_CURSOR"))) {
		switch {
		case err != nil:
			t.Fatal(err)
		case signal.Kind == watchd.Resync:
			t.Fatalf("%s got a resync: %s", signal.Table, signal.Reason)
		case signal.Kind == watchd.Insert:
			return
		}
	}
}
