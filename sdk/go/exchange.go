package perdure

import (
	"context"
	"path"
	"sync"
	"sync/atomic"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	pb "perdure/perdurev1"
)

// exchange is a channel that carries unary calls over one BatchService.Exchange stream, which
// costs the server much less. A stream that breaks is replaced by the next call.
type exchange struct {
	grpc.ClientConnInterface

	life   context.Context
	lastID atomic.Int64

	mu      sync.Mutex
	current *exchangeStream
}

type exchangeStream struct {
	ctx      context.Context // Its cause is the status of every unanswered call.
	outgoing chan *pb.ExchangeRequest
	waiting  sync.Map // From a call's id to the channel for its answer.
}

func (e *exchange) Invoke(ctx context.Context, method string, request, response any, _ ...grpc.CallOption) error {
	body, err := proto.Marshal(request.(proto.Message))
	if err != nil {
		return status.Error(codes.InvalidArgument, err.Error())
	}

	answer, err := e.stream().ask(ctx, &pb.ExchangeRequest_Call{Id: e.lastID.Add(1), Method: path.Base(method), Request: body})
	if err != nil {
		return err
	}

	if answer.Code != 0 {
		return status.Error(codes.Code(answer.Code), answer.Message)
	}

	return proto.Unmarshal(answer.Response, response.(proto.Message))
}

func (e *exchange) stream() *exchangeStream {
	e.mu.Lock()
	defer e.mu.Unlock()

	if e.current == nil || e.current.ctx.Err() != nil {
		ctx, end := context.WithCancelCause(e.life)
		stream := &exchangeStream{ctx: ctx, outgoing: make(chan *pb.ExchangeRequest)}
		e.current = stream

		go func() { end(stream.run(pb.NewBatchServiceClient(e.ClientConnInterface))) }()
	}

	return e.current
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
func (s *exchangeStream) run(service pb.BatchServiceClient) error {
	stream, err := service.Exchange(s.ctx)
	if err != nil {
		return err
	}

	go s.send(stream)

	for {
		response, err := stream.Recv()
		if refused(err) {
			return err
		}
		if err != nil {
			return status.Error(codes.Unavailable, status.Convert(err).Message())
		}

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
