package perdure

import (
	"regexp"
	"slices"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"
)

const clientHoldTime = 24 * time.Hour

var blobReference = regexp.MustCompile(`"\$blob":"(` + digestPattern + `)"`)

// blobHolds are a client's holds on the blobs that it has uploaded and has yet to send. Each upload has a hold
// of its own, so that one caller's request does not end the hold of another who has the same content.
type blobHolds struct {
	mu          sync.Mutex
	oldestFirst []blobHold
}

type blobHold struct {
	digest, holder string
	began          time.Time
}

// add records a hold, and forgets those that have expired.
func (h *blobHolds) add(digest, holder string) {
	h.mu.Lock()
	defer h.mu.Unlock()

	for len(h.oldestFirst) > 0 && time.Since(h.oldestFirst[0].began) > clientHoldTime {
		h.oldestFirst = h.oldestFirst[1:]
	}

	h.oldestFirst = append(h.oldestFirst, blobHold{digest, holder, time.Now()})
}

// takeFor removes one hold for each reference in the request, and returns their holders.
func (h *blobHolds) takeFor(request proto.Message) (holders []string) {
	if h.isEmpty() {
		return nil
	}

	serialized, _ := proto.Marshal(request)
	references := blobReference.FindAllSubmatch(serialized, -1)

	h.mu.Lock()
	defer h.mu.Unlock()

	for _, reference := range references {
		digest := string(reference[1])

		if index := slices.IndexFunc(h.oldestFirst, func(hold blobHold) bool { return hold.digest == digest }); index >= 0 {
			holders = append(holders, h.oldestFirst[index].holder)
			h.oldestFirst = slices.Delete(h.oldestFirst, index, index+1)
		}
	}

	return holders
}

func (h *blobHolds) isEmpty() bool {
	h.mu.Lock()
	defer h.mu.Unlock()

	return len(h.oldestFirst) == 0
}
