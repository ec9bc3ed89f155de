package perdure

import (
	"context"
	"fmt"
	"iter"
	"log/slog"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	pb "perdure/perdurev1"
)

// Task is a handler's view of one attempt at one stage. Goroutines may share it until the handler
// returns. A method that calls the server retries through an outage, and gives up when the attempt is
// stopped.
type Task struct {
	RunID string
	Stage string

	// Attempt is the attempt's number, from 1. ExecutionID is unique to this attempt.
	Attempt     int
	ExecutionID string

	// IdempotencyKey is the same on every attempt of this stage, and different everywhere else. Give
	// it to other systems, so that a repeated attempt does not repeat an effect.
	IdempotencyKey string

	// ScheduledFor is the time for which a schedule started the run, or zero if no schedule did.
	ScheduledFor time.Time

	// Traceparent is the W3C trace context that the run was started with, if any.
	Traceparent string

	// Tracestate is the W3C tracestate that goes with Traceparent.
	Tracestate string

	// WorkerQueue is this worker's own queue. A stage with that Queue runs in this same worker, or fails
	// with [CodeWorkerGone] if the worker has gone.
	WorkerQueue string

	// Log stores lines with the attempt, where they can be read while it runs.
	Log *slog.Logger

	attempt *attempt
	session *session

	// spawning is locked for the length of a Spawn call, so that progress cannot be saved ahead of the
	// stages that were spawned before it.
	spawning sync.Mutex
	spawnErr error

	mu            sync.Mutex
	written       map[string]contextWrite
	appended      []*pb.Stage
	appendedBytes int
	progress      string
}

func newTask(s *session, a *attempt) *Task {
	task := &Task{
		RunID:          a.task.RunId,
		Stage:          a.task.Stage,
		Attempt:        int(a.task.Attempt),
		ExecutionID:    a.task.ExecutionId,
		IdempotencyKey: a.task.IdempotencyKey,
		Traceparent:    a.task.Traceparent,
		Tracestate:     a.task.Tracestate,
		WorkerQueue:    s.ownQueue,
		Log:            slog.New(logHandler{notes: &a.notes}),
		attempt:        a,
		session:        s,
		written:        map[string]contextWrite{},
		progress:       a.task.ProgressJson,
	}

	if a.task.ScheduledFor != nil {
		task.ScheduledFor = a.task.ScheduledFor.AsTime()
	}

	return task
}

// Output is the output of a completed stage.
type Output struct {
	Stage string
	text  string
}

// Decode stores the output in the value that into points to.
func (o Output) Decode(into any) error {
	return decode(fmt.Sprintf("the output of %q", o.Stage), o.text, into)
}

// Outputs yields the outputs of the stages that this stage depends on, and of all the stages that they
// appended. It fetches a page at a time, as the loop needs it. An error ends the sequence.
func (t *Task) Outputs() iter.Seq2[Output, error] {
	a := t.attempt

	return func(yield func(Output, error) bool) {
		page := &pb.ReadTaskResponse{Outputs: a.task.Outputs, NextPageToken: a.task.NextPageToken}

		for {
			for _, output := range page.Outputs {
				if !yield(Output{Stage: output.Stage, text: output.OutputJson}, nil) {
					return
				}
			}

			if page.NextPageToken == "" {
				return
			}

			var err error
			request := &pb.ReadTaskRequest{LeaseToken: a.task.LeaseToken, PageToken: page.NextPageToken}

			if page, err = call(a.ctx, t.session.service.ReadTask, request); err != nil {
				yield(Output{}, t.handlerError(err))
				return
			}
		}
	}
}

// Output decodes the output of the named stage, and tells whether [Task.Outputs] includes that stage.
func (t *Task) Output(stage string, into any) (found bool, err error) {
	for output, err := range t.Outputs() {
		if err != nil {
			return false, err
		}
		if output.Stage == stage {
			return true, output.Decode(into)
		}
	}

	return false, nil
}

// Append adds stages that run right after this stage, if it succeeds. They run one after another,
// unless they set DependsOn. A stage that depends on this stage also waits for the appended stages.
func (t *Task) Append(stages ...Stage) error {
	encoded, err := encodeStages(stages)
	if err != nil {
		return err
	}

	t.mu.Lock()
	defer t.mu.Unlock()

	size := t.appendedBytes + proto.Size(&pb.Success{Append: encoded})
	if size > maxMessageBytes {
		return tooLarge("the list of appended stages", size, maxMessageBytes)
	}

	t.appended, t.appendedBytes = append(t.appended, encoded...), size
	return nil
}

// Spawn is like [Task.Append], but the stages start now. Each call waits for the server to store its
// stages, so one call with many stages is faster than many calls. Stages that an earlier attempt has
// already spawned are ignored.
//
// If Spawn returns an error, the attempt has been stopped. An invalid stage fails the attempt, with
// [StopRefused].
func (t *Task) Spawn(stages ...Stage) error {
	if len(stages) == 0 {
		return nil
	}

	t.spawning.Lock()
	defer t.spawning.Unlock()

	err := t.spawn(stages)
	if err != nil {
		t.spawnErr = err
		t.attempt.fail(StopRefused, err)
	}

	return err
}

func (t *Task) spawn(stages []Stage) error {
	a := t.attempt

	encoded, err := encodeStages(stages)
	if err != nil {
		return err
	}

	request := &pb.AppendStagesRequest{LeaseToken: a.task.LeaseToken, Stages: encoded}
	if err := checkSendable("the spawn", request); err != nil {
		return err
	}

	// Only secrets go with this call. Logs, chunks and progress go with heartbeats, which keep them in order.
	request.Notes = &pb.Notes{SecretsJson: a.notes.unsent().GetSecretsJson()}

	_, err = call(a.ctx, t.session.service.AppendStages, request)
	return t.handlerError(err)
}

// handlerError converts the error of a call that was made with the lease token to the error that the
// handler should get.
func (t *Task) handlerError(err error) error {
	switch status.Code(err) {
	case codes.InvalidArgument:
		return Failf(CodeValidation, "%s", status.Convert(err).Message())

	case codes.FailedPrecondition:
		t.session.learnWhyStopped(t.attempt)
		return context.Cause(t.attempt.ctx)

	default:
		return err
	}
}

// Progress decodes the last progress saved, by any attempt, and tells whether there is one.
func (t *Task) Progress(into any) (found bool, err error) {
	t.mu.Lock()
	progress := t.progress
	t.mu.Unlock()

	if progress == "" {
		return false, nil
	}

	return true, decode("the progress", progress, into)
}

// SaveProgress stores up to 256 KiB for later attempts to resume from, and restarts the progress
// timeout. The progress is sent in the background, and never reaches the server before the stages that
// were spawned before it. It also covers the chunks emitted so far, so that a retry keeps them.
//
// Once a spawn has failed, or a chunk has been refused because the attempt is stopped, SaveProgress saves
// nothing and returns that error.
func (t *Task) SaveProgress(value any) error {
	progress, err := encode("the progress", value, maxProgressBytes)
	if err != nil {
		return err
	}

	t.spawning.Lock()
	defer t.spawning.Unlock()

	if t.spawnErr != nil {
		return t.spawnErr
	}

	t.mu.Lock()
	defer t.mu.Unlock()

	if err := t.attempt.saveProgress(progress); err != nil {
		return err
	}

	t.progress = progress
	return nil
}
