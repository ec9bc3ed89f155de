package perdure

import (
	"context"
	"errors"
	"time"

	"google.golang.org/protobuf/proto"

	pb "perdure/perdurev1"
)

const (
	reportsInFlight = 2

	// lingerTime is how long a report waits for more results, so that quick handlers that began
	// together share one call.
	lingerTime = time.Millisecond

	// A result that is too large for a proxy is sent again after a delay, which starts at firstHold and
	// doubles up to longestHold.
	firstHold   = time.Second
	longestHold = 30 * time.Second
)

func (s *session) reportLoop() {
	for {
		batch := s.nextBatch()
		if batch == nil {
			return
		}

		s.report(batch, firstHold)
	}
}

// nextBatch waits for finished attempts, and returns as many as fit in one request. It returns nil once
// the session has ended.
func (s *session) nextBatch() (batch []*attempt) {
	s.batching.Lock()
	defer s.batching.Unlock()

	var lingered <-chan time.Time

	for size := 0; len(batch) < maxBatchResults; {
		a := s.nextFinished(batch != nil, lingered)
		if a == nil {
			return batch
		}

		a.result.Notes = a.notes.forResult()
		if size += proto.Size(a.result); size > batchBytes && batch != nil {
			s.leftOver = a
			return batch
		}

		if batch == nil {
			lingered = time.After(lingerTime)
		}

		batch = append(batch, a)
	}

	return batch
}

// nextFinished waits for the next finished attempt. It returns nil once the session has ended. If the
// batch already has a result (hasBegun), it also returns nil when the linger time is over or no handler
// is running.
func (s *session) nextFinished(hasBegun bool, lingered <-chan time.Time) (a *attempt) {
	if a, s.leftOver = s.leftOver, nil; a != nil {
		return a
	}

	select {
	case a = <-s.finished:
		return a
	default:
		if hasBegun && s.running.Load() == 0 {
			return nil
		}
	}

	select {
	case a = <-s.finished:
	case <-lingered:
	case <-s.lifetime.Done():
	}

	return a
}

// report sends a batch of results until the server answers, and starts the tasks that come back. If a
// batch is refused, its results are sent separately, and a result is dropped only if the server itself
// refuses it on its own. hold is the delay before resending a result that a proxy refuses as too large.
func (s *session) report(batch []*attempt, hold time.Duration) {
	claimed := s.slots.claim(batch)
	response, err := s.deliver(batch, claimed)

	if err != nil && s.lifetime.Err() == nil {
		if _, isTooLarge := errors.AsType[tooLargeForProxy](err); isTooLarge || len(batch) > 1 {
			s.reportSeparately(batch, claimed, hold, err)
			return
		}

		task := batch[0].task
		s.options.Logger.Error("perdure: the server did not take a result; its lease will expire", "run", task.RunId, "stage", task.Stage, "error", err)
	}

	for index, answer := range response.GetAnswers() {
		if answer.Verdict == pb.Verdict_VERDICT_INVALID {
			task := batch[index].task
			s.options.Logger.Warn("perdure: a result broke a rule", "run", task.RunId, "stage", task.Stage, "reason", answer.Message)
		}
	}

	s.admit(claimed, response.GetTasks())
	s.forget(batch)
}

func (s *session) deliver(batch []*attempt, claimed slotCount) (response *pb.ReportResultsResponse, err error) {
	request := &pb.ReportResultsRequest{}
	for _, a := range batch {
		request.Results = append(request.Results, a.result)
	}

	err = retryCall(s.lifetime, func(ctx context.Context) (err error) {
		request.Lease = nil
		if s.accepting.Err() == nil && claimed.total > 0 {
			request.Lease = s.leaseRequest(claimed)
		}

		response, err = s.reports.ReportResults(ctx, request)
		return s.logConnectivity(err)
	})

	return response, err
}

// reportSeparately sends each result of a refused batch in a report of its own, in the background, so
// that other results are not delayed. Meanwhile the attempts keep their slots, and their leases are
// renewed.
func (s *session) reportSeparately(batch []*attempt, claimed slotCount, hold time.Duration, refusal error) {
	var tasks []*pb.Task
	for _, a := range batch {
		tasks = append(tasks, a.task)
	}
	s.slots.unclaim(claimed, tasks)

	if len(batch) == 1 {
		go s.reportLater(batch[0], hold, refusal)
		return
	}

	for _, a := range batch {
		go s.report([]*attempt{a}, hold)
	}
}

func (s *session) reportLater(a *attempt, hold time.Duration, refusal error) {
	s.options.Logger.Error("perdure: a result is held until it can be delivered", "run", a.task.RunId, "stage", a.task.Stage, "error", refusal)
	if !pause(s.lifetime, hold) {
		return
	}

	// If the server has ended the attempt, it would not accept the result, so report "released"
	// instead, which is small enough for the proxy.
	if a.currentState().lease != leaseHeld {
		a.result = released()
		a.result.LeaseToken = a.task.LeaseToken
	}

	s.report([]*attempt{a}, min(2*hold, longestHold))
}
