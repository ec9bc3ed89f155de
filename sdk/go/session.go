package perdure

import (
	"context"
	"crypto/rand"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	pb "perdure/perdurev1"
)

// When the drain time is over, handlers get stopTime to return after their contexts are cancelled, and
// the server gets lastReportTime to accept their results. Together these stay under five seconds.
const (
	stopTime       = 2 * time.Second
	lastReportTime = 2 * time.Second
)

// signalTime is how long the report of an unexpected error waits to see whether a drain begins. A
// handler may see its subprocess die from a signal before the worker sees that signal.
const signalTime = 50 * time.Millisecond

// session is the state of one call of [Worker.Run].
type session struct {
	id       string
	options  WorkerOptions
	ownQueue string
	handlers map[string]*handler
	slots    *slots

	// WorkerService has three clients. service makes unary calls, so that a heartbeat never queues
	// behind a report. leases has a batch stream to itself, because the worker ends its waiting Lease
	// call by sending another, and both must reach the same server, even through a proxy. reports has
	// a second batch stream.
	service pb.WorkerServiceClient
	leases  pb.WorkerServiceClient
	reports pb.WorkerServiceClient

	web   pb.WebServiceClient
	blobs *blobTransfers

	accepting context.Context // Ends when the drain begins.
	lifetime  context.Context // Ends when the drain is over.

	finished    chan *attempt // Attempts to report. Its buffer has room for one for each slot.
	batching    sync.Mutex
	leftOver    *attempt // An attempt that did not fit in the last batch. Guarded by batching.
	running     atomic.Int32
	leasing     atomic.Bool
	unreachable atomic.Bool

	mu       sync.Mutex
	attempts map[*attempt]bool
}

// serve runs tasks until the context named serving ends, and then drains. The drain ends after
// options.Drain, or sooner if the context drainAllowed ends.
func serve(serving, drainAllowed context.Context, options WorkerOptions, handlers map[string]*handler, channel *servers) error {
	accepting, stopAccepting := context.WithCancel(serving)
	lifetime, end := context.WithCancel(context.WithoutCancel(serving))

	s := &session{
		id:        rand.Text(),
		options:   options,
		ownQueue:  newOwnQueue(options.ID),
		handlers:  handlers,
		slots:     newSlots(options.Slots, handlers),
		service:   pb.NewWorkerServiceClient(channel),
		leases:    pb.NewWorkerServiceClient(&batchChannel{servers: channel, lifetime: lifetime}),
		reports:   pb.NewWorkerServiceClient(&batchChannel{servers: channel, lifetime: lifetime}),
		web:       pb.NewWebServiceClient(channel),
		blobs:     newBlobTransfers(channel, handlerRetryTime),
		accepting: accepting,
		lifetime:  lifetime,
		finished:  make(chan *attempt, options.Slots),
		attempts:  map[*attempt]bool{},
	}

	var loops sync.WaitGroup
	var refusal error

	s.leasing.Store(true)
	loops.Go(func() {
		refusal = s.leaseLoop()
		s.leasing.Store(false)
		stopAccepting()
	})

	loops.Go(s.renewLoop)
	loops.Go(s.watchLoop)
	for range reportsInFlight {
		loops.Go(s.reportLoop)
	}

	<-accepting.Done()
	s.drain(drainAllowed)

	end()
	loops.Wait()

	for _, a := range s.held() {
		a.close()
	}

	return refusal
}

// held returns every attempt whose result the server has yet to answer, even if its lease is lost.
func (s *session) held() []*attempt {
	s.mu.Lock()
	defer s.mu.Unlock()

	return slices.Collect(maps.Keys(s.attempts))
}

