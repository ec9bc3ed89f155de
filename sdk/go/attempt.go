package perdure

import (
	"context"
	"sync"
	"time"

	pb "perdure/perdurev1"
)

// attempt is the worker's record of one lease, from its grant until the server has answered its result.
type attempt struct {
	task  *pb.Task
	began time.Time
	notes notesBuffer

	ctx    context.Context
	cancel context.CancelCauseFunc

	mu      sync.Mutex
	state   attemptState
	failure error // If set, this is reported in place of whatever the handler returns.

	// These timers fire when the lease expires and when either timeout passes. The server enforces the
	// timeouts too, but it may be unreachable. A timeout's timer is nil if the task has no such
	// timeout.
	expiry, timeout, progressTimeout *time.Timer

	// result is set once, before the attempt is queued for a report.
	result *pb.Result
}

type attemptState struct {
	lease    leaseStatus
	renewed  time.Time // When the last answered heartbeat was sent.
	renewAt  time.Time
	finished bool
}

type leaseStatus int

const (
	leaseHeld    leaseStatus = iota
	leaseAwaited             // The server has ended the attempt, and keeps its lease until the handler has stopped.
	leaseGone
)

func newAttempt(parent context.Context, task *pb.Task) *attempt {
	a := &attempt{task: task, began: time.Now()}
	a.ctx, a.cancel = context.WithCancelCause(context.WithoutCancel(parent))

	period := fromSeconds(task.LeaseSeconds)
	a.state = attemptState{renewed: a.began, renewAt: a.began.Add(period / 3)}

	// The server times out an attempt only once a heartbeat has included its lease. The first heartbeat
	// of watchLoop normally comes soon enough. If a timeout is under a second it may not, so the first
	// renewal is then sent at once.
	for _, limit := range []*float64{task.TimeoutSeconds, task.ProgressTimeoutSeconds} {
		if limit != nil && *limit < 1 {
			a.state.renewAt = a.began
		}
	}

	a.expiry = time.AfterFunc(period, a.loseLease)
	a.timeout = a.limit(task.TimeoutSeconds, "the attempt took more than %g s")
	a.progressTimeout = a.limit(task.ProgressTimeoutSeconds, "the attempt saved no progress for %g s")

	return a
}

// limit starts a timer that fails the attempt with a timeout. It returns nil if seconds is nil.
func (a *attempt) limit(seconds *float64, format string) *time.Timer {
	if seconds == nil {
		return nil
	}

	return time.AfterFunc(fromSeconds(*seconds), func() { a.fail(StopTimeout, Failf(CodeTimeout, format, *seconds)) })
}

func (a *attempt) saveProgress(text string) error {
	if err := a.notes.setProgress(text); err != nil {
		return err
	}

	if a.progressTimeout != nil && a.ctx.Err() == nil {
		a.progressTimeout.Reset(fromSeconds(a.task.GetProgressTimeoutSeconds()))
	}

	return nil
}

func (a *attempt) currentState() attemptState {
	a.mu.Lock()
	defer a.mu.Unlock()

	return a.state
}

// isAwaited tells whether the server is waiting for the handler to stop. That is also true after a
// timeout that the worker has seen and the server has yet to record.
func (a *attempt) isAwaited() bool {
	state := a.currentState()
	return state.lease == leaseAwaited || !state.finished && context.Cause(a.ctx) == StopTimeout
}

func (a *attempt) loseLease() {
	a.mu.Lock()
	defer a.mu.Unlock()

	a.state.lease = leaseGone
	a.cancel(StopLeaseLost)
}

// applyLeaseState applies the server's answer to a heartbeat that was sent at the given time.
func (a *attempt) applyLeaseState(answer *pb.LeaseState, sent time.Time) {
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

	// A late reply to an older heartbeat must not undo a newer renewal.
	if sent.After(a.state.renewed) {
		period := fromSeconds(answer.LeaseSeconds)

		a.state.renewed, a.state.renewAt = sent, sent.Add(period/3)
		a.expiry.Reset(time.Until(sent.Add(period)))
	}
}

// fail stops the attempt and makes err its outcome, unless the attempt has already been stopped.
func (a *attempt) fail(reason StopReason, err error) {
	a.mu.Lock()
	defer a.mu.Unlock()

	if a.ctx.Err() == nil {
		a.failure = err
		a.cancel(reason)
	}
}

// setResult records the attempt's result, and returns false if the attempt already has one. If the
// attempt was stopped, the handler's own result is replaced.
func (a *attempt) setResult(result *pb.Result) bool {
	a.mu.Lock()
	defer a.mu.Unlock()

	if a.state.finished {
		return false
	}

	switch {
	case a.failure != nil:
		result = failed(a.failure)
	case a.ctx.Err() != nil:
		// A stopped attempt is still reported. The report carries its last log lines and progress, and
		// tells a workflow or a concurrency policy that is waiting for the handler that it has stopped.
		result = released()
	}

	result.LeaseToken = a.task.LeaseToken
	a.result, a.state.finished = result, true

	a.cancel(nil)
	return true
}

// close stops the timers of an attempt that no longer needs its lease.
func (a *attempt) close() {
	a.loseLease()

	for _, timer := range []*time.Timer{a.expiry, a.timeout, a.progressTimeout} {
		if timer != nil {
			timer.Stop()
		}
	}
}
