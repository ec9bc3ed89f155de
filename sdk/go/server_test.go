package perdure_test

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"

	"perdure"
)

// patience bounds every wait. Only a failing test uses it up.
const patience = 60 * time.Second

// shared is the server of all tests that do not need their own. Such tests use distinct handler names,
// so that none gets another's tasks.
var shared *server

func TestMain(m *testing.M) {
	for _, variable := range os.Environ() {
		if name, _, _ := strings.Cut(variable, "="); strings.HasPrefix(name, "PERDURE_") {
			os.Unsetenv(name)
		}
	}

	folder, err := os.MkdirTemp("", "perdure")
	if err != nil {
		panic(err)
	}
	defer os.RemoveAll(folder)

	shared = &server{folder: folder, address: "127.0.0.1:0"}
	if err := shared.start(); err != nil {
		panic(err)
	}
	defer shared.kill()

	m.Run()
}

// server is a `perdure server` process, which keeps its database and its port when started again.
type server struct {
	folder  string
	address string
	flags   []string
	process *exec.Cmd
}

func ownServer(t *testing.T, flags ...string) *server {
	s := &server{folder: t.TempDir(), address: "127.0.0.1:0", flags: flags}
	must(t, s.start())
	t.Cleanup(s.kill)

	return s
}

func (s *server) start() error {
	s.process = exec.Command("perdure", append([]string{"server", "--listen", s.address, "--http", "off"}, s.flags...)...)
	s.process.Dir = s.folder

	log, err := s.process.StderrPipe()
	if err != nil {
		return err
	}
	if err := s.process.Start(); err != nil {
		return err
	}

	listening := regexp.MustCompile(`listening on ([\d.]+:\d+)`)

	var said []string
	for lines := bufio.NewScanner(log); lines.Scan(); said = append(said, lines.Text()) {
		if match := listening.FindStringSubmatch(lines.Text()); match != nil {
			if strings.HasSuffix(s.address, ":0") {
				s.address = match[1]
			}

			go func() {
				for lines.Scan() {
				}
			}()
			return nil
		}
	}

	return fmt.Errorf("the server did not start: %q", said)
}

func (s *server) kill() {
	_ = s.process.Process.Kill()
	_ = s.process.Wait()
}

// rig is a client and a worker on one server.
type rig struct {
	*testing.T
	ctx    context.Context
	client *perdure.Client
	worker *perdure.Worker
}

func newRig(t *testing.T) *rig {
	t.Parallel()
	return rigWith(t, at(shared.address))
}

func rigWith(t *testing.T, options perdure.WorkerOptions) *rig {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	t.Cleanup(cancel)

	client, err := perdure.NewClient(options.Connection)
	must(t, err)
	t.Cleanup(func() { client.Close() })

	if options.Drain == 0 {
		options.Drain = -1
	}
	options.Logger = slog.New(slog.NewTextHandler(t.Output(), nil))

	return &rig{T: t, ctx: ctx, client: client, worker: perdure.NewWorker(options)}
}

func at(address string) perdure.WorkerOptions {
	return perdure.WorkerOptions{Connection: perdure.Connection{Address: address}}
}

// serve runs the worker, and returns a function that drains it.
func (r *rig) serve() (drain func()) {
	ctx, cancel := context.WithCancel(context.Background())

	ended := make(chan error, 1)
	go func() { ended <- r.worker.Run(ctx) }()

	drain = sync.OnceFunc(func() {
		cancel()
		if err := <-ended; err != nil {
			r.Error(err)
		}
	})
	r.Cleanup(drain)

	return drain
}

func (r *rig) start(handler string, input any) *perdure.Run {
	r.Helper()

	run, err := r.client.Start(r.ctx, handler, input, nil)
	must(r.T, err)
	return run
}

func (r *rig) startStages(stages ...perdure.Stage) *perdure.Run {
	r.Helper()

	run, err := r.client.StartPipeline(r.ctx, perdure.Pipeline{Name: "test", Stages: stages}, nil)
	must(r.T, err)
	return run
}

func (r *rig) view(run *perdure.Run) *perdure.RunView {
	r.Helper()

	view, err := run.View(r.ctx)
	must(r.T, err)
	return view
}

// failure expects a run to fail with this code, and with a message that contains this text.
func (r *rig) failure(run *perdure.Run, code perdure.Code, text string) *perdure.RunFailedError {
	r.Helper()

	err := run.Result(r.ctx, nil)

	failed, ok := errors.AsType[*perdure.RunFailedError](err)
	if !ok || failed.Code != code || !strings.Contains(failed.Message, text) {
		r.Fatalf("got %.500v, want %s with %q", err, code, text)
	}

	return failed
}

func (r *rig) eventually(what string, holds func() bool) {
	r.Helper()

	for !holds() {
		select {
		case <-r.ctx.Done():
			r.Fatalf("it never happened that %s", what)
		case <-time.After(20 * time.Millisecond):
		}
	}
}

func result[T any](r *rig, run *perdure.Run) (value T) {
	r.Helper()

	must(r.T, run.Result(r.ctx, &value))
	return value
}

func receive[T any](r *rig, channel <-chan T) (value T) {
	r.Helper()

	select {
	case value = <-channel:
	case <-r.ctx.Done():
		r.Fatal("nothing arrived")
	}

	return value
}

func must(t *testing.T, err error) {
	t.Helper()

	if err != nil {
		t.Fatal(err)
	}
}

func equal[T comparable](t testing.TB, got, want T) {
	t.Helper()

	if got != want {
		t.Errorf("got %.500s, want %.500s", fmt.Sprint(got), fmt.Sprint(want))
	}
}

func echo[T any](_ context.Context, _ *perdure.Task, input T) (T, error) { return input, nil }
