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

// translate tells the server's own answers from the failures of what lies between it and the caller.
// gRPC gives a status to a reset stream and to a proxy's HTTP error too, and some of those statuses
// look final. They all become UNAVAILABLE, so the call is repeated. The one exception is a request
// that is too large for a proxy, which can't be known of an error that ended a stream of many calls.
func translate(err error, onStream bool) error {
	code, message := status.Code(err), status.Convert(err).Message()

	switch code {
	case codes.OK, codes.InvalidArgument, codes.NotFound, codes.AlreadyExists, codes.FailedPrecondition:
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

	// The details of the server's own INTERNAL always begin with these words.
	isServers := strings.HasPrefix(message, "the server")
	if code == codes.Unknown || code == codes.Canceled || code == codes.Internal && !isServers {
		return status.Error(codes.Unavailable, message)
	}

	return err
}

// refused tells whether the same call would get the same error again.
func refused(err error) bool {
	switch status.Code(err) {
	case codes.InvalidArgument, codes.NotFound, codes.AlreadyExists, codes.FailedPrecondition,
		codes.OutOfRange, codes.Unimplemented, codes.Unauthenticated, codes.PermissionDenied:
		return true
	default:
		return false
	}
}
