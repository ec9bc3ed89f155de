package perdure

import (
	"strings"
	"unicode"
	"unicode/utf8"

	pb "perdure/perdurev1"
)

// DefaultStream is the stream to which [Task.Emit] writes.
const DefaultStream = "output"

// Emit is [Task.EmitTo] for [DefaultStream].
func (t *Task) Emit(value any) error { return t.EmitTo(DefaultStream, value) }

// EmitTo adds a chunk to one of the run's streams, which [Run.Stream] follows. The chunk is sent in the
// background, and is stored no later than the result. If the stage runs again, the chunks since the last
// [Task.SaveProgress] are withdrawn. EmitTo blocks only while 4 MiB of chunks are unsent.
//
// The error is a [*Failure] if the name or the value is invalid, if the chunk is over 256 KiB, or if the
// attempt would pass 1,000,000 chunks or 256 MiB. Once the attempt is stopped, it is the [StopReason].
func (t *Task) EmitTo(stream string, value any) error {
	if !isName(stream) {
		return Failf(CodeValidation, "a stream's name must have 1 to %d characters, and no control character, unlike %.300q", maxNameLength, stream)
	}

	text, err := encode("the chunk", value, maxChunkBytes)
	if err != nil {
		return err
	}
	if depthOf(text) > maxPayloadDepth {
		return Failf(CodeValidation, "the chunk is nested over %d deep", maxPayloadDepth)
	}

	return t.attempt.notes.addChunk(t.attempt.ctx, &pb.NewChunk{Stream: stream, ValueJson: text})
}

func isName(text string) bool {
	return strings.TrimSpace(text) != "" && utf8.ValidString(text) &&
		utf8.RuneCountInString(text) <= maxNameLength && !strings.ContainsFunc(text, unicode.IsControl)
}

// depthOf returns how deeply the lists and objects of valid JSON are nested.
func depthOf(text string) (deepest int) {
	depth, inString := 0, false

	for index := 0; index < len(text); index++ {
		switch letter := text[index]; {
		case letter == '\\':
			index++
		case letter == '"':
			inString = !inString
		case inString:
		case letter == '[' || letter == '{':
			depth++
			deepest = max(deepest, depth)
		case letter == ']' || letter == '}':
			depth--
		}
	}

	return deepest
}
