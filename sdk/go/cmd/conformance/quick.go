package main

import (
	"context"
	"math"
	"strings"
	"time"

	"perdure"
)

func echo(_ context.Context, _ *perdure.Task, input any) (any, error) {
	return input, nil
}

type terms struct {
	A int64 `json:"a"`
	B int64 `json:"b"`
}

func add(_ context.Context, _ *perdure.Task, input terms) (int64, error) {
	return input.A + input.B, nil
}

func large(_ context.Context, _ *perdure.Task, length int) (string, error) {
	return strings.Repeat("x", length), nil
}

func count(_ context.Context, task *perdure.Task, _ struct{}) (int64, error) {
	sum := int64(1)

	for output, err := range task.Outputs() {
		if err != nil {
			return 0, err
		}

		var number int64
		if err := output.Decode(&number); err != nil {
			return 0, err
		}
		sum += number
	}

	return sum, nil
}

func measure(_ context.Context, task *perdure.Task, _ struct{}) (map[string]int, error) {
	lengths := map[string]int{}

	for output, err := range task.Outputs() {
		if err != nil {
			return nil, err
		}

		var text string
		if err := output.Decode(&text); err != nil {
			return nil, err
		}
		lengths[output.Stage] = len(text)
	}

	return lengths, nil
}

func describe(_ context.Context, task *perdure.Task, succeedAt int) (map[string]any, error) {
	task.Log.Info(task.IdempotencyKey)

	if task.Attempt < succeedAt {
		return nil, perdure.Failf("AGAIN", "attempt %d is too early", task.Attempt)
	}

	return map[string]any{
		"run_id":          task.RunID,
		"stage":           task.Stage,
		"attempt":         task.Attempt,
		"execution_id":    task.ExecutionID,
		"idempotency_key": task.IdempotencyKey,
	}, nil
}

type failInput struct {
	Code       perdure.Code `json:"code,omitzero"`
	Message    string       `json:"message,omitzero"`
	Retryable  *bool        `json:"retryable"`
	RetryAfter float64      `json:"retry_after,omitzero"`
	Details    any          `json:"details,omitzero"`
}

func fail(_ context.Context, task *perdure.Task, input failInput) (any, error) {
	if err := task.Set("failed", true); err != nil {
		return nil, err
	}

	return nil, &perdure.Failure{
		Code:       input.Code,
		Message:    input.Message,
		Final:      input.Retryable != nil && !*input.Retryable,
		RetryAfter: time.Duration(input.RetryAfter * float64(time.Second)),
		Details:    input.Details,
	}
}

func crash(_ context.Context, task *perdure.Task, _ struct{}) (any, error) {
	if err := task.Set("crashed", true); err != nil {
		return nil, err
	}

	explode()
	return nil, nil
}

func explode() {
	panic("boom")
}

func unsendable(context.Context, *perdure.Task, struct{}) (float64, error) {
	return math.NaN(), nil
}

func ask(_ context.Context, _ *perdure.Task, message string) (perdure.Approval, error) {
	return perdure.Approval{Message: message}, nil
}

type editInput struct {
	Read    []string          `json:"read,omitzero"`
	Set     map[string]any    `json:"set,omitzero"`
	Secrets map[string]string `json:"secrets,omitzero"`
	Delete  []string          `json:"delete,omitzero"`
}

func edit(_ context.Context, task *perdure.Task, input editInput) (map[string]any, error) {
	read, err := readValues(task, input.Read)
	if err != nil {
		return nil, err
	}

	for key, value := range input.Set {
		if err := task.Set(key, value); err != nil {
			return nil, err
		}
	}

	for key, secret := range input.Secrets {
		if err := task.SetSecret(key, secret); err != nil {
			return nil, err
		}
		task.Log.Info(secret)
	}

	for _, key := range input.Delete {
		task.Delete(key)
	}

	return read, nil
}

func readValues(task *perdure.Task, keys []string) (map[string]any, error) {
	values := map[string]any{}

	for _, key := range keys {
		var value any
		if _, err := task.Get(key, &value); err != nil {
			return nil, err
		}
		values[key] = value
	}

	return values, nil
}
