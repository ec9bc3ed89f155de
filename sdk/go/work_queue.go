package perdure

import (
	"slices"

	"google.golang.org/protobuf/proto"

	pb "perdure/perdurev1"
)

// workQueue keeps an attempt's unacknowledged chunks and progress in the order in which the handler
// produced them, because a retry withdraws the chunks that the server got after the last progress. The
// lock of its notesBuffer guards it.
type workQueue struct {
	chunks []*pb.NewChunk
	weight int // The total weight of chunks.

	delivered    int // How many chunks the server has acknowledged.
	emittedBytes int

	// progress has the oldest unacknowledged progress and the newest. If only the newest were kept, none
	// would ever be sent for a handler that stays ahead of the server.
	progress []*savedProgress
}

type savedProgress struct {
	text         string
	chunksBefore int
}

// weightOf estimates the memory that a chunk takes.
func weightOf(chunk *pb.NewChunk) int {
	return len(chunk.Stream) + len(chunk.ValueJson) + chunkOverheadBytes
}

func (q *workQueue) emitted() int { return q.delivered + len(q.chunks) }

func (q *workQueue) empty() bool { return len(q.chunks) == 0 && len(q.progress) == 0 }

func (q *workQueue) addChunk(chunk *pb.NewChunk) error {
	if q.emitted() == maxChunks {
		return Failf(CodePayloadTooLarge, "the attempt has emitted %d chunks, which is the limit", maxChunks)
	}

	size := q.emittedBytes + len(chunk.ValueJson)
	if size > maxEmittedBytes {
		return tooLarge("all that the attempt has emitted", size, maxEmittedBytes)
	}

	q.chunks, q.weight, q.emittedBytes = append(q.chunks, chunk), q.weight+weightOf(chunk), size
	return nil
}

func (q *workQueue) addProgress(text string) {
	q.progress = append(q.progress[:min(len(q.progress), 1)], &savedProgress{text, q.emitted()})
}

// next returns how many chunks the next batch has, and the progress that follows them, if any.
func (q *workQueue) next() (count int, progress *savedProgress) {
	for weight := 0; count < len(q.chunks); count++ {
		if weight += weightOf(q.chunks[count]); weight > chunkBatchBytes && count > 0 {
			break
		}
	}

	for _, saved := range slices.Backward(q.progress) {
		if saved.chunksBefore <= q.delivered+count {
			return saved.chunksBefore - q.delivered, saved
		}
	}

	return count, nil
}

// fitsInOneBatch tells whether the next batch has every chunk, and so also the newest progress.
func (q *workQueue) fitsInOneBatch() bool {
	count, _ := q.next()
	return count == len(q.chunks)
}

// fill adds the next chunks and progress to a batch.
func (q *workQueue) fill(batch *notesBatch) {
	count, progress := q.next()

	batch.Chunks, batch.progress = slices.Clone(q.chunks[:count]), progress
	if progress != nil {
		batch.ProgressJson = progress.text
	}
	if progress != nil || q.emitted() > 0 {
		batch.ChunksBefore = proto.Int32(int32(q.delivered))
	}
}

// markDelivered removes what the server has acknowledged. Two batches in flight may overlap.
func (q *workQueue) markDelivered(sent notesBatch) {
	for end := int(sent.GetChunksBefore()) + len(sent.GetChunks()); q.delivered < end; q.delivered++ {
		q.weight -= weightOf(q.chunks[0])
		q.chunks[0], q.chunks = nil, q.chunks[1:]
	}

	q.progress = slices.DeleteFunc(q.progress[slices.Index(q.progress, sent.progress)+1:], func(saved *savedProgress) bool {
		return saved.chunksBefore < q.delivered
	})
}
