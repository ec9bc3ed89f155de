package perdure

import (
	"fmt"
	"regexp"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

var httpStatusPattern = regexp.MustCompile(`unexpected HTTP status code received from server: (\d+)`)

var httpMeanings = map[string]string{
	"413": "the request is over its size limit; raise that limit, which in nginx is client_max_body_size",
	"502": "it cannot reach the server",
	"504": "the server did not answer within its timeout, which in nginx is grpc_read_timeout",
}

// tooLargeForProxy is a proxy's refusal of a request that the server would have taken.
type tooLargeForProxy struct{ message string }

func (e tooLargeForProxy) Error() string { return e.message }

func (e tooLargeForProxy) GRPCStatus() *status.Status {
	return status.New(codes.InvalidArgument, e.message)
}

// translate returns the server's own errors unchanged, and converts failures of the network or of a
// proxy to UNAVAILABLE, so that the call is retried. gRPC reports a reset stream or a proxy's HTTP
// error with statuses that would otherwise look final.
//
// The exception is HTTP 413 on a unary call, which becomes tooLargeForProxy. On a batch stream it does
// not, because any of the stream's calls may have been the cause.
func translate(err error, onStream bool) error {
	code, message := status.Code(err), status.Convert(err).Message()

	switch code {
	case codes.OK, codes.InvalidArgument, codes.NotFound, codes.AlreadyExists, codes.FailedPrecondition, codes.DataLoss:
		return err
	}

	if found := httpStatusPattern.FindStringSubmatch(message); found != nil {
		meaning, known := httpMeanings[found[1]]
		if !known {
			meaning = "it must pass gRPC calls on to the server"
		}

		message = fmt.Sprintf("a proxy answered HTTP %s: %s", found[1], meaning)
		if found[1] == "413" && !onStream {
			return tooLargeForProxy{message}
		}
		return status.Error(codes.Unavailable, message)
	}

	// An INTERNAL error from the server itself always begins with these words. Any other comes from
	// gRPC, as when a proxy resets the stream.
	isServers := strings.HasPrefix(message, "the server")
	if code == codes.Unknown || code == codes.Canceled || code == codes.Internal && !isServers {
		return status.Error(codes.Unavailable, message)
	}

	return err
}

// refused tells whether the error is final, so that retrying the same call would be pointless.
func refused(err error) bool {
	switch status.Code(err) {
	case codes.InvalidArgument, codes.NotFound, codes.AlreadyExists, codes.FailedPrecondition,
		codes.OutOfRange, codes.Unimplemented, codes.Unauthenticated, codes.PermissionDenied, codes.DataLoss:
		return true
	default:
		return false
	}
}
