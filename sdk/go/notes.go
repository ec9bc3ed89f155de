package perdure

import (
	"context"
	"maps"
	"slices"
	"sync"

	"google.golang.org/protobuf/proto"

	pb "perdure/perdurev1"
)

// notesBuffer keeps an attempt's log lines, chunks, progress and new secrets until the server has
// acknowledged them. All of these are safe to send twice.
type notesBuffer struct {
	mu sync.Mutex

	lines     []*pb.LogLine
	lineCount int32
	lineBytes int

	secrets     map[string]bool
	secretBytes int

	work workQueue

	// lostChunk is the reason for the stop that made the buffer refuse a chunk, or nil.
	lostChunk error

	// delivery is closed at the next acknowledgement. It is nil unless a handler is waiting for room.
	delivery chan struct{}
}

// notesBatch is the part of a notesBuffer that one request carries.
type notesBatch struct {
	*pb.Notes
	progress *savedProgress
}

func (n *notesBuffer) addLine(line *pb.LogLine) {
	n.mu.Lock()
	defer n.mu.Unlock()

	// One line over the limit is kept, which makes the server add its marker that lines were dropped.
	if n.lineCount > maxLogLines {
		return
	}

	n.lineCount++
	line.Number = n.lineCount

	n.lines = append(n.lines, line)
	n.lineBytes += len(line.Message)
}

func (n *notesBuffer) addSecret(text string) error {
	n.mu.Lock()
	defer n.mu.Unlock()

	if n.secrets[text] {
		return nil
	}

	if size := n.secretBytes + len(text); size > maxSecretBytes {
		return tooLarge("the list of new secrets", size, maxSecretBytes)
	}

	if n.secrets == nil {
		n.secrets = map[string]bool{}
	}

	n.secrets[text] = true
	n.secretBytes += len(text)
	return nil
}

// setProgress queues progress, unless a chunk has been lost to a stop. A retry that resumed from such
// progress would never emit that chunk.
func (n *notesBuffer) setProgress(text string) error {
	n.mu.Lock()
	defer n.mu.Unlock()

	if n.lostChunk != nil {
		return n.lostChunk
	}

	n.work.addProgress(text)
	return nil
}

// addChunk waits for room, and queues the chunk. It looks at ctx under the lock, so that no chunk is
// added once the attempt has its result.
func (n *notesBuffer) addChunk(ctx context.Context, chunk *pb.NewChunk) error {
	n.mu.Lock()
	defer n.mu.Unlock()

	for ctx.Err() == nil && n.work.weight >= maxUnsentChunkBytes {
		if n.delivery == nil {
			n.delivery = make(chan struct{})
		}
		delivery := n.delivery

		n.mu.Unlock()
		select {
		case <-delivery:
		case <-ctx.Done():
		}
		n.mu.Lock()
	}

	if ctx.Err() != nil {
		n.lostChunk = context.Cause(ctx)
		return n.lostChunk
	}

	return n.work.addChunk(chunk)
}

func (n *notesBuffer) hasChunks() bool {
	n.mu.Lock()
	defer n.mu.Unlock()

	return len(n.work.chunks) > 0
}

func (n *notesBuffer) empty() bool {
	n.mu.Lock()
	defer n.mu.Unlock()

	return len(n.lines) == 0 && len(n.secrets) == 0 && n.work.empty()
}

func (n *notesBuffer) fitInOneBatch() bool {
	n.mu.Lock()
	defer n.mu.Unlock()

	return n.lineBytes <= logBatchBytes && n.work.fitsInOneBatch()
}

// unsent returns the oldest log lines, chunks and progress that fit in a batch, and every secret. Sending
// all the secrets ensures that no text reaches the server before a secret that it contains.
func (n *notesBuffer) unsent() notesBatch {
	if n.empty() {
		return notesBatch{}
	}

	n.mu.Lock()
	defer n.mu.Unlock()

	unsent := notesBatch{Notes: &pb.Notes{SecretsJson: slices.Collect(maps.Keys(n.secrets))}}
	n.work.fill(&unsent)

	size := 0
	for _, line := range n.lines {
		if size += len(line.Message); size > logBatchBytes {
			break
		}
		unsent.Logs = append(unsent.Logs, line)
	}

	return unsent
}

// forResult returns the notes that go with the attempt's result. If heartbeats have failed to deliver
// some chunks, it counts them as sent. The server then finds them missing and runs the stage again,
// rather than accept a result whose stream has a gap.
func (n *notesBuffer) forResult() *pb.Notes {
	notes := n.unsent().Notes

	n.mu.Lock()
	defer n.mu.Unlock()

	if emitted := n.work.emitted(); int(notes.GetChunksBefore())+len(notes.GetChunks()) < emitted {
		return &pb.Notes{Logs: notes.GetLogs(), SecretsJson: notes.GetSecretsJson(), ChunksBefore: proto.Int32(int32(emitted))}
	}

	return notes
}

// markDelivered removes from the buffer what the server has acknowledged.
func (n *notesBuffer) markDelivered(sent notesBatch) {
	n.mu.Lock()
	defer n.mu.Unlock()

	for _, line := range sent.GetLogs() {
		if len(n.lines) > 0 && n.lines[0] == line {
			n.lines[0], n.lines = nil, n.lines[1:]
			n.lineBytes -= len(line.Message)
		}
	}

	for _, secret := range sent.GetSecretsJson() {
		if n.secrets[secret] {
			delete(n.secrets, secret)
			n.secretBytes -= len(secret)
		}
	}

	n.work.markDelivered(sent)

	if n.delivery != nil {
		close(n.delivery)
		n.delivery = nil
	}
}
