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

// After the drain, handlers get stopTime to heed their contexts, and the server lastReportTime to
// take the results. Together they stay under five seconds.
const (
	stopTime       = 2 * time.Second
	lastReportTime = 2 * time.Second
)

// signalTime is how long an unexpected error waits for a drain to begin, since a handler may see its
// subprocess die before the worker sees the signal.
const signalTime = 50 * time.Millisecond

// session is one run of a worker.
type session struct {
	id       string
	options  WorkerOptions
	handlers map[string]*handler
	slots    *slots

	// Heartbeats go by service, so that they never queue behind a report. Lease calls have a stream to
	// themselves, so that one that ends another reaches the same server, even through a proxy.
	service pb.WorkerServiceClient
	leases  pb.WorkerServiceClient
	reports pb.WorkerServiceClient

	taking context.Context // Ends when the drain begins.
	life   context.Context // Ends when it is over.

	finished  chan *attempt // Has room for every slot.
	gathering sync.Mutex
	leftOver  *attempt // It did not fit in the last batch. gathering guards it.
	running   atomic.Int32
	leasing   atomic.Bool
	away      atomic.Bool

	mu       sync.Mutex
	attempts map[*attempt]bool
}

// serve works until serving ends, and then drains for as long as the options and patience allow.
func serve(serving, patience context.Context, options WorkerOptions, handlers map[string]*handler, channel *servers) error {
	taking, stopTaking := context.WithCancel(serving)
	life, end := context.WithCancel(context.WithoutCancel(serving))

	s := &session{
		id:       rand.Text(),
		options:  options,
		handlers: handlers,
		slots:    newSlots(options.Slots, handlers),
		service:  pb.NewWorkerServiceClient(channel),
		leases:   pb.NewWorkerServiceClient(&exchange{servers: channel, life: life}),
		reports:  pb.NewWorkerServiceClient(&exchange{servers: channel, life: life}),
		taking:   taking,
		life:     life,
		finished: make(chan *attempt, options.Slots),
		attempts: map[*attempt]bool{},
	}

	var loops sync.WaitGroup
	var refusal error

	s.leasing.Store(true)
	loops.Go(func() {
		refusal = s.leaseLoop()
		s.leasing.Store(false)
		stopTaking()
	})

	loops.Go(s.renewLoop)
	loops.Go(s.watchLoop)
	for range reportsInFlight {
		loops.Go(s.reportLoop)
	}

	<-taking.Done()
	s.drain(patience)

	end()
	loops.Wait()

	for _, a := range s.held() {
		a.close()
	}

	return refusal
}

func (s *session) held() []*attempt {
	s.mu.Lock()
	defer s.mu.Unlock()

	return slices.Collect(maps.Keys(s.attempts))
}

// admit starts the tasks of one reply, or hands them back if they crossed with the drain.
func (s *session) admit(claimed room, tasks []*pb.Task) {
	s.slots.giveBack(claimed, tasks)
	s.running.Add(int32(len(tasks)))

	for _, task := range tasks {
		if task.SameContext != nil {
			source := tasks[*task.SameContext]
			task.ValuesJson, task.SecretsJson, task.DeletedSecrets = source.ValuesJson, source.SecretsJson, source.DeletedSecrets
		}

		a := newAttempt(s.life, task)

		s.mu.Lock()
		s.attempts[a] = true
		s.mu.Unlock()

		if s.taking.Err() != nil {
			go s.finish(a, released())
		} else {
			go s.execute(a)
		}
	}
}

// execute runs an attempt's handler. The signal that begins a drain often kills the handler's
// subprocesses too, so an unexpected error during a drain hands the stage back.
func (s *session) execute(a *attempt) {
	s.handlers[a.task.Handler].execute(a.ctx, newTask(s, a), func(result *pb.Result, isUnexpected bool) {
		if isUnexpected && a.ctx.Err() == nil && !pause(s.taking, signalTime) {
			result = released()
		}
		s.finish(a, result)
	})
}

// finish queues an attempt's first result for a report.
func (s *session) finish(a *attempt, result *pb.Result) {
	if !a.settle(result) {
		return
	}

	s.running.Add(-1)
	s.sendLogBacklog(a)

	// A stage handed back while our own Lease still waits would come straight back here.
	if s.taking.Err() != nil {
		waitUntil(s.life, lastReportTime, func() bool { return !s.leasing.Load() })
	}

	select {
	case s.finished <- a:
	case <-s.life.Done():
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

func (s *session) drain(patience context.Context) {
	// A handler that has lost its lease can achieve nothing, so it does not prolong the drain.
	matters := func(a *attempt) bool {
		state := a.now()
		return state.finished || state.lease != leaseGone
	}
	settled := func() bool { return !slices.ContainsFunc(s.held(), matters) }

	waitUntil(patience, s.options.Drain, settled)

	for _, a := range s.held() {
		a.cancel(StopShutdown)
	}

	waitUntil(s.life, stopTime, func() bool { return s.running.Load() == 0 })

	for _, a := range s.held() {
		if a.isAwaited() {
			// A report would tell the server that the handler has stopped, so the lease is left to expire.
			a.lose()
		} else {
			go s.finish(a, released())
		}
	}

	if !waitUntil(s.life, lastReportTime, func() bool { return !s.leasing.Load() && settled() }) {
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

// observe passes on a call's error, and says once that the server is away, and once that it is back.
func (s *session) observe(err error) error {
	switch {
	case s.life.Err() != nil || refused(err):
	case err != nil && s.away.CompareAndSwap(false, true):
		s.options.Logger.Warn("perdure: the server is out of reach; trying again", "address", s.options.Address, "error", err)
	case err == nil && s.away.CompareAndSwap(true, false):
		s.options.Logger.Info("perdure: the server is back", "address", s.options.Address)
	}

	return err
}
