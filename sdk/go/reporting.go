package perdure

import (
	"context"
	"time"

	"google.golang.org/protobuf/proto"

	pb "perdure/perdurev1"
)

const (
	reportsInFlight = 2

	// lingerTime lets quick handlers that began together share a report.
	lingerTime = time.Millisecond
)

func (s *session) reportLoop() {
	for {
		batch := s.gather()
		if batch == nil {
			return
		}

		s.report(batch)
		s.forget(batch)
	}
}

// gather waits for results, and takes as many as fit in a request. It is nil at the session's end.
func (s *session) gather() (batch []*attempt) {
	s.gathering.Lock()
	defer s.gathering.Unlock()

	var lingered <-chan time.Time

	for size := 0; size < batchBytes && len(batch) < maxBatchResults; {
		var a *attempt

		select {
		case a = <-s.finished:
		default:
			if batch != nil && s.running.Load() == 0 {
				return batch
			}

			select {
			case a = <-s.finished:
			case <-lingered:
				return batch
			case <-s.life.Done():
				return nil
			}
		}

		if batch == nil {
			lingered = time.After(lingerTime)
		}

		a.result.Notes = a.notes.unsent().Notes
		size += proto.Size(a.result)
		batch = append(batch, a)
	}

	return batch
}

// report sends results until they are answered, and starts the tasks that come back in their place.
func (s *session) report(batch []*attempt) {
	request := &pb.ReportResultsRequest{}
	for _, a := range batch {
		request.Results = append(request.Results, a.result)
	}

	claimed := s.slots.claim(batch)

	var response *pb.ReportResultsResponse

	err := repeat(s.life, func(ctx context.Context) (err error) {
		request.Lease = nil
		if s.taking.Err() == nil && claimed.total > 0 {
			request.Lease = s.leaseRequest(claimed)
		}

		response, err = s.streamed.ReportResults(ctx, request)
		return s.observe(err)
	})

	if err != nil && s.life.Err() == nil {
		s.options.Logger.Error("perdure: the server did not take some results; their leases will expire", "results", len(batch), "error", err)
	}

	for index, answer := range response.GetAnswers() {
		if answer.Verdict == pb.Verdict_VERDICT_INVALID {
			task := batch[index].task
			s.options.Logger.Warn("perdure: a result broke a rule", "run", task.RunId, "stage", task.Stage, "reason", answer.Message)
		}
	}

	s.admit(claimed, response.GetTasks())
}
