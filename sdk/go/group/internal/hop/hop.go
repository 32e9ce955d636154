// Package hop is how a forwarded request travels to another member, and what may travel in the clear.
package hop

import (
	"crypto/tls"
	"errors"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"slices"
	"strings"
	"time"
)

// A header or query parameter is a credential if its name, in letters alone, has one of these.
var credentialWords = []string{
	"accesskey", "apikey", "assertion", "auth", "bearer", "cookie", "credential",
	"jwt", "oidc", "passw", "secret", "session", "signature", "token",
}

var separators = strings.NewReplacer("-", "", "_", "", ".", "")

// NewTransport uses no proxy, and passes bodies on as they are.
func NewTransport(config *tls.Config) *http.Transport {
	return &http.Transport{
		DialContext:         (&net.Dialer{Timeout: time.Second}).DialContext,
		TLSClientConfig:     config.Clone(),
		ForceAttemptHTTP2:   true,
		DisableCompression:  true,
		MaxIdleConnsPerHost: 64,
		IdleConnTimeout:     time.Minute,
	}
}

// Target is the URL that was asked for, at the address that owner advertises.
func Target(owner string, asked *url.URL, isSecure bool) (*url.URL, error) {
	address := strings.TrimPrefix(owner, "http://")
	target, err := url.Parse("http://" + address)
	if err != nil || target.Host != address || target.Port() == "" {
		return nil, errors.New("the key's owner does not advertise HOST:PORT")
	}
	if isSecure {
		target.Scheme = "https"
	}
	target.Path = asked.Path
	target.RawPath = asked.RawPath
	target.RawQuery = asked.RawQuery
	return target, nil
}

// KeepProxyHeaders puts back what [httputil.ReverseProxy] drops: the owner must see what this member saw.
func KeepProxyHeaders(request *httputil.ProxyRequest) {
	for _, name := range []string{"Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto"} {
		if values, isSet := request.In.Header[name]; isSet {
			request.Out.Header[name] = values
		}
	}
}

// IsIdempotent reports whether a request may be repeated after it has perhaps been handled.
func IsIdempotent(method string) bool {
	return slices.Contains([]string{"GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE"}, method)
}

// WouldExpose reports whether plain HTTP to target would put a credential on the network.
// Paths and bodies are not looked at.
func WouldExpose(target *url.URL, header http.Header) bool {
	if host := target.Hostname(); strings.EqualFold(host, "localhost") || net.ParseIP(host).IsLoopback() {
		return false
	}
	for name := range header {
		if namesCredential(name) {
			return true
		}
	}
	for pair := range strings.SplitSeq(target.RawQuery, "&") {
		name, _, _ := strings.Cut(pair, "=")
		if unescaped, _ := url.QueryUnescape(name); namesCredential(name) || namesCredential(unescaped) {
			return true
		}
	}
	return false
}

func namesCredential(name string) bool {
	// kubectl puts that id on every request, for the logs.
	if strings.EqualFold(name, "Kubectl-Session") {
		return false
	}
	// An "author" is none, though "authorization" begins with one.
	name = strings.ReplaceAll(strings.ToLower(name), "authoriz", "auth")
	letters := separators.Replace(strings.ReplaceAll(name, "author", ""))
	return slices.ContainsFunc(credentialWords, func(word string) bool { return strings.Contains(letters, word) })
}
