package perdure

import (
	"context"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	pb "perdure/perdurev1"
)

// Two loops send heartbeats. renewLoop renews leases and delivers notes (log lines, chunks, progress
// and new secrets), and the server answers it at once. watchLoop keeps a heartbeat waiting at the server,
// to learn of cancellations. That call is cancelled whenever there is a new attempt to watch, so it cannot
// be relied on to confirm a renewal or to deliver notes.
const (
	tick = 50 * time.Millisecond

	// quietTime is how long an attempt runs before heartbeats include it, so that a short attempt costs
	// no heartbeat. It is also how long after an attempt's last renewal its new log lines or progress
	// make another heartbeat due. A chunk makes one due at the next tick, since a reader may be waiting.
	quietTime = 150 * time.Millisecond

	// leastRenewalTime is the shortest timeout of a renewal call, however short the leases are.
	leastRenewalTime = time.Second

	// watchSpacing is the least time between two of watchLoop's heartbeats.
	watchSpacing = 200 * time.Millisecond
)

func (s *session) renewLoop() {
	for pause(s.lifetime, tick) {
		for s.renewDue() {
		}
	}
}

// renewDue sends a heartbeat if one is due, and tells whether a backlog calls for another at once. If
// the heartbeat fails, the next tick tries again.
func (s *session) renewDue() (hasBacklog bool) {
	due := s.dueForRenewal()
	if len(due) == 0 {
		return false
	}

	// Give up after a quarter of the lease period, so that there is still time to renew at another
	// server if this one has stopped answering.
	ctx, cancel := context.WithTimeout(s.lifetime, max(fromSeconds(due[0].task.LeaseSeconds)/4, leastRenewalTime))
	defer cancel()

	return s.logConnectivity(s.renew(ctx, due)) == nil &&
		slices.ContainsFunc(due, func(a *attempt) bool { return !a.notes.fitInOneBatch() })
}

// dueForRenewal returns the attempts that need a heartbeat now. If there are any, it adds the attempts
// that are at least halfway to their next renewal, so that they share the call.
func (s *session) dueForRenewal() []*attempt {
	var due, early []*attempt

	now := time.Now()

	for _, a := range s.held() {
		state := a.currentState()
		elapsed := now.Sub(state.renewed)

		switch {
		case state.lease == leaseGone:
		case !now.Before(state.renewAt), !state.finished && (a.notes.hasChunks() || elapsed >= quietTime && !a.notes.empty()):
			due = append(due, a)
		case elapsed >= state.renewAt.Sub(now):
			early = append(early, a)
		}
	}

	if len(due) == 0 {
		return nil
	}

	return append(due, early...)
}

// renew sends one heartbeat, with as many of the attempts' notes as fit.
func (s *session) renew(ctx context.Context, attempts []*attempt) error {
	request := heartbeatFor(attempts)
	batches := make([]notesBatch, len(attempts))

	size := 0
	for index, a := range attempts {
		batch := a.notes.unsent()

		added := proto.Size(batch.Notes)
		if size > 0 && size+added > batchBytes {
			break
		}

		batches[index], request.Leases[index].Notes, size = batch, batch.Notes, size+added
	}

	if err := s.sendHeartbeat(ctx, request, attempts); err != nil {
		return err
	}

	for index, a := range attempts {
		a.notes.markDelivered(batches[index])
	}

	return nil
}

// sendBacklog sends the attempt's notes in heartbeats until the rest fit in its result.
func (s *session) sendBacklog(a *attempt) {
	for !a.notes.fitInOneBatch() {
		if retryCall(s.lifetime, func(ctx context.Context) error { return s.renew(ctx, []*attempt{a}) }) != nil {
			return
		}
	}
}

// learnWhyStopped stops an attempt after the server has refused one of its calls because the attempt
// has ended. It first sends a heartbeat, because only a heartbeat's answer gives the reason.
func (s *session) learnWhyStopped(a *attempt) {
	attempts := []*attempt{a}

	_ = retryCall(a.ctx, func(ctx context.Context) error { return s.sendHeartbeat(ctx, heartbeatFor(attempts), attempts) })
	a.cancel(StopLeaseLost)
}

func (s *session) watchLoop() {
	for pause(s.lifetime, tick) {
		if attempts := s.worthWatching(); len(attempts) > 0 {
			s.watch(attempts)
		}
	}
}

// worthWatching returns the attempts that have run for at least quietTime, have no result, and have not
// been ended by the server. That includes an attempt that has timed out locally, because the server
// times out an attempt only once a heartbeat has included its lease.
func (s *session) worthWatching() []*attempt {
	return slices.DeleteFunc(s.held(), func(a *attempt) bool {
		state := a.currentState()
		return state.lease != leaseHeld || state.finished || time.Since(a.began) < quietTime
	})
}

// watch keeps one heartbeat waiting at the server. It returns when the server answers, when a new
// attempt needs watching, or when no attempt does.
func (s *session) watch(attempts []*attempt) {
	ctx, cancel := context.WithTimeout(s.lifetime, callTimeout)
	defer cancel()

	request := heartbeatFor(attempts)
	request.WaitSeconds = longPoll.Seconds()

	go func() {
		defer cancel()
		_ = s.sendHeartbeat(ctx, request, attempts) // renewLoop is the one that logs an outage.
	}()

	watched := make(map[*attempt]bool, len(attempts))
	for _, a := range attempts {
		watched[a] = true
	}

	pause(s.lifetime, watchSpacing)

	for pause(ctx, tick) {
		current := s.worthWatching()
		if len(current) == 0 || slices.ContainsFunc(current, func(a *attempt) bool { return !watched[a] }) {
			return
		}
	}
}

func heartbeatFor(attempts []*attempt) *pb.HeartbeatRequest {
	request := &pb.HeartbeatRequest{}
	for _, a := range attempts {
		request.Leases = append(request.Leases, &pb.Renewal{LeaseToken: a.task.LeaseToken})
	}

	return request
}

func (s *session) sendHeartbeat(ctx context.Context, request *pb.HeartbeatRequest, attempts []*attempt) error {
	sent := time.Now()

	response, err := s.service.Heartbeat(ctx, request)
	for index, answer := range response.GetLeases() {
		attempts[index].applyLeaseState(answer, sent)
	}

	return err
}
