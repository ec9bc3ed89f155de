package perdure

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"
)

// WorkerOptions configures a [Worker]. A zero field is read from its environment variable.
type WorkerOptions struct {
	Connection

	// ID is shown to people, and need not be unique. The default is PERDURE_WORKER_ID, and then HOST:PID.
	ID string

	// Queues names the queues whose stages the worker takes, besides the stages that have no queue. It
	// may have [EveryQueue]. The default is PERDURE_QUEUES, which has spaces between the names.
	Queues []string

	// Slots is the most attempts to run at once. The default is PERDURE_SLOTS, and then 100.
	Slots int

	// Drain is how long handlers may keep running once the worker is told to stop. A negative duration
	// gives them no time. The default is PERDURE_DRAIN_SECONDS, and then 30 seconds.
	Drain time.Duration

	// Logger gets the worker's own messages, such as that the server is unreachable. The default is
	// slog's default logger.
	Logger *slog.Logger
}

// Worker leases stages from a server and runs their handlers. Give it handlers with [Handle].
type Worker struct {
	options WorkerOptions

	mu       sync.Mutex
	handlers map[string]*handler
	started  bool
}

// NewWorker returns a worker with no handlers. Its options are checked when it is run.
func NewWorker(options WorkerOptions) *Worker {
	return &Worker{options: options, handlers: map[string]*handler{}}
}

func (w *Worker) register(h *handler) {
	w.mu.Lock()
	defer w.mu.Unlock()

	if err := checkQueue(h.offer.Queue); err != nil {
		panic(fmt.Sprintf("perdure: the handler %q: %v", h.offer.Name, err))
	}

	switch name := h.offer.Name; {
	case w.started:
		panic(fmt.Sprintf("perdure: the handler %q comes after its worker was run", name))
	case w.handlers[name] != nil:
		panic(fmt.Sprintf("perdure: there are two handlers named %q", name))
	case h.slots < 0:
		panic(fmt.Sprintf("perdure: the handler %q has %d slots", name, h.slots))
	default:
		w.handlers[name] = h
	}
}

// Run serves until ctx ends, and then drains: it takes no new tasks, lets handlers keep running for the
// drain time, hands back the unfinished stages, and returns nil within five seconds more. Handlers'
// contexts have the values of ctx.
//
// Run waits for a server that is unreachable. It returns an error if the worker's options are invalid,
// or if the server refuses the worker's key or its handlers.
func (w *Worker) Run(ctx context.Context) error {
	return w.run(ctx, context.Background())
}

// RunUntilSignal is [Worker.Run] until SIGTERM or an interrupt. A second signal cuts the drain short.
func (w *Worker) RunUntilSignal() error {
	signals := make(chan os.Signal, 2)
	signal.Notify(signals, syscall.SIGTERM, os.Interrupt)
	defer signal.Stop(signals)

	drainAllowed, abortDrain := context.WithCancel(context.Background())
	defer abortDrain()

	serving, drain := context.WithCancel(drainAllowed)
	defer drain()

	go func() {
		for _, step := range []context.CancelFunc{drain, abortDrain} {
			select {
			case <-signals:
				step()
			case <-drainAllowed.Done():
			}
		}
	}()

	return w.run(serving, drainAllowed)
}

func (w *Worker) run(serving, drainAllowed context.Context) error {
	w.mu.Lock()
	w.started = true
	w.mu.Unlock()

	if len(w.handlers) == 0 {
		return errors.New("perdure: the worker has no handlers")
	}

	options, err := w.options.withDefaults()
	if err != nil {
		return err
	}

	channel, err := options.open()
	if err != nil {
		return err
	}
	defer channel.Close()

	return serve(serving, drainAllowed, options, w.handlers, channel)
}

func (o WorkerOptions) withDefaults() (WorkerOptions, error) {
	host, _ := os.Hostname()

	o.Connection = o.Connection.withDefaults()
	o.ID = cmp.Or(o.ID, os.Getenv("PERDURE_WORKER_ID"), fmt.Sprintf("%s:%d", host, os.Getpid()))
	o.Logger = cmp.Or(o.Logger, slog.Default())

	if o.Queues == nil {
		o.Queues = strings.Fields(os.Getenv("PERDURE_QUEUES"))
	}

	o.Queues = distinctQueues(o.Queues)
	if err := checkWorkerQueues(o.Queues); err != nil {
		return o, fmt.Errorf("perdure: %w", err)
	}

	if o.Slots == 0 {
		text := cmp.Or(os.Getenv("PERDURE_SLOTS"), "100")

		var err error
		if o.Slots, err = strconv.Atoi(text); err != nil {
			return o, fmt.Errorf("perdure: PERDURE_SLOTS is %q, which is not a whole number", text)
		}
	}

	if o.Slots < 1 || o.Slots > maxSlots {
		return o, fmt.Errorf("perdure: a worker has from 1 to %d slots, not %d", maxSlots, o.Slots)
	}

	if o.Drain == 0 {
		text := cmp.Or(os.Getenv("PERDURE_DRAIN_SECONDS"), "30")

		var err error
		if o.Drain, err = time.ParseDuration(text + "s"); err != nil || o.Drain < 0 || text[len(text)-1] > '9' {
			return o, fmt.Errorf("perdure: PERDURE_DRAIN_SECONDS is %q, which is not a number of seconds", text)
		}
	}

	return o, nil
}
