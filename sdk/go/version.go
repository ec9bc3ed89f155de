package perdure

import (
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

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

// refuseFirstRelease fails if the server is of the first release, which would silently ignore the feature.
// Every later server refuses what it does not understand, so one answer is enough for the client's life.
func (c *Client) refuseFirstRelease(ctx context.Context, feature string) error {
	if c.pastFirstRelease.Load() {
		return nil
	}

	_, err := c.ServerVersion(ctx)
	if status.Code(err) == codes.Unimplemented {
		return status.Errorf(codes.Unimplemented, "the server is of Perdure's first release, which would ignore %s; upgrade the server first", feature)
	}
	if err == nil {
		c.pastFirstRelease.Store(true)
	}

	return err
}
