package perdure_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"perdure"
)

func TestAReaderDropsTheChunksThatARetryWithdraws(t *testing.T) {
	r := newRig(t)
	seen := make(chan struct{})

	perdure.Handle(r.worker, "retold", func(_ context.Context, task *perdure.Task, _ struct{}) (any, error) {
		if task.Attempt > 1 {
			return nil, errors.Join(task.Emit("again"), task.EmitTo("aside", 1))
		}

		err := errors.Join(task.Emit("kept"), task.SaveProgress(1), task.Emit("void"))
		receive(r, seen)
		return nil, errors.Join(err, errors.New("the connection broke"))
	}, perdure.WithRetry(perdure.Retry{MaxRetries: 1, Interval: time.Millisecond}))
	r.serve()

	run := r.start("retold", nil)

	var shown []perdure.Chunk
	for chunk, err := range run.Stream(r.ctx, perdure.DefaultStream, 0) {
		must(t, err)

		if shown = slices.DeleteFunc(shown, chunk.Withdraws); !chunk.IsReset {
			shown = append(shown, chunk)
		}
		if string(chunk.Value) == `"void"` {
			close(seen)
		}
	}

	equal(t, len(shown), 2)
	equal(t, string(shown[0].Value)+string(shown[1].Value), `"kept""again"`)

	names, err := run.Streams(r.ctx)
	must(t, err)
	equal(t, fmt.Sprint(names), "[aside output]")
}

func TestAnInvalidChunkIsRefusedAtTheEmit(t *testing.T) {
	r := newRig(t)

	perdure.Handle(r.worker, "misspoken", func(_ context.Context, task *perdure.Task, _ struct{}) (found []perdure.Code, _ error) {
		nested := func(depth int) any { return json.RawMessage(strings.Repeat("[", depth) + strings.Repeat("]", depth)) }

		for _, err := range []error{
			task.Emit(strings.Repeat("x", 256<<10)),
			task.Emit(func() {}),
			task.Emit(nested(101)),
			task.EmitTo(" ", 1),
			task.EmitTo("a\nb", 1),
		} {
			if failure, ok := errors.AsType[*perdure.Failure](err); ok {
				found = append(found, failure.Code)
			}
		}

		return found, errors.Join(task.Emit(nested(100)), task.Emit(`"`+strings.Repeat("[", 101)))
	})
	r.serve()

	found := result[[]string](r, r.start("misspoken", nil))
	equal(t, strings.Join(found, " "), "PAYLOAD_TOO_LARGE"+strings.Repeat(" VALIDATION_ERROR", 4))
}

func TestAnOutageSlowsTheProducerAndLosesNoChunk(t *testing.T) {
	t.Parallel()

	const count, width, room = 80, 128 << 10, 32

	own := ownServer(t)
	r := rigWith(t, at(own.address))
	begun, down := make(chan struct{}), make(chan struct{})

	var emitted atomic.Int32
	perdure.Handle(r.worker, "flood", func(_ context.Context, task *perdure.Task, _ struct{}) (any, error) {
		close(begun)
		receive(r, down)

		for number := range count {
			if err := errors.Join(task.Emit(fmt.Sprintf("%0*d", width, number)), task.SaveProgress(number)); err != nil {
				return nil, err
			}
			emitted.Add(1)
		}
		return nil, nil
	})
	r.serve()

	run := r.start("flood", nil)
	receive(r, begun)
	own.kill()
	close(down)
	r.eventually("the buffer is full", func() bool { return emitted.Load() >= room })

	// The reader gives up while the server is away, which leaves the producer time to overrun its buffer.
	hurried, cancel := context.WithTimeout(r.ctx, 100*time.Millisecond)
	defer cancel()
	for _, err := range run.Stream(hurried, perdure.DefaultStream, 0) {
		equal(t, errors.Is(err, context.DeadlineExceeded), true)
	}
	equal(t, emitted.Load(), room)

	restarted := make(chan error, 1)
	go func() { restarted <- own.start() }()

	read := 0
	for chunk, err := range run.Stream(r.ctx, perdure.DefaultStream, 0) {
		var text string
		must(t, errors.Join(err, chunk.Decode(&text)))
		equal(t, text, fmt.Sprintf("%0*d", width, read))
		read++
	}

	must(t, receive(r, restarted))
	equal(t, read, count)
	equal(t, r.view(run).Stage("flood").ProgressJson, fmt.Sprint(count-1))
}

