package perdure

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"runtime/debug"
	"strings"
	"time"

	pb "perdure/perdurev1"
)

type handler struct {
	offer *pb.HandlerOffer
	slots int // Zero if the handler has no limit of its own.
	run   func(context.Context, *Task) (any, error)
}

// HandlerOption sets a default for a handler's stages, or how a worker serves it.
type HandlerOption func(*handler)

// WithTimeout limits each attempt.
func WithTimeout(timeout time.Duration) HandlerOption {
	return func(h *handler) { h.offer.TimeoutSeconds = optionalSeconds(timeout) }
}

// WithProgressTimeout fails an attempt that does not call [Task.SaveProgress] for this long.
func WithProgressTimeout(timeout time.Duration) HandlerOption {
	return func(h *handler) { h.offer.ProgressTimeoutSeconds = optionalSeconds(timeout) }
}

// WithRetry runs a failed stage again. Without a retry, a failure is final.
func WithRetry(retry Retry) HandlerOption {
	return func(h *handler) { h.offer.Retry = retry.encode() }
}

// WithPoll runs the handler until its output meets a condition.
func WithPoll(poll Poll) HandlerOption {
	return func(h *handler) { h.offer.Poll = poll.encode() }
}

// WithQueue is the queue of the handler's stages that name none. The worker takes those stages only if
// it lists the queue in [WorkerOptions.Queues].
func WithQueue(queue string) HandlerOption {
	return func(h *handler) { h.offer.Queue = queue }
}

// WithSlots caps how many attempts of the handler one worker runs at once.
func WithSlots(slots int) HandlerOption {
	return func(h *handler) { h.slots = slots }
}

// Handle makes a worker serve a function under a name. It panics if the name is taken, if the name of
// its queue is invalid, or if the worker has been run.
//
// The stage's input is decoded into In, and then checked by In's method Validate() error, if it has
// one. An input that does not fit fails with [CodeValidation] before the function is called. A missing
// or null input fails in the same way, unless In can be nil. So does an input that lacks a required
// field; a field is optional only if it is a pointer, or is tagged omitempty or omitzero. With struct{}
// for In, the input is ignored.
//
// Out is encoded as the stage's output, unless it is an [Approval].
func Handle[In, Out any](worker *Worker, name string, function func(context.Context, *Task, In) (Out, error), options ...HandlerOption) {
	h := &handler{
		offer: &pb.HandlerOffer{Name: name},
		run: func(ctx context.Context, task *Task) (any, error) {
			input, err := decodeInput[In](task.attempt.task.InputJson)
			if err != nil {
				return nil, err
			}

			return function(ctx, task, input)
		},
	}

	for _, option := range options {
		option(h)
	}

	worker.register(h)
}

func decodeInput[In any](text string) (input In, err error) {
	inputType := reflect.TypeFor[In]()
	if inputType == reflect.TypeFor[struct{}]() {
		return input, nil
	}

	if text = strings.TrimSpace(text); text == "" || text == "null" {
		switch inputType.Kind() {
		case reflect.Pointer, reflect.Interface, reflect.Map, reflect.Slice:
			return input, nil
		default:
			return input, Failf(CodeValidation, "the input is missing: expected %s", inputType)
		}
	}

	if err := decode("the input", text, &input); err != nil {
		return input, err
	}

	for _, candidate := range []any{input, &input} {
		if checked, ok := candidate.(interface{ Validate() error }); ok {
			if err := checked.Validate(); err != nil {
				return input, Failf(CodeValidation, "the input is not valid: %w", err)
			}
			break
		}
	}

	return input, nil
}

// execute runs the handler and passes its result to done. isUnexpected tells that the handler panicked,
// or returned an error other than a [*Failure]. The result goes to a callback because only deferred
// calls run if the handler calls runtime.Goexit.
func (h *handler) execute(ctx context.Context, task *Task, done func(result *pb.Result, isUnexpected bool)) {
	var result *pb.Result
	var isUnexpected bool

	defer func() {
		if result == nil {
			result, isUnexpected = crashed(recover()), true
		}
		done(result, isUnexpected)
	}()

	output, err := h.run(ctx, task)
	isUnexpected = err != nil && !isFailure(err)

	// Encoding the output calls the user's own methods, which may panic, so the deferred recover above
	// must cover it too.
	result = task.resultOf(output, err)
}

func isFailure(err error) bool {
	_, ok := errors.AsType[*Failure](err)
	return ok
}

func crashed(panicked any) *pb.Result {
	message := "the handler called runtime.Goexit"
	if panicked != nil {
		message = fmt.Sprint("panic: ", panicked)
	}

	return &pb.Result{Outcome: &pb.Result_Failure{Failure: &pb.Failure{
		Code:      string(CodeUnhandledException),
		Message:   sendable(message),
		Traceback: sendable(string(debug.Stack())),
	}}}
}

func failed(err error) *pb.Result {
	return &pb.Result{Outcome: &pb.Result_Failure{Failure: describeError(err)}}
}

func released() *pb.Result {
	return &pb.Result{Outcome: &pb.Result_Released{Released: &pb.Released{}}}
}

// resultOf converts what a handler returned to a result that is sure to fit in a request.
func (t *Task) resultOf(output any, err error) *pb.Result {
	var result *pb.Result

	if err == nil {
		success, err := t.succeed(output)
		if err != nil {
			return failed(err)
		}
		result = &pb.Result{Outcome: &pb.Result_Success{Success: success}}
	} else {
		result = failed(err)
		if !isFailure(err) {
			return result
		}
	}

	result.Patch = t.patch()

	if err := checkSendable("the result", result); err != nil {
		return failed(err)
	}

	return result
}

func (t *Task) succeed(output any) (success *pb.Success, err error) {
	t.mu.Lock()
	success = &pb.Success{Append: t.appended}
	t.mu.Unlock()

	if approval, ok := output.(Approval); ok {
		output = &approval
	}

	if approval, ok := output.(*Approval); ok && approval != nil {
		success.AwaitApproval = approval.encode()
		return success, nil
	}

	success.OutputJson, err = encodeOptional("the output", output)
	return success, err
}
