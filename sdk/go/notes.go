package perdure

import (
	"maps"
	"slices"
	"sync"

	pb "perdure/perdurev1"
)

// notes keeps what a handler has to tell until the server is known to have it. All of it is safe to
// send twice.
type notes struct {
	mu sync.Mutex

	lines     []*pb.LogLine
	lineCount int32
	lineBytes int

	secrets     map[string]bool
	secretBytes int

	// A pointer, so that the same progress saved again is told from the one on its way.
	progress *string
}

// parcel is the notes that one request carries.
type parcel struct {
	*pb.Notes
	progress *string
}

func (n *notes) addLine(line *pb.LogLine) {
	n.mu.Lock()
	defer n.mu.Unlock()

	// One line past the limit makes the server add its marker.
	if n.lineCount > maxLogLines {
		return
	}

	n.lineCount++
	line.Number = n.lineCount

	n.lines = append(n.lines, line)
	n.lineBytes += len(line.Message)
}

func (n *notes) addSecret(text string) error {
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

func (n *notes) setProgress(text string) {
	n.mu.Lock()
	defer n.mu.Unlock()

	n.progress = &text
}

func (n *notes) empty() bool {
	n.mu.Lock()
	defer n.mu.Unlock()

	return len(n.lines) == 0 && len(n.secrets) == 0 && n.progress == nil
}

func (n *notes) fitOneParcel() bool {
	n.mu.Lock()
	defer n.mu.Unlock()

	return n.lineBytes <= logBatchBytes
}

// unsent returns the oldest lines, the progress, and every secret, so no text gets ahead of one.
func (n *notes) unsent() parcel {
	if n.empty() {
		return parcel{}
	}

	n.mu.Lock()
	defer n.mu.Unlock()

	unsent := parcel{Notes: &pb.Notes{SecretsJson: slices.Collect(maps.Keys(n.secrets))}, progress: n.progress}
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

// delivered forgets what the server now has.
func (n *notes) delivered(sent parcel) {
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
