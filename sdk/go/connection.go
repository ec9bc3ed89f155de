package perdure

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/keepalive"
)

// Connection says how to reach a server. An empty field is read from its environment variable.
type Connection struct {
	// Address is HOST:PORT, or a comma-separated list of them. A connection begins at a random server,
	// and fails over to the next. A name with several addresses counts as several servers. The default
	// is PERDURE_ADDRESS, and then 127.0.0.1:7420.
	Address string

	// APIKey defaults to PERDURE_API_KEY.
	APIKey string

	// TLS is "true" for a public certificate authority, the path of your own authority's PEM file, or
	// "false". The default is PERDURE_TLS, and then "true" if there is a key and any address is not
	// loopback.
	TLS string
}

func (c Connection) withDefaults() Connection {
	return Connection{
		Address: cmp.Or(c.Address, os.Getenv("PERDURE_ADDRESS"), "127.0.0.1:7420"),
		APIKey:  strings.TrimSpace(cmp.Or(c.APIKey, os.Getenv("PERDURE_API_KEY"))),
		TLS:     cmp.Or(c.TLS, os.Getenv("PERDURE_TLS")),
	}
}

// open returns a channel that connects on first use.
func (c Connection) open() (*servers, error) {
	addresses, local, err := parseAddresses(c.Address)
	if err != nil {
		return nil, err
	}

	transport, err := c.transport(local)
	if err != nil {
		return nil, err
	}

	options := []grpc.DialOption{
		// Each new channel begins at a random one of a name's addresses.
		grpc.WithDefaultServiceConfig(`{"loadBalancingConfig": [{"pick_first": {"shuffleAddressList": true}}]}`),
		grpc.WithDisableServiceConfig(),
		grpc.WithTransportCredentials(transport),
		grpc.WithPerRPCCredentials(versionHeaders{}),
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 10 * time.Second, Timeout: 10 * time.Second}),

		// gRPC's own backoff grows to two minutes, which would outlast every lease.
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: firstPause, Multiplier: 1.6, Jitter: 0.2, MaxDelay: longestPause},
			MinConnectTimeout: 5 * time.Second,
		}),
	}

	if local {
		options = append(options, grpc.WithNoProxy())
	}

	if c.APIKey != "" {
		if strings.ContainsFunc(c.APIKey, func(r rune) bool { return r < ' ' || r > '~' }) {
			return nil, errors.New("perdure: the API key has a character that is not printable ASCII")
		}
		options = append(options, grpc.WithPerRPCCredentials(bearer(c.APIKey)))
	}

	return newServers(addresses, options)
}

// parseAddresses splits a comma-separated list of addresses, and tells whether all of them are
// loopback.
func parseAddresses(list string) (addresses []string, local bool, err error) {
	local = true

	for address := range strings.SplitSeq(list, ",") {
		address = strings.TrimSpace(address)

		host, port, err := net.SplitHostPort(address)
		if err != nil || host == "" || port == "" {
			return nil, false, fmt.Errorf("perdure: the address %q is not HOST:PORT", address)
		}

		local = local && (strings.EqualFold(host, "localhost") || net.ParseIP(host).IsLoopback())
		addresses = append(addresses, address)
	}

	return addresses, local, nil
}

func (c Connection) transport(local bool) (credentials.TransportCredentials, error) {
	switch strings.ToLower(strings.TrimSpace(c.TLS)) {
	case "":
		if c.APIKey == "" || local {
			return insecure.NewCredentials(), nil
		}
		return credentials.NewTLS(&tls.Config{}), nil

	case "false", "0", "no", "off":
		return insecure.NewCredentials(), nil

	case "true", "1", "yes", "on":
		return credentials.NewTLS(&tls.Config{}), nil
	}

	pem, err := os.ReadFile(c.TLS)
	if err != nil {
		return nil, fmt.Errorf("perdure: TLS must be true, false or a PEM file: %w", err)
	}

	authorities := x509.NewCertPool()
	if !authorities.AppendCertsFromPEM(pem) {
		return nil, fmt.Errorf("perdure: the TLS file %s holds no certificate", c.TLS)
	}

	return credentials.NewTLS(&tls.Config{RootCAs: authorities}), nil
}

// bearer sends an API key with every call.
type bearer string

func (key bearer) GetRequestMetadata(context.Context, ...string) (map[string]string, error) {
	return map[string]string{"authorization": "Bearer " + string(key)}, nil
}

func (bearer) RequireTransportSecurity() bool { return false }
