package perdure

import (
	"maps"
	"sync"

	pb "perdure/perdurev1"
)

// room is a number of slots, overall and for each handler that has a limit of its own.
type room struct {
	total int
	of    map[string]int
}

// slots shares a worker's room among the calls that ask for tasks. A call claims room before it is
// sent, so those in flight together can never bring too many.
type slots struct {
	handlerCount int
	freed        chan struct{} // Wakes the lease loop.

	mu   sync.Mutex
	free room
}

func newSlots(total int, handlers map[string]*handler) *slots {
	free := room{total: total, of: map[string]int{}}

	for name, h := range handlers {
		if h.slots > 0 {
			free.of[name] = h.slots
		}
	}

	return &slots{handlerCount: len(handlers), freed: make(chan struct{}, 1), free: free}
}

func (r *room) add(handler string, count int) {
	r.total += count

	if _, limited := r.of[handler]; limited {
		r.of[handler] += count
	}
}

// claim takes all the free room, with that of the attempts which the same call reports.
func (s *slots) claim(reported []*attempt) room {
	s.mu.Lock()
	defer s.mu.Unlock()

	for _, a := range reported {
		s.free.add(a.task.Handler, 1)
	}

	claimed := room{total: s.free.total, of: maps.Clone(s.free.of)}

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

// giveBack returns the part of a claim that the tasks do not fill.
func (s *slots) giveBack(claimed room, tasks []*pb.Task) {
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

// outgrown tells whether there is now room for a handler that a waiting call can't bring.
func (s *slots) outgrown(claimed room) bool {
	s.mu.Lock()
	defer s.mu.Unlock()

	for name, count := range s.free.of {
		if count > 0 && claimed.of[name] == 0 && claimed.total+s.free.total > 0 {
			return true
		}
	}

	return claimed.total == 0 && s.free.total > 0 && len(s.free.of) < s.handlerCount
}
