package perdure

import (
	"encoding/json"
	"errors"
	"fmt"
	"iter"
	"reflect"
	"strconv"
	"strings"
	"unicode/utf8"
)

// encode returns a value's JSON. Its error is a *Failure, whose message uses the parameter what, such
// as "the input", to name the value.
func encode(what string, value any, limit int) (string, error) {
	var buffer strings.Builder

	encoder := json.NewEncoder(&buffer)
	encoder.SetEscapeHTML(false)

	if err := encoder.Encode(value); err != nil {
		return "", Failf(CodeValidation, "%s can't be encoded%s: %w", what, atField(unencodableField(value)), err)
	}

	// Invalid UTF-8 can show in two ways. encoding/json copies a json.RawMessage unchanged, and in a
	// string it replaces each invalid byte with the escape \ufffd.
	text := strings.TrimSuffix(buffer.String(), "\n")
	if !utf8.ValidString(text) || strings.Contains(text, `\ufffd`) && holdsBadText(reflect.ValueOf(value), 0) {
		return "", Failf(CodeValidation, "%s holds a string that is not valid UTF-8; use []byte for binary data", what)
	}

	if len(text) > limit {
		failure := tooLarge(what, len(text), limit)
		if limit == maxPayloadBytes {
			failure.Message += "; send large data as a Blob"
		}
		return "", failure
	}

	return text, nil
}

func holdsBadText(value reflect.Value, depth int) bool {
	const deepest = 100 // The server refuses what is nested deeper.

	for value.Kind() == reflect.Interface || value.Kind() == reflect.Pointer {
		value = value.Elem()
	}
	if value.Kind() == reflect.String {
		return !utf8.ValidString(value.String())
	}

	for name, part := range partsOf(value) {
		if !utf8.ValidString(name) || depth < deepest && holdsBadText(part, depth+1) {
			return true
		}
	}

	return false
}

// encodeOptional is like encode, but returns an empty string for nil.
func encodeOptional(what string, value any) (string, error) {
	if value == nil {
		return "", nil
	}

	return encode(what, value, maxPayloadBytes)
}

// decode reads JSON, treating empty text as null. Its error is a *Failure, whose message uses the
// parameter what, such as "the input", to name the value.
func decode(what, text string, into any) error {
	if text == "" {
		text = "null"
	}

	err := unmarshal(text, into)
	if err == nil {
		return refuseMissingValues(what, text, reflect.TypeOf(into).Elem())
	}

	if mismatch, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		return Failf(CodeValidation, "%s does not fit%s: expected %s, got %s", what, atField(mismatch.Field), mismatch.Type, mismatch.Value)
	}

	return Failf(CodeValidation, "%s does not fit%s: %w", what, atField(undecodableField(text, into)), err)
}

func unmarshal(text string, into any) error {
	decoder := json.NewDecoder(strings.NewReader(text))
	decoder.UseNumber()

	return decoder.Decode(into)
}

// refuseMissingValues fails if the JSON lacks a value that the target type requires.
func refuseMissingValues(what, text string, target reflect.Type) error {
	if target.Kind() == reflect.Interface {
		return nil
	}

	var value any
	if err := unmarshal(text, &value); err != nil {
		return Failf(CodeValidation, "%s is not JSON: %w", what, err)
	}

	if found := findMissing(value, target); found != nil {
		return Failf(CodeValidation, "%s does not fit%s: %s", what, atField(strings.Join(found.path, ".")), found.problem)
	}

	return nil
}

func atField(path string) string {
	if path == "" {
		return ""
	}

	return fmt.Sprintf(" at the field %q", path)
}

// undecodableField finds the outermost field at fault, which encoding/json does not name when the
// error comes from a type's own UnmarshalJSON.
func undecodableField(text string, into any) string {
	target := reflect.TypeOf(into)

	var fields map[string]json.RawMessage
	if target == nil || target.Kind() != reflect.Pointer || json.Unmarshal([]byte(text), &fields) != nil {
		return ""
	}

	fits := func(object map[string]json.RawMessage) bool {
		data, _ := json.Marshal(object)
		return json.Unmarshal(data, reflect.New(target.Elem()).Interface()) == nil
	}

	if !fits(map[string]json.RawMessage{}) {
		return ""
	}

	for name, value := range fields {
		if !fits(map[string]json.RawMessage{name: value}) {
			return name
		}
	}

	return ""
}

// unencodableField returns the dotted path to the part of a value that encoding/json cannot encode,
// which that package's error does not name.
func unencodableField(value any) string {
	const deepest = 20 // A value may contain a cycle.

	var path []string

descend:
	for current := reflect.ValueOf(value); len(path) < deepest; {
		for name, part := range partsOf(current) {
			if !part.CanInterface() {
				continue
			}
			if _, err := json.Marshal(part.Interface()); err != nil {
				path, current = append(path, name), part
				continue descend
			}
		}
		break
	}

	return strings.Join(path, ".")
}

// partsOf yields the fields, entries or elements of a value, by their names in JSON.
func partsOf(value reflect.Value) iter.Seq2[string, reflect.Value] {
	if value.Kind() == reflect.Interface {
		value = value.Elem()
	}
	value = reflect.Indirect(value)

	return func(yield func(string, reflect.Value) bool) {
		switch value.Kind() {
		case reflect.Struct:
			for field, part := range value.Fields() {
				name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
				if name == "" {
					name = field.Name
				}
				// An embedded struct's fields are encoded even if its type is not exported.
				visible := field.IsExported() || field.Anonymous && reflect.Indirect(part).Kind() == reflect.Struct
				if visible && field.Tag.Get("json") != "-" && !yield(name, part) {
					return
				}
			}

		case reflect.Map:
			for key, part := range value.Seq2() {
				if !yield(fmt.Sprint(key), part) {
					return
				}
			}

		case reflect.Slice, reflect.Array:
			for index := range value.Len() {
				if !yield(strconv.Itoa(index), value.Index(index)) {
					return
				}
			}
		}
	}
}
