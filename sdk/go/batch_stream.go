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
	// maxStreamedBytes is the largest request that goes on a batch stream. A larger one is sent as a
	// unary call: a stream would save it little, and if a proxy refuses it as too large, no other call
	// fails with it.
	maxStreamedBytes = 128 * kib

	// streamBytes is the most that one stream carries before it is replaced. A proxy treats a stream as
	// one request, and nginx by default resets a request once it has carried 1 MiB.
	streamBytes  = 1000 * kib
	callOverhead = 64

	// Streams are replaced after this long, because a proxy times out an idle stream, and a reloaded proxy
	// keeps its old process alive while any stream lasts.
	streamTime = 20 * time.Second
)

// batchChannel carries unary calls over one BatchService.Exchange stream, which costs the server much
// less than separate calls. The next call replaces a stream that is full, old or broken.
type batchChannel struct {
	*servers

	lifetime context.Context
	lastID   atomic.Int64

	mu      sync.Mutex
	current *batchStream
}

type batchStream struct {
	channel  *grpc.ClientConn
	ctx      context.Context // When it ends, every unanswered call fails with its cause.
	end      context.CancelCauseFunc
	outgoing chan *pb.ExchangeRequest
	waiting  sync.Map     // From a call's id to the channel for its answer.
	received atomic.Int64 // How many messages the server has sent.

	// The batchChannel's mutex guards the fields below. A retired stream ends as soon as it has no
	// unanswered call.
	openCalls, sentBytes int
	retired              bool
}

func (e *batchChannel) Invoke(ctx context.Context, method string, request, response any, _ ...grpc.CallOption) error {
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
func (e *batchChannel) streamFor(size int) *batchStream {
	e.mu.Lock()
	defer e.mu.Unlock()

	stream, channel := e.current, e.channel()
	if stream == nil || stream.ctx.Err() != nil || stream.channel != channel || stream.sentBytes+size > streamBytes {
		if stream != nil {
			stream.retired = true
			stream.endIfFinished()
		}

		stream = e.open(channel)
		e.current = stream
	}

	stream.openCalls++
	stream.sentBytes += size

	// Once the stream is half full, end it at the next moment when it has no unanswered call. If it
	// were replaced only when full, calls that overlap would often end up on two streams, which a proxy
	// may send to different servers.
	stream.retired = stream.retired || stream.sentBytes > streamBytes/2
	return stream
}

func (e *batchChannel) open(channel *grpc.ClientConn) *batchStream {
	stream := &batchStream{channel: channel, outgoing: make(chan *pb.ExchangeRequest)}
	stream.ctx, stream.end = context.WithCancelCause(e.lifetime)

	go e.watch(stream)
	go func() {
		aging := time.AfterFunc(streamTime, func() { e.update(stream, func() { stream.retired = true }) })
		defer aging.Stop()

		stream.end(stream.run())
	}()

	return stream
}

func (e *batchChannel) update(stream *batchStream, change func()) {
	e.mu.Lock()
	defer e.mu.Unlock()

	change()
	stream.endIfFinished()
}

func (s *batchStream) endIfFinished() {
	if s.retired && s.openCalls == 0 {
		s.end(nil)
	}
}

func (s *batchStream) ask(ctx context.Context, call *pb.ExchangeRequest_Call) (*pb.ExchangeResponse_Answer, error) {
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
			// If the stream is too busy to take the cancellation, skip it. The server answers every
			// call sooner or later anyway.
			select {
			case s.outgoing <- &pb.ExchangeRequest{Cancelled: []int64{call.Id}}:
			default:
			}
			return nil, status.FromContextError(ctx.Err()).Err()
		}
	}
}

// run passes each answer to its call until the stream breaks, and returns the reason for that.
func (s *batchStream) run() error {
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

		s.received.Add(1)
		for _, answer := range response.Answers {
			if answered, ok := s.waiting.LoadAndDelete(answer.Id); ok {
				answered.(chan *pb.ExchangeResponse_Answer) <- answer
			}
		}
	}
}

func (s *batchStream) send(stream pb.BatchService_ExchangeClient) {
	for {
		select {
		case request := <-s.outgoing:
			if stream.Send(request) != nil {
				return // The error that explains this comes from Recv.
			}
		case <-s.ctx.Done():
			return
		}
	}
}
