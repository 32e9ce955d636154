package group

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"net/http/httputil"
	"slices"
	"time"

	"watchd/group/internal/handoff"
	"watchd/group/internal/hop"
	"watchd/group/internal/pb"
	"watchd/internal/backoff"
	"watchd/internal/shard"
)

// forwardedHeader is on a request that a member has passed on. It is never passed on again, so it cannot loop.
const forwardedHeader = "Watchd-Forwarded"

var (
	errMisdirected = errors.New("the key keeps changing hands")
	errOwnerGone   = errors.New("it has left the group")
	errNoResponse  = errors.New("no response")
)

// Forwarding says how [Group.Forward] passes requests on. Only Key is required.
type Forwarding struct {
	// Key finds a request's shard key. A request with none, or with one that does not fit, stays here.
	Key func(*http.Request) Key
	// Timeout is how long to try for an owner's response, before 503. The default is 10 seconds, which
	// outlasts the expiry of an owner that has crashed.
	Timeout time.Duration
	// BodyBytesMax limits the body, which is kept so that it can be sent again. A larger one gets 413.
	// The default is 2 MiB.
	BodyBytesMax int64
	// TLS is set if every member serves HTTPS at its advertised address.
	TLS *tls.Config
	// AllowCleartextCredentials is for a network that encrypts by itself, as a service mesh does.
	// Without it or TLS, a request that has Authorization, a cookie or a similar header or query
	// parameter goes only to loopback, and otherwise gets 502.
	AllowCleartextCredentials bool
}

type forwarder struct {
	Forwarding
	group     *Group
	next      http.Handler
	transport *http.Transport
}

// Forward is middleware that takes each request to the member that owns its key. Make it the outermost.
//
// A handler answers 421 when its read fails with [ErrNotOwner], as [StatusOf] says. The request is then
// sent again, wherever the key has gone. One that may have reached a member that failed is repeated only
// if its method is idempotent. A forwarded request keeps its headers, so the owner checks them again.
func (g *Group) Forward(next http.Handler, forwarding Forwarding) http.Handler {
	if forwarding.Key == nil {
		panic("watchd: set Forwarding.Key to a function that finds a request's shard key")
	}
	forwarding.Timeout = cmp.Or(forwarding.Timeout, 10*time.Second)
	forwarding.BodyBytesMax = cmp.Or(forwarding.BodyBytesMax, 2<<20)
	return &forwarder{forwarding, g, next, hop.NewTransport(forwarding.TLS)}
}

func (f *forwarder) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	key, err := f.group.layout.codec.Encode(f.Key(r))
	if err != nil || r.Header.Get(forwardedHeader) != "" {
		f.next.ServeHTTP(w, r)
		return
	}
	body, err := io.ReadAll(http.MaxBytesReader(w, cmp.Or[io.ReadCloser](r.Body, http.NoBody), f.BodyBytesMax))
	if err != nil {
		http.Error(w, fmt.Sprintf("the body is cut short, or larger than %d bytes", f.BodyBytesMax), http.StatusRequestEntityTooLarge)
		return
	}
	limited, cancel := context.WithTimeout(r.Context(), f.Timeout)
	defer cancel()
	for retries := (backoff.Backoff{Min: 2 * time.Millisecond, Max: 200 * time.Millisecond}); ; {
		attempt := r.Clone(r.Context())
		attempt.Body = io.NopCloser(bytes.NewReader(body))
		attempt.ContentLength = int64(len(body))
		attempt.TransferEncoding = nil
		var problem error
		if owner := f.group.ownerOf(key); owner != "" && owner != f.group.address {
			problem = f.ask(limited, owner, key, w, attempt)
		} else if hop.ServeUnlessMisdirected(f.next, w, attempt) {
			problem = errMisdirected
		}
		if problem == nil {
			return
		}
		if retries.Wait(limited) != nil {
			http.Error(w, fmt.Sprintf("the key's owner has not answered within %v: %v", f.Timeout, problem), http.StatusServiceUnavailable)
			return
		}
	}
}

// ask returns nil once it has responded, or else a failure that is worth another try.
// limited bounds the wait for the response's head, and not its body.
func (f *forwarder) ask(limited context.Context, owner string, key shard.Key, w http.ResponseWriter, r *http.Request) (problem error) {
	target, err := hop.Target(owner, r.URL, f.TLS != nil)
	if err == nil && f.TLS == nil && !f.AllowCleartextCredentials && hop.WouldExpose(target, r.Header) {
		err = errors.New("the request has credentials, and would reach the key's owner in plain HTTP: set Forwarding.TLS, or AllowCleartextCredentials")
	}
	if err != nil {
		f.group.log.Warn("cannot forward a request", "error", err)
		http.Error(w, err.Error(), http.StatusBadGateway)
		return nil
	}
	mayRepeat := hop.IsIdempotent(r.Method)
	exchange, abandon := context.WithCancelCause(r.Context())
	defer abandon(nil)
	awaited, stopWaiting := context.WithCancel(limited)
	defer stopWaiting()
	keep := context.AfterFunc(limited, func() { abandon(errNoResponse) })
	defer keep()
	if mayRepeat {
		go func() {
			if f.waitUntilGone(awaited, owner, key) {
				abandon(errOwnerGone)
			}
		}()
	}
	proxy := httputil.ReverseProxy{
		Transport: f.transport,
		Rewrite: func(request *httputil.ProxyRequest) {
			request.Out.URL = target
			hop.KeepProxyHeaders(request)
			request.Out.Header.Set(forwardedHeader, "1")
		},
		ModifyResponse: func(response *http.Response) error {
			keep()
			stopWaiting()
			if response.StatusCode == http.StatusMisdirectedRequest {
				return errMisdirected
			}
			return nil
		},
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, err error) {
			failed := new(net.OpError)
			if mayRepeat || errors.Is(err, errMisdirected) || (errors.As(err, &failed) && failed.Op == "dial") {
				problem = cmp.Or(context.Cause(exchange), err)
			} else {
				http.Error(w, "the key's owner failed during the request", http.StatusBadGateway)
			}
		},
	}
	proxy.ServeHTTP(w, r.WithContext(exchange))
	return problem
}

// waitUntilGone is for an owner that hangs: it has lost the key once it is out of the group.
func (f *forwarder) waitUntilGone(ctx context.Context, owner string, key shard.Key) bool {
	isGone := func(known *handoff.Map) bool {
		isOwner := func(member *pb.Member) bool { return member.Address == owner }
		return known != nil && known.ServerOf(key) != 0 && !slices.ContainsFunc(slices.Collect(maps.Values(known.Members)), isOwner)
	}
	for {
		latest, changed := f.group.latest.Load()
		if isGone(*latest) {
			return ctx.Err() == nil
		}
		if !wait(ctx, changed) {
			return false
		}
	}
}
