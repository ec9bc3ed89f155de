package perdure

import (
	"context"
	"crypto/rand"
	"iter"
	"time"

	pb "perdure/perdurev1"
)

// firstPoll is how long the request that stores an entity's call waits for the result. It is well under
// callTimeout, so that the request is retried for about as long as any other that stores something.
const firstPoll = 5 * time.Second

// Entity is a handle on state that lives by a key, and whose methods a Python worker serves. Each call
// is a run of its own. The calls of one key run one at a time, in order of arrival.
type Entity struct {
	Name string
	Key  string

	client *Client
}

// EntityCall is a call of one of an entity's methods.
type EntityCall struct {
	Method string
	Input  any

	// ID, unless it is empty, makes a later call of this entity with the same ID give the same run.
	ID string

	// Delay is how long the call waits before it joins the entity's queue.
	Delay time.Duration

	// Traceparent and Tracestate are as in [StartOptions].
	Traceparent string
	Tracestate  string
}

// DeleteOptions configure the deletion of an entity's state.
type DeleteOptions struct {
	// ID, unless it is empty, makes a later deletion of this entity with the same ID do nothing.
	ID string
}

// Entity returns a handle on the entity with this name and key, without asking the server.
func (c *Client) Entity(name, key string) *Entity { return &Entity{Name: name, Key: key, client: c} }

// EntityKeys yields, in order, the keys that have state under this name and that begin with prefix. It
// fetches a page at a time, and ends after an error.
func (c *Client) EntityKeys(ctx context.Context, name, prefix string) iter.Seq2[string, error] {
	return func(yield func(string, error) bool) {
		// Without a name, the server would list the keys of all entities together.
		if name == "" {
			yield("", Failf(CodeValidation, "the entity's name is empty"))
			return
		}

		request := &pb.ListEntitiesRequest{Name: name, KeyPrefix: prefix}

		for more := true; more; more = request.PageToken != "" {
			page, err := send(ctx, c, c.entities.ListEntities, request)
			if err != nil {
				yield("", err)
				return
			}

			for _, entity := range page.Entities {
				if !yield(entity.Key, nil) {
					return
				}
			}
			request.PageToken = page.NextPageToken
		}
	}
}

// Call stores a call, and then waits for its result as [Run.Result] does. If ctx ends first, a call that
// was stored goes on.
func (e *Entity) Call(ctx context.Context, call EntityCall, into any) error {
	request, err := e.request(call)
	if err != nil {
		return err
	}

	return e.await(ctx, request, into)
}

// Send stores a call and returns its run, without waiting.
func (e *Entity) Send(ctx context.Context, call EntityCall) (*Run, error) {
	request, err := e.request(call)
	if err != nil {
		return nil, err
	}

	response, err := send(ctx, e.client, e.client.entities.CallEntity, request)
	if err != nil {
		return nil, err
	}

	return &Run{ID: response.RunId, Existed: response.Existed, client: e.client}, nil
}

// State decodes the state as last committed into the given value, unless that is nil. It needs no worker.
// If the key has no state, it returns false and leaves the value as it is.
func (e *Entity) State(ctx context.Context, into any) (found bool, err error) {
	response, err := send(ctx, e.client, e.client.entities.GetEntity, &pb.GetEntityRequest{Entity: e.id(), Unmasked: true})
	if err != nil || response.Summary == nil {
		return false, err
	}
	if into == nil {
		return true, nil
	}

	return true, decode("the state", response.StateJson, into)
}

// Delete waits for the earlier calls to end, and deletes the state. The deletion needs no worker. A later
// call starts afresh. Options may be nil.
func (e *Entity) Delete(ctx context.Context, options *DeleteOptions) error {
	call := &pb.EntityCall{Entity: e.id(), Action: &pb.EntityCall_Delete{Delete: true}}
	if options != nil {
		call.Id = options.ID
	}

	return e.await(ctx, &pb.CallEntityRequest{Call: call, RequestId: rand.Text()}, nil)
}

func (e *Entity) id() *pb.EntityId { return &pb.EntityId{Name: e.Name, Key: e.Key} }

func (e *Entity) request(call EntityCall) (*pb.CallEntityRequest, error) {
	input, err := encodeOptional("the input", call.Input)
	if err != nil {
		return nil, err
	}

	return &pb.CallEntityRequest{
		Call: &pb.EntityCall{
			Entity:       e.id(),
			Action:       &pb.EntityCall_Method{Method: call.Method},
			Id:           call.ID,
			DelaySeconds: call.Delay.Seconds(),
		},
		InputJson:   input,
		Traceparent: call.Traceparent,
		Tracestate:  call.Tracestate,
		RequestId:   rand.Text(),
	}, nil
}

// await stores a call and waits for its result. A quick call takes only one request.
func (e *Entity) await(ctx context.Context, request *pb.CallEntityRequest, into any) error {
	request.WaitSeconds = firstPoll.Seconds()

	response, err := send(ctx, e.client, e.client.entities.CallEntity, request)
	if err != nil {
		return err
	}

	run := e.client.Run(response.RunId)
	if ended, err := run.outcome(response.Result, into); ended {
		return err
	}

	return run.Result(ctx, into)
}
