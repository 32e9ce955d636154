//go:build cluster

package group_test

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"

	"watchd"
	"watchd/group"
)

func TestARequestReachesItsOwnerWholeAndIsNotRepeatedIfThatIsUnsafe(t *testing.T) {
	t.Parallel()
	table := items(t, "forwarded")
	keyOf := func(r *http.Request) group.Key { return r.URL.Query()["id"] }
	var crashes atomic.Int64
	start := func(name string) (*httptest.Server, *group.Group) {
		server := httptest.NewUnstartedServer(nil)
		member := join(t, connect(t, nil), group.Config{Advertise: server.Listener.Addr().String(), Tables: []group.AnyTable{table}})
		server.Config.Handler = member.Forward(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			body, _ := io.ReadAll(r.Body)
			answer, err := group.Read(r.Context(), member, keyOf(r), watchd.Any(), scan(table))
			switch {
			case err != nil:
				http.Error(w, err.Error(), group.StatusOf(err))
			case string(body) == "crash" && crashes.Add(1) == 1:
				panic(http.ErrAbortHandler)
			default:
				fmt.Fprintf(w, "%s %v %s %s", name, answer.Value, r.Header.Get("X-Forwarded-For"), body)
			}
		}), group.Forwarding{Key: keyOf, BodyBytesMax: 8, Timeout: waitMax})
		server.Start()
		t.Cleanup(server.Close)
		return server, member
	}
	a, first := start("a")
	start("b")
	send := func(method, id, body string) string {
		request, _ := http.NewRequest(method, a.URL+"/?id="+id, strings.NewReader(body))
		request.Header.Set("X-Forwarded-For", "client")
		response, err := a.Client().Do(request)
		if err != nil {
			t.Fatal(err)
		}
		defer response.Body.Close()
		text, _ := io.ReadAll(response.Body)
		return fmt.Sprintf("%d %s", response.StatusCode, text)
	}

	left := make(chan error, 1)
	go func() { left <- first.Leave(t.Context()) }()
	for id := 0; len(left) == 0; id++ {
		wanted := fmt.Sprintf(" [{%d %[1]d}] client body", id%40+1)
		if got := send("POST", fmt.Sprint(id%40+1), "body"); got != "200 a"+wanted && got != "200 b"+wanted {
			t.Fatalf("during a handoff, the response was %q", got)
		}
	}
	if err := <-left; err != nil {
		t.Fatal(err)
	}
	for _, story := range []struct {
		method, id, body, wanted string
		crashes                  int64
	}{
		{"POST", "7", "body", "200 b [{7 7}] client body", 0},
		{"POST", "7", "too large", "413 ", 0},
		{"POST", "abc", "", "400 ", 0},
		{"POST", "7", "crash", "502 ", 1},
		{"PUT", "7", "crash", "200 b [{7 7}] client crash", 2},
	} {
		crashes.Store(0)
		if got := send(story.method, story.id, story.body); !strings.HasPrefix(got, story.wanted) || crashes.Load() != story.crashes {
			t.Errorf("%+v gave %q, after %d tries", story, got, crashes.Load())
		}
	}
}
