//go:build linux

// A member for `watchd-jepsen run handoff --member`. docs/testing.md has the contract.
package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"log"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"os/signal"
	"reflect"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"
	"unsafe"

	"watchd"
	"watchd/group"
)

type row struct {
	ID    int64  `json:"id"`
	Stamp int64  `json:"stamp"`
	Pad   string `json:"pad"`
}

var tables = [...]*group.Table[row]{{Name: "t0"}, {Name: "t1"}, {Name: "t2"}}

type reply struct {
	Version watchd.Version     `json:"version"`
	Epoch   uint64             `json:"epoch,omitempty"`
	Served  int64              `json:"served"`
	Rows    [len(tables)][]row `json:"rows"`
}

// groups is by name.
type groups map[string]*group.Group

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	client, err := connect()
	if err != nil {
		log.Fatal(err)
	}
	joined := groups{}
	defer joined.leave()
	for name, column := range map[string]string{"rows": "", "tenants": "tenant"} {
		member, err := group.Join(ctx, client, group.Config{
			Name:      name,
			Advertise: os.Getenv("MEMBER_NAME"),
			Tables:    []group.AnyTable{tables[0], tables[1], tables[2]},
			ShardBy:   column,
		})
		if err == nil {
			joined[name] = member
		} else if ctx.Err() == nil {
			log.Fatal(err)
		}
	}
	listener, err := net.Listen("tcp", os.Getenv("MEMBER_LISTEN"))
	if err != nil {
		log.Fatal(err)
	}
	http.HandleFunc("GET /readyz", joined.readyz)
	http.HandleFunc("GET /read", joined.read)
	go func() { log.Fatal(http.Serve(listener, nil)) }()
	<-ctx.Done()
}

func connect() (*watchd.Client, error) {
	var routes map[string]string
	if err := json.Unmarshal([]byte(cmp.Or(os.Getenv("MEMBER_ROUTES"), "{}")), &routes); err != nil {
		return nil, errors.Join(errors.New("MEMBER_ROUTES is not a JSON object of addresses"), err)
	}
	config := watchd.Config{
		ReadTimeout: 2 * time.Second,
		Route:       func(address string) string { return cmp.Or(routes[address], address) },
	}
	for address := range strings.SplitSeq(os.Getenv("WATCHD_ENDPOINT"), ",") {
		config.Endpoints = append(config.Endpoints, "http://"+address)
	}
	// A client keeps to one node until that fails, so members that start alike would all load the first.
	rand.Shuffle(len(config.Endpoints), reflect.Swapper(config.Endpoints))
	return watchd.NewClient(config)
}

func (g groups) leave() {
	var leaving sync.WaitGroup
	for _, member := range g {
		leaving.Add(1)
		go func() {
			defer leaving.Done()
			if err := member.Leave(context.Background()); err != nil {
				log.Print(err)
			}
		}()
	}
	leaving.Wait()
}

func (g groups) readyz(w http.ResponseWriter, _ *http.Request) {
	for name, member := range g {
		if !member.IsReady() {
			http.Error(w, name+" is not ready", http.StatusServiceUnavailable)
			return
		}
	}
}

func (g groups) read(w http.ResponseWriter, r *http.Request) {
	member := g[r.FormValue("group")]
	fresh, err := parseFresh(r.FormValue("fresh"))
	if member == nil || err != nil {
		http.Error(w, "name a group, and as fresh give any, linearizable, a duration or a version", http.StatusBadRequest)
		return
	}
	answer, err := group.Read(r.Context(), member, group.Key{r.FormValue("key")}, fresh, collect)
	switch {
	case errors.Is(err, group.ErrNotOwner):
		http.Error(w, err.Error(), http.StatusMisdirectedRequest)
	case err != nil:
		http.Error(w, err.Error(), http.StatusServiceUnavailable)
	default:
		answer.Value.Version = answer.Version
		answer.Value.Epoch = answer.Epoch
		_ = json.NewEncoder(w).Encode(answer.Value)
	}
}

// collect notes the time itself, since it runs between the two checks of the lease.
func collect(snapshot group.Snapshot) (reply, error) {
	collected := reply{Served: monotonicNanos()}
	for i, table := range tables {
		rows, err := table.In(snapshot).Scan()
		if err != nil {
			return reply{}, err
		}
		collected.Rows[i] = slices.AppendSeq([]row{}, rows)
	}
	return collected, nil
}

func parseFresh(text string) (watchd.Fresh, error) {
	switch text {
	case "any":
		return watchd.Any(), nil
	case "linearizable":
		return watchd.Linearizable(), nil
	}
	if age, err := time.ParseDuration(text); err == nil {
		return watchd.Within(age), nil
	}
	version, err := watchd.ParseVersion(text)
	return watchd.AtLeast(version), err
}

// monotonicNanos reads the clock that the harness shares. Package time hides its value.
func monotonicNanos() int64 {
	const clockMonotonic = 1
	var now syscall.Timespec
	syscall.RawSyscall(syscall.SYS_CLOCK_GETTIME, clockMonotonic, uintptr(unsafe.Pointer(&now)), 0)
	return now.Nano()
}
