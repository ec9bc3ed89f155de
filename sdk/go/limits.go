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
	maxChunkBytes    = 256 * kib
	maxEmittedBytes  = 256 * mib
	maxChunks        = 1_000_000
	maxPayloadDepth  = 100
	maxNameLength    = 255
	maxLogLines      = 10_000
	maxSlots         = 10_000
	maxBatchResults  = 1_000
	maxQueues        = 100
	maxQueueBytes    = 100

	maxBlobBytes  int64 = 5 << 30
	blobPartBytes       = 1 * mib
)

// The server accepts requests of up to 32 MiB, but nginx by default accepts only 1 MiB. Batches stay
// below 1 MiB, so a larger request always contains a single result or spawn, with that attempt's log
// lines, chunks, progress and secrets.
const (
	maxMessageBytes = 22 * mib
	batchBytes      = 512 * kib
	logBatchBytes   = 192 * kib
	chunkBatchBytes = 256 * kib
	maxSecretBytes  = 4 * mib
)

// A handler that emits waits while maxUnsentChunkBytes are unacknowledged. Each chunk counts as
// chunkOverheadBytes more than its text.
const (
	maxUnsentChunkBytes = 4 * mib
	chunkOverheadBytes  = 128
)

// maxTextBytes is the length at which the worker truncates a log line or an error's text. It is at
// least twice what the server keeps, so that the visible cut is the server's. The server masks secrets
// before it truncates, and marks the cut.
const maxTextBytes = 32 * kib

// sendable makes text short enough for a request, and valid UTF-8, which protobuf insists on.
func sendable(text string) string {
	if len(text) > maxTextBytes {
		text = strings.Clone(text[:maxTextBytes])
	}

	return strings.ToValidUTF8(text, "\uFFFD")
}

// checkSendable returns a *Failure if the message cannot be serialized or is too large. Either would
// fail a whole request before the server could say which part was at fault.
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
