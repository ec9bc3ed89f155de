package perdure_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"net"
	"os"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"perdure"
)

type order struct {
	Placed time.Time `json:"placed,omitzero"`
	Item   struct {
		Quantity int `json:"quantity"`
	} `json:"item"`
}

func (o *order) Validate() error {
	if o.Item.Quantity < 0 {
		return errors.New("quantity is negative")
	}
	return nil
}

func TestAnInputThatDoesNotFitNeverReachesTheHandler(t *testing.T) {
	r := newRig(t)
	perdure.Handle(r.worker, "typed", func(context.Context, *perdure.Task, order) (any, error) {
		t.Error("the handler ran")
		return nil, nil
	})
	r.serve()

	for input, text := range map[string]string{
		`{"item": {"quantity": "two"}}`: `"item.quantity"`,
		`{"item": {"quantity": -1}}`:    "quantity is negative",
		`{"placed": "yesterday"}`:       `"placed"`,
		`null`:                          "missing",
	} {
		r.failure(r.start("typed", json.RawMessage(input)), perdure.CodeValidation, text)
	}
}

func TestAPointerMakesTheInputOptional(t *testing.T) {
	r := newRig(t)
	perdure.Handle(r.worker, "optional", echo[*order])
	r.serve()

	equal(t, result[*order](r, r.start("optional", nil)), nil)
	r.failure(r.start("optional", json.RawMessage(`{"item": {"quantity": -1}}`)), perdure.CodeValidation, "negative")
}

func TestLargeIntegersKeepEveryDigitInAnInterface(t *testing.T) {
	r := newRig(t)
	perdure.Handle(r.worker, "digits", echo[map[string]any])
	r.serve()

	const large = json.Number("123456789012345678901234567890")
	equal[any](t, result[map[string]any](r, r.start("digits", map[string]any{"n": large}))["n"], large)
}

type explosive struct{}

func (explosive) MarshalJSON() ([]byte, error) { panic("while encoding") }

func TestAnOutputThatCannotBeSentFailsItsAttemptAlone(t *testing.T) {
	cycle := map[string]any{}
	cycle["self"] = cycle

	outputs := map[string]any{
		"nested":    map[string]any{"prices": []float64{1, math.NaN()}},
		"cycle":     cycle,
		"huge":      strings.Repeat("x", 2<<20),
		"explosive": explosive{},
		"raw":       json.RawMessage("\"a\xffb\""),
	}

	r := newRig(t)
	perdure.Handle(r.worker, "output", func(_ context.Context, _ *perdure.Task, name string) (any, error) { return outputs[name], nil })

	runs := map[string]*perdure.Run{}
	for name := range outputs {
		runs[name] = r.start("output", name)
	}
	r.serve()

	r.failure(runs["nested"], perdure.CodeValidation, `"prices.1"`)
	r.failure(runs["cycle"], perdure.CodeValidation, "cycle")
	r.failure(runs["huge"], perdure.CodePayloadTooLarge, "2097154 bytes")
	r.failure(runs["explosive"], perdure.CodeUnhandledException, "while encoding")
	r.failure(runs["raw"], perdure.CodeValidation, "UTF-8")
}

func TestErrorsAreClassified(t *testing.T) {
	cases := []struct {
		err  error
		code perdure.Code
		text string
	}{
		{errors.New("plain"), perdure.CodeHandlerFailed, "plain"},
		{errors.New("not \xff text"), perdure.CodeHandlerFailed, "not \uFFFD text"},
		{errors.New(strings.Repeat("é", 20<<20)), perdure.CodeHandlerFailed, "ééé"},
		{&os.PathError{Op: "open", Path: "x", Err: syscall.ENOENT}, perdure.CodeHandlerFailed, "open x"},
		{fmt.Errorf("fetching: %w", context.DeadlineExceeded), perdure.CodeTimeout, "fetching"},
		{&net.OpError{Op: "read", Err: os.ErrDeadlineExceeded}, perdure.CodeTimeout, "read"},
		{&net.OpError{Op: "dial", Err: syscall.ECONNREFUSED}, perdure.CodeTransportUnavailable, "refused"},
		{fmt.Errorf("charging: %w", perdure.Failf("CARD", "declined")), "CARD", "charging: declined"},
		{&perdure.Failure{Code: "ODD", Details: math.NaN()}, "ODD", "details were dropped"},
	}

	r := newRig(t)
	perdure.Handle(r.worker, "errs", func(_ context.Context, _ *perdure.Task, index int) (any, error) { return nil, cases[index].err })
	r.serve()

	for index, c := range cases {
		r.failure(r.start("errs", index), c.code, c.text)
	}
}

