package perdure

import (
	"fmt"
	"maps"
	"slices"

	pb "perdure/perdurev1"
)

// contextWrite is a handler's latest write to one key of the run's context.
type contextWrite struct {
	text   string // Empty for a deletion.
	secret bool
}

// Get decodes a value or a secret of the run's context, and tells whether the key is there. It sees
// the context as it was when the attempt began, with the handler's own writes.
func (t *Task) Get(key string, into any) (found bool, err error) {
	t.mu.Lock()
	text := t.lookUp(key).text
	t.mu.Unlock()

	if text == "" {
		return false, nil
	}

	return true, decode(fmt.Sprintf("the context's %q", key), text, into)
}

// Keys lists the keys that [Task.Get] finds, in order.
func (t *Task) Keys() []string {
	t.mu.Lock()
	defer t.mu.Unlock()

	keys := slices.Collect(maps.Keys(t.written))
	keys = slices.AppendSeq(keys, maps.Keys(t.attempt.task.ValuesJson))
	keys = slices.AppendSeq(keys, maps.Keys(t.attempt.task.SecretsJson))
	slices.Sort(keys)

	return slices.DeleteFunc(slices.Compact(keys), func(key string) bool { return t.lookUp(key).text == "" })
}

// Set writes a value to the run's context, as part of the attempt's result. A key that has ever been
// secret stays secret.
func (t *Task) Set(key string, value any) error { return t.write(key, value, false) }

// SetSecret is like [Task.Set], but every view masks the value, wherever it appears.
func (t *Task) SetSecret(key string, value any) error { return t.write(key, value, true) }

// Delete removes a key from the run's context, as part of the attempt's result.
func (t *Task) Delete(key string) {
	t.mu.Lock()
	defer t.mu.Unlock()

	t.written[key] = contextWrite{secret: t.lookUp(key).secret}
}

func (t *Task) write(key string, value any, secret bool) error {
	text, err := encode(fmt.Sprintf("the context's %q", key), value, maxContextBytes)
	if err != nil {
		return err
	}

	t.mu.Lock()
	defer t.mu.Unlock()

	if secret = secret || t.lookUp(key).secret; secret {
		if err := t.attempt.notes.addSecret(text); err != nil {
			return err
		}
	}

	t.written[key] = contextWrite{text: text, secret: secret}
	return nil
}

func (t *Task) lookUp(key string) contextWrite {
	if write, ok := t.written[key]; ok {
		return write
	}

	snapshot := t.attempt.task
	if text, ok := snapshot.SecretsJson[key]; ok {
		return contextWrite{text: text, secret: true}
	}

	return contextWrite{text: snapshot.ValuesJson[key], secret: slices.Contains(snapshot.DeletedSecrets, key)}
}

// patch returns the handler's writes to the context. It contains only the keys that were written, since
// any other key could overwrite a parallel stage's write.
func (t *Task) patch() *pb.ContextPatch {
	t.mu.Lock()
	defer t.mu.Unlock()

	if len(t.written) == 0 {
		return nil
	}

	patch := &pb.ContextPatch{ValuesJson: map[string]string{}, SecretsJson: map[string]string{}}

	for key, write := range t.written {
		switch {
		case write.text == "":
			patch.Deleted = append(patch.Deleted, key)
		case write.secret:
			patch.SecretsJson[key] = write.text
		default:
			patch.ValuesJson[key] = write.text
		}
	}

	return patch
}
