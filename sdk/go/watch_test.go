package watchd

import (
	"encoding/pem"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
)

func change(table string, position, ordinal int) string {
	return fmt.Sprintf(`{"type":"insert","table":%q,"version":"1-%016x","ordinal":%d}`, table, position, ordinal)
}

func progress(position int) string {
	return fmt.Sprintf(`{"type":"progress","version":"1-%016x","cursor":"c%d"}`, position, position)
}

func resync(table string) string { return fmt.Sprintf(`{"type":"resync","table":%q}`, table) }

func repair(table string) string { return fmt.Sprintf(`{"type":"repair","table":%q}`, table) }

// A real node cannot be made to break at a chosen line, so these connections are scripted.
func TestWatchAcrossBrokenConnections(t *testing.T) {
	for name, story := range map[string]struct {
		connections   [][]string
		cursors, told string
	}{
		"repeats are dropped, and progress waits for what was already given": {
			connections: [][]string{
				{progress(1), change("a", 2, 0), change("a", 3, 0), `{"type":"ins`},
				{change("a", 2, 0), progress(2), `{"type":"heartbeat"}`, change("a", 3, 0), change("a", 3, 1), progress(3)},
				{progress(3)},
			},
			cursors: ",c1,c3,c3",
			told:    "progress 1, insert a 2.0, insert a 3.0, insert a 3.1, progress 3",
		},
		"half a snapshot is never continued from the old cursor": {
			connections: [][]string{
				{progress(5), resync("a")},
				{resync("a"), progress(4), change("a", 5, 0), progress(5)},
			},
			cursors: ",,c5",
			told:    "progress 5, resync a, resync a, insert a 5.0, progress 5",
		},
		"a node that is still in an earlier history is not believed": {
			connections: [][]string{
				{strings.Replace(progress(2), "1-", "2-", 1), resync("a")},
				{resync("a"), progress(9)},
			},
			cursors: ",,",
			told:    "progress 2, resync a, resync a",
		},
		"a table that starts over gets its changes again, and its neighbour does not": {
			connections: [][]string{
				{progress(1), change("a", 3, 0), change("b", 3, 1)},
				{resync("a"), progress(2), change("a", 3, 0), change("b", 3, 1), progress(3)},
			},
			cursors: ",c1,c3",
			told:    "progress 1, insert a 3.0, insert b 3.1, resync a, insert a 3.0, progress 3",
		},
		"half a patch is never continued from the old cursor": {
			connections: [][]string{
				{progress(1), `{"type":"alter","table":"a"}`},
				{resync("a"), progress(2), repair("a")},
			},
			cursors: ",,",
			told:    "progress 1, alter a, resync a, progress 2, repair a",
		},
		"a repair is not applied to a copy that has passed its base": {
			connections: [][]string{
				{progress(1), change("a", 2, 0), change("a", 3, 0)},
				{change("a", 2, 0), repair("a"), progress(4)},
			},
			cursors: ",c1,",
			told:    "progress 1, insert a 2.0, insert a 3.0",
		},
		"a repair that follows the repeats is applied whole": {
			connections: [][]string{
				{progress(1), change("a", 2, 0)},
				{change("a", 2, 0), repair("a"), `{"type":"delete","table":"a"}`, `{"type":"delete","table":"a"}`, progress(4)},
			},
			cursors: ",c1,c4",
			told:    "progress 1, insert a 2.0, repair a, delete a, delete a, progress 4",
		},
		"a watch that has begun outlasts a node that says that its table is gone": {
			connections: [][]string{
				{progress(1), `{"type":"error","error":{"code":"no_table"}}`},
				{resync("a"), progress(2)},
			},
			cursors: ",c1,c2",
			told:    "progress 1, resync a, progress 2",
		},
	} {
		t.Run(name, func(t *testing.T) {
			var mutex sync.Mutex
			var cursors, told []string
			node := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				mutex.Lock()
				defer mutex.Unlock()
				cursors = append(cursors, r.FormValue("after"))
				script := slices.Concat(story.connections, [][]string{{`{"type":"error","error":{"code":"forbidden"}}`}})
				fmt.Fprint(w, strings.Join(script[len(cursors)-1], "\n"))
			}))
			defer node.Close()
			client, _ := NewClient(Config{Endpoints: []string{node.URL}})
			for signal, err := range client.Watch(t.Context(), Tables("a", "b"), "") {
				switch {
				case err != nil && !errors.Is(err, ErrDenied):
					t.Fatal(err)
				case signal.Kind == Progress:
					told = append(told, fmt.Sprint("progress ", signal.Version.position))
				case slices.Contains([]Kind{Resync, Alter, Repair, Delete}, signal.Kind):
					told = append(told, string(signal.Kind)+" "+signal.Table)
				case signal.Kind == Insert:
					told = append(told, fmt.Sprintf("insert %s %d.%d", signal.Table, signal.Version.position, signal.Ordinal))
				}
			}
			if got := strings.Join(told, ", "); got != story.told {
				t.Errorf("told %s", got)
			}
			if got := strings.Join(cursors, ","); got != story.cursors {
				t.Errorf("resumed from %s", got)
			}
		})
	}
}