func TestGoexitFailsTheAttemptWithItsStack(t *testing.T) {
	r := newRig(t)
	perdure.Handle(r.worker, "exits", func(context.Context, *perdure.Task, struct{}) (any, error) {
		runtime.Goexit()
		return nil, nil
	})
	r.serve()

	failed := r.failure(r.start("exits", nil), perdure.CodeUnhandledException, "Goexit")
	equal(t, strings.Contains(failed.Traceback, t.Name()), true)
}

func TestAHandlersPollRunsItUntilItsOutputFits(t *testing.T) {
	r := newRig(t)
	perdure.Handle(r.worker, "polled", func(_ context.Context, task *perdure.Task, _ struct{}) (map[string]int, error) {
		return map[string]int{"n": task.Attempt}, nil
	}, perdure.WithPoll(perdure.Poll{Path: "n", Equals: "2", Interval: time.Second}))
	r.serve()

	equal(t, result[map[string]int](r, r.start("polled", nil))["n"], 2)
}

func TestAProgressTimeoutReachesTheContextAndTheRetryResumes(t *testing.T) {
	causes := make(chan error, 1)

	r := newRig(t)
	perdure.Handle(r.worker, "stalls", func(ctx context.Context, task *perdure.Task, _ struct{}) (saved string, err error) {
		if found, err := task.Progress(&saved); found {
			return saved, err
		}

		err = task.SaveProgress("halfway")
		<-ctx.Done()
		causes <- context.Cause(ctx)

		return "discarded", err
	}, perdure.WithProgressTimeout(time.Second), perdure.WithRetry(perdure.Retry{MaxRetries: 1, Interval: time.Millisecond}))
	r.serve()

	equal(t, result[string](r, r.start("stalls", nil)), "halfway")
	equal[error](t, receive(r, causes), perdure.StopTimeout)
}

func TestSavedProgressPutsOffTheProgressTimeout(t *testing.T) {
	const limit = 2 * time.Second

	r := newRig(t)
	perdure.Handle(r.worker, "steady", func(_ context.Context, task *perdure.Task, _ struct{}) (_ any, err error) {
		for began := time.Now(); err == nil && time.Since(began) < limit*3/2; time.Sleep(limit / 20) {
			err = task.SaveProgress("the same")
		}
		return nil, err
	}, perdure.WithProgressTimeout(limit))
	r.serve()

	must(t, r.start("steady", nil).Result(r.ctx, nil))
}

func TestAStageWithNoRetriesOverridesItsHandlersDefault(t *testing.T) {
	r := newRig(t)
	perdure.Handle(r.worker, "flaky", func(_ context.Context, task *perdure.Task, _ struct{}) (any, error) {
		return nil, fmt.Errorf("attempt %d", task.Attempt)
	}, perdure.WithRetry(perdure.Retry{MaxRetries: 2, Interval: time.Millisecond}))
	r.serve()

	r.failure(r.start("flaky", nil), perdure.CodeHandlerFailed, "attempt 3")
	r.failure(r.startStages(perdure.Stage{Name: "a", Handler: "flaky", Retry: &perdure.Retry{}}), perdure.CodeHandlerFailed, "attempt 1")
}

func TestADuplicateNamePanics(t *testing.T) {
	worker := perdure.NewWorker(at(shared.address))
	perdure.Handle(worker, "twice", echo[int])

	defer func() { equal(t, recover() != nil, true) }()
	perdure.Handle(worker, "twice", echo[int])
}
