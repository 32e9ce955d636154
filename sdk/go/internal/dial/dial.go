// Package dial connects to a cluster's members, for HTTP and gRPC alike.
package dial

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
)

const authorityVariable = "WATCHD_TLS_CA"

// Dialer has the fields of the client's Config that are named so. Either may be nil.
type Dialer struct {
	Route func(address string) string
	TLS   *tls.Config
}

// Plain connects to whoever advertises address.
func (d Dialer) Plain(ctx context.Context, address string) (net.Conn, error) {
	if d.Route != nil {
		routed := d.Route(address)
		if routed == "" {
			return nil, fmt.Errorf("Config.Route has no route to %s", address)
		}
		address = routed
	}
	return new(net.Dialer).DialContext(ctx, "tcp", address)
}

// Secure also checks the certificate against address, wherever that is routed. It offers protocol by ALPN.
func (d Dialer) Secure(ctx context.Context, address, protocol string) (net.Conn, error) {
	config := d.TLS.Clone()
	var badAuthority error
	if config == nil {
		config = &tls.Config{}
		config.RootCAs, badAuthority = defaultRoots()
	}
	if config.ServerName == "" {
		config.ServerName, _, _ = net.SplitHostPort(address)
	}
	config.NextProtos = []string{protocol}
	plain, err := d.Plain(ctx, address)
	if err != nil {
		return nil, err
	}
	secure := tls.Client(plain, config)
	if err := secure.HandshakeContext(ctx); err != nil {
		plain.Close()
		return nil, errors.Join(err, badAuthority)
	}
	return secure, nil
}

// defaultRoots reads the file anew, so that the authority can change with no restart. The system's
// roots still count, and nil stands for those alone: the variable may be set for another program.
func defaultRoots() (*x509.CertPool, error) {
	path := os.Getenv(authorityVariable)
	if path == "" {
		return nil, nil
	}
	authorities, err := os.ReadFile(path)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", authorityVariable, err)
	}
	roots, err := x509.SystemCertPool()
	if err != nil {
		roots = x509.NewCertPool()
	}
	if !roots.AppendCertsFromPEM([]byte(TrimSaved(string(authorities)))) {
		return nil, fmt.Errorf("%s: %s has no certificate in PEM", authorityVariable, path)
	}
	return roots, nil
}

// Secret takes a token's secret, or "file:" and the path of one.
func Secret(token string) (string, error) {
	path, inFile := strings.CutPrefix(token, "file:")
	if !inFile {
		return TrimSaved(token), nil
	}
	secret, err := os.ReadFile(path)
	return TrimSaved(string(secret)), err
}

// TrimSaved drops what a file or a shell leaves around a word: blanks, line endings and a byte order mark.
func TrimSaved(text string) string {
	return strings.TrimSpace(strings.TrimPrefix(text, "\ufeff"))
}
