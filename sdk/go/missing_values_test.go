package perdure_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"perdure"
)

type charge struct {
	Cents int `json:"cents"`
}

type Address struct {
	Street string `json:"street"`
	Town   string `json:"town"`
}

type Chain struct {
	*Chain
	Link int
}

type otherCharge struct{ Cents, Tip int }

type thirdCharge struct{ Tip int }

// maybe is a struct that can represent null, as an optional type does.
type maybe struct{ Text *string }

func (m maybe) MarshalJSON() ([]byte, error) { return json.Marshal(m.Text) }

func (m *maybe) UnmarshalJSON(data []byte) error { return json.Unmarshal(data, &m.Text) }

func TestATypedReadRefusesWhatWouldBecomeAZero(t *testing.T) {
	r := newRig(t)
	perdure.Handle(r.worker, "verbatim", echo[json.RawMessage])
	r.serve()

	type optional struct {
		Pointer *charge
		Empty   int    `json:"empty,omitempty"`
		Zero    charge `json:",omitzero"`
		Skipped int    `json:"-"`
		private int
	}
	type lists struct {
		Items []charge
		ByKey map[string]*charge
	}
	type embedding struct {
		charge
		*Address
	}
	type named struct {
		Address `json:"to"`
	}
	type hiding struct {
		otherCharge
		thirdCharge
		Cents *int
	}
	type special struct {
		At   time.Time
		Note maybe
	}

	for _, c := range []struct {
		into          any
		text, refusal string
	}{
		{&charge{}, `{"cents": 0, "unknown": null}`, ""},
		{&charge{}, `{"CENTS": 5}`, ""},
		{&charge{}, `{"amount": 5}`, `"cents": the field is missing`},
		{&charge{}, `{"cents": null}`, `"cents": expected int, got null`},
		{new(int), `null`, "expected int, got null"},
		{new(*charge), `null`, ""},
		{new(*charge), `{}`, `"cents"`},
		{&struct{}{}, `null`, ""},
		{new(any), `[null, {"a": null}]`, ""},
		{&optional{private: 1}, `{}`, ""},
		{&optional{}, `{"Pointer": null, "empty": null, "Zero": null}`, ""},
		{&optional{}, `{"Pointer": {}}`, `"Pointer.cents"`},
		{&optional{}, `{"Zero": {}}`, `"Zero.cents"`},
		{&lists{}, `{"Items": null, "ByKey": {"a": null}}`, ""},
		{&lists{}, `{"ByKey": {}}`, `"Items": the field is missing`},
		{&lists{}, `{"Items": [{"cents": 1}, {}], "ByKey": {}}`, `"Items.1.cents"`},
		{&lists{}, `{"Items": [], "ByKey": {"a": {}}}`, `"ByKey.a.cents"`},
		{new([]int), `[1, null]`, `"1": expected int, got null`},
		{new(map[string]string), `{"a": null}`, `"a": expected string, got null`},
		{new([3]int), `[1, 2]`, "expected 3 items, got 2"},
		{new([]byte), `"AQI="`, ""},
		{&embedding{}, `{"cents": 1}`, ""},
		{&embedding{}, `{"street": "a", "town": "b"}`, `"cents"`},
		{&embedding{}, `{"cents": 1, "street": "a"}`, `"town"`},
		{&named{}, `{"to": {"street": "a"}}`, `"to.town"`},
		{&hiding{}, `{}`, ""},
		{&Chain{}, `{"Link": 1}`, ""},
		{&special{}, `{"At": "2030-01-01T00:00:00Z", "Note": null}`, ""},
		{&special{}, `{"At": null, "Note": "a"}`, `"At": expected time.Time, got null`},
	} {
		err := r.start("verbatim", json.RawMessage(c.text)).Result(r.ctx, c.into)
		failure, _ := errors.AsType[*perdure.Failure](err)

		isRefused := failure != nil && failure.Code == perdure.CodeValidation && strings.Contains(failure.Message, c.refusal)
		if c.refusal == "" && err != nil || c.refusal != "" && !isRefused {
			t.Errorf("%s into %T: got %v, want %q", c.text, c.into, err, c.refusal)
		}
	}
}

func TestEveryReadInAHandlerNeedsItsFields(t *testing.T) {
	r := newRig(t)
	empty := map[string]int{}

	perdure.Handle(r.worker, "charges", echo[charge])
	perdure.Handle(r.worker, "gives-empty", echo[map[string]int])
	perdure.Handle(r.worker, "reads-charges", func(_ context.Context, task *perdure.Task, _ struct{}) (string, error) {
		if err := errors.Join(task.Set("charge", empty), task.SaveProgress(empty)); err != nil {
			return "", err
		}

		_, value := task.Get("charge", &charge{})
		_, output := task.Output("first", &charge{})
		_, progress := task.Progress(&charge{})
		return fmt.Sprint(value, output, progress), nil
	})
	r.serve()

	r.failure(r.start("charges", empty), perdure.CodeValidation, `the input does not fit at the field "cents"`)

	run := r.startStages(perdure.Stage{Name: "first", Handler: "gives-empty", Input: empty}, perdure.Stage{Name: "second", Handler: "reads-charges"})
	equal(t, strings.Count(result[string](r, run), `"cents": the field is missing`), 3)
}
