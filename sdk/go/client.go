package watchd

import (
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"net/url"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"watchd/internal/dial"
)

const (
	// nodePatience is how long a node is asked to wait with no headway, before it says why.
	nodePatience = 5 * time.Second
	// silenceMax is how long a node may say nothing. A watch has a heartbeat every 2 seconds.
	silenceMax      = 8 * time.Second
	refusalBytesMax = 1 << 20
	// queryBytesMax is what proxies commonly take in a URL. Longer parameters go in the body of a POST.
	queryBytesMax = 8000
)

var errSilent = errors.New("the node is silent")

// Config says how a [Client] connects and waits. Only Endpoints is required.
// Name the fields that you set: more may be added.
type Config struct {
	// Endpoints are nodes, as http://HOST:PORT or https://HOST:PORT. They are tried in turn.
	Endpoints []string
	// Token is a token's secret, or "file:" and the path of one, which is read for each request.
	// The default is WATCHD_TOKEN, if every endpoint is https.
	Token string
	// TLS is the place for the cluster's certificate authority. The default trusts the system's,
	// and those in the file that WATCHD_TLS_CA names, which is read for each connection.
	TLS *tls.Config
	// Timeout is how long to try with no headway, before [ErrUnavailable]. The default is 30 seconds.
	Timeout time.Duration
	// ReadTimeout is how long a read may wait to be proved fresh. The default is 5 seconds.
	ReadTimeout time.Duration
	// Route maps each HOST:PORT of the cluster to the one to dial, as behind a tunnel or a proxy, or
	// to "" if there is none. Certificates are still checked against the first.
	Route func(address string) string
}

// Client reaches a cluster. It is safe for concurrent use, and holds nothing that needs closing.
type Client struct {
	config Config
	http   http.Client
	// turn names the endpoint in use, and moves on when that one fails.
	turn     atomic.Uint64
	barriers barriers
	// caller names the client to the nodes, so that its watches hear of its barriers at once.
	caller string
}

// NewClient checks config. It does not connect yet.
func NewClient(config Config) (*Client, error) {
	if len(config.Endpoints) == 0 {
		return nil, fmt.Errorf("%w: name at least one endpoint", ErrInvalid)
	}
	endpoints := make([]string, len(config.Endpoints))
	isSecure := true
	for i, endpoint := range config.Endpoints {
		// The text is not repeated: a database URL given here by mistake holds a password.
		parsed, err := url.Parse(endpoint)
		if err != nil || parsed.Host == "" || parsed.User != nil || (parsed.Scheme != "http" && parsed.Scheme != "https") {
			return nil, fmt.Errorf("%w: an endpoint is a URL such as http://localhost:7400", ErrInvalid)
		}
		isSecure = isSecure && parsed.Scheme == "https"
		if config.Token != "" && !isSecure {
			return nil, fmt.Errorf("%w: a token is sent only to https endpoints", ErrInvalid)
		}
		endpoints[i] = strings.TrimRight(endpoint, "/")
	}
	config.Endpoints = endpoints
	config.Timeout = cmp.Or(config.Timeout, 30*time.Second)
	config.ReadTimeout = cmp.Or(config.ReadTimeout, 5*time.Second)
	config.TLS = config.TLS.Clone()
	if isSecure {
		config.Token = cmp.Or(config.Token, os.Getenv("WATCHD_TOKEN"))
	}
	transport := newTransport(dial.Dialer{Route: config.Route, TLS: config.TLS})
	return &Client{config: config, http: http.Client{Transport: transport}, caller: fmt.Sprintf("%x", rand.Uint64())}, nil
}

// newTransport speaks HTTP/1.1, where giving up on a silent request closes its connection too.
func newTransport(dialer dial.Dialer) *http.Transport {
	transport := &http.Transport{IdleConnTimeout: time.Minute, Protocols: new(http.Protocols)}
	transport.Protocols.SetHTTP1(true)
	transport.DialContext = func(ctx context.Context, _, address string) (net.Conn, error) {
		return dialer.Plain(ctx, address)
	}
	transport.DialTLSContext = func(ctx context.Context, _, address string) (net.Conn, error) {
		// A dial outlives the request that began it.
		ctx, cancel := context.WithTimeout(ctx, silenceMax)
		defer cancel()
		return dialer.Secure(ctx, address, "http/1.1")
	}
	return transport
}

// Config returns the client's settings, with the defaults filled in.
func (c *Client) Config() Config {
	config := c.config
	config.Endpoints = slices.Clone(config.Endpoints)
	config.TLS = config.TLS.Clone()
	return config
}

// call makes one request, and gives its body to read. After ErrUnavailable the next goes to another node.
func (c *Client) call(ctx context.Context, route string, query url.Values, read func(io.Reader) error) error {
	turn := c.turn.Load()
	endpoint := c.config.Endpoints[turn%uint64(len(c.config.Endpoints))]
	query.Set("timeout", nodePatience.String())
	err := c.exchange(ctx, endpoint+route, query.Encode(), read)
	if ctx.Err() != nil {
		return ctx.Err()
	}
	if errors.Is(err, ErrUnavailable) {
		c.turn.CompareAndSwap(turn, turn+1)
	}
	return err
}

func newRequest(ctx context.Context, target, query string) (*http.Request, error) {
	if len(query) <= queryBytesMax {
		return http.NewRequestWithContext(ctx, http.MethodGet, target+"?"+query, nil)
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, target, strings.NewReader(query))
	if err == nil {
		request.Header.Set("Content-Type", "application/x-www-form-urlencoded")
	}
	return request, err
}

func (c *Client) exchange(ctx context.Context, target, query string, read func(io.Reader) error) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	request, err := newRequest(ctx, target, query)
	if err != nil {
		return fmt.Errorf("%w: %w", ErrInvalid, err)
	}
	request.Header.Set("Watchd-Caller", c.caller)
	if secret, err := dial.Secret(c.config.Token); err != nil {
		return fmt.Errorf("%w: %w", ErrDenied, err)
	} else if secret != "" {
		request.Header.Set("Authorization", "Bearer "+secret)
	}

	silence := time.AfterFunc(silenceMax, func() { cancel(errSilent) })
	response, err := c.http.Do(request)
	silence.Stop()
	if err != nil {
		return fmt.Errorf("%w: %s: %w", ErrUnavailable, request.URL.Host, cmp.Or(context.Cause(ctx), err))
	}
	defer response.Body.Close()
	body := timedReader{response.Body, silence}
	if response.StatusCode == http.StatusOK {
		return read(body)
	}
	var refused struct{ Error *refusal }
	if json.NewDecoder(io.LimitReader(body, refusalBytesMax)).Decode(&refused) != nil || refused.Error == nil {
		return fmt.Errorf("%w: %s answered %s", ErrUnavailable, request.URL.Host, response.Status)
	}
	return refused.Error.err()
}

// timedReader counts silence only while it is being read, so that a slow consumer is not cut off.
type timedReader struct {
	io.Reader
	silence *time.Timer
}

func (r timedReader) Read(buffer []byte) (int, error) {
	r.silence.Reset(silenceMax)
	defer r.silence.Stop()
	return r.Reader.Read(buffer)
}
