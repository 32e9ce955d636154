//go:build cluster

// The repository's `make test` runs this against a cluster that it has started.

package main

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"sync"
	"testing"
	"time"
)

func sql(t *testing.T, statements string) {
	psql := exec.Command(os.Getenv("WATCHD_TEST_PSQL"), "-Xq", "-d", os.Getenv("WATCHD_TEST_POSTGRES"), "-c", statements)
	if output, err := psql.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s: run `make test` in the repository's root", err, output)
	}
}

func eventually(t *testing.T, url string) {
	for began := time.Now(); time.Since(began) < 90*time.Second; time.Sleep(20 * time.Millisecond) {
		if response, err := (&http.Client{Timeout: time.Minute}).Get(url); err == nil {
			if response.Body.Close(); response.StatusCode == http.StatusOK {
				return
			}
		}
	}
	t.Fatalf("waited in vain for %s", url)
}

func startReplica(t *testing.T) (url string, stop func()) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithCancel(context.Background())
	ended := make(chan error)
	go func() { ended <- serve(ctx, os.Getenv("WATCHD_TEST_ENDPOINTS"), listener) }()
	stop = sync.OnceFunc(func() {
		cancel()
		if err := <-ended; err != nil {
			t.Error(err)
		}
	})
	t.Cleanup(stop)
	url = "http://" + listener.Addr().String()
	eventually(t, url+"/readyz")
	return url, stop
}

func TestAnyReplicaAnswersForEveryTenantAlsoOnceAnotherHasLeft(t *testing.T) {
	schema, err := os.ReadFile("../authz/schema.sql")
	if err != nil {
		t.Fatal(err)
	}
	// The cluster has its publication already.
	sql(t, strings.Replace(string(schema), "CREATE PUBLICATION watchd FOR", "ALTER PUBLICATION watchd ADD", 1))
	node, _, _ := strings.Cut(os.Getenv("WATCHD_TEST_ENDPOINTS"), ",")
	eventually(t, node+"/v1/scan?table=memberships")
	eventually(t, node+"/v1/scan?table=permissions")
	first, stopFirst := startReplica(t)
	second, _ := startReplica(t)

	sql(t, "DELETE FROM memberships WHERE tenant % 2 = 0")
	check := func(replica string) {
		for tenant := 1; tenant <= 100; tenant += 7 {
			response, err := http.Get(fmt.Sprintf("%s/tenants/%d/check?user=ada&resource=ledger", replica, tenant))
			if err != nil {
				t.Fatal(err)
			}
			var answer struct{ Allowed bool }
			err = json.NewDecoder(response.Body).Decode(&answer)
			if response.Body.Close(); err != nil || answer.Allowed != (tenant%2 == 1) {
				t.Errorf("tenant %d got %s, %+v: %v", tenant, response.Status, answer, err)
			}
		}
	}
	check(first)
	check(second)
	stopFirst()
	check(second)
}