func TestAViewLoadsFromANodeThatKnowsNoPatches(t *testing.T) {
	for _, isRefused := range []bool{true, false} {
		node := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if isRefused && r.URL.Query().Has("patch") {
				http.Error(w, `{"error":{"code":"invalid"}}`, http.StatusBadRequest)
				return
			}
			fmt.Fprint(w, resync("a"), `{"type":"row","table":"a","key":["1"],"row":7}`, progress(1))
		}))
		defer node.Close()
		client, _ := NewClient(Config{Endpoints: []string{node.URL}})
		view, err := NewView[Rows[int]](t.Context(), client, Tables("a"))
		if err != nil {
			t.Fatal(err)
		}
		defer view.Close()
		if answer, err := view.Read(t.Context(), Any()); !slices.Equal(slices.Collect(answer.Value.All()), []int{7}) {
			t.Errorf("it holds %v: %v", answer.Value, err)
		}
	}
}

func TestATokenIsReadFromItsFileAndSentOverTLS(t *testing.T) {
	node := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") != "Bearer new" {
			http.Error(w, `{"error":{"code":"unauthenticated"}}`, http.StatusUnauthorized)
			return
		}
		fmt.Fprint(w, `{"version":"1-0000000000000001"}`)
	}))
	defer node.Close()
	path := filepath.Join(t.TempDir(), "token")
	trust := node.Client().Transport.(*http.Transport).TLSClientConfig
	client, _ := NewClient(Config{Endpoints: []string{node.URL}, Token: "file:" + path, TLS: trust})
	for secret, wanted := range map[string]error{"old": ErrDenied, "new\n": nil} {
		os.WriteFile(path, []byte(secret), 0o600)
		if _, err := client.Barrier(t.Context()); !errors.Is(err, wanted) {
			t.Errorf("%q gave %v", secret, err)
		}
	}
}

func TestBadConfigsAreRefusedWithoutRepeatingSecrets(t *testing.T) {
	for _, config := range []Config{
		{},
		{Endpoints: []string{"localhost:7400"}},
		{Endpoints: []string{"postgres://me:hunter2@db/app"}},
		{Endpoints: []string{"http://localhost:7400"}, Token: "hunter2"},
	} {
		if _, err := NewClient(config); !errors.Is(err, ErrInvalid) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%v gave %v", config.Endpoints, err)
		}
	}
}

func TestTheEnvironmentGivesTheTokenAndAuthorityOnlyForHTTPS(t *testing.T) {
	tokens := make(chan string, 1)
	barrier := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		tokens <- r.Header.Get("Authorization")
		fmt.Fprint(w, `{"version":"1-0000000000000001"}`)
	})
	secure, plain := httptest.NewTLSServer(barrier), httptest.NewServer(barrier)
	defer secure.Close()
	defer plain.Close()
	path := filepath.Join(t.TempDir(), "ca.crt")
	os.WriteFile(path, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: secure.Certificate().Raw}), 0o600)
	t.Setenv("WATCHD_TLS_CA", path)
	t.Setenv("WATCHD_TOKEN", "secret")
	// Nothing listens at these addresses: only their routes are dialled.
	routes := map[string]string{"127.0.0.1:1": secure.Listener.Addr().String(), "127.0.0.1:2": plain.Listener.Addr().String()}
	for endpoint, wanted := range map[string]string{"https://127.0.0.1:1": "Bearer secret", "http://127.0.0.1:2": ""} {
		client, _ := NewClient(Config{Endpoints: []string{endpoint}, Route: func(address string) string { return routes[address] }})
		if _, err := client.Barrier(t.Context()); err != nil {
			t.Fatal(err)
		}
		if token := <-tokens; token != wanted {
			t.Errorf("%s was sent %q", endpoint, token)
		}
	}
}
