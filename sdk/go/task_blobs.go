package perdure

import (
	"context"
	"io"
	"time"
)

const (
	// A handler's hold must last until a payload refers to the blob, which is usually when the attempt ends.
	handlerHoldTime = 7 * 24 * time.Hour

	// handlerRetryTime limits each of a handler's calls, so that a full blob store fails the attempt.
	handlerRetryTime = time.Minute
)

// UploadBlob stores the rest of the content, as [Client.UploadBlob] does. Until a payload refers to the blob,
// it is kept for 7 days, or until the task's run is deleted. Each part is retried for a minute, and the upload
// ends when the attempt is stopped.
func (t *Task) UploadBlob(content io.Reader) (Blob, error) {
	source, err := newBlobSource(t.attempt.ctx, content)
	if err != nil {
		return Blob{}, err
	}
	defer source.close()

	if err := t.session.blobs.upload(t.attempt.ctx, source, t.RunID, handlerHoldTime); err != nil {
		return Blob{}, err
	}

	return source.Blob, nil
}

// OpenBlob returns a reader of the blob's content, as [Client.OpenBlob] does. Its reads fail once the attempt
// has been stopped or has ended.
func (t *Task) OpenBlob(blob Blob) (io.ReadCloser, error) {
	ctx, stop := context.WithCancel(t.attempt.ctx)
	return t.session.blobs.open(ctx, stop, blob)
}
