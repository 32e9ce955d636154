//go:build cluster

package watchd_test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"reflect"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"watchd"
)

// recorder is a proxy that keeps what a node has sent.
type recorder struct {
	sync.Mutex
	sent bytes.Buffer
}

func (r *recorder) Write(sent []byte) (int, error) {
	r.Lock()
	defer r.Unlock()
	return r.sent.Write(sent)
}

func (r *recorder) count(kind watchd.Kind) int {
	r.Lock()
	defer r.Unlock()
	return bytes.Count(r.sent.Bytes(), fmt.Appendf(nil, `{"type":%q`, kind))
}

func (r *recorder) start(t *testing.T, endpoint string) *httptest.Server {
	node, _ := url.Parse(endpoint)
	proxy := httputil.NewSingleHostReverseProxy(node)
	proxy.ModifyResponse = func(response *http.Response) error {
		response.Body = struct {
			io.Reader
			io.Closer
		}{io.TeeReader(response.Body, r), response.Body}
		return nil
	}
	server := httptest.NewServer(proxy)
	t.Cleanup(server.Close)
	return server
}

func TestAViewFollowsMigrationsWithNoSnapshot(t *testing.T) {
	sql(t, `CREATE TABLE plans (id int PRIMARY KEY, a text, b text, c int);
		INSERT INTO plans SELECT id, 'a' || id, 'b' || id, id FROM generate_series(1, 5) id;
		ALTER PUBLICATION watchd ADD TABLE plans`)
	var node recorder
	proxy := node.start(t, strings.Split(setting(t, "ENDPOINTS"), ",")[0])
	client, _ := watchd.NewClient(watchd.Config{Endpoints: []string{proxy.URL}, ReadTimeout: patience, Timeout: patience})
	plans, err := watchd.NewView[watchd.Rows[map[string]any]](t.Context(), client, watchd.Tables("plans"))
	if err != nil {
		t.Fatal(err)
	}
	defer plans.Close()
	held := func(fresh watchd.Fresh) (rows []map[string]any) {
		t.Helper()
		answer, err := plans.Read(t.Context(), fresh)
		if err != nil {
			t.Fatal(err)
		}
		return slices.Collect(answer.Value.All())
	}
	check := func(step string, snapshots int) {
		t.Helper()
		var source []map[string]any
		if err := json.Unmarshal([]byte(sql(t, "SELECT json_agg(plans ORDER BY id) FROM plans")), &source); err != nil {
			t.Fatal(err)
		}
		if rows := held(watchd.Linearizable()); !reflect.DeepEqual(rows, source) {
			t.Fatalf("after %s, the view has %v and the source %v", step, rows, source)
		}
		if sent := node.count(watchd.Resync); sent != snapshots {
			t.Fatalf("after %s, the node has sent %d snapshots", step, sent)
		}
	}
	for _, step := range []string{
		"ALTER TABLE plans ADD seats int NOT NULL DEFAULT 7; UPDATE plans SET seats = 9 WHERE id = 1",
		"ALTER TABLE plans RENAME a TO x; ALTER TABLE plans RENAME b TO a; ALTER TABLE plans RENAME x TO b",
		"ALTER TABLE plans DROP c, ADD c bool DEFAULT true",
		"ALTER TABLE plans ALTER seats TYPE text",
		"ALTER PUBLICATION watchd DROP TABLE plans; DELETE FROM plans WHERE id = 2; ALTER PUBLICATION watchd ADD TABLE plans",
	} {
		sql(t, step)
		check(step, 1)
	}
	before, _ := client.Barrier(t.Context())
	dropSlot(t)
	sql(t, "DELETE FROM plans WHERE id = 3")
	check("a dropped slot", 1)
	if after, _ := client.Barrier(t.Context()); after.Covers(before) {
		t.Errorf("%v is in the history of %v", after, before)
	}

	sql(t, "ALTER PUBLICATION watchd DROP TABLE plans")
	eventually(t, "a read is told that the table is gone", func() bool {
		brief, cancel := context.WithTimeout(t.Context(), 300*time.Millisecond)
		defer cancel()
		_, err := plans.Read(brief, watchd.Linearizable())
		return errors.Is(err, watchd.ErrStale) && errors.Is(err, watchd.ErrTable)
	})
	proxy.CloseClientConnections()
	if rows := held(watchd.Any()); len(rows) != 3 {
		t.Errorf("with its table gone, the view has %v", rows)
	}
	sql(t, "DELETE FROM plans WHERE id = 4; ALTER PUBLICATION watchd ADD TABLE plans")
	check("the table's return", 2)

	var told []string
	for signal, err := range client.Watch(t.Context(), watchd.Selection{Tables: []string{"plans"}, Patch: true, Old: true}, "") {
		if err != nil {
			t.Fatal(err)
		}
		switch signal.Kind {
		case watchd.SnapshotEnd:
			sql(t, "ALTER TABLE plans DROP b, DROP c, ADD d int DEFAULT 1; ALTER TABLE plans RENAME a TO e; DELETE FROM plans WHERE id = 1")
		case watchd.Alter:
			told = append(told, fmt.Sprint(signal.Drop, signal.Rename, string(signal.Add)))
		case watchd.Delete:
			told = append(told, string(signal.Old))
			if got := strings.Join(told, " "); got != `[b c] map[a:e]{"d":1} {"id":1,"e":"b1","seats":"9","d":1}` {
				t.Errorf("the watch was told %s", got)
			}
			return
		}
	}
}
