package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"perdure"
)

// clientOrder is the input of the handler "client".
type clientOrder struct {
	Do      string  `json:"do"`
	Name    string  `json:"name,omitzero"`
	Key     string  `json:"key,omitzero"`
	RunID   string  `json:"run_id,omitzero"`
	Method  string  `json:"method,omitzero"`
	Input   any     `json:"input,omitzero"`
	ID      string  `json:"id,omitzero"`
	IfOpen  string  `json:"if_open,omitzero"`
	Prefix  string  `json:"prefix,omitzero"`
	Path    string  `json:"path,omitzero"`
	After   int64   `json:"after,omitzero"`
	Delay   float64 `json:"delay,omitzero"`
	Timeout float64 `json:"timeout,omitzero"`

	Signal *struct {
		Name    string `json:"name"`
		Payload any    `json:"payload,omitzero"`
	} `json:"signal"`

	Debounce *struct {
		Quiet   float64 `json:"quiet"`
		Longest float64 `json:"longest,omitzero"`
		Count   int32   `json:"count,omitzero"`
		Keep    string  `json:"keep,omitzero"`
	} `json:"debounce"`
}

var ifOpenByName = map[string]perdure.IfOpen{
	"fail":    perdure.IfOpenFail,
	"use":     perdure.IfOpenUse,
	"queue":   perdure.IfOpenQueue,
	"replace": perdure.IfOpenReplace,
}

func useClient(ctx context.Context, _ *perdure.Task, order clientOrder) (map[string]any, error) {
	client, err := perdure.NewClient(perdure.Connection{})
	if err != nil {
		return nil, err
	}
	defer client.Close()

	if order.Timeout != 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, seconds(order.Timeout))
		defer cancel()
	}

	value, err := order.carryOut(ctx, client)
	if err != nil {
		return describeError(err)
	}

	return map[string]any{"value": value}, nil
}

func (o clientOrder) carryOut(ctx context.Context, client *perdure.Client) (value any, err error) {
	entity := client.Entity(o.Name, o.Key)
	entityCall := perdure.EntityCall{Method: o.Method, Input: o.Input, ID: o.ID, Delay: seconds(o.Delay)}

	switch o.Do {
	case "start":
		return describeRun(client.Start(ctx, o.Name, o.Input, o.startOptions()))

	case "start_with_blob":
		return describeRun(startWithBlob(ctx, client, o.Name, o.Path))

	case "read_blob":
		return readBlob(ctx, client, o.RunID)

	case "current_run":
		run, err := client.CurrentRun(ctx, o.Name, o.Key)
		if run == nil {
			return nil, err
		}
		return run.ID, nil

	case "call":
		err = client.Run(o.RunID).Call(ctx, perdure.Call{Name: o.Name, Payload: o.Input, ID: o.ID}, &value)

	case "call_entity":
		err = entity.Call(ctx, entityCall, &value)

	case "send_to_entity":
		return describeRun(entity.Send(ctx, entityCall))

	case "entity_state":
		_, err = entity.State(ctx, &value)

	case "delete_entity":
		err = entity.Delete(ctx, &perdure.DeleteOptions{ID: o.ID})

	case "entity_keys":
		keys := []string{}
		for key, err := range client.EntityKeys(ctx, o.Name, o.Prefix) {
			if err != nil {
				return nil, err
			}
			keys = append(keys, key)
		}
		return keys, nil

	case "read_stream":
		chunks := []map[string]any{}
		for chunk, err := range client.Run(o.RunID).Stream(ctx, o.Name, o.After) {
			if err != nil {
				return nil, err
			}
			chunks = append(chunks, map[string]any{"offset": chunk.Offset, "stage": chunk.Stage, "value": chunk.Value, "is_reset": chunk.IsReset})
		}
		return chunks, nil

	default:
		err = fmt.Errorf("there is no order named %q", o.Do)
	}

	return value, err
}

func (o clientOrder) startOptions() *perdure.StartOptions {
	options := &perdure.StartOptions{Key: o.Key, IfOpen: ifOpenByName[o.IfOpen]}

	if o.Signal != nil {
		options.Signal = &perdure.StartSignal{Name: o.Signal.Name, Payload: o.Signal.Payload}
	}
	if d := o.Debounce; d != nil {
		options.Debounce = &perdure.Debounce{Quiet: seconds(d.Quiet), Longest: seconds(d.Longest), Count: d.Count, KeepAll: d.Keep == "all"}
	}

	return options
}

func describeRun(run *perdure.Run, err error) (any, error) {
	if err != nil {
		return nil, err
	}

	return map[string]any{"run_id": run.ID, "existed": run.Existed}, nil
}

// describeError converts an error that the suite expects to an output, and returns any other as it is.
func describeError(err error) (map[string]any, error) {
	if failure, ok := errors.AsType[*perdure.Failure](err); ok {
		details, _ := failure.Details.(json.RawMessage)
		return map[string]any{"error": "REFUSED", "code": failure.Code, "message": failure.Message, "details": details}, nil
	}
	if failed, ok := errors.AsType[*perdure.RunFailedError](err); ok {
		return map[string]any{"error": "RUN_FAILED", "code": failed.Code}, nil
	}

	switch code := status.Code(err); {
	case errors.Is(err, context.DeadlineExceeded):
		return map[string]any{"error": "TIMEOUT"}, nil
	case code == codes.InvalidArgument:
		return map[string]any{"error": "INVALID_REQUEST"}, nil
	case code == codes.FailedPrecondition, code == codes.AlreadyExists:
		return map[string]any{"error": "CONFLICT"}, nil
	default:
		return nil, err
	}
}

func seconds(count float64) time.Duration { return time.Duration(count * float64(time.Second)) }
