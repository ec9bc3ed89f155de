package perdure

import (
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

const (
	// leastStay is the shortest time between two failovers. Without it, every failed call would open a
	// new connection while all the servers are down.
	leastStay = 100 * time.Millisecond

	// graceTime is how long the old server gets to answer its open calls after a failover, since an answer
	// may carry tasks.
	graceTime = time.Second
)

// servers is a channel to one server at a time. It starts at a random address, and fails over to the
// next when that server is unreachable or answers UNAVAILABLE. It reconnects even if there is only one
// address, since that may belong to a load balancer, or be a name for several servers.
type servers struct {
	addresses []string
	options   []grpc.DialOption
	probing   atomic.Bool

	mu       sync.Mutex
	index    int
	current  *grpc.ClientConn
	openedAt time.Time
	closed   bool
	round    checkRound
}

func newServers(addresses []string, options []grpc.DialOption) (*servers, error) {
	s := &servers{addresses: addresses, options: options}
	return s, s.connect(rand.N(len(addresses)))
}

// connect switches to a new channel to the address with this index. The channel connects on first use.
func (s *servers) connect(index int) error {
	s.index = index % len(s.addresses)

	channel, err := grpc.NewClient("dns:///"+s.addresses[s.index], s.options...)
	if err == nil {
		s.current, s.openedAt = channel, time.Now()
	}

	return err
}

func (s *servers) channel() *grpc.ClientConn {
	s.mu.Lock()
	defer s.mu.Unlock()

	return s.current
}

func (s *servers) Invoke(ctx context.Context, method string, request, response any, options ...grpc.CallOption) error {
	channel := s.channel()

	watched, abandon := context.WithCancelCause(ctx)
	defer abandon(nil)

	overdue := time.AfterFunc(overdueTimeFor(request), func() {
		if s.awaitSilentServer(watched, channel, func() bool { return watched.Err() == nil }) {
			abandon(errSilentServer)
		}
	})
	defer overdue.Stop()

	err := channel.Invoke(watched, method, request, response, options...)
	if err != nil && errors.Is(context.Cause(watched), errSilentServer) {
		return errSilentServer
	}
	if errors.Is(ctx.Err(), context.Canceled) {
		return err
	}

	return s.noteFailure(channel, translate(err, false))
}

func (s *servers) NewStream(ctx context.Context, description *grpc.StreamDesc, method string, options ...grpc.CallOption) (grpc.ClientStream, error) {
	return s.channel().NewStream(ctx, description, method, options...)
}

func (s *servers) Close() error {
	s.mu.Lock()
	defer s.mu.Unlock()

	s.closed = true
	return s.current.Close()
}

// noteFailure returns a call's error unchanged, and fails over if the error shows that the server is
// down. After a missed deadline it fails over only if the server also answers no health check, so a
// server that is merely slow is kept.
func (s *servers) noteFailure(channel *grpc.ClientConn, err error) error {
	switch code := status.Code(err); {
	case code == codes.Unavailable:
		s.leave(channel)
	case code == codes.DeadlineExceeded && s.probing.CompareAndSwap(false, true):
		go s.leaveIfSilent(channel)
	}

	return err
}

func (s *servers) leaveIfSilent(channel *grpc.ClientConn) {
	defer s.probing.Store(false)

	if !checkHealth(channel).answered {
		s.leave(channel)
	}
}

// leave moves on to the next address. It closes the old channel after graceTime, which makes the calls
// that still wait on it retry at the next server too.
func (s *servers) leave(channel *grpc.ClientConn) {
	s.mu.Lock()
	defer s.mu.Unlock()

	if s.closed || channel != s.current || time.Since(s.openedAt) < leastStay {
		return
	}

	if s.connect(s.index+1) == nil {
		time.AfterFunc(graceTime, func() { channel.Close() })
	}
}
