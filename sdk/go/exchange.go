package perdure

import (
	"context"
	"errors"
	"io"
	"path"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	pb "perdure/perdurev1"
)

const (
	// A larger request gains nothing from a stream. As a unary call, it is also the only one that a
	// proxy can refuse.
	maxStreamedBytes = 128 * kib

	// A proxy takes a stream for one request, and nginx by default resets it once it has carried 1 MiB.
	streamBytes  = 1000 * kib
	callOverhead = 64

	// A proxy times out an idle stream, and after a reload keeps its old process while a stream lasts.
	streamTime = 20 * time.Second
)

// exchange is a channel that carries unary calls over one BatchService.Exchange stream, which
// costs the server much less. A stream that is full, old or broken is replaced by the next call.
type exchange struct {
	*servers

	life   context.Context
	lastID atomic.Int64

	mu      sync.Mutex
	current *exchangeStream
}

type exchangeStream struct {
	channel  *grpc.ClientConn
	ctx      context.Context // Its cause is the status of every unanswered call.
	end      context.CancelCauseFunc
	outgoing chan *pb.ExchangeRequest
	waiting  sync.Map     // From a call's id to the channel for its answer.
	heard    atomic.Int64 // How many messages the server has sent.

	// The exchange's mutex guards these. A stream that is spent ends as soon as it has no open call.
	openCalls, sentBytes int
	spent                bool
}

func (e *exchange) Invoke(ctx context.Context, method string, request, response any, _ ...grpc.CallOption) error {
	if proto.Size(request.(proto.Message)) > maxStreamedBytes {
		return e.servers.Invoke(ctx, method, request, response)
	}

	body, err := proto.Marshal(request.(proto.Message))
	if err != nil {
		return status.Error(codes.InvalidArgument, err.Error())
	}

	stream := e.streamFor(len(body) + callOverhead)
	defer e.update(stream, func() { stream.openCalls-- })

	answer, err := stream.ask(ctx, &pb.ExchangeRequest_Call{Id: e.lastID.Add(1), Method: path.Base(method), Request: body})
	if err == nil && answer.Code != 0 {
		err = status.Error(codes.Code(answer.Code), answer.Message)
	}
	if err != nil {
		return e.noteFailure(stream.channel, err)
	}

	return proto.Unmarshal(answer.Response, response.(proto.Message))
}

// streamFor returns a stream that has room for a call of this size, and counts the call as open.
func (e *exchange) streamFor(size int) *exchangeStream {
	e.mu.Lock()
	defer e.mu.Unlock()

	stream, channel := e.current, e.channel()
	if stream == nil || stream.ctx.Err() != nil || stream.channel != channel || stream.sentBytes+size > streamBytes {
		if stream != nil {
			stream.spent = true
			stream.endIfFinished()
		}

		stream = e.open(channel)
		e.current = stream
	}

	stream.openCalls++
	stream.sentBytes += size

	// It is replaced early if it has no open call, so that calls that overlap seldom use two streams.
	stream.spent = stream.spent || stream.sentBytes > streamBytes/2
	return stream
}

func (e *exchange) open(channel *grpc.ClientConn) *exchangeStream {
	stream := &exchangeStream{channel: channel, outgoing: make(chan *pb.ExchangeRequest)}
	stream.ctx, stream.end = context.WithCancelCause(e.life)

	go e.watch(stream)
	go func() {
		aging := time.AfterFunc(streamTime, func() { e.update(stream, func() { stream.spent = true }) })
		defer aging.Stop()

		stream.end(stream.run())
	}()

	return stream
}

func (e *exchange) update(stream *exchangeStream, change func()) {
	e.mu.Lock()
	defer e.mu.Unlock()

	change()
	stream.endIfFinished()
}

func (s *exchangeStream) endIfFinished() {
	if s.spent && s.openCalls == 0 {
		s.end(nil)
	}
}

func (s *exchangeStream) ask(ctx context.Context, call *pb.ExchangeRequest_Call) (*pb.ExchangeResponse_Answer, error) {
	answered := make(chan *pb.ExchangeResponse_Answer, 1)
	s.waiting.Store(call.Id, answered)
	defer s.waiting.Delete(call.Id)

	outgoing := s.outgoing

	for {
		select {
		case outgoing <- &pb.ExchangeRequest{Calls: []*pb.ExchangeRequest_Call{call}}:
			outgoing = nil

		case answer := <-answered:
			return answer, nil

		case <-s.ctx.Done():
			if len(answered) > 0 {
				return <-answered, nil
			}
			return nil, context.Cause(s.ctx)

		case <-ctx.Done():
			// A stream too busy to take this is left alone: every call ends by itself in time.
			select {
			case s.outgoing <- &pb.ExchangeRequest{Cancelled: []int64{call.Id}}:
			default:
			}
			return nil, status.FromContextError(ctx.Err()).Err()
		}
	}
}

// run hands out answers until the stream breaks, and returns why it did.
func (s *exchangeStream) run() error {
	stream, err := pb.NewBatchServiceClient(s.channel).Exchange(s.ctx)
	if err != nil {
		return translate(err, true)
	}

	go s.send(stream)

	for {
		response, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return status.Error(codes.Unavailable, "the stream to the server has ended")
		}
		if err != nil {
			return translate(err, true)
		}

		s.heard.Add(1)
		for _, answer := range response.Answers {
			if answered, ok := s.waiting.LoadAndDelete(answer.Id); ok {
				answered.(chan *pb.ExchangeResponse_Answer) <- answer
			}
		}
	}
}

func (s *exchangeStream) send(stream pb.BatchService_ExchangeClient) {
	for {
		select {
		case request := <-s.outgoing:
			if stream.Send(request) != nil {
				return // Recv has the reason.
			}
		case <-s.ctx.Done():
			return
		}
	}
}
