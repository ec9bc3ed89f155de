package perdure

import (
	"context"
	"fmt"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	pb "perdure/perdurev1"
)

// leaseLoop keeps one Lease call waiting at the server until the drain begins. It returns an error only
// if the server refuses this worker.
func (s *session) leaseLoop() error {
	for s.accepting.Err() == nil {
		err := retryCall(s.accepting, func(context.Context) error { return s.leaseOnce() })

		// Damaged data is no fault of this worker, which may yet be given other tasks.
		if status.Code(err) == codes.DataLoss {
			s.options.Logger.Error("perdure: the server could not give out tasks; trying again", "error", err)
			pause(s.accepting, time.Second)
		} else if refused(err) {
			return fmt.Errorf("perdure: the server refuses this worker: %w", err)
		}
	}

	return nil
}

func (s *session) leaseOnce() error {
	claimed := s.slots.claim(nil)

	if claimed.total == 0 {
		s.slots.unclaim(claimed, nil)
		return s.awaitFreeSlot()
	}

	// The drain does not cancel this call, because that could lose tasks that the server has already
	// sent.
	ctx, cancel := context.WithTimeout(s.lifetime, callTimeout)
	defer cancel()

	request := s.leaseRequest(claimed)
	if !s.unreachable.Load() {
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
	return s.logConnectivity(err)
}

// awaitFreeSlot waits for a free slot. If none comes within a third of a lease period, it tells the
// server that this worker is still alive.
func (s *session) awaitFreeSlot() error {
	interval := longPoll / 2
	if held := s.held(); len(held) > 0 {
		interval = fromSeconds(held[0].task.LeaseSeconds) / 3
	}

	ctx, cancel := context.WithTimeout(s.accepting, interval)
	defer cancel()

	for !s.slots.hasUnrequestedSlot(slotCount{}) {
		select {
		case <-s.slots.freed:
		case <-ctx.Done():
			if s.accepting.Err() != nil {
				return nil
			}
			return s.logConnectivity(s.announce(s.lifetime))
		}
	}

	return nil
}

// interruptWhenStale makes the server answer the waiting Lease call when that call is out of date: the
// drain has begun, or a slot has become free that the call did not ask to fill.
func (s *session) interruptWhenStale(ctx context.Context, claimed slotCount) {
	for s.accepting.Err() == nil && !s.slots.hasUnrequestedSlot(claimed) {
		select {
		case <-s.slots.freed:
		case <-s.accepting.Done():
		case <-ctx.Done():
			return
		}
	}

	// Keep interrupting until the waiting call returns, because an interrupting call may reach the
	// server before the call that it is meant to end.
	for ctx.Err() == nil {
		_ = s.announce(ctx) // The waiting call gets the same error, and reports it.
		pause(ctx, 100*time.Millisecond)
	}
}

// announce sends a Lease call that asks for no tasks. That shows the server that the worker is alive,
// and ends the session's waiting Lease call.
func (s *session) announce(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()

	_, err := s.leases.Lease(ctx, s.leaseRequest(slotCount{}))
	return err
}

// leaseRequest makes a request that asks for tasks to fill the slots that were reserved for it, without
// waiting.
func (s *session) leaseRequest(claimed slotCount) *pb.LeaseRequest {
	request := &pb.LeaseRequest{
		WorkerId:       s.options.ID,
		SessionId:      s.id,
		Queues:         append([]string{s.ownQueue}, s.options.Queues...),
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
