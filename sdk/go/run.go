package perdure

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"

	pb "perdure/perdurev1"
)

// Run is a handle on one run.
type Run struct {
	ID string

	// Existed is true if an earlier start with the same idempotency key had already created the run.
	Existed bool

	client *Client
}

// ErrRunCancelled is the error of [Run.Result] for a run that was cancelled.
var ErrRunCancelled = errors.New("perdure: the run was cancelled")

// RunFailedError is the error of [Run.Result] for a run that failed. It describes the first stage
// that failed for good.
type RunFailedError struct {
	RunID     string
	Stage     string
	Code      Code
	Message   string
	Traceback string
	Details   json.RawMessage
}

// Error names the stage, the code and the message.
func (e *RunFailedError) Error() string {
	return fmt.Sprintf("perdure: the run %s failed in the stage %q with %s: %s", e.RunID, e.Stage, e.Code, e.Message)
}

// Result waits for the run to end, and decodes its result into the given value, unless that is nil. It
// waits for as long as ctx lasts, through outages too. If ctx ends first, the run is not affected.
//
// A run that did not complete gives a [*RunFailedError] or [ErrRunCancelled]. A status that this
// library does not know gives an error that says to upgrade the library.
func (r *Run) Result(ctx context.Context, into any) error {
	request := &pb.GetResultRequest{RunId: r.ID, WaitSeconds: longPoll.Seconds()}

	for {
		response, err := sendWithoutDeadline(ctx, r.client, r.client.service.GetResult, request)
		if err != nil {
			return err
		}

		switch response.Status {
		case pb.RunStatus_RUN_STATUS_COMPLETED:
			if into == nil {
				return nil
			}
			return decode("the result", response.OutputJson, into)

		case pb.RunStatus_RUN_STATUS_FAILED:
			return r.failure(response.FailedStage, response.Error)

		case pb.RunStatus_RUN_STATUS_CANCELLED:
			return ErrRunCancelled

		case pb.RunStatus_RUN_STATUS_RUNNING, pb.RunStatus_RUN_STATUS_PAUSED, pb.RunStatus_RUN_STATUS_CANCELLING:
			// The run is still open, so wait again.

		default:
			return fmt.Errorf("perdure: the run %s has the status %d, which this library does not know; upgrade the library", r.ID, response.Status)
		}
	}
}

func (r *Run) failure(stage string, recorded *pb.Error) error {
	failure := &RunFailedError{
		RunID:     r.ID,
		Stage:     stage,
		Code:      Code(recorded.GetCode()),
		Message:   recorded.GetMessage(),
		Traceback: recorded.GetTraceback(),
	}

	if details := recorded.GetDetailsJson(); details != "" {
		failure.Details = json.RawMessage(details)
	}

	return failure
}

// Signal is a message to a run.
type Signal struct {
	Name    string
	Payload any

	// ID, unless it is empty, makes the run drop a later signal with the same name and ID.
	ID string
}

// Signal delivers a signal to the first stage that is waiting for its name, or stores it until a stage
// waits for that name.
func (r *Run) Signal(ctx context.Context, signal Signal) (pb.SignalResult, error) {
	payload, err := encodeOptional("the payload", signal.Payload)
	if err != nil {
		return 0, err
	}

	request := &pb.SignalRunRequest{RunId: r.ID, Name: signal.Name, PayloadJson: payload, Id: signal.ID, RequestId: rand.Text()}
	response, err := send(ctx, r.client, r.client.service.SignalRun, request)

	return response.GetResult(), err
}

// Cancel ends the run's open stages. It undoes nothing, but a workflow may still compensate.
func (r *Run) Cancel(ctx context.Context) error {
	_, err := send(ctx, r.client, r.client.service.CancelRun, &pb.CancelRunRequest{RunId: r.ID, RequestId: rand.Text()})
	return err
}

// Approve completes a stage that waits for approval.
func (r *Run) Approve(ctx context.Context, stage, by, comment string) error {
	request := &pb.ApproveStageRequest{RunId: r.ID, Stage: stage, By: by, Comment: comment, RequestId: rand.Text()}

	_, err := send(ctx, r.client, r.client.service.ApproveStage, request)
	return err
}

// Reject fails a stage that waits for approval, with [CodeBusinessRejected]. It needs a reason.
func (r *Run) Reject(ctx context.Context, stage, by, reason string) error {
	request := &pb.RejectStageRequest{RunId: r.ID, Stage: stage, By: by, Reason: reason, RequestId: rand.Text()}

	_, err := send(ctx, r.client, r.client.service.RejectStage, request)
	return err
}
