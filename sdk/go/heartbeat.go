package perdure

import (
	"context"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	pb "perdure/perdurev1"
)

// Two loops send heartbeats. One renews, and is answered at once. The other waits to hear of
// cancellations, and is cut off whenever there is a new attempt to watch, so it can't be relied on
// to confirm a renewal or deliver notes.
const (
	tick = 50 * time.Millisecond

	// quietTime spares a short attempt any heartbeat, and spaces out the notes of a long one.
	quietTime = 150 * time.Millisecond

	// leastRenewalTime is how long a renewal may take, however short the leases are.
	leastRenewalTime = time.Second

	// watchSpacing is the least time between two long polls.
	watchSpacing = 200 * time.Millisecond
)

func (s *session) renewLoop() {
	for pause(s.life, tick) {
		if due := s.dueForRenewal(); len(due) > 0 {
			// A server that has gone silent must leave time to renew at another.
			ctx, cancel := context.WithTimeout(s.life, max(fromSeconds(due[0].task.LeaseSeconds)/4, leastRenewalTime))
			_ = s.observe(s.renew(ctx, due)) // They are still due at the next tick.
			cancel()
		}
	}
}

// dueForRenewal has the attempts that need a heartbeat, and those that may as well share it.
func (s *session) dueForRenewal() []*attempt {
	var due, early []*attempt

	now := time.Now()

	for _, a := range s.held() {
		state := a.now()
		elapsed := now.Sub(state.renewed)

		switch {
		case state.lease == leaseGone:
		case !now.Before(state.renewAt), elapsed >= quietTime && !state.finished && !a.notes.empty():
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
	parcels := make([]parcel, len(attempts))

	for index, size := 0, 0; index < len(attempts) && size < batchBytes; index++ {
		parcels[index] = attempts[index].notes.unsent()
		request.Leases[index].Notes = parcels[index].Notes
		size += proto.Size(parcels[index].Notes)
	}

	if err := s.beat(ctx, request, attempts); err != nil {
		return err
	}

	for index, a := range attempts {
		a.notes.delivered(parcels[index])
	}

	return nil
}

// sendLogBacklog delivers lines until the rest can go with the result.
func (s *session) sendLogBacklog(a *attempt) {
	for !a.notes.fitOneParcel() {
		if repeat(s.life, func(ctx context.Context) error { return s.renew(ctx, []*attempt{a}) }) != nil {
			return
		}
	}
}

// learnWhyStopped stops an attempt that some call found superseded. Only a heartbeat gives the reason.
func (s *session) learnWhyStopped(a *attempt) {
	attempts := []*attempt{a}

	_ = repeat(a.ctx, func(ctx context.Context) error { return s.beat(ctx, heartbeatFor(attempts), attempts) })
	a.cancel(StopLeaseLost)
}

func (s *session) watchLoop() {
	for pause(s.life, tick) {
		if attempts := s.worthWatching(); len(attempts) > 0 {
			s.watch(attempts)
		}
	}
}

// worthWatching includes an attempt that has timed out here, since the server times out only a lease
// that a heartbeat has named.
func (s *session) worthWatching() []*attempt {
	return slices.DeleteFunc(s.held(), func(a *attempt) bool {
		state := a.now()
		return state.lease != leaseHeld || state.finished || time.Since(a.began) < quietTime
	})
}

// watch holds one long poll, until it is answered or no longer names the right attempts.
func (s *session) watch(attempts []*attempt) {
	ctx, cancel := context.WithTimeout(s.life, callTimeout)
	defer cancel()

	request := heartbeatFor(attempts)
	request.WaitSeconds = longPoll.Seconds()

	go func() {
		defer cancel()
		_ = s.beat(ctx, request, attempts) // The renewals tell of an outage.
	}()

	watched := make(map[*attempt]bool, len(attempts))
	for _, a := range attempts {
		watched[a] = true
	}

	pause(s.life, watchSpacing)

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

func (s *session) beat(ctx context.Context, request *pb.HeartbeatRequest, attempts []*attempt) error {
	sent := time.Now()

	response, err := s.service.Heartbeat(ctx, request)
	for index, answer := range response.GetLeases() {
		attempts[index].hear(answer, sent)
	}

	return err
}
