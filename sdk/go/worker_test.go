package perdure_test

import (
	"context"
	"fmt"
	"os/exec"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"perdure"
	pb "perdure/perdurev1"
)

// gate is a handler that blocks until the test lets it go on, even if its context is cancelled.
type gate struct {
	entered chan context.Context
	open    chan struct{}
}

func newGate(t *testing.T) gate {
	g := gate{entered: make(chan context.Context, 100), open: make(chan struct{})}
	t.Cleanup(func() { close(g.open) })

	return g
}

func (g gate) handle(ctx context.Context, task *perdure.Task, _ struct{}) (int, error) {
	g.entered <- ctx
	<-g.open

	return task.Attempt, nil
}

func TestAFullHandlerBlocksNoOtherAndIsOfferedAgainWhenItHasRoom(t *testing.T) {
	r := newRig(t)
	g := newGate(t)

	perdure.Handle(r.worker, "narrow", g.handle, perdure.WithSlots(1))
	perdure.Handle(r.worker, "free", echo[int])
	r.serve()

	first := r.start("narrow", nil)
	receive(r, g.entered)

	second := r.start("narrow", nil)
	equal(t, result[int](r, r.start("free", 5)), 5)
	equal(t, r.view(second).Stages[0].Status, pb.StageStatus_STAGE_STATUS_READY)

	must(t, second.Cancel(r.ctx))
	g.open <- struct{}{}
	must(t, first.Result(r.ctx, nil))

	// The waiting Lease call did not ask for this handler's tasks. Unless the worker interrupts that
	// call, the next task comes only after 20 seconds.
	began := time.Now()
	r.start("narrow", nil)
	receive(r, g.entered)
	equal(t, time.Since(began) < 10*time.Second, true)
}

func TestSlotsHoldUnderLoad(t *testing.T) {
	t.Parallel()

	options := at(shared.address)
	options.Slots = 5
	r := rigWith(t, options)

	var all, few atomic.Int32

	within := func(count *atomic.Int32, limit int32) func() {
		if now := count.Add(1); now > limit {
			t.Errorf("%d ran at once, with %d slots", now, limit)
		}
		return func() { count.Add(-1) }
	}

	work := func(_ context.Context, _ *perdure.Task, limited bool) (any, error) {
		defer within(&all, 5)()
		if limited {
			defer within(&few, 2)()
		}

		time.Sleep(5 * time.Millisecond)
		return nil, nil
	}

	perdure.Handle(r.worker, "load-false", work)
	perdure.Handle(r.worker, "load-true", work, perdure.WithSlots(2))
	r.serve()

	var stages []perdure.Stage
	for index := range 200 {
		limited := index%2 == 0
		stages = append(stages, perdure.Stage{Name: fmt.Sprint(index), Handler: fmt.Sprint("load-", limited), Input: limited, DependsOn: []string{}})
	}

	must(t, r.startStages(stages...).Result(r.ctx, nil))
}

func TestADrainHandsBackAHandlerThatIgnoresItsContext(t *testing.T) {
	r := newRig(t)
	g := newGate(t)

	perdure.Handle(r.worker, "deaf", g.handle)
	drain := r.serve()

	run := r.start("deaf", nil)
	ctx := receive(r, g.entered)

	began := time.Now()
	drain()

	equal(t, time.Since(began) < 5*time.Second, true)
	equal[error](t, context.Cause(ctx), perdure.StopShutdown)
	equal(t, r.view(run).Stages[0].Attempts[0].Outcome, pb.AttemptOutcome_ATTEMPT_OUTCOME_RELEASED)
}

func TestOnlyADeliberateFailureCountsDuringADrain(t *testing.T) {
	t.Parallel()

	options := at(shared.address)
	options.Drain = patience
	r := rigWith(t, options)

	serving, stop := context.WithCancel(r.ctx)
	defer stop()
	entered := make(chan bool)

	perdure.Handle(r.worker, "interrupted", func(_ context.Context, _ *perdure.Task, how string) (any, error) {
		entered <- true

		switch err := exec.CommandContext(serving, "sleep", "60").Run(); how {
		case "panic":
			panic(err)
		case "failure":
			return nil, perdure.Failf("KILLED", "%w", err)
		default:
			return nil, err
		}
	})

	ended := make(chan error, 1)
	go func() { ended <- r.worker.Run(serving) }()

	runs := map[string]*perdure.Run{}
	for _, how := range []string{"error", "panic", "failure"} {
		runs[how] = r.start("interrupted", how)
		receive(r, entered)
	}
	stop()
	must(t, receive(r, ended))

	r.failure(runs["failure"], "KILLED", "")
	for _, how := range []string{"error", "panic"} {
		equal(t, r.view(runs[how]).Stages[0].Attempts[0].Outcome, pb.AttemptOutcome_ATTEMPT_OUTCOME_RELEASED)
	}
}

