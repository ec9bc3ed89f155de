package perdure

import (
	"context"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "perdure/perdurev1"
)

const (
	// A server refuses a connection that has more parts than these in flight.
	writesAtOnce = 3
	readsAtOnce  = 8

	uploadTries = 3
	finishWait  = 10 * time.Second

	// tidyingTime limits a call that only tidies up. What it would have ended expires by itself.
	tidyingTime = 2 * time.Second
)

// blobTransfers makes one connection's calls to BlobService.
type blobTransfers struct {
	service pb.BlobServiceClient

	// retryTime is how long one call is retried if its context has no deadline.
	retryTime time.Duration

	// Each of these has an element for every part in flight.
	writes, reads chan struct{}
}

func newBlobTransfers(channel grpc.ClientConnInterface, retryTime time.Duration) *blobTransfers {
	return &blobTransfers{
		service:   pb.NewBlobServiceClient(channel),
		retryTime: retryTime,
		writes:    make(chan struct{}, writesAtOnce),
		reads:     make(chan struct{}, readsAtOnce),
	}
}

// upload puts a hold on the content, and sends it unless the server has it.
func (t *blobTransfers) upload(ctx context.Context, source *blobSource, holder string, hold time.Duration) error {
	request := &pb.BeginBlobRequest{Digest: source.Digest, Size: source.Size, Holder: holder, HoldSeconds: hold.Seconds()}

	for try := 1; ; try++ {
		begun, err := callWithin(ctx, t.retryTime, t.service.BeginBlob, request)
		if err != nil || begun.UploadId == "" {
			return err
		}

		if err = t.writeParts(ctx, source, begun.UploadId); err == nil {
			err = t.finish(ctx, begun.UploadId)
		}
		if err == nil {
			return nil
		}

		// An upload is not found if another of the same blob has replaced it, or if a restore has lost it.
		if status.Code(err) != codes.NotFound || try == uploadTries {
			tidy(t.service.CancelBlob, &pb.CancelBlobRequest{UploadId: begun.UploadId})
			return err
		}
	}
}

// writeParts sends several parts at a time, and stops them all at the first error.
func (t *blobTransfers) writeParts(ctx context.Context, source *blobSource, uploadID string) error {
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)

	var writers sync.WaitGroup
	var taken atomic.Int32

	for range min(writesAtOnce, source.partCount()) {
		writers.Go(func() {
			for index := taken.Add(1) - 1; index < source.partCount() && ctx.Err() == nil; index = taken.Add(1) - 1 {
				if err := t.writePart(ctx, source, uploadID, index); err != nil {
					stop(err)
				}
			}
		})
	}

	writers.Wait()
	return context.Cause(ctx)
}

func (t *blobTransfers) writePart(ctx context.Context, source *blobSource, uploadID string, index int32) error {
	if err := awaitRoom(ctx, t.writes); err != nil {
		return err
	}
	defer func() { <-t.writes }()

	data, err := source.part(index)
	if err != nil {
		return err
	}

	_, err = callWithin(ctx, t.retryTime, t.service.WriteBlobPart, &pb.WriteBlobPartRequest{UploadId: uploadID, Index: index, Data: data})
	return err
}

func (t *blobTransfers) finish(ctx context.Context, uploadID string) error {
	request := &pb.FinishBlobRequest{UploadId: uploadID, WaitSeconds: finishWait.Seconds()}

	for {
		response, err := callWithin(ctx, t.retryTime+finishWait, t.service.FinishBlob, request)
		if err != nil || response.Stored {
			return err
		}
	}
}

func (t *blobTransfers) release(holder string) {
	tidy(t.service.ReleaseBlobs, &pb.ReleaseBlobsRequest{Holder: holder})
}

func (t *blobTransfers) readPart(ctx context.Context, digest string, index int32) (*pb.ReadBlobPartResponse, error) {
	if err := awaitRoom(ctx, t.reads); err != nil {
		return nil, err
	}
	defer func() { <-t.reads }()

	return callWithin(ctx, t.retryTime, t.service.ReadBlobPart, &pb.ReadBlobPartRequest{Digest: digest, Index: index})
}

// open fetches a blob's first part, so that a blob which can't be read is an error at once. The reader calls
// stop when it is done, which must end ctx.
func (t *blobTransfers) open(ctx context.Context, stop func(), blob Blob) (io.ReadCloser, error) {
	reader := newBlobReader(ctx, stop, t, blob)

	err := blob.check()
	if err == nil {
		err = reader.advance()
	}
	if err != nil {
		stop()
		return nil, err
	}

	return reader, nil
}

func awaitRoom(ctx context.Context, inFlight chan<- struct{}) error {
	select {
	case inFlight <- struct{}{}:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// tidy makes a call whose failure does no harm. It does so even if the caller's context has ended.
func tidy[Request, Response any](method unary[Request, Response], request Request) {
	_, _ = callWithin(context.Background(), tidyingTime, method, request)
}
