package main

import (
	"context"

	"perdure"
)

func pin(_ context.Context, task *perdure.Task, _ struct{}) (string, error) {
	queue := task.WorkerQueue

	if err := task.Spawn(perdure.Stage{Name: "spawned", Handler: "elsewhere", Queue: queue}); err != nil {
		return "", err
	}

	return queue, task.Append(perdure.Stage{Name: "appended", Handler: "elsewhere", Queue: queue})
}
