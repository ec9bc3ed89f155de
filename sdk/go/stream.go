package perdure

import (
	"context"
	"encoding/json"
	"iter"
	"strconv"

	pb "perdure/perdurev1"
)

// Chunk is one value that a stage has emitted, or a reset.
type Chunk struct {
	// Offset rises from chunk to chunk. Give it to [Run.Stream] to go on from here. A run's streams share
	// their offsets, so one stream may skip some.
	Offset int64

	// Stage names the stage that emitted the chunk.
	Stage string

	// Value is what was emitted. For a reset, it is the offset from which the stage's chunks are void.
	Value json.RawMessage

	// IsReset says that the stage runs again, and that some earlier chunks are void. See [Chunk.Withdraws].
	IsReset bool
}

// Decode stores the chunk's value in the value that into points to.
func (c Chunk) Decode(into any) error { return decode("the chunk", string(c.Value), into) }

// Withdraws tells whether this is a reset that makes the earlier chunk void.
func (c Chunk) Withdraws(earlier Chunk) bool {
	if !c.IsReset || c.Stage != "" && c.Stage != earlier.Stage {
		return false
	}

	first, err := strconv.ParseInt(string(c.Value), 10, 64)
	return err == nil && earlier.Offset >= first
}

// Stream yields the named stream's chunks after the given offset, which is 0 for all of them, and then
// each new chunk, until the run ends in any way. Call [Run.Result] afterwards to learn how it ended. It
// waits for as long as ctx lasts, through outages too. An error ends the sequence.
func (r *Run) Stream(ctx context.Context, name string, after int64) iter.Seq2[Chunk, error] {
	return func(yield func(Chunk, error) bool) {
		request := &pb.ReadStreamRequest{RunId: r.ID, Stream: name, After: after, WaitSeconds: longPoll.Seconds()}

		for {
			page, err := sendWithoutDeadline(ctx, r.client, r.client.streams.ReadStream, request)
			if err != nil {
				yield(Chunk{}, err)
				return
			}

			for _, each := range page.Chunks {
				if !yield(Chunk{Offset: each.Offset, Stage: each.Stage, Value: json.RawMessage(each.ValueJson), IsReset: each.IsReset}, nil) {
					return
				}
			}

			if page.Ended {
				return
			}
			request.Cursor = page.Cursor
		}
	}
}

// Streams returns the names of the streams to which the run has emitted, in order, up to 100.
func (r *Run) Streams(ctx context.Context) ([]string, error) {
	response, err := send(ctx, r.client, r.client.streams.ListStreams, &pb.ListStreamsRequest{RunId: r.ID})
	return response.GetNames(), err
}
