// An authorization service on ../authz/schema.sql. Its replicas share the tenants, and any of them
// takes any request:
//
//	go run . -listen 127.0.0.1:8081
//	curl 'localhost:8081/tenants/7/check?user=ada&resource=ledger'
package main

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"

	"watchd"
	"watchd/group"
)

type inGroup struct {
	Group string `json:"group_name"`
}

var (
	memberships = &group.Table[inGroup]{Name: "memberships", Filter: watchd.Filter{Indexes: []string{"user_name"}}}
	permissions = &group.Table[inGroup]{Name: "permissions", Filter: watchd.Filter{Indexes: []string{"resource"}}}
)

// mayOpen sees both tables at one version, so never a mix of two states.
func mayOpen(tenant group.Snapshot, user, resource string) (bool, error) {
	has, err := memberships.In(tenant).Find("user_name", user)
	if err != nil {
		return false, err
	}
	allowed, err := permissions.In(tenant).Find("resource", resource)
	return slices.ContainsFunc(allowed, func(it inGroup) bool { return slices.Contains(has, it) }), err
}

func tenantOf(r *http.Request) group.Key {
	if parts := strings.Split(r.URL.Path, "/"); len(parts) > 2 && parts[1] == "tenants" {
		return group.Key{parts[2]}
	}
	return nil
}

func routes(access *group.Group) http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /tenants/{tenant}/check", func(w http.ResponseWriter, r *http.Request) {
		answer, err := group.Read(r.Context(), access, tenantOf(r), watchd.Linearizable(), func(tenant group.Snapshot) (bool, error) {
			return mayOpen(tenant, r.FormValue("user"), r.FormValue("resource"))
		})
		if err != nil {
			// The cause can name rows and columns, so the caller does not get it.
			log.Print(err)
			w.WriteHeader(group.StatusOf(err))
			return
		}
		_ = json.NewEncoder(w).Encode(map[string]any{"allowed": answer.Value, "version": answer.Version, "epoch": answer.Epoch})
	})
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) {
		if !access.IsReady() {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
	})
	return access.Forward(mux, group.Forwarding{Key: tenantOf})
}

// serve runs until ctx ends, and then hands its tenants to the other replicas.
func serve(ctx context.Context, endpoints string, listener net.Listener) error {
	client, err := watchd.NewClient(watchd.Config{Endpoints: strings.Split(endpoints, ",")})
	if err != nil {
		return err
	}
	access, err := group.Join(ctx, client, group.Config{
		Name:      "authz",
		Advertise: listener.Addr().String(),
		Tables:    []group.AnyTable{memberships, permissions},
		ShardBy:   "tenant",
	})
	if err != nil {
		return err
	}
	defer access.Close()
	server := http.Server{Handler: routes(access)}
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(listener) }()
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
	}
	// The server answers for each tenant until its next owner has loaded it.
	left := access.Leave(context.Background())
	return errors.Join(left, server.Shutdown(context.Background()))
}

func main() {
	endpoints := flag.String("endpoints", "http://localhost:7400", "watchd's nodes, separated by commas")
	address := flag.String("listen", "127.0.0.1:8081", "HOST:PORT, at which the other replicas reach this one")
	flag.Parse()
	listener, err := net.Listen("tcp", *address)
	if err != nil {
		log.Fatal(err)
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	if err := serve(ctx, *endpoints, listener); err != nil {
		log.Fatal(err)
	}
}
