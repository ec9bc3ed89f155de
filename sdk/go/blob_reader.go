package perdure

import (
	"context"
	"crypto/sha256"
	"fmt"
	"hash"
	"io"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "perdure/perdurev1"
)

const partsAhead = 3

// blobReader gives out a blob's parts in order. It checks the digest before it gives out the last part, so
// even a caller that reads exactly the blob's size learns of damage.
type blobReader struct {
	ctx       context.Context
	stop      func()
	transfers *blobTransfers
	blob      Blob

	hash   hash.Hash
	next   int32              // The index of the part that follows unread.
	ahead  []chan fetchedPart // The parts that have been asked for, from next on.
	unread []byte
	err    error
}

type fetchedPart struct {
	response *pb.ReadBlobPartResponse
	err      error
}

func newBlobReader(ctx context.Context, stop func(), transfers *blobTransfers, blob Blob) *blobReader {
	return &blobReader{ctx: ctx, stop: stop, transfers: transfers, blob: blob, hash: sha256.New()}
}

func (r *blobReader) Read(into []byte) (int, error) {
	if r.err == nil {
		r.err = context.Cause(r.ctx)
	}
	if r.err == nil && len(r.unread) == 0 {
		r.err = r.advance()
	}
	if r.err != nil {
		r.stop()
		return 0, r.err
	}

	count := copy(into, r.unread)
	r.unread = r.unread[count:]

	return count, nil
}

// Close ends the fetches in flight. It may be called while another goroutine reads.
func (r *blobReader) Close() error {
	r.stop()
	return nil
}

// advance waits for the next part, and checks it.
func (r *blobReader) advance() error {
	if r.next == r.blob.partCount() {
		return io.EOF
	}

	// Nothing is fetched ahead of the first part, since a caller may want no more than a header.
	for wanted := min(r.next*partsAhead+1, partsAhead+1, r.blob.partCount()-r.next); int32(len(r.ahead)) < wanted; {
		r.ahead = append(r.ahead, r.fetch(r.next+int32(len(r.ahead))))
	}

	index, part := r.next, <-r.ahead[0]
	r.next, r.ahead = r.next+1, r.ahead[1:]
	if part.err != nil {
		return part.err
	}

	data := part.response.Data
	r.hash.Write(data)

	fits := part.response.Size == r.blob.Size && len(data) == r.blob.partSize(index)
	if !fits || r.next == r.blob.partCount() && digestOf(r.hash) != r.blob.Digest {
		return status.Errorf(codes.DataLoss, "the content of blob %s does not match its digest and its size of %d", r.blob.Digest, r.blob.Size)
	}

	r.unread = data
	return nil
}

func (r *blobReader) fetch(index int32) chan fetchedPart {
	fetched := make(chan fetchedPart, 1)

	go func() {
		response, err := r.transfers.readPart(r.ctx, r.blob.Digest, index)
		fetched <- fetchedPart{response, err}
	}()

	return fetched
}

func digestOf(hash hash.Hash) string { return fmt.Sprintf("sha256:%x", hash.Sum(nil)) }
