package perdure

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"

	pb "perdure/perdurev1"
)

// Call is a message to a run's workflow that gets exactly one answer.
type Call struct {
	Name    string
	Payload any

	// ID makes a later call with the same name and ID get this call's answer, without being delivered.
	// If it is empty, one is generated.
	ID string
}

// Call sends a call, and decodes the workflow's reply into the given value, unless that is nil. It waits
// for as long as ctx lasts, through outages too. If ctx ends first, a call that was stored stays in the
// run's inbox, and the error names its ID.
//
// If the workflow refuses the call, the error is that [*Failure]. The status is InvalidArgument if
// the payload does not fit the workflow's type, and FailedPrecondition if the run ends without answering.
func (r *Run) Call(ctx context.Context, call Call, into any) error {
	payload, err := encodeOptional("the payload", call.Payload)
	if err != nil {
		return err
	}

	request := &pb.CallRunRequest{
		RunId:       r.ID,
		Name:        call.Name,
		PayloadJson: payload,
		Id:          cmp.Or(call.ID, rand.Text()),
		WaitSeconds: longPoll.Seconds(),
	}

	for {
		response, err := sendWithoutDeadline(ctx, r.client, r.client.service.CallRun, request)
		if err != nil && ctx.Err() != nil {
			return fmt.Errorf("perdure: the run %s has not answered the call %q, whose ID is %q: %w", r.ID, call.Name, request.Id, err)
		}
		if err != nil {
			return err
		}

		switch answer := response.Answer.(type) {
		case *pb.CallRunResponse_ReplyJson:
			if into == nil {
				return nil
			}
			return decode("the reply", answer.ReplyJson, into)

		case *pb.CallRunResponse_Refusal:
			return refusal(answer.Refusal)
		}
	}
}

func refusal(recorded *pb.Error) *Failure {
	failure := &Failure{
		Code:    Code(recorded.Code),
		Message: recorded.Message,
		Final:   recorded.Disposition != pb.Disposition_DISPOSITION_RETRYABLE,
	}

	if recorded.DetailsJson != "" {
		failure.Details = json.RawMessage(recorded.DetailsJson)
	}

	return failure
}
