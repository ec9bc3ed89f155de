package perdure

import (
	"crypto/rand"
	"fmt"
	"slices"
	"strings"
)

// EveryQueue, in [WorkerOptions.Queues], stands for every queue that is not a worker's own.
const EveryQueue = "*"

const (
	ownQueuePrefix  = "worker:"
	ownQueueIDBytes = 60
)

// checkQueue checks the queue of a stage or of a handler, which is empty if it has none.
func checkQueue(name string) error {
	switch name {
	case "":
		return nil
	case EveryQueue:
		return fmt.Errorf("the queue must be one queue's name, and only a worker can list %q", EveryQueue)
	default:
		return checkQueueName(name)
	}
}

// checkWorkerQueues checks the queues that a worker is given, which leave room for its own.
func checkWorkerQueues(names []string) error {
	if len(names) >= maxQueues {
		return fmt.Errorf("a worker can be given at most %d queues, not %d", maxQueues-1, len(names))
	}

	for _, name := range names {
		if err := checkQueueName(name); err != nil {
			return err
		}
		if strings.HasPrefix(name, ownQueuePrefix) {
			return fmt.Errorf("a worker can't be given the queue %q, because names that begin with %q are workers' own", name, ownQueuePrefix)
		}
	}

	return nil
}

func checkQueueName(name string) error {
	if !isName(name) || len(name) > maxQueueBytes {
		return fmt.Errorf("a queue's name must have 1 to %d bytes, and must not be blank or have a control character, unlike %.300q", maxQueueBytes, name)
	}

	return nil
}

// distinctQueues returns each name once, in a new slice.
func distinctQueues(names []string) []string {
	return slices.Compact(slices.Sorted(slices.Values(names)))
}

// newOwnQueue names a worker's own queue. The name has a random part, because a worker that is started
// again may have the same id, but need not have the same files.
func newOwnQueue(workerID string) string {
	shortID := strings.ToValidUTF8(workerID[:min(len(workerID), ownQueueIDBytes)], "")

	random := make([]byte, 6)
	rand.Read(random)

	return fmt.Sprintf("%s%s/%x", ownQueuePrefix, shortID, random)
}
