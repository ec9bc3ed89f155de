package perdure

import (
	"context"
	"sync"
	"time"

	pb "perdure/perdurev1"
)

// attempt is one lease, from its grant until its result has been answered.
type attempt struct {
	task  *pb.Task
	began time.Time
	notes notes

	ctx    context.Context
	cancel context.CancelCauseFunc

	mu      sync.Mutex
	state   attemptState
	failure error // Replaces whatever the handler returns.

	// The server keeps the two limits as well, but it may be out of reach. Each is nil if there is none.
	expiry, timeout, progressTimeout *time.Timer

	// result is set once, before the attempt is queued for a report.
	result *pb.Result
}

type attemptState struct {
	lease    leaseStanding
	renewed  time.Time // When the last answered heartbeat was sent.
	renewAt  time.Time
	finished bool
}

type leaseStanding int

const (
	leaseHeld    leaseStanding = iota
	leaseAwaited               // The server has ended the attempt, and keeps its lease until the handler has stopped.
	leaseGone
)

func newAttempt(parent context.Context, task *pb.Task) *attempt {
	a := &attempt{task: task, began: time.Now()}
	a.ctx, a.cancel = context.WithCancelCause(context.WithoutCancel(parent))

	period := fromSeconds(task.LeaseSeconds)
	a.state = attemptState{renewed: a.began, renewAt: a.began.Add(period / 3)}

	// The server times out only a lease that it knows to have arrived. The watch tells it soon
	// enough for all but the shortest limits.
	for _, limit := range []*float64{task.TimeoutSeconds, task.ProgressTimeoutSeconds} {
		if limit != nil && *limit < 1 {
			a.state.renewAt = a.began
		}
	}

	a.expiry = time.AfterFunc(period, a.lose)
	a.timeout = a.limit(task.TimeoutSeconds, "the attempt took more than %g s")
	a.progressTimeout = a.limit(task.ProgressTimeoutSeconds, "the attempt saved no progress for %g s")

	return a
}

func (a *attempt) limit(seconds *float64, format string) *time.Timer {
	if seconds == nil {
		return nil
	}

	return time.AfterFunc(fromSeconds(*seconds), func() { a.fail(StopTimeout, Failf(CodeTimeout, format, *seconds)) })
}

func (a *attempt) saveProgress(text string) {
	a.notes.setProgress(text)

	if a.progressTimeout != nil && a.ctx.Err() == nil {
		a.progressTimeout.Reset(fromSeconds(a.task.GetProgressTimeoutSeconds()))
	}
}

func (a *attempt) now() attemptState {
	a.mu.Lock()
	defer a.mu.Unlock()

	return a.state
}

// isAwaited tells whether the server is waiting for the handler to stop, or will be once it has
// recorded the timeout that the worker has seen.
func (a *attempt) isAwaited() bool {
	state := a.now()
	return state.lease == leaseAwaited || !state.finished && context.Cause(a.ctx) == StopTimeout
}

func (a *attempt) lose() {
	a.mu.Lock()
	defer a.mu.Unlock()

	a.state.lease = leaseGone
	a.cancel(StopLeaseLost)
}

// hear applies the answer to a heartbeat that was sent at the given time.
func (a *attempt) hear(answer *pb.LeaseState, sent time.Time) {
	a.mu.Lock()
	defer a.mu.Unlock()

	if a.state.lease == leaseGone {
		return
	}

	if !answer.Held {
		a.cancel(stopReasonOf(answer.Outcome))

		if answer.LeaseSeconds <= 0 {
			a.state.lease = leaseGone
			return
		}
		a.state.lease = leaseAwaited
	}

	// A long poll's answer may be older than a renewal's.
	if sent.After(a.state.renewed) {
		period := fromSeconds(answer.LeaseSeconds)

		a.state.renewed, a.state.renewAt = sent, sent.Add(period/3)
		a.expiry.Reset(time.Until(sent.Add(period)))
	}
}

// fail stops the attempt and makes err its outcome, unless it has stopped already.
func (a *attempt) fail(reason StopReason, err error) {
	a.mu.Lock()
	defer a.mu.Unlock()

	if a.ctx.Err() == nil {
		a.failure = err
		a.cancel(reason)
	}
}

// settle fixes the result, and returns false if there is one already.
func (a *attempt) settle(result *pb.Result) bool {
	a.mu.Lock()
	defer a.mu.Unlock()

	if a.state.finished {
		return false
	}

	switch {
	case a.failure != nil:
		result = failed(a.failure)
	case a.ctx.Err() != nil:
		// This carries the last notes. It also frees the stage, or its workflow, if either still waits.
		result = released()
	}

	result.LeaseToken = a.task.LeaseToken
	a.result, a.state.finished = result, true

	a.cancel(nil)
	return true
}

// close frees the timers of an attempt that needs its lease no more.
func (a *attempt) close() {
	a.lose()

	for _, timer := range []*time.Timer{a.expiry, a.timeout, a.progressTimeout} {
		if timer != nil {
			timer.Stop()
		}
	}
}
