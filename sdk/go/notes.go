package perdure

import (
	"maps"
	"slices"
	"sync"

	pb "perdure/perdurev1"
)

// notesBuffer keeps an attempt's log lines, progress and new secrets until the server has acknowledged
// them. All of these are safe to send twice.
type notesBuffer struct {
	mu sync.Mutex

	lines     []*pb.LogLine
	lineCount int32
	lineBytes int

	secrets     map[string]bool
	secretBytes int

	// progress is a pointer so that markDelivered can tell the value that was sent from an equal value
	// that was saved again since.
	progress *string
}

// notesBatch is the part of a notesBuffer that one request carries.
type notesBatch struct {
	*pb.Notes
	progress *string
}

func (n *notesBuffer) addLine(line *pb.LogLine) {
	n.mu.Lock()
	defer n.mu.Unlock()

	// One line over the limit is kept, which makes the server add its marker that lines were dropped.
	if n.lineCount > maxLogLines {
		return
	}

	n.lineCount++
	line.Number = n.lineCount

	n.lines = append(n.lines, line)
	n.lineBytes += len(line.Message)
}

func (n *notesBuffer) addSecret(text string) error {
	n.mu.Lock()
	defer n.mu.Unlock()

	if n.secrets[text] {
		return nil
	}

	if size := n.secretBytes + len(text); size > maxSecretBytes {
		return tooLarge("the list of new secrets", size, maxSecretBytes)
	}

	if n.secrets == nil {
		n.secrets = map[string]bool{}
	}

	n.secrets[text] = true
	n.secretBytes += len(text)
	return nil
}

func (n *notesBuffer) setProgress(text string) {
	n.mu.Lock()
	defer n.mu.Unlock()

	n.progress = &text
}

func (n *notesBuffer) empty() bool {
	n.mu.Lock()
	defer n.mu.Unlock()

	return len(n.lines) == 0 && len(n.secrets) == 0 && n.progress == nil
}

func (n *notesBuffer) fitInOneBatch() bool {
	n.mu.Lock()
	defer n.mu.Unlock()

	return n.lineBytes <= logBatchBytes
}

// unsent returns the oldest log lines that fit in a batch, the progress, and every secret. Sending all
// the secrets ensures that no text reaches the server before a secret that it contains.
func (n *notesBuffer) unsent() notesBatch {
	if n.empty() {
		return notesBatch{}
	}

	n.mu.Lock()
	defer n.mu.Unlock()

	unsent := notesBatch{Notes: &pb.Notes{SecretsJson: slices.Collect(maps.Keys(n.secrets))}, progress: n.progress}
	if n.progress != nil {
		unsent.ProgressJson = *n.progress
	}

	size := 0
	for _, line := range n.lines {
		if size += len(line.Message); size > logBatchBytes {
			break
		}
		unsent.Logs = append(unsent.Logs, line)
	}

	return unsent
}

// markDelivered removes from the buffer what the server has acknowledged.
func (n *notesBuffer) markDelivered(sent notesBatch) {
	n.mu.Lock()
	defer n.mu.Unlock()

	for _, line := range sent.GetLogs() {
		if len(n.lines) > 0 && n.lines[0] == line {
			n.lines[0], n.lines = nil, n.lines[1:]
			n.lineBytes -= len(line.Message)
		}
	}

	for _, secret := range sent.GetSecretsJson() {
		if n.secrets[secret] {
			delete(n.secrets, secret)
			n.secretBytes -= len(secret)
		}
	}

	if n.progress == sent.progress {
		n.progress = nil
	}
}