func TestACancelEndsAProducerThatNeverLooksAtItsContext(t *testing.T) {
	r := newRig(t)
	stopped := make(chan error, 1)

	perdure.Handle(r.worker, "endless", func(_ context.Context, task *perdure.Task, _ struct{}) (_ any, err error) {
		for err == nil {
			err = task.Emit(strings.Repeat("x", 1000))
		}
		stopped <- err
		return nil, err
	})
	r.serve()

	run := r.start("endless", nil)
	for _, err := range run.Stream(r.ctx, perdure.DefaultStream, 0) {
		must(t, err)
		break
	}

	must(t, run.Cancel(r.ctx))
	equal(t, receive(r, stopped), error(perdure.StopCancelled))
}

func TestProgressIsRefusedOnceAChunkHasBeenLostToAStop(t *testing.T) {
	r := newRig(t)
	begun, saved := make(chan struct{}), make(chan error, 1)

	perdure.Handle(r.worker, "careless", func(ctx context.Context, task *perdure.Task, _ struct{}) (any, error) {
		close(begun)
		<-ctx.Done()

		// A checkpoint that covers no refused chunk is still saved.
		err := task.SaveProgress("before")
		if err == nil {
			_ = task.Emit("lost")
			err = task.SaveProgress("after")
		}
		saved <- err
		return nil, err
	})
	drain := r.serve()

	run := r.start("careless", nil)
	receive(r, begun)
	drain()

	equal(t, receive(r, saved), error(perdure.StopShutdown))
	equal(t, r.view(run).Stage("careless").ProgressJson, `"before"`)
}

func TestSignedAddressesSendASignalAndFollowAStream(t *testing.T) {
	t.Parallel()

	probe, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	must(t, probe.Close())
	r := rigWith(t, at(ownServer(t, "--http", probe.Addr().String()).address))

	perdure.Handle(r.worker, "ask_bank", func(_ context.Context, task *perdure.Task, _ struct{}) (any, error) {
		callback, err := task.URL(perdure.Grant{Signal: "payment", ExpiresIn: time.Hour})
		if err != nil {
			return nil, err
		}

		response, err := http.Post(callback, "application/json", strings.NewReader("500"))
		if err != nil {
			return nil, err
		}
		return nil, errors.Join(response.Body.Close(), task.Emit("asked"))
	})
	r.serve()

	run := r.startStages(perdure.Stage{Name: "ask", Handler: "ask_bank"}, awaitPayment)
	equal(t, result[int](r, run), 500)

	address, err := run.URL(r.ctx, perdure.Grant{Stream: perdure.DefaultStream})
	must(t, err)
	response, err := http.Get(address)
	must(t, err)
	defer response.Body.Close()

	events, err := io.ReadAll(response.Body)
	must(t, err)
	equal(t, strings.Contains(string(events), `"value":"asked"`), true)

	_, err = run.URL(r.ctx, perdure.Grant{Signal: "paid", Stream: "output"})
	equal(t, strings.Contains(fmt.Sprint(err), "either Signal or Stream"), true)
}

func TestAHandlerLearnsThatTheServerHasNoPublicAddress(t *testing.T) {
	r := newRig(t)

	perdure.Handle(r.worker, "unaddressed", func(_ context.Context, task *perdure.Task, _ struct{}) (bool, error) {
		_, err := task.URL(perdure.Grant{Signal: "paid"})
		return status.Code(err) == codes.FailedPrecondition, nil
	})
	r.serve()

	equal(t, result[bool](r, r.start("unaddressed", nil)), true)
}
