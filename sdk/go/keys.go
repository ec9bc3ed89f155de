package perdure

import (
	"context"
	"time"

	pb "perdure/perdurev1"
)

// IfOpen says what a start does if its key has an open run. The zero value means [IfOpenUse] for a start
// with a signal, and [IfOpenFail] for any other.
type IfOpen int32

// The ways to deal with a key's open run.
const (
	IfOpenFail    = IfOpen(pb.IfOpen_IF_OPEN_FAIL)    // Refuse the start with FailedPrecondition.
	IfOpenUse     = IfOpen(pb.IfOpen_IF_OPEN_USE)     // Return the open run.
	IfOpenQueue   = IfOpen(pb.IfOpen_IF_OPEN_QUEUE)   // Begin once the key's earlier runs have ended.
	IfOpenReplace = IfOpen(pb.IfOpen_IF_OPEN_REPLACE) // Cancel the key's open runs, and begin once they have ended.
)

// StartSignal is a signal that is sent in the same transaction as a start. If the run completes without
// reading it, a successor starts with the same input and gets it.
type StartSignal struct {
	Name    string
	Payload any
}

// Debounce collects a key's starts into windows, each of which has one run.
type Debounce struct {
	// Quiet begins the run once no start has come for this long. It is required.
	Quiet time.Duration

	// Longest, unless it is zero, begins the run no later than this after the window's first start.
	Longest time.Duration

	// Count, unless it is zero, begins the run at this many starts.
	Count int32

	// KeepAll gives the handler a list of the window's inputs, in order. Otherwise it gets the last.
	KeepAll bool
}

// CurrentRun returns the run with this name and key that is under way or is next, or nil if the key has
// no open run.
func (c *Client) CurrentRun(ctx context.Context, name, key string) (*Run, error) {
	response, err := send(ctx, c, c.service.GetCurrentRun, &pb.GetCurrentRunRequest{Name: name, Key: key})
	if err != nil || response.RunId == "" {
		return nil, err
	}

	return c.Run(response.RunId), nil
}

// usesKey tells whether the start has a key, or an option that needs one.
func (o *StartOptions) usesKey() bool {
	return o.Key != "" || o.IfOpen != 0 || o.Signal != nil || o.Debounce != nil
}

func (s *StartSignal) encode() (*pb.StartSignal, error) {
	if s == nil {
		return nil, nil
	}

	payload, err := encodeOptional("the signal's payload", s.Payload)
	return &pb.StartSignal{Name: s.Name, PayloadJson: payload}, err
}

func (d *Debounce) encode() *pb.Debounce {
	if d == nil {
		return nil
	}

	return &pb.Debounce{
		QuietSeconds:   d.Quiet.Seconds(),
		LongestSeconds: optionalSeconds(d.Longest),
		Count:          unlessZero(d.Count),
		KeepAll:        d.KeepAll,
	}
}
