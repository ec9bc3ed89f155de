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

	// Existed is true if the request that gave this handle did not create the run: an earlier one had the
	// same idempotency key or ID, or the start's key had a run to use.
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

		if ended, err := r.outcome(response, into); ended {
			return err
		}
	}
}

// outcome reads the answer to one long poll. It returns false if the run is still open.
func (r *Run) outcome(response *pb.GetResultResponse, into any) (ended bool, _ error) {
	switch response.GetStatus() {
	case pb.RunStatus_RUN_STATUS_COMPLETED:
		if into == nil {
			return true, nil
		}
		return true, decode("the result", response.OutputJson, into)

	case pb.RunStatus_RUN_STATUS_FAILED:
		return true, r.failure(response.FailedStage, response.Error)

	case pb.RunStatus_RUN_STATUS_CANCELLED:
		return true, ErrRunCancelled

	case pb.RunStatus_RUN_STATUS_RUNNING, pb.RunStatus_RUN_STATUS_PAUSED, pb.RunStatus_RUN_STATUS_CANCELLING:
		return false, nil

	default:
		return true, fmt.Errorf("perdure: the run %s has the status %d, which this library does not know; upgrade the library", r.ID, response.GetStatus())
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