// admit starts the tasks of one reply, and frees the reserved slots that they do not fill. If the drain
// began while the reply was on its way, it hands them back instead.
func (s *session) admit(claimed slotCount, tasks []*pb.Task) {
	s.slots.unclaim(claimed, tasks)
	s.running.Add(int32(len(tasks)))

	for _, task := range tasks {
		if task.SameContext != nil {
			source := tasks[*task.SameContext]
			task.ValuesJson, task.SecretsJson, task.DeletedSecrets = source.ValuesJson, source.SecretsJson, source.DeletedSecrets
		}

		a := newAttempt(s.lifetime, task)

		s.mu.Lock()
		s.attempts[a] = true
		s.mu.Unlock()

		if s.accepting.Err() != nil {
			go s.finish(a, released())
		} else {
			go s.execute(a)
		}
	}
}

// execute runs an attempt's handler. The signal that begins a drain often kills the handler's
// subprocesses too, so an unexpected error during a drain hands the stage back rather than failing it.
func (s *session) execute(a *attempt) {
	began := time.Now()

	s.handlers[a.task.Handler].execute(a.ctx, newTask(s, a), func(result *pb.Result, isUnexpected bool) {
		result.BusySeconds = time.Since(began).Seconds()

		if isUnexpected && a.ctx.Err() == nil && !pause(s.accepting, signalTime) {
			result = released()
		}
		s.finish(a, result)
	})
}

// finish queues the attempt's result to be reported, unless the attempt already has a result.
func (s *session) finish(a *attempt, result *pb.Result) {
	if !a.setResult(result) {
		return
	}

	s.running.Add(-1)
	s.sendBacklog(a)

	// During a drain, wait for this worker's own Lease call to end. Otherwise the server could answer
	// that call with the very stage that this worker is handing back.
	if s.accepting.Err() != nil {
		waitUntil(s.lifetime, lastReportTime, func() bool { return !s.leasing.Load() })
	}

	select {
	case s.finished <- a:
	case <-s.lifetime.Done():
	}
}

func (s *session) forget(attempts []*attempt) {
	s.mu.Lock()
	defer s.mu.Unlock()

	for _, a := range attempts {
		a.close()
		delete(s.attempts, a)
	}
}

func (s *session) drain(drainAllowed context.Context) {
	// The server would not accept the result of a handler that has lost its lease, so the drain does
	// not wait for such a handler.
	matters := func(a *attempt) bool {
		state := a.currentState()
		return state.finished || state.lease != leaseGone
	}
	settled := func() bool { return !slices.ContainsFunc(s.held(), matters) }

	waitUntil(drainAllowed, s.options.Drain, settled)

	for _, a := range s.held() {
		a.cancel(StopShutdown)
	}

	waitUntil(s.lifetime, stopTime, func() bool { return s.running.Load() == 0 })

	for _, a := range s.held() {
		if a.isAwaited() {
			// The server is waiting for this handler to stop, and a report would wrongly say that it
			// has. Let the lease expire instead.
			a.loseLease()
		} else {
			go s.finish(a, released())
		}
	}

	if !waitUntil(s.lifetime, lastReportTime, func() bool { return !s.leasing.Load() && settled() }) {
		s.options.Logger.Warn("perdure: stopping without the server's answer; any leases will expire", "attempts", len(s.held()))
	}
}

func waitUntil(ctx context.Context, limit time.Duration, done func() bool) bool {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()

	for !done() {
		if !pause(ctx, 10*time.Millisecond) {
			return false
		}
	}

	return true
}

// logConnectivity returns a call's error unchanged. It logs once when the server becomes unreachable,
// and once when the server is back.
func (s *session) logConnectivity(err error) error {
	switch {
	case s.lifetime.Err() != nil || refused(err):
	case err != nil && s.unreachable.CompareAndSwap(false, true):
		s.options.Logger.Warn("perdure: the server is out of reach; trying again", "address", s.options.Address, "error", err)
	case err == nil && s.unreachable.CompareAndSwap(true, false):
		s.options.Logger.Info("perdure: the server is back", "address", s.options.Address)
	}

	return err
}
