package perdure

import (
	"context"
	"fmt"
	"time"

	"google.golang.org/protobuf/proto"

	pb "perdure/perdurev1"
)

// leaseLoop keeps one Lease call waiting until the drain. It returns the server's refusal, if any.
func (s *session) leaseLoop() error {
	for s.taking.Err() == nil {
		err := repeat(s.taking, func(context.Context) error { return s.leaseOnce() })
		if refused(err) {
			return fmt.Errorf("perdure: the server refuses this worker: %w", err)
		}
	}

	return nil
}

func (s *session) leaseOnce() error {
	claimed := s.slots.claim(nil)

	if claimed.total == 0 {
		s.slots.giveBack(claimed, nil)
		return s.awaitRoom()
	}

	// The drain does not cancel this call, which could lose tasks that are on their way.
	ctx, cancel := context.WithTimeout(s.life, callTimeout)
	defer cancel()

	request := s.leaseRequest(claimed)
	if !s.away.Load() {
		request.WaitSeconds = new(longPoll.Seconds())
	}

	interrupterDone := make(chan struct{})
	go func() {
		defer close(interrupterDone)
		s.interruptWhenStale(ctx, claimed)
	}()

	response, err := s.leases.Lease(ctx, request)
	cancel()
	<-interrupterDone

	s.admit(claimed, response.GetTasks())
	return s.observe(err)
}

// awaitRoom waits for a free slot, or else tells the server in time that this worker is still there.
func (s *session) awaitRoom() error {
	interval := longPoll / 2
	if held := s.held(); len(held) > 0 {
		interval = fromSeconds(held[0].task.LeaseSeconds) / 3
	}

	ctx, cancel := context.WithTimeout(s.taking, interval)
	defer cancel()

	for !s.slots.outgrown(room{}) {
		select {
		case <-s.slots.freed:
		case <-ctx.Done():
			if s.taking.Err() != nil {
				return nil
			}
			return s.observe(s.sayPresent(s.life))
		}
	}

	return nil
}

// interruptWhenStale makes the server answer the waiting call once it asks for the wrong thing.
func (s *session) interruptWhenStale(ctx context.Context, claimed room) {
	for s.taking.Err() == nil && !s.slots.outgrown(claimed) {
		select {
		case <-s.slots.freed:
		case <-s.taking.Done():
		case <-ctx.Done():
			return
		}
	}

	// The first may overtake the call that it is meant to end.
	for ctx.Err() == nil {
		_ = s.sayPresent(ctx) // The waiting call meets the same error.
		pause(ctx, 100*time.Millisecond)
	}
}

// sayPresent asks for no tasks, which also ends the session's waiting call.
func (s *session) sayPresent(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()

	_, err := s.leases.Lease(ctx, s.leaseRequest(room{}))
	return err
}

// leaseRequest asks to fill the claimed room, without waiting.
func (s *session) leaseRequest(claimed room) *pb.LeaseRequest {
	request := &pb.LeaseRequest{
		WorkerId:       s.options.ID,
		SessionId:      s.id,
		MaxTasks:       new(int32(claimed.total)),
		WaitSeconds:    new(0.0),
		SharesContexts: true,
		HeldTasks:      s.running.Load(),
	}

	for name, h := range s.handlers {
		offer := h.offer
		if count, limited := claimed.of[name]; limited {
			offer = proto.CloneOf(offer)
			offer.MaxTasks = new(int32(count))
		}

		request.Handlers = append(request.Handlers, offer)
	}

	return request
}
