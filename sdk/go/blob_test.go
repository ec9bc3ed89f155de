package perdure_test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/iotest"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"perdure"
	pb "perdure/perdurev1"
)

const mib = 1 << 20

func (r *rig) upload(content io.Reader) perdure.Blob {
	r.Helper()

	blob, err := r.client.UploadBlob(r.ctx, content)
	must(r.T, err)
	return blob
}

func (r *rig) read(blob perdure.Blob) ([]byte, error) {
	content, err := r.client.OpenBlob(r.ctx, blob)
	if err != nil {
		return nil, err
	}
	defer content.Close()

	return io.ReadAll(content)
}

func (r *rig) awaitDeletion(run *perdure.Run, blob perdure.Blob) {
	r.Helper()

	must(r.T, run.Cancel(r.ctx))
	_, err := pb.NewRunServiceClient(r.client.Channel()).DeleteRun(r.ctx, &pb.DeleteRunRequest{RunId: run.ID})
	must(r.T, err)

	r.eventually("the blob was deleted", func() bool {
		_, err := r.read(blob)
		return status.Code(err) == codes.NotFound
	})
}

// hookedFile calls a function before each read at an offset.
type hookedFile struct {
	*bytes.Reader
	hook func(offset int64, length int)
}

func (f hookedFile) ReadAt(into []byte, offset int64) (int, error) {
	f.hook(offset, len(into))
	return f.Reader.ReadAt(into, offset)
}

type endlessStream struct{ onRead func() }

func (s endlessStream) Read(into []byte) (int, error) {
	s.onRead()
	return len(into), nil
}

func TestOnlyAReferenceIsABlob(t *testing.T) {
	digest := "sha256:" + strings.Repeat("a", 64)

	for _, text := range []string{
		`"text"`, `{}`, `{"$blob": "sha256:a", "size": 1}`, `{"$blob": "` + digest + `", "size": null}`,
		`{"$blob": "` + digest + `", "size": -1}`, `{"$blob": "` + digest + `", "size": 1, "more": 1}`,
	} {
		if json.Unmarshal([]byte(text), new(perdure.Blob)) == nil {
			t.Errorf("%s was taken for a blob", text)
		}
	}

	if _, err := json.Marshal(perdure.Blob{}); err == nil {
		t.Error("the zero Blob was encoded")
	}
}

func TestABlobIsTheRestOfItsContent(t *testing.T) {
	r := newRig(t)

	content := strings.NewReader("skipped, kept")
	_, err := content.Seek(9, io.SeekStart)
	must(t, err)

	reader, err := r.client.OpenBlob(r.ctx, r.upload(content))
	must(t, err)
	defer reader.Close()

	must(t, iotest.TestReader(reader, []byte("kept")))
}

func TestEachUploadIsHeldUntilARequestIsAccepted(t *testing.T) {
	r := newRig(t)

	blob := r.upload(strings.NewReader("held twice"))
	equal(t, r.upload(strings.NewReader("held twice")), blob)

	_, err := r.client.Run("missing").Signal(r.ctx, perdure.Signal{Name: "refused", Payload: blob})
	equal(t, status.Code(err), codes.NotFound)

	marker := r.upload(strings.NewReader("held once"))
	r.awaitDeletion(r.start("unserved", []perdure.Blob{blob, marker}), marker)

	r.awaitDeletion(r.start("unserved", map[string]any{"blob": blob}), blob)
}

func TestContentOverTheLimitIsRefused(t *testing.T) {
	r := newRig(t)

	file, err := os.Create(filepath.Join(t.TempDir(), "sparse"))
	must(t, err)
	defer file.Close()
	must(t, file.Truncate(5<<30+1))

	perdure.Handle(r.worker, "upload_too_much", func(_ context.Context, task *perdure.Task, _ struct{}) (perdure.Blob, error) {
		return task.UploadBlob(file)
	})
	r.serve()
	r.failure(r.start("upload_too_much", nil), perdure.CodePayloadTooLarge, "5 GiB")

	_, err = r.client.Start(r.ctx, "unserved", strings.Repeat("x", 2*mib), nil)
	equal(t, strings.HasSuffix(err.Error(), "send large data as a Blob"), true)
}

func TestAContextEndsAnUploadOrARead(t *testing.T) {
	r := newRig(t)

	ctx, cancel := context.WithCancel(r.ctx)
	_, err := r.client.UploadBlob(ctx, endlessStream{cancel})
	equal(t, errors.Is(err, context.Canceled), true)

	ctx, cancel = context.WithCancel(r.ctx)
	reader, err := r.client.OpenBlob(ctx, r.upload(strings.NewReader("never read")))
	must(t, err)
	defer reader.Close()

	cancel()
	_, err = io.ReadAll(reader)
	equal(t, errors.Is(err, context.Canceled), true)
}

func TestAnUploadThatFailsLeavesNoParts(t *testing.T) {
	t.Parallel()

	store := t.TempDir()
	r := rigWith(t, at(ownServer(t, "--blobs", store).address))

	hasParts := func() bool {
		parts, _ := filepath.Glob(filepath.Join(store, "*", "*"))
		return len(parts) > 0
	}

	ctx, cancel := context.WithCancel(r.ctx)
	defer cancel()

	// Three parts go at a time, so one has been stored when the fourth is read.
	var hadParts bool
	_, err := r.client.UploadBlob(ctx, hookedFile{bytes.NewReader(make([]byte, 4*mib)), func(offset int64, length int) {
		if offset == 3*mib && length == mib {
			hadParts = hasParts()
			cancel()
		}
	}})

	equal(t, errors.Is(err, context.Canceled), true)
	equal(t, hadParts, true)
	r.eventually("the parts were deleted", func() bool { return !hasParts() })
}
