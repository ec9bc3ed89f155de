package perdure

import (
	"context"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "perdure/perdurev1"
)

// Grant is the one thing that a signed address allows. Set either Signal or Stream.
type Grant struct {
	// Signal names the signal that a POST sends. The request's body is the payload.
	Signal string

	// Stream names the stream that a GET follows, as server-sent events, with secrets masked.
	Stream string

	// ExpiresIn defaults to 30 days for a signal, and to 1 day for a stream.
	ExpiresIn time.Duration
}

// URL returns a signed address, which allows one thing with no API key until it expires. The status is
// FailedPrecondition if the server does not know its public address.
func (r *Run) URL(ctx context.Context, grant Grant) (string, error) {
	request, err := grant.encode(r.ID)
	if err != nil {
		return "", err
	}

	response, err := send(ctx, r.client, r.client.web.SignUrl, request)
	return response.GetUrl(), err
}

// URL returns a signed address for the task's run, as [Run.URL] does. An invalid grant gives a [*Failure].
func (t *Task) URL(grant Grant) (string, error) {
	request, err := grant.encode(t.RunID)
	if err != nil {
		return "", err
	}

	response, err := call(t.attempt.ctx, t.session.web.SignUrl, request)
	if status.Code(err) == codes.InvalidArgument {
		return "", t.handlerError(err)
	}

	return response.GetUrl(), err
}

func (g Grant) encode(runID string) (*pb.SignUrlRequest, error) {
	request := &pb.SignUrlRequest{RunId: runID, ExpiresInSeconds: optionalSeconds(g.ExpiresIn)}

	switch {
	case (g.Signal == "") == (g.Stream == ""):
		return nil, Failf(CodeValidation, "an address allows one thing, so set either Signal or Stream")
	case g.Signal != "":
		request.Allows = &pb.SignUrlRequest_Signal{Signal: g.Signal}
	default:
		request.Allows = &pb.SignUrlRequest_Stream{Stream: g.Stream}
	}

	return request, checkSendable("the grant", request)
}
