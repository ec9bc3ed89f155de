package perdure

import (
	"context"
	"crypto/rand"
	"io"
)

// UploadBlob stores the rest of the content, unless the server has it already. A file or a [bytes.Reader] is
// read in place, twice, and must not change meanwhile. Any other stream of 1 MiB or more is first copied to a
// temporary file. The content is not closed, and ctx does not interrupt a Read that blocks.
//
// The client holds the blob until the server accepts one of this client's requests that refers to it, or for a
// day. From then on the blob lasts as long as a run, an entity or a schedule refers to it.
//
// Content over 5 GiB gives a [*Failure] with [CodePayloadTooLarge]. The status is FailedPrecondition if the
// server has no blob store.
func (c *Client) UploadBlob(ctx context.Context, content io.Reader) (Blob, error) {
	ctx, stop := c.whileOpen(ctx)
	defer stop()

	source, err := newBlobSource(ctx, content)
	if err != nil {
		return Blob{}, err
	}
	defer source.close()

	holder := rand.Text()
	if err := c.blobs.upload(ctx, source, holder, clientHoldTime); err != nil {
		c.blobs.release(holder)
		return Blob{}, err
	}

	c.holds.add(source.Digest, holder)
	return source.Blob, nil
}

// OpenBlob returns a reader of the blob's content, which keeps a few MiB in memory and works for as long as ctx
// lasts. The caller must close it.
//
// The status is NotFound if the blob is not stored, and DataLoss if it is damaged. The digest is checked before
// the last part is given out, so trust what was read only once the reader has reached the end.
func (c *Client) OpenBlob(ctx context.Context, blob Blob) (io.ReadCloser, error) {
	ctx, stop := c.whileOpen(ctx)
	return c.blobs.open(ctx, stop, blob)
}
