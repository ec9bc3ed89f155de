package perdure

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	pb "perdure/perdurev1"
)

// A proxy such as nginx chooses a server for each stream and each unary call, and answers keepalive
// pings itself. So the connection looks healthy while the calls at a frozen server get no answer. A
// late answer alone proves nothing, since the server or the network may just be slow. An overdue call
// is therefore abandoned only if the address answers some health checks and leaves others unanswered,
// which shows that one server behind it is frozen and another works.
const (
	// checksAtOnce is how many health checks are sent together. A round-robin proxy with at most this many
	// servers sends one to each.
	checksAtOnce = 8
	checkTime    = 2 * time.Second

	// overdueTime is how long a unary call may take before it is overdue, and how long a stream may be
	// silent before it is probed.
	overdueTime = 5 * time.Second

	// shortOverdueTime replaces overdueTime for a heartbeat, a report, a probe, and a stream that has
	// never answered.
	shortOverdueTime = 500 * time.Millisecond
)

var errSilentServer = status.Error(codes.DeadlineExceeded, "a server behind the address has stopped answering")

// checks is the outcome of several health checks that were sent at once.
type checks struct{ answered, unanswered bool }

// checkHealth sends several health checks at once. A working server answers them even when it is
// overloaded.
func checkHealth(channel *grpc.ClientConn) checks {
	ctx, cancel := context.WithTimeout(context.Background(), checkTime)
	defer cancel()

	var answered, unanswered atomic.Bool
	var group sync.WaitGroup

	for range checksAtOnce {
		group.Add(1)
		go func() {
			defer group.Done()

			switch status.Code(channel.Invoke(ctx, "/grpc.health.v1.Health/Check", &emptypb.Empty{}, &emptypb.Empty{})) {
			case codes.OK:
				answered.Store(true)
			case codes.DeadlineExceeded:
				unanswered.Store(true)
			}
		}()
	}

	group.Wait()
	return checks{answered.Load(), unanswered.Load()}
}

// checkRound is one run of checkHealth, shared by all the calls that are overdue at the time.
type checkRound struct {
	channel *grpc.ClientConn
	endsAt  time.Time
	result  func() checks
}

// hasSilentServer sends health checks, and tells whether some were answered and others were not. It
// blocks for up to checkTime.
func (s *servers) hasSilentServer(channel *grpc.ClientConn) bool {
	s.mu.Lock()
	if s.round.channel != channel || time.Now().After(s.round.endsAt) {
		s.round = checkRound{channel, time.Now().Add(checkTime), sync.OnceValue(func() checks { return checkHealth(channel) })}
	}
	round := s.round
	s.mu.Unlock()

	result := round.result()
	return result.answered && result.unanswered
}

// awaitSilentServer repeats the health checks. It returns true once they show a frozen server beside a
// working one, or false once the call or stream is no longer overdue.
func (s *servers) awaitSilentServer(ctx context.Context, channel *grpc.ClientConn, isOverdue func() bool) bool {
	for isOverdue() {
		if s.hasSilentServer(channel) {
			return isOverdue()
		}
		if !pause(ctx, shortOverdueTime) {
			break
		}
	}

	return false
}

// overdueTimeFor returns the time after which a unary call is overdue. It adds the time that the
// request asks the server to wait, and a second for each MiB of the request.
func overdueTimeFor(request any) time.Duration {
	allowed := overdueTime
	switch request.(type) {
	case *pb.HeartbeatRequest, *pb.ReportResultsRequest:
		allowed = shortOverdueTime
	}

	if waiting, ok := request.(interface{ GetWaitSeconds() float64 }); ok {
		allowed += fromSeconds(waiting.GetWaitSeconds())
	}

	return allowed + fromSeconds(float64(proto.Size(request.(proto.Message)))/(1024*kib))
}

// watch ends the stream if its server is frozen. An ordinary call may legitimately take long, so watch
// probes a silent stream with a method that does not exist, which a working server refuses at once.
func (e *batchChannel) watch(stream *batchStream) {
	probe := &pb.ExchangeRequest{Calls: []*pb.ExchangeRequest_Call{{Id: -1, Method: "Probe"}}}

	for quiet := shortOverdueTime; ; quiet = overdueTime {
		received := stream.received.Load()
		isSilent := func() bool { return stream.received.Load() == received }

		if !pause(stream.ctx, quiet) {
			return
		}
		if !isSilent() {
			continue
		}

		// Sending blocks if the server has stopped reading.
		go func() {
			select {
			case stream.outgoing <- probe:
			case <-stream.ctx.Done():
			}
		}()

		if pause(stream.ctx, shortOverdueTime) && e.awaitSilentServer(stream.ctx, stream.channel, isSilent) {
			stream.end(errSilentServer)
		}
	}
}
