package perdure

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "perdure/perdurev1"
)

// Code classifies a failure. Any string of your own is a retryable code.
type Code string

// These codes are never retried.
const (
	CodeValidation          Code = "VALIDATION_ERROR"
	CodeMissingRequiredData Code = "MISSING_REQUIRED_DATA"
	CodeBusinessRejected    Code = "BUSINESS_REJECTED"
	CodeInvalidState        Code = "INVALID_STATE"
	CodePayloadTooLarge     Code = "PAYLOAD_TOO_LARGE"
)

// CodeWorkerGone ends a stage on a worker's own queue, with no retry, once that worker has been gone for
// a lease period.
const CodeWorkerGone Code = "WORKER_GONE"

// These codes are retried if the stage has a [Retry].
const (
	CodeHandlerFailed        Code = "HANDLER_FAILED"
	CodeTimeout              Code = "TIMEOUT"
	CodeRateLimitExceeded    Code = "RATE_LIMIT_EXCEEDED"
	CodeTransportUnavailable Code = "TRANSPORT_UNAVAILABLE"
	CodeUpstream             Code = "UPSTREAM_ERROR"
	CodeUnhandledException   Code = "UNHANDLED_EXCEPTION"
	CodeLeaseLost            Code = "LEASE_LOST"
)

// Failure is a classified error. A handler returns a Failure, wrapped or not, to say how it failed. If
// a handler returns a Failure and no retry follows, its writes to the run's context apply. If it
// returns any other kind of error, the writes are discarded.
type Failure struct {
	// Code defaults to CodeHandlerFailed.
	Code    Code
	Message string

	// Final rules out a retry, whatever the code.
	Final bool

	// RetryAfter replaces the delay before the retry, unless it is zero.
	RetryAfter time.Duration

	// Details is stored as JSON, up to 8 KiB. In a refusal from [Run.Call], it is nil or a json.RawMessage.
	Details any

	cause error
}

// Failf returns a failure whose message is formatted as by [fmt.Errorf], %w included.
func Failf(code Code, format string, args ...any) *Failure {
	cause := fmt.Errorf(format, args...)
	return &Failure{Code: code, Message: cause.Error(), cause: cause}
}

// Error returns the message, or the code if there is none.
func (f *Failure) Error() string {
	return cmp.Or(f.Message, string(f.Code), string(CodeHandlerFailed))
}

// Unwrap returns the error that [Failf] formatted, which leads to the errors that it wrapped.
func (f *Failure) Unwrap() error { return f.cause }

// describeError converts any error to the failure that the server records.
func describeError(err error) *pb.Failure {
	failure, ok := errors.AsType[*Failure](err)
	if !ok {
		return &pb.Failure{Code: string(classify(err)), Message: sendable(err.Error())}
	}

	described := &pb.Failure{
		Code:              sendable(string(failure.Code)),
		Message:           sendable(err.Error()),
		RetryAfterSeconds: optionalSeconds(max(failure.RetryAfter, 0)),
	}

	if failure.Final {
		described.Retryable = new(false)
	}

	if failure.Details != nil {
		if described.DetailsJson, err = encode("their value", failure.Details, maxTextBytes); err != nil {
			described.Message += sendable(fmt.Sprintf(" (The details were dropped: %v.)", err))
		}
	}

	return described
}

func classify(err error) Code {
	// Testing for net.Error would be too broad, since a file's errno satisfies that interface too.
	_, isSocket := errors.AsType[*net.OpError](err)
	_, isLookup := errors.AsType[*net.DNSError](err)

	var timed interface{ Timeout() bool }

	switch {
	case errors.Is(err, context.DeadlineExceeded), errors.As(err, &timed) && timed.Timeout(), status.Code(err) == codes.DeadlineExceeded:
		return CodeTimeout
	case isSocket, isLookup, status.Code(err) == codes.Unavailable:
		return CodeTransportUnavailable
	default:
		return CodeHandlerFailed
	}
}

// StopReason is the [context.Cause] of a handler's context when its attempt is stopped. Whatever
// the handler returns after that is discarded.
type StopReason string

// The reasons to stop an attempt.
const (
	StopCancelled StopReason = "CANCELLED"  // The run or the step was cancelled.
	StopSkipped   StopReason = "SKIPPED"    // The stage was skipped.
	StopRerun     StopReason = "RERUN"      // A rerun reset the stage.
	StopTimeout   StopReason = "TIMEOUT"    // The timeout or the progress timeout has passed.
	StopLeaseLost StopReason = "LEASE_LOST" // The lease was lost, so another worker may have the stage.
	StopShutdown  StopReason = "SHUTDOWN"   // The worker's drain is over.
	StopRefused   StopReason = "REFUSED"    // A spawned stage or the progress was invalid, so the attempt failed.
)

// Error names the reason.
func (r StopReason) Error() string { return "perdure: the attempt was stopped: " + string(r) }

func stopReasonOf(outcome pb.AttemptOutcome) StopReason {
	switch outcome {
	case pb.AttemptOutcome_ATTEMPT_OUTCOME_CANCELLED:
		return StopCancelled
	case pb.AttemptOutcome_ATTEMPT_OUTCOME_SKIPPED:
		return StopSkipped
	case pb.AttemptOutcome_ATTEMPT_OUTCOME_RESET:
		return StopRerun
	case pb.AttemptOutcome_ATTEMPT_OUTCOME_TIMED_OUT:
		return StopTimeout
	case pb.AttemptOutcome_ATTEMPT_OUTCOME_FAILED:
		return StopRefused
	default:
		return StopLeaseLost
	}
}
