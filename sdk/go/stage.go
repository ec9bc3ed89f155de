package perdure

import (
	"fmt"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"

	pb "perdure/perdurev1"
)

// Stage is one unit of work in a run. It has a Handler, or else one of Approval, WaitForSignal and
// Sleep. An option that is left zero takes the handler's default.
type Stage struct {
	// Name is unique within the run.
	Name    string
	Handler string
	Input   any

	// DependsOn names the stages to wait for. Nil waits for every stage before this one, and an
	// empty slice for none.
	DependsOn []string

	// RunIfFailed runs the stage once its dependencies have ended, even if they failed.
	RunIfFailed bool

	// ContinueOnFailure lets the stages that depend on this stage run even if it fails.
	ContinueOnFailure bool

	// Timeout limits one attempt, and ProgressTimeout the time between its calls of SaveProgress.
	Timeout         time.Duration
	ProgressTimeout time.Duration

	Retry *Retry
	Poll  *Poll

	// Queue sends the stage only to workers that list that queue. See also [Task.WorkerQueue].
	Queue string

	// Priority orders ready stages, highest first. Nil means the pipeline's priority.
	Priority *int32
	Labels   map[string]string

	// Event marks the stage as an event, which takes no input.
	Event bool

	Approval      *Approval
	WaitForSignal *SignalWait
	Sleep         time.Duration
}

// Approval is a wait for a person's decision, which becomes the stage's output. Set it in a [Stage], or
// return it from a handler in place of an output.
type Approval struct {
	Message string

	// Timeout fails the stage with CodeTimeout. Zero waits for ever.
	Timeout time.Duration
}

// SignalWait is a wait for one signal, whose payload becomes the stage's output.
type SignalWait struct {
	// Signal defaults to the stage's name.
	Signal string

	// Timeout fails the stage with CodeTimeout. Zero waits for ever.
	Timeout time.Duration
}

// Retry says when a failed stage runs again.
type Retry struct {
	// MaxRetries is how many times the stage may run again after its first failure. Zero means never,
	// and overrides the handler's default.
	MaxRetries int32

	// Interval is the base delay. The default is a second.
	Interval time.Duration
	Backoff  Backoff

	// MaxInterval caps a delay. The default is the larger of five minutes and 30 intervals.
	MaxInterval time.Duration

	// NoJitter keeps delays exact. Otherwise they vary by 20%.
	NoJitter bool

	// On, unless it is empty, retries only failures that have one of these codes.
	On []Code
}

// Backoff is how the delay between retries grows.
type Backoff int32

// The kinds of backoff. Exponential is the default.
const (
	BackoffExponential = Backoff(pb.Backoff_BACKOFF_UNSPECIFIED)
	BackoffFixed       = Backoff(pb.Backoff_BACKOFF_FIXED)
	BackoffLinear      = Backoff(pb.Backoff_BACKOFF_LINEAR)
)

// Poll runs a handler again and again until its output meets a condition.
type Poll struct {
	// Path selects the value to check within the output. It is dotted, and numbers index arrays. Empty
	// selects the whole output.
	Path string

	// Equals is what the value must equal. Numbers are compared by value, and anything else as text,
	// ignoring case. If Equals is empty, any value meets the condition except null, false, a blank
	// string, [] and {}.
	Equals string

	// Interval defaults to ten seconds, and Timeout to five minutes.
	Interval time.Duration
	Timeout  time.Duration

	// MinAttempts is how many attempts must succeed before the condition is checked.
	MinAttempts int32
}

func encodeStages(stages []Stage) ([]*pb.Stage, error) {
	encoded := make([]*pb.Stage, len(stages))

	for index, stage := range stages {
		var err error
		if encoded[index], err = stage.encode(); err != nil {
			return nil, fmt.Errorf("the stage %q: %w", stage.Name, err)
		}
	}

	return encoded, nil
}

func (s Stage) encode() (*pb.Stage, error) {
	input, err := encodeOptional("the input", s.Input)
	if err != nil {
		return nil, err
	}

	if err := checkQueue(s.Queue); err != nil {
		return nil, Failf(CodeValidation, "%w", err)
	}

	stage := &pb.Stage{
		Name:                   s.Name,
		Handler:                s.Handler,
		InputJson:              input,
		RunIfFailed:            s.RunIfFailed,
		ContinueOnFailure:      s.ContinueOnFailure,
		TimeoutSeconds:         optionalSeconds(s.Timeout),
		ProgressTimeoutSeconds: optionalSeconds(s.ProgressTimeout),
		Retry:                  s.Retry.encode(),
		Poll:                   s.Poll.encode(),
		Queue:                  s.Queue,
		Priority:               s.Priority,
		Labels:                 s.Labels,
		Event:                  s.Event,
	}

	if s.DependsOn != nil {
		stage.DependsOn = &structpb.ListValue{}
		for _, name := range s.DependsOn {
			stage.DependsOn.Values = append(stage.DependsOn.Values, structpb.NewStringValue(name))
		}
	}

	switch {
	case s.Approval != nil && s.WaitForSignal != nil, s.Sleep != 0 && (s.Approval != nil || s.WaitForSignal != nil):
		return nil, Failf(CodeValidation, "it has more than one of Approval, WaitForSignal and Sleep")
	case s.Approval != nil:
		stage.Wait = &pb.Stage_Approval{Approval: s.Approval.encode()}
	case s.WaitForSignal != nil:
		wait := &pb.SignalWait{Signal: s.WaitForSignal.Signal, TimeoutSeconds: optionalSeconds(s.WaitForSignal.Timeout)}
		stage.Wait = &pb.Stage_WaitForSignal{WaitForSignal: wait}
	case s.Sleep != 0:
		stage.Wait = &pb.Stage_SleepSeconds{SleepSeconds: s.Sleep.Seconds()}
	}

	// The copy shares no map with the caller, who may change it before the stage is sent.
	return proto.CloneOf(stage), checkSendable("it", stage)
}

func (a *Approval) encode() *pb.Approval {
	return &pb.Approval{Message: sendable(a.Message), TimeoutSeconds: optionalSeconds(a.Timeout)}
}

func (r *Retry) encode() *pb.Retry {
	if r == nil {
		return nil
	}

	retry := &pb.Retry{
		MaxRetries:         new(r.MaxRetries),
		IntervalSeconds:    optionalSeconds(r.Interval),
		Backoff:            pb.Backoff(r.Backoff),
		MaxIntervalSeconds: optionalSeconds(r.MaxInterval),
		Jitter:             new(!r.NoJitter),
	}

	for _, code := range r.On {
		retry.On = append(retry.On, string(code))
	}

	return retry
}

func (p *Poll) encode() *pb.Poll {
	if p == nil {
		return nil
	}

	return &pb.Poll{
		Path:            unlessZero(p.Path),
		Equals:          unlessZero(p.Equals),
		IntervalSeconds: optionalSeconds(p.Interval),
		TimeoutSeconds:  optionalSeconds(p.Timeout),
		MinAttempts:     unlessZero(p.MinAttempts),
	}
}
