package perdure

import (
	"maps"
	"sync"

	pb "perdure/perdurev1"
)

// slotCount is a number of slots: in total, and for each handler that has a limit of its own.
type slotCount struct {
	total int
	of    map[string]int
}

// slots divides a worker's free slots among the calls that ask for tasks. A call reserves slots before
// it is sent, so the calls in flight can never together bring more tasks than the worker may run.
type slots struct {
	handlerCount int
	freed        chan struct{} // Wakes the lease loop.

	mu   sync.Mutex
	free slotCount
}

func newSlots(total int, handlers map[string]*handler) *slots {
	free := slotCount{total: total, of: map[string]int{}}

	for name, h := range handlers {
		if h.slots > 0 {
			free.of[name] = h.slots
		}
	}

	return &slots{handlerCount: len(handlers), freed: make(chan struct{}, 1), free: free}
}

func (r *slotCount) add(handler string, count int) {
	r.total += count

	if _, limited := r.of[handler]; limited {
		r.of[handler] += count
	}
}

// claim reserves all the free slots for one call, including the slots of the attempts that this call
// reports.
func (s *slots) claim(reported []*attempt) slotCount {
	s.mu.Lock()
	defer s.mu.Unlock()

	for _, a := range reported {
		s.free.add(a.task.Handler, 1)
	}

	claimed := slotCount{total: s.free.total, of: maps.Clone(s.free.of)}

	usable := 0
	for name, count := range claimed.of {
		claimed.of[name] = min(count, claimed.total)
		s.free.of[name] -= claimed.of[name]
		usable += count
	}

	if len(claimed.of) == s.handlerCount {
		claimed.total = min(claimed.total, usable)
	}

	s.free.total -= claimed.total
	return claimed
}

// unclaim frees the reserved slots that the tasks do not fill.
func (s *slots) unclaim(claimed slotCount, tasks []*pb.Task) {
	s.mu.Lock()
	defer s.mu.Unlock()

	s.free.total += claimed.total
	for name, count := range claimed.of {
		s.free.of[name] += count
	}

	for _, task := range tasks {
		s.free.add(task.Handler, -1)
	}

	select {
	case s.freed <- struct{}{}:
	default:
	}
}

// hasUnrequestedSlot tells whether some handler now has a free slot, although the waiting Lease call
// asked for none of that handler's tasks. claimed is the slots that were reserved for that call.
func (s *slots) hasUnrequestedSlot(claimed slotCount) bool {
	s.mu.Lock()
	defer s.mu.Unlock()

	for name, count := range s.free.of {
		if count > 0 && claimed.of[name] == 0 && claimed.total+s.free.total > 0 {
			return true
		}
	}

	return claimed.total == 0 && s.free.total > 0 && len(s.free.of) < s.handlerCount
}
