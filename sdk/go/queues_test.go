package perdure_test

import (
	"context"
	"fmt"
	"regexp"
	"strings"
	"testing"

	"perdure"
)

func TestEachWorkerHasItsOwnQueueEvenWithTheSameID(t *testing.T) {
	t.Parallel()

	var r *rig
	var queues []string

	// The second worker lists every queue, and the id is cut in the middle of a character.
	for _, listed := range []string{"first", perdure.EveryQueue} {
		options := at(shared.address)
		options.ID, options.Queues = "x"+strings.Repeat("é", 40), []string{listed}

		r = rigWith(t, options)
		perdure.Handle(r.worker, "whose", func(_ context.Context, task *perdure.Task, _ struct{}) (string, error) {
			return task.WorkerQueue, nil
		}, perdure.WithQueue(fmt.Sprint("default-", len(queues))))
		r.serve()

		stage := perdure.Stage{Name: "whose", Handler: "whose"}
		if listed != perdure.EveryQueue {
			stage.Queue = listed
		}
		queues = append(queues, result[string](r, r.startStages(stage)))
	}

	equal(t, queues[0] == queues[1], false)

	for _, queue := range queues {
		equal(t, regexp.MustCompile(`^worker:xé{29}/[0-9a-f]{12}$`).MatchString(queue), true)
		equal(t, result[string](r, r.startStages(perdure.Stage{Name: "whose", Handler: "whose", Queue: queue})), queue)
	}
}

func TestBadQueuesAreRefusedWithAReason(t *testing.T) {
	r := newRig(t)

	says := func(refusal any, reason string) {
		t.Helper()

		if !strings.Contains(fmt.Sprint(refusal), reason) {
			t.Errorf("got %v, want %q", refusal, reason)
		}
	}

	run := func(queues ...string) error {
		options := at(shared.address)
		options.Queues = queues

		worker := perdure.NewWorker(options)
		perdure.Handle(worker, "unserved", echo[any])
		return worker.Run(r.ctx)
	}

	var many []string
	for number := range 100 {
		many = append(many, fmt.Sprint(number))
	}

	says(run(" "), "must not be blank")
	says(run(strings.Repeat("é", 51)), "1 to 100 bytes")
	says(run("worker:a"), "workers' own")
	says(run(many...), "at most 99 queues")

	stages := []perdure.Stage{{Name: "any", Handler: "unserved", Queue: perdure.EveryQueue}}
	_, err := r.client.StartPipeline(r.ctx, perdure.Pipeline{Name: "test", Stages: stages}, nil)
	says(err, "one queue's name")

	defer func() { says(recover(), "one queue's name") }()
	perdure.Handle(r.worker, "unserved", echo[any], perdure.WithQueue(perdure.EveryQueue))
}
