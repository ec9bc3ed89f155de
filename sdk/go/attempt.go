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
	expiry  *time.Timer
	refusal error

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
	leaseAwaited               // Cancelled, and renewed for a workflow that waits for the handler to stop.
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
	return a
}

func (a *attempt) now() attemptState {
	a.mu.Lock()
	defer a.mu.Unlock()

	return a.state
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

// refuse stops the attempt and makes err its outcome, unless it has stopped already.
func (a *attempt) refuse(err error) {
	a.mu.Lock()
	defer a.mu.Unlock()

	if a.ctx.Err() == nil {
		a.refusal = err
		a.cancel(StopRefused)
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
	case a.refusal != nil:
		result = failed(a.refusal)
	case a.ctx.Err() != nil:
		// This carries the last notes. It also frees the stage, or its workflow, if either still waits.
		result = released()
	}

	result.LeaseToken = a.task.LeaseToken
	a.result, a.state.finished = result, true

	a.cancel(nil)
	return true
}

// close frees the timer of an attempt that needs its lease no more.
func (a *attempt) close() {
	a.lose()
	a.expiry.Stop()
}
