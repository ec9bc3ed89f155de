package perdure

import (
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"os"
)

// blobSource is content whose digest is known, and whose parts can be read in any order. An upload needs
// both, since it begins with the digest and may have to begin again.
type blobSource struct {
	Blob
	content io.ReaderAt

	// spool is the temporary file that has a copy of a long stream, or nil.
	spool *os.File
}

// newBlobSource reads the rest of the content. The caller must close the source.
func newBlobSource(ctx context.Context, content io.Reader) (*blobSource, error) {
	source := &blobSource{}

	var err error
	if section := restOf(content); section == nil {
		err = source.copyStream(ctx, content)
	} else if section.Size() > maxBlobBytes {
		err = blobTooLarge()
	} else {
		source.content = section
		err = source.measure(ctx, section, io.Discard)
	}

	if err != nil {
		source.close()
		return nil, err
	}

	return source, nil
}

// restOf consumes content that can be read in place, such as a file, and returns what was left of it. It
// returns nil for a stream.
func restOf(content io.Reader) *io.SectionReader {
	seekable, ok := content.(interface {
		io.ReaderAt
		io.Seeker
	})
	if !ok {
		return nil
	}

	// A device, or a file that the kernel makes up, may seek without knowing its length.
	if file, ok := content.(*os.File); ok {
		if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() || info.Size() == 0 {
			return nil
		}
	}

	start, err := seekable.Seek(0, io.SeekCurrent)
	if err != nil {
		return nil
	}
	end, err := seekable.Seek(0, io.SeekEnd)
	if err != nil {
		return nil
	}

	return io.NewSectionReader(seekable, start, max(end-start, 0))
}

// copyStream keeps a stream in memory if it is shorter than a part, and otherwise in a temporary file.
func (s *blobSource) copyStream(ctx context.Context, stream io.Reader) error {
	head, err := io.ReadAll(io.LimitReader(cancellableReader{ctx, stream}, blobPartBytes))
	if err != nil {
		return err
	}

	if len(head) < blobPartBytes {
		s.content = bytes.NewReader(head)
		return s.measure(ctx, bytes.NewReader(head), io.Discard)
	}

	if s.spool, err = os.CreateTemp("", "perdure-blob-"); err != nil {
		return err
	}

	// Where an open file can be removed, a crash then leaves nothing behind.
	_ = os.Remove(s.spool.Name())

	s.content = s.spool
	return s.measure(ctx, io.MultiReader(bytes.NewReader(head), stream), s.spool)
}

// measure finds the content's digest and size, while it copies the content.
func (s *blobSource) measure(ctx context.Context, content io.Reader, copyTo io.Writer) error {
	hash := sha256.New()

	size, err := io.Copy(io.MultiWriter(hash, copyTo), io.LimitReader(cancellableReader{ctx, content}, maxBlobBytes+1))
	if err != nil {
		return err
	}
	if size > maxBlobBytes {
		return blobTooLarge()
	}

	s.Blob = Blob{Digest: digestOf(hash), Size: size}
	return nil
}

func (s *blobSource) part(index int32) ([]byte, error) {
	data := make([]byte, s.partSize(index))

	if count, err := s.content.ReadAt(data, int64(index)*blobPartBytes); count < len(data) {
		return nil, fmt.Errorf("perdure: part %d of the blob's content can no longer be read: %w", index, err)
	}

	return data, nil
}

func (s *blobSource) close() {
	if s.spool != nil {
		_ = s.spool.Close()
		_ = os.Remove(s.spool.Name())
	}
}

func blobTooLarge() *Failure {
	return Failf(CodePayloadTooLarge, "the blob is over the limit of %d bytes (5 GiB)", maxBlobBytes)
}

// cancellableReader begins no read once its context has ended.
type cancellableReader struct {
	ctx    context.Context
	reader io.Reader
}

func (r cancellableReader) Read(into []byte) (int, error) {
	if err := context.Cause(r.ctx); err != nil {
		return 0, err
	}

	return r.reader.Read(into)
}
