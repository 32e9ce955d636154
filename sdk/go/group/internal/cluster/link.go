// Package cluster makes a member's gRPC calls: for the topology, and to the leading coordinator.
package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"slices"
	"sync"
	"time"

	"connectrpc.com/connect"

	"watchd"
	"watchd/internal/dial"
)

const (
	// callTimeout is for one call to one coordinator. A proposal is given up there a little sooner.
	callTimeout    = 2500 * time.Millisecond
	connectTimeout = 2 * time.Second
	pingInterval   = 2 * time.Second
	pingTimeout    = 3 * time.Second
	// messageBytesMax has room for a whole topology.
	messageBytesMax = 256 << 20
	leaderHeader    = "watchd-leader"
)

// Link is one member's connections to the cluster. It is safe for concurrent use.
type Link struct {
	http   *http.Client
	scheme string
	token  string
	seeds  []string

	mutex sync.Mutex
	// leader is the coordinator that last answered, or "".
	leader string
	// These are from the topology of this revision.
	revision     uint64
	coordinators []string
	nodes        []string
}

// NewLink takes the settings of a client. It does not connect yet.
func NewLink(config watchd.Config) (*Link, error) {
	link := &Link{token: config.Token}
	for _, endpoint := range config.Endpoints {
		parsed, err := url.Parse(endpoint)
		if err != nil || parsed.Path != "" || parsed.Scheme != cmp.Or(link.scheme, parsed.Scheme) {
			return nil, fmt.Errorf("%w: a group needs endpoints that have no path, and are all http or all https", watchd.ErrInvalid)
		}
		link.scheme = parsed.Scheme
		link.seeds = append(link.seeds, parsed.Host)
	}
	link.http = &http.Client{Transport: newTransport(dial.Dialer{Route: config.Route, TLS: config.TLS})}
	return link, nil
}

// newTransport pings, since a stream that says nothing may be quiet or dead.
func newTransport(dialer dial.Dialer) *http.Transport {
	transport := &http.Transport{
		Protocols:       new(http.Protocols),
		HTTP2:           &http.HTTP2Config{SendPingTimeout: pingInterval, PingTimeout: pingTimeout},
		IdleConnTimeout: time.Minute,
	}
	transport.Protocols.SetHTTP2(true)
	transport.Protocols.SetUnencryptedHTTP2(true)
	transport.DialContext = func(ctx context.Context, _, address string) (net.Conn, error) {
		ctx, cancel := context.WithTimeout(ctx, connectTimeout)
		defer cancel()
		return dialer.Plain(ctx, address)
	}
	transport.DialTLSContext = func(ctx context.Context, _, address string) (net.Conn, error) {
		ctx, cancel := context.WithTimeout(ctx, connectTimeout)
		defer cancel()
		return dialer.Secure(ctx, address, "h2")
	}
	return transport
}

// Close ends the connections that no call is using.
func (l *Link) Close() { l.http.CloseIdleConnections() }

// askLeader tries each coordinator at most once, until the leader has answered.
func (l *Link) askLeader(ctx context.Context, ask func(address string) error) error {
	l.mutex.Lock()
	candidates := append([]string{l.leader}, l.coordinators...)
	l.mutex.Unlock()
	tried := []string{""}
	failure := fmt.Errorf("%w: no coordinator is known yet", watchd.ErrUnavailable)
	for len(candidates) > 0 && ctx.Err() == nil {
		address := candidates[0]
		candidates = candidates[1:]
		if slices.Contains(tried, address) {
			continue
		}
		tried = append(tried, address)
		err := ask(address)
		if refusal := new(connect.Error); errors.As(err, &refusal) {
			candidates = slices.Insert(candidates, 0, refusal.Meta().Get(leaderHeader))
		}
		err = classify(address, err)
		isAnswer := err == nil || errors.Is(err, ErrSessionEnded) || errors.Is(err, watchd.ErrInvalid)
		l.noteLeader(address, isAnswer)
		if isAnswer {
			return err
		}
		// Another coordinator may have newer tokens. If none answers, a denial says the most.
		if !errors.Is(failure, watchd.ErrDenied) {
			failure = err
		}
	}
	return failure
}

func (l *Link) noteLeader(address string, isLeader bool) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	if isLeader {
		l.leader = address
	} else if l.leader == address {
		l.leader = ""
	}
}
