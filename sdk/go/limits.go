package perdure

import (
	"strings"

	"google.golang.org/protobuf/proto"
)

const (
	kib = 1 << 10
	mib = 1 << 20
)

// The server's limits.
const (
	maxPayloadBytes  = 2 * mib
	maxContextBytes  = 1 * mib
	maxProgressBytes = 256 * kib
	maxLogLines      = 10_000
	maxSlots         = 10_000
	maxBatchResults  = 1_000
)

// A request may have 32 MiB, but nginx by default lets only 1 MiB through. Batches stay below that, so
// a larger request is one message with its notes.
const (
	maxMessageBytes = 22 * mib
	batchBytes      = 512 * kib
	logBatchBytes   = 192 * kib
	maxSecretBytes  = 4 * mib
)

// The server keeps half of this at most. It is left to make the cut that shows, because it masks
// secrets first and adds a marker.
const maxTextBytes = 32 * kib

// sendable makes text short enough for a request, and valid UTF-8, which protobuf insists on.
func sendable(text string) string {
	if len(text) > maxTextBytes {
		text = strings.Clone(text[:maxTextBytes])
	}

	return strings.ToValidUTF8(text, "\uFFFD")
}

// checkSendable finds what would fail a whole request before the server could name the culprit.
func checkSendable(what string, message proto.Message) error {
	data, err := proto.Marshal(message)
	if err != nil {
		return Failf(CodeValidation, "%s can't be sent: %w", what, err)
	}

	if len(data) > maxMessageBytes {
		return tooLarge(what, len(data), maxMessageBytes)
	}

	return nil
}

func tooLarge(what string, size, limit int) *Failure {
	return Failf(CodePayloadTooLarge, "%s has %d bytes, and the limit is %d", what, size, limit)
}
