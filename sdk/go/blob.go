package perdure

import (
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
)

const (
	blobKey       = "$blob"
	digestPattern = `sha256:[0-9a-f]{64}`
)

var wholeDigest = regexp.MustCompile(`^` + digestPattern + `$`)

// Blob refers to up to 5 GiB of bytes that the server stores. It can be anywhere in a payload, and the
// content is kept while a run, an entity or a schedule refers to it. Two blobs are equal if their contents
// are.
//
// [Task.UploadBlob] and [Client.UploadBlob] make one, and [Task.OpenBlob] and [Client.OpenBlob] read one.
type Blob struct {
	// Digest is "sha256:" and the content's SHA-256 in lowercase hex.
	Digest string

	// Size is the number of bytes.
	Size int64
}

// MarshalJSON writes the reference {"$blob": DIGEST, "size": SIZE}. It refuses the zero Blob.
func (b Blob) MarshalJSON() ([]byte, error) {
	if err := b.check(); err != nil {
		return nil, err
	}

	return fmt.Appendf(nil, `{%q:%q,"size":%d}`, blobKey, b.Digest, b.Size), nil
}

// UnmarshalJSON reads a reference, and refuses any other value but null.
func (b *Blob) UnmarshalJSON(data []byte) error {
	if string(data) == "null" {
		return nil
	}

	var fields map[string]json.RawMessage
	read := Blob{Size: -1}

	if json.Unmarshal(data, &fields) != nil || len(fields) != 2 ||
		json.Unmarshal(fields[blobKey], &read.Digest) != nil || json.Unmarshal(fields["size"], &read.Size) != nil {
		return errors.New(`expected a blob, which is {"$blob": DIGEST, "size": BYTES}`)
	}
	if err := read.check(); err != nil {
		return err
	}

	*b = read
	return nil
}

func (b Blob) check() error {
	if !wholeDigest.MatchString(b.Digest) {
		return Failf(CodeValidation, `a blob's digest is "sha256:" and 64 lowercase hex digits, not %.80q`, b.Digest)
	}
	if b.Size < 0 || b.Size > maxBlobBytes {
		return Failf(CodeValidation, "a blob's size is from 0 to %d bytes, not %d", maxBlobBytes, b.Size)
	}

	return nil
}

// partCount is at least 1, since an empty blob has one empty part.
func (b Blob) partCount() int32 { return int32(max((b.Size+blobPartBytes-1)/blobPartBytes, 1)) }

func (b Blob) partSize(index int32) int {
	return int(min(b.Size-int64(index)*blobPartBytes, blobPartBytes))
}
