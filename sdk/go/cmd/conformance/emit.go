package main

import (
	"context"
	"fmt"

	"perdure"
)

// emitStep is one step of the handler "emit".
type emitStep struct {
	Do     string `json:"do"`
	Value  any    `json:"value,omitzero"`
	Stream string `json:"stream,omitzero"`
	Count  int    `json:"count,omitzero"`
	Width  int    `json:"width,omitzero"`
	Folder string `json:"folder,omitzero"`
}

func emit(ctx context.Context, task *perdure.Task, attempts [][]emitStep) (any, error) {
	for _, step := range attempts[task.Attempt-1] {
		if err := step.take(ctx, task); err != nil {
			return nil, err
		}
	}

	return nil, nil
}

func (s emitStep) take(ctx context.Context, task *perdure.Task) error {
	switch s.Do {
	case "emit":
		if s.Stream == "" {
			return task.Emit(s.Value)
		}
		return task.EmitTo(s.Stream, s.Value)

	case "flood":
		for number := range s.Count {
			if err := task.Emit(fmt.Sprintf("%0*d", s.Width, number)); err != nil {
				return err
			}
		}
		return nil

	case "save":
		return task.SaveProgress(s.Value)
	case "secret":
		return task.SetSecret("secret", s.Value)
	case "hold":
		return holdInput{Folder: s.Folder}.wait(ctx, task)
	case "fail":
		return perdure.Failf("AGAIN", "the step says to fail")
	default:
		return fmt.Errorf("there is no step named %q", s.Do)
	}
}
