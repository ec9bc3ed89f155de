package perdure

import (
	"context"
	"crypto/rand"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	pb "perdure/perdurev1"
)

// Client starts and follows runs, and calls entities. It is safe for concurrent use.
//
// After a transient error, a call is retried until its context's deadline, or for 30 seconds if there
// is none. A retried call takes effect only once. [status.Code] gives the code of a server's refusal. A
// payload that can't be encoded or decoded gives a [*Failure].
type Client struct {
	channel  *servers
	service  pb.RunServiceClient
	entities pb.EntityServiceClient
	streams  pb.StreamServiceClient
	web      pb.WebServiceClient
	blobs    *blobTransfers
	holds    blobHolds

	// pastFirstRelease is set once a server has shown that it is newer than the first release.
	pastFirstRelease atomic.Bool

	open  context.Context
	close context.CancelFunc
}

// NewClient returns a client that connects on first use.
func NewClient(connection Connection) (*Client, error) {
	channel, err := connection.withDefaults().open()
	if err != nil {
		return nil, err
	}

	client := &Client{
		channel:  channel,
		service:  pb.NewRunServiceClient(channel),
		entities: pb.NewEntityServiceClient(channel),
		streams:  pb.NewStreamServiceClient(channel),
		web:      pb.NewWebServiceClient(channel),
		blobs:    newBlobTransfers(channel, callTimeout),
	}
	client.open, client.close = context.WithCancel(context.Background())

	return client, nil
}

// Close ends the client's calls and its connection. It does not affect any run.
func (c *Client) Close() error {
	c.close()
	return c.channel.Close()
}

// Channel is the client's connection, for calling the rest of the API with the stubs in perdurev1.
func (c *Client) Channel() grpc.ClientConnInterface { return c.channel }

// Pipeline is a definition of work.
type Pipeline struct {
	Name   string
	Stages []Stage

	// Result names the stage whose output is the run's result. The default is the last.
	Result string
}

// StartOptions configure one run. All may be left zero.
type StartOptions struct {
	// IdempotencyKey makes a second start with the same key and request return the first run.
	IdempotencyKey string

	// Key names a thing, such as an account. Of the runs with this name and key, one is under way at a
	// time. IfOpen, Signal and Debounce need it.
	Key string

	// IfOpen says what to do if the key has an open run.
	IfOpen IfOpen

	// Signal goes to the run that is started or used.
	Signal *StartSignal

	// Debounce collects the key's starts into fewer runs. It does not go with IfOpen, Signal or Delay.
	Debounce *Debounce

	// Labels classify the run for filters and policies.
	Labels map[string]string

	// Values and Secrets are the starting context. Every view masks the secrets.
	Values  map[string]any
	Secrets map[string]any

	// Priority applies to the stages that do not set their own.
	Priority int32

	// Delay is how long the run waits before any stage begins.
	Delay time.Duration

	// Traceparent is a W3C trace context, which every task of the run gets.
	Traceparent string

	// Tracestate is the W3C tracestate that goes with Traceparent.
	Tracestate string
}

// Start runs one handler or workflow, in a stage named after it. Options may be nil.
func (c *Client) Start(ctx context.Context, handler string, input any, options *StartOptions) (*Run, error) {
	stage := Stage{Name: handler, Handler: handler, Input: input}
	return c.StartPipeline(ctx, Pipeline{Name: handler, Stages: []Stage{stage}}, options)
}

// StartPipeline stores a pipeline as a run. Options may be nil.
func (c *Client) StartPipeline(ctx context.Context, pipeline Pipeline, options *StartOptions) (*Run, error) {
	if options == nil {
		options = &StartOptions{}
	}

	encoded, err := pipeline.encode(options)
	if err != nil {
		return nil, err
	}

	if options.usesKey() {
		if err := c.refuseFirstRelease(ctx, "a start's key"); err != nil {
			return nil, err
		}
	}
	for _, stage := range encoded.GetStages() {
		if stage.GetQueue() != "" {
			if err := c.refuseFirstRelease(ctx, "a stage's queue"); err != nil {
				return nil, err
			}
			break
		}
	}

	response, err := send(ctx, c, c.service.StartRun, &pb.StartRunRequest{
		Pipeline:       encoded,
		IdempotencyKey: options.IdempotencyKey,
		Traceparent:    options.Traceparent,
		Tracestate:     options.Tracestate,
		RequestId:      rand.Text(),
	})
	if err != nil {
		return nil, err
	}

	return &Run{ID: response.RunId, Existed: response.Existed, client: c}, nil
}

// Run returns a handle on the run with this id, without asking the server.
func (c *Client) Run(id string) *Run { return &Run{ID: id, client: c} }

func (p Pipeline) encode(options *StartOptions) (encoded *pb.Pipeline, err error) {
	encoded = &pb.Pipeline{
		Name:         p.Name,
		Result:       p.Result,
		Labels:       options.Labels,
		Priority:     options.Priority,
		DelaySeconds: options.Delay.Seconds(),
		Key:          options.Key,
		IfOpen:       pb.IfOpen(options.IfOpen),
		Debounce:     options.Debounce.encode(),
	}

	if encoded.Stages, err = encodeStages(p.Stages); err != nil {
		return nil, err
	}
	if encoded.Signal, err = options.Signal.encode(); err != nil {
		return nil, err
	}
	if encoded.ValuesJson, err = encodeContext(options.Values); err != nil {
		return nil, err
	}
	if encoded.SecretsJson, err = encodeContext(options.Secrets); err != nil {
		return nil, err
	}

	return encoded, nil
}

func encodeContext(values map[string]any) (encoded map[string]string, err error) {
	encoded = make(map[string]string, len(values))

	for key, value := range values {
		if encoded[key], err = encode(fmt.Sprintf("the context's %q", key), value, maxContextBytes); err != nil {
			return nil, err
		}
	}

	return encoded, nil
}

// send makes a call with retries. If ctx has no deadline, it gives up after callTimeout.
func send[Request proto.Message, Response any](ctx context.Context, c *Client, method unary[Request, Response], request Request) (Response, error) {
	ctx, cancel := withDefaultTimeout(ctx, callTimeout)
	defer cancel()

	return sendWithoutDeadline(ctx, c, method, request)
}

// sendWithoutDeadline makes a call that is retried until ctx ends or the client is closed.
func sendWithoutDeadline[Request proto.Message, Response any](ctx context.Context, c *Client, method unary[Request, Response], request Request) (none Response, _ error) {
	if err := checkSendable("the request", request); err != nil {
		return none, err
	}

	ctx, stop := c.whileOpen(ctx)
	defer stop()

	response, err := call(ctx, method, request)

	// After an error the blobs stay held, since the caller may send them again.
	if err == nil {
		var releases sync.WaitGroup
		for _, holder := range c.holds.takeFor(request) {
			releases.Go(func() { c.blobs.release(holder) })
		}
		releases.Wait()
	}

	return response, err
}

// whileOpen returns a context that also ends when the client is closed, or when stop is called.
func (c *Client) whileOpen(ctx context.Context) (_ context.Context, stop func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	detach := context.AfterFunc(c.open, func() { cancel(status.Error(codes.Canceled, "perdure: the client is closed")) })

	return ctx, func() {
		detach()
		cancel(nil)
	}
}
