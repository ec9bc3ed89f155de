package perdure

import (
	"context"

	pb "perdure/perdurev1"
)

// versionHeaders tells the server with every call which library and protocol version are calling, so
// that the server sends nothing that this library would misread.
type versionHeaders struct{}

func (versionHeaders) GetRequestMetadata(context.Context, ...string) (map[string]string, error) {
	return map[string]string{"perdure-sdk": "go/0.2.0", "perdure-protocol": "2"}, nil
}

func (versionHeaders) RequireTransportSecurity() bool { return false }

// ServerVersion returns the server's release, such as "0.1.0". The first release's server cannot say,
// and answers UNIMPLEMENTED.
func (c *Client) ServerVersion(ctx context.Context) (string, error) {
	response, err := send(ctx, c, c.service.GetServerInfo, &pb.GetServerInfoRequest{})
	return response.GetVersion(), err
}
