//go:build cluster

// The repository's `make test` runs these tests against a cluster that it has started.

package group_test

import (
	"context"
	"io"
	"net"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"watchd"
	"watchd/group"
)

const waitMax = 90 * time.Second

type item struct{ ID, N int }

func setting(t *testing.T, name string) string {
	value := os.Getenv("WATCHD_TEST_" + name)
	if value == "" {
		t.Fatalf("WATCHD_TEST_%s is not set: run `make test` in the repository's root", name)
	}
	return value
}

func sql(t *testing.T, statement string) {
	t.Helper()
	psql := exec.Command(setting(t, "PSQL"), "-Xq", "-d", setting(t, "POSTGRES"), "-c", statement)
	if output, err := psql.CombinedOutput(); err != nil {
		t.Fatalf("%s: %s", statement, output)
	}
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for began := time.Now(); !holds(); time.Sleep(10 * time.Millisecond) {
		if time.Since(began) > waitMax {
			t.Fatalf("waited in vain until %s", what)
		}
	}
}

func connect(t *testing.T, route func(string) string) *watchd.Client {
	endpoints := strings.Split(setting(t, "ENDPOINTS"), ",")
	client, err := watchd.NewClient(watchd.Config{Endpoints: endpoints, ReadTimeout: waitMax, Timeout: waitMax, Route: route})
	if err != nil {
		t.Fatal(err)
	}
	return client
}

// publish makes a table, and waits until it can be watched.
func publish(t *testing.T, table, columns, rows string) {
	sql(t, "CREATE TABLE "+table+" ("+columns+"); INSERT INTO "+table+" "+rows+"; ALTER PUBLICATION watchd ADD TABLE "+table)
	client := connect(t, nil)
	eventually(t, table+" can be watched", func() bool {
		view, err := watchd.NewView[watchd.Rows[any]](t.Context(), client, watchd.Tables(table))
		if err == nil {
			view.Close()
		}
		return err == nil
	})
}

// items has the ids from 1 to 40, each with its id as n.
func items(t *testing.T, name string) *group.Table[item] {
	publish(t, name, "id int PRIMARY KEY, n int", "SELECT id, id FROM generate_series(1, 40) id")
	return &group.Table[item]{Name: name}
}

// join names the group after the test, and waits until the member is ready.
func join(t *testing.T, client *watchd.Client, config group.Config) *group.Group {
	t.Helper()
	config.Name = strings.ReplaceAll(t.Name()[max(len(t.Name())-40, 0):], "/", "-")
	member, err := group.Join(t.Context(), client, config)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(member.Close)
	if err := member.Ready(t.Context()); err != nil {
		t.Fatal(err)
	}
	return member
}

func serves(member *group.Group) bool {
	return slices.ContainsFunc(member.Ranges(), func(r group.Range) bool { return r.IsServed })
}

func scan[T any](table *group.Table[T]) func(group.Snapshot) ([]T, error) {
	return func(snapshot group.Snapshot) ([]T, error) {
		rows, err := table.In(snapshot).Scan()
		if err != nil {
			return nil, err
		}
		return slices.Collect(rows), nil
	}
}

// network carries one client's connections, and can cut them.
type network struct {
	t     *testing.T
	mutex sync.Mutex
	// up ends at a cut.
	up  context.Context
	end context.CancelFunc
}

func newNetwork(t *testing.T) *network {
	n := &network{t: t}
	n.heal()
	return n
}

func (n *network) heal() {
	n.mutex.Lock()
	defer n.mutex.Unlock()
	n.up, n.end = context.WithCancel(n.t.Context())
}

func (n *network) cut() {
	n.mutex.Lock()
	defer n.mutex.Unlock()
	n.end()
}

// route gives the address of a proxy for one connection.
func (n *network) route(address string) string {
	n.mutex.Lock()
	up := n.up
	n.mutex.Unlock()
	if up.Err() != nil {
		return ""
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return ""
	}
	context.AfterFunc(up, func() { listener.Close() })
	go func() {
		near, err := listener.Accept()
		if listener.Close(); err != nil {
			return
		}
		defer near.Close()
		far, err := net.Dial("tcp", address)
		if err != nil {
			return
		}
		context.AfterFunc(up, func() { far.Close() })
		go func() {
			_, _ = io.Copy(far, near)
			far.Close()
		}()
		_, _ = io.Copy(near, far)
	}()
	return listener.Addr().String()
}
