package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"perdure"
)

type holdInput struct {
	Folder string `json:"folder"`
	Deaf   bool   `json:"deaf,omitzero"`
}

// wait blocks until the suite lets the handler go on. It also returns when the attempt is stopped,
// unless h.Deaf is set, which imitates a handler that ignores cancellation.
func (h holdInput) wait(ctx context.Context, task *perdure.Task) error {
	file := func(name string) string {
		return filepath.Join(h.Folder, fmt.Sprintf("%s-%d", name, task.Attempt))
	}

	if err := publish(file("started"), ""); err != nil {
		return err
	}

	for stopped := ctx.Done(); ; {
		select {
		case <-stopped:
			reason, _ := errors.AsType[perdure.StopReason](context.Cause(ctx))
			if err := publish(file("stopped"), string(reason)); err != nil || !h.Deaf {
				return err
			}
			stopped = nil

		case <-time.After(10 * time.Millisecond):
			if _, err := os.Stat(file("go")); err == nil {
				return publish(file("finished"), "")
			}
		}
	}
}

// publish writes a file atomically, so that the suite never reads half of it.
func publish(path, text string) error {
	draft := filepath.Join(filepath.Dir(path), "."+filepath.Base(path))
	if err := os.WriteFile(draft, []byte(text), 0o644); err != nil {
		return err
	}

	return os.Rename(draft, path)
}

func hold(ctx context.Context, task *perdure.Task, input holdInput) (int, error) {
	if _, err := readValues(task, task.Keys()); err != nil {
		return 0, err
	}

	if err := input.wait(ctx, task); err != nil {
		return 0, err
	}

	return task.Attempt, task.Set("held_by", task.Attempt)
}

type tripInput struct {
	holdInput
	Code perdure.Code `json:"code,omitzero"`
}

func trip(ctx context.Context, task *perdure.Task, input tripInput) (any, error) {
	if err := input.wait(ctx, task); err != nil {
		return nil, err
	}

	if input.Code != "" {
		return nil, &perdure.Failure{Code: input.Code}
	}

	explode()
	return nil, nil
}

type noteInput struct {
	holdInput
	Lines int `json:"lines"`
}

func note(ctx context.Context, task *perdure.Task, input noteInput) (any, error) {
	var earlier any
	if _, err := task.Progress(&earlier); err != nil {
		return nil, err
	}

	for line := range input.Lines {
		task.Log.Info(fmt.Sprintf("line %d", line+1))
	}
	task.Log.Warn("careful")

	if err := task.SaveProgress(map[string]int{"by": task.Attempt}); err != nil {
		return nil, err
	}

	return earlier, input.wait(ctx, task)
}

type growInput struct {
	Folder string       `json:"folder,omitzero"`
	Spawn  []stageInput `json:"spawn,omitzero"`
	Append []stageInput `json:"append,omitzero"`
}

type stageInput struct {
	Name      string   `json:"name"`
	Handler   string   `json:"handler"`
	Input     any      `json:"input,omitzero"`
	DependsOn []string `json:"depends_on,omitzero"`
}

func grow(ctx context.Context, task *perdure.Task, input growInput) (any, error) {
	// The error is not returned yet: a failed spawn stops the attempt, and the wait below must first
	// record the reason for the suite.
	spawnErr := task.Spawn(stagesOf(input.Spawn)...)

	if input.Folder != "" {
		if err := (holdInput{Folder: input.Folder}).wait(ctx, task); err != nil {
			return nil, err
		}
	}

	return nil, errors.Join(spawnErr, task.Append(stagesOf(input.Append)...))
}

func stagesOf(inputs []stageInput) (stages []perdure.Stage) {
	for _, s := range inputs {
		stages = append(stages, perdure.Stage{Name: s.Name, Handler: s.Handler, Input: s.Input, DependsOn: s.DependsOn})
	}

	return stages
}
