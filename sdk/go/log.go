package perdure

import (
	"context"
	"log/slog"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "perdure/perdurev1"
)

// logHandler formats an attempt's log lines as the message followed by key=value pairs. It quotes
// nothing, because quoting could add Go's escapes to a secret, and the server would then fail to
// recognise and mask it.
type logHandler struct {
	notes *notesBuffer
	group string // The prefix of keys: each open group's name, followed by a dot.
	pairs string
}

func (logHandler) Enabled(context.Context, slog.Level) bool { return true }

func (h logHandler) WithGroup(name string) slog.Handler {
	if name != "" {
		h.group += name + "."
	}

	return h
}

func (h logHandler) WithAttrs(attrs []slog.Attr) slog.Handler {
	h.pairs += formatPairs(h.group, attrs...)
	return h
}

func (h logHandler) Handle(_ context.Context, record slog.Record) error {
	text := record.Message + h.pairs
	for attr := range record.Attrs {
		text += formatPairs(h.group, attr)
	}

	line := &pb.LogLine{Message: sendable(text), Level: logLevelOf(record.Level)}
	if !record.Time.IsZero() {
		line.Time = timestamppb.New(record.Time)
	}

	h.notes.addLine(line)
	return nil
}

func formatPairs(group string, attrs ...slog.Attr) (text string) {
	for _, attr := range attrs {
		switch value := attr.Value.Resolve(); {
		case value.Kind() == slog.KindGroup && attr.Key == "":
			text += formatPairs(group, value.Group()...)
		case value.Kind() == slog.KindGroup:
			text += formatPairs(group+attr.Key+".", value.Group()...)
		case attr.Key != "" || value.Any() != nil:
			text += " " + group + attr.Key + "=" + value.String()
		}
	}

	return text
}

func logLevelOf(level slog.Level) pb.LogLevel {
	switch {
	case level < slog.LevelInfo:
		return pb.LogLevel_LOG_LEVEL_DEBUG
	case level < slog.LevelWarn:
		return pb.LogLevel_LOG_LEVEL_INFO
	case level < slog.LevelError:
		return pb.LogLevel_LOG_LEVEL_WARNING
	case level < slog.LevelError+4:
		return pb.LogLevel_LOG_LEVEL_ERROR
	default:
		return pb.LogLevel_LOG_LEVEL_CRITICAL
	}
}
