package perdure_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"testing"

	"perdure"
	pb "perdure/perdurev1"
)

func (r *rig) logs(run *perdure.Run) (entries []*pb.LogEntry) {
	r.Helper()

	for request := (&pb.ListLogsRequest{RunId: run.ID}); ; {
		page, err := pb.NewLogServiceClient(r.client.Channel()).ListLogs(r.ctx, request)
		must(r.T, err)

		entries = append(entries, page.Entries...)
		if request.PageToken = page.NextPageToken; request.PageToken == "" {
			return entries
		}
	}
}

func TestAHandlerReadsItsOwnWrites(t *testing.T) {
	r := newRig(t)
	perdure.Handle(r.worker, "writes", func(_ context.Context, task *perdure.Task, _ struct{}) (string, error) {
		task.Delete("old")
		setErr := task.Set("new", 7)

		var number int
		_, getErr := task.Get("new", &number)

		return fmt.Sprint(task.Keys(), number), errors.Join(setErr, getErr)
	})
	r.serve()

	run, err := r.client.Start(r.ctx, "writes", nil, &perdure.StartOptions{Values: map[string]any{"old": 1, "kept": nil}})
	must(t, err)

	equal(t, result[string](r, run), "[kept new] 7")
	equal(t, fmt.Sprint(r.view(run).ValuesJSON), "map[kept:null new:7]")
}

func TestLogsCarryAttributesAndHideAnOverwrittenSecret(t *testing.T) {
	const secret = "new \x01 \"secret\""

	r := newRig(t)
	perdure.Handle(r.worker, "logs", func(_ context.Context, task *perdure.Task, _ struct{}) (any, error) {
		err := task.Set("token", secret)
		task.Log.With("a", 1).WithGroup("g").Error("bad \xff", "token", secret, slog.Group("h", "b", true))

		// A plain error discards the writes to the context, so the server can learn of the secret only
		// from the heartbeat data.
		return nil, errors.Join(err, errors.New("leaked "+secret))
	})
	r.serve()

	run, err := r.client.Start(r.ctx, "logs", nil, &perdure.StartOptions{Secrets: map[string]any{"token": "old secret"}})
	must(t, err)
	r.failure(run, perdure.CodeHandlerFailed, "leaked")

	line := r.logs(run)[0]
	equal(t, line.Message, "bad \uFFFD a=1 g.token=[REDACTED] g.h.b=true")
	equal(t, line.Level, pb.LogLevel_LOG_LEVEL_ERROR)
	equal(t, r.view(run).Error.Message, "leaked [REDACTED]")
}

func TestMoreLogsThanFitInARequestArriveOnceAndInOrder(t *testing.T) {
	const lines = 300

	r := newRig(t)
	perdure.Handle(r.worker, "chatty", func(_ context.Context, task *perdure.Task, _ struct{}) (any, error) {
		for line := range lines {
			task.Log.Info(fmt.Sprint(line, strings.Repeat(" x", 6000)))
		}
		return nil, nil
	})
	r.serve()

	run := r.start("chatty", nil)
	must(t, run.Result(r.ctx, nil))

	entries := r.logs(run)
	equal(t, len(entries), lines)

	for index, entry := range entries {
		equal(t, strings.HasPrefix(entry.Message, fmt.Sprint(index, " ")), true)
	}
}

func TestOutputsAndViewsAreReadAcrossPages(t *testing.T) {
	large := strings.Repeat("x", 1900<<10)

	r := newRig(t)
	perdure.Handle(r.worker, "wide", echo[string])
	perdure.Handle(r.worker, "find", func(_ context.Context, task *perdure.Task, stage string) (bool, error) {
		var text string
		found, err := task.Output(stage, &text)
		return found && text == large, err
	})
	r.serve()

	var stages []perdure.Stage
	for _, name := range []string{"a", "b", "c"} {
		stages = append(stages, perdure.Stage{Name: name, Handler: "wide", Input: large, DependsOn: []string{}})
	}

	run := r.startStages(append(stages, perdure.Stage{Name: "find", Handler: "find", Input: "c", DependsOn: []string{"a", "b", "c"}})...)
	equal(t, result[bool](r, run), true)

	view := r.view(run)
	equal(t, len(view.Stages), 4)
	equal(t, view.Stage("c").InputJson, `"`+large+`"`)
	equal(t, view.Stage("c").OutputJson, `"`+large+`"`)
}

func TestARefusedSpawnFailsTheAttemptAndHoldsBackItsProgress(t *testing.T) {
	r := newRig(t)
	perdure.Handle(r.worker, "careless", func(_ context.Context, task *perdure.Task, _ struct{}) (any, error) {
		_ = task.Spawn(perdure.Stage{Name: "child", Handler: "careless", DependsOn: []string{"nowhere"}})
		_ = task.SaveProgress("spawned")
		return nil, nil
	})
	r.serve()

	run := r.start("careless", nil)
	r.failure(run, perdure.CodeValidation, "nowhere")
	equal(t, r.view(run).Stage("careless").ProgressJson, "")
}

func TestAKeyThatIsNotTextFailsOnlyItsAttempt(t *testing.T) {
	r := newRig(t)
	perdure.Handle(r.worker, "badkey", func(_ context.Context, task *perdure.Task, _ struct{}) (any, error) {
		return nil, task.Set("\xff", 1)
	})
	r.serve()

	r.failure(r.start("badkey", nil), perdure.CodeValidation, "UTF-8")
}

func TestAnOutputThatIsNotTextIsRefusedRatherThanAltered(t *testing.T) {
	r := newRig(t)
	perdure.Handle(r.worker, "cut", func(_ context.Context, _ *perdure.Task, length int) (map[string][]string, error) {
		return map[string][]string{"names": {"é"[:length], `\ufffd`}}, nil
	})
	r.serve()

	r.failure(r.start("cut", 1), perdure.CodeValidation, "UTF-8")
	equal(t, result[map[string][]string](r, r.start("cut", 2))["names"][0], "é")
}

func TestTextInAnEmbeddedStructIsRefusedRatherThanAltered(t *testing.T) {
	type named struct{ Name string }
	type customer struct{ named }
	type supplier struct{ *named }

	r := newRig(t)
	for _, input := range []any{customer{named{"\xff"}}, supplier{&named{"\xff"}}} {
		_, err := r.client.Start(r.ctx, "unserved", input, nil)
		equal(t, err != nil && strings.Contains(err.Error(), "UTF-8"), true)
	}
}

func TestATaskCarriesTheTraceContextOfItsRun(t *testing.T) {
	const parent = "00-11111111111111111111111111111111-2222222222222222-01"

	r := newRig(t)
	perdure.Handle(r.worker, "traced", func(_ context.Context, task *perdure.Task, _ struct{}) (string, error) {
		return task.Traceparent + " " + task.Tracestate, nil
	})
	r.serve()

	run, err := r.client.Start(r.ctx, "traced", nil, &perdure.StartOptions{Traceparent: parent, Tracestate: "vendor=7"})
	must(t, err)
	equal(t, result[string](r, run), parent+" vendor=7")
}