func TestAHeldResultAndAWaitingClientOutlastARestart(t *testing.T) {
	t.Parallel()

	s := ownServer(t)
	r := rigWith(t, at(s.address))
	g := newGate(t)

	perdure.Handle(r.worker, "held", g.handle)
	r.serve()

	run := r.start("held", nil)
	receive(r, g.entered)

	var attempt int
	awaited, started := make(chan error, 1), make(chan error, 1)
	go func() { awaited <- run.Result(r.ctx, &attempt) }()

	s.kill()
	g.open <- struct{}{}

	go func() {
		_, err := r.client.Start(r.ctx, "unserved", nil, nil)
		started <- err
	}()

	must(t, s.start())
	must(t, receive(r, started))
	must(t, receive(r, awaited))
	equal(t, attempt, 1)
}

func TestATimeoutStopsAHandlerWhileTheServerIsAway(t *testing.T) {
	t.Parallel()

	s := ownServer(t)
	r := rigWith(t, at(s.address))
	g := newGate(t)

	perdure.Handle(r.worker, "limited", g.handle, perdure.WithTimeout(2*time.Second))
	r.serve()

	r.start("limited", nil)
	ctx := receive(r, g.entered)
	s.kill()

	receive(r, ctx.Done())
	equal[error](t, context.Cause(ctx), perdure.StopTimeout)
}

func TestAWorkerFailsOverToTheNextAddress(t *testing.T) {
	t.Parallel()

	// Each server has a database of its own, so the run that ends first shows where the worker began.
	servers := []*server{ownServer(t), ownServer(t)}
	r := rigWith(t, at(servers[0].address+", "+strings.Replace(servers[1].address, "127.0.0.1", "localhost", 1)))

	reached := make(chan int, len(servers))
	perdure.Handle(r.worker, "roaming", func(_ context.Context, _ *perdure.Task, index int) (int, error) {
		reached <- index
		return index, nil
	})

	for index, s := range servers {
		rigWith(t, at(s.address)).start("roaming", index)
	}
	r.serve()

	first := receive(r, reached)
	servers[first].kill()
	equal(t, receive(r, reached), 1-first)
}

func TestAHandlerThatTheServerRefusesEndsTheWorker(t *testing.T) {
	r := newRig(t)
	perdure.Handle(r.worker, "negative", echo[int], perdure.WithTimeout(-time.Second))

	equal(t, strings.Contains(fmt.Sprint(r.worker.Run(r.ctx)), "timeout"), true)
}

func TestWrongSettingsAreNamed(t *testing.T) {
	for _, c := range []struct{ variable, value, text string }{
		{"PERDURE_SLOTS", "many", "PERDURE_SLOTS"},
		{"PERDURE_SLOTS", "0", "from 1 to 10000"},
		{"PERDURE_DRAIN_SECONDS", "5m", "PERDURE_DRAIN_SECONDS"},
		{"PERDURE_DRAIN_SECONDS", "-1", "PERDURE_DRAIN_SECONDS"},
		{"PERDURE_ADDRESS", "no-port", "HOST:PORT"},
		{"PERDURE_TLS", "missing.pem", "missing.pem"},
		{"PERDURE_TLS", "go.mod", "no certificate"},
		{"PERDURE_API_KEY", "clé", "ASCII"},
	} {
		t.Run(c.variable+"="+c.value, func(t *testing.T) {
			t.Setenv("PERDURE_ADDRESS", shared.address)
			t.Setenv(c.variable, c.value)

			ctx, cancel := context.WithTimeout(t.Context(), patience)
			defer cancel()

			worker := perdure.NewWorker(perdure.WorkerOptions{})
			perdure.Handle(worker, "unserved", echo[int])

			if err := worker.Run(ctx); !strings.Contains(fmt.Sprint(err), c.text) {
				t.Errorf("got %v, want %q", err, c.text)
			}
		})
	}
}
