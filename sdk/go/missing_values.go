package perdure

import (
	"cmp"
	"encoding"
	"encoding/json"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"sync"
)

// missingValue is a place where the JSON has no value, and where encoding/json would silently leave a
// zero.
type missingValue struct {
	path    []string
	problem string
}

func (g *missingValue) under(name string) *missingValue {
	g.path = slices.Insert(g.path, 0, name)
	return g
}

// findMissing returns the first missing value, or nil. The argument value is JSON that was decoded into
// an interface, and that encoding/json has already accepted for the target type.
func findMissing(value any, target reflect.Type) *missingValue {
	if value == nil {
		if canBeNull(target) {
			return nil
		}
		return &missingValue{problem: fmt.Sprintf("expected %s, got null; use a pointer to allow null", target)}
	}

	for target.Kind() == reflect.Pointer {
		target = target.Elem()
	}
	if decodesItself(target) {
		return nil
	}

	items, isList := value.([]any)
	object, _ := value.(map[string]any)

	switch kind := target.Kind(); {
	case kind == reflect.Struct:
		return findMissingInStruct(object, target)

	case kind == reflect.Array && len(items) != target.Len():
		return &missingValue{problem: fmt.Sprintf("expected %d items, got %d", target.Len(), len(items))}

	case isList && kind != reflect.Interface:
		for index, item := range items {
			if found := findMissing(item, target.Elem()); found != nil {
				return found.under(strconv.Itoa(index))
			}
		}

	case kind == reflect.Map:
		for _, key := range slices.Sorted(maps.Keys(object)) {
			if found := findMissing(object[key], target.Elem()); found != nil {
				return found.under(key)
			}
		}
	}

	return nil
}

func findMissingInStruct(object map[string]any, target reflect.Type) *missingValue {
	fields := fieldsOf(target)

	for _, f := range fields {
		value, isPresent := f.valueIn(object)

		switch {
		case value == nil && f.optional:
		case isPresent:
			if found := findMissing(value, f.target); found != nil {
				return found.under(f.name)
			}
		case f.group == nil || slices.ContainsFunc(fields, func(other field) bool { return other.fills(f.group, object) }):
			return &missingValue{[]string{f.name}, "the field is missing; to make it optional, use a pointer or the tag option omitzero"}
		}
	}

	return nil
}

// canBeNull tells whether the type can represent null, which is so if its zero value encodes as null.
func canBeNull(target reflect.Type) bool {
	switch target.Kind() {
	case reflect.Pointer, reflect.Interface, reflect.Map, reflect.Slice:
		return true
	}

	zero, _ := json.Marshal(reflect.New(target).Interface())
	return string(zero) == "null" || target == reflect.TypeFor[struct{}]()
}

func decodesItself(target reflect.Type) bool {
	pointer := reflect.PointerTo(target)
	return pointer.Implements(reflect.TypeFor[json.Unmarshaler]()) || pointer.Implements(reflect.TypeFor[encoding.TextUnmarshaler]())
}

// field is a struct's field as encoding/json sees it, which may be promoted from an embedded struct.
type field struct {
	name     string
	target   reflect.Type
	optional bool
	tagged   bool

	// embedders are the embedded fields through which this field is promoted, outermost first.
	embedders []*reflect.StructField

	// group is the innermost optional field among the embedders, or nil. The fields of a group may be
	// absent from the JSON, but only all together.
	group *reflect.StructField
}

// valueIn finds the field's value in a JSON object. Like encoding/json, it ignores the case of keys.
func (f field) valueIn(object map[string]any) (value any, isPresent bool) {
	if value, isPresent = object[f.name]; isPresent {
		return value, true
	}

	for key, value := range object {
		if strings.EqualFold(key, f.name) {
			return value, true
		}
	}

	return nil, false
}

// fills tells whether this field belongs to the group and is present in the object, in which case the
// group's other fields are required too.
func (f field) fills(group *reflect.StructField, object map[string]any) bool {
	_, isPresent := f.valueIn(object)
	return isPresent && slices.Contains(f.embedders, group)
}

// hides tells whether encoding/json prefers this field to another of the same name. If each of two
// fields hides the other, neither is read.
func (f field) hides(other field) bool {
	if f.name != other.name || len(f.embedders) > len(other.embedders) {
		return false
	}

	return len(f.embedders) < len(other.embedders) || f.tagged || !other.tagged
}

var fieldsByType sync.Map

// fieldsOf lists the fields of a struct that encoding/json fills.
func fieldsOf(target reflect.Type) []field {
	if known, ok := fieldsByType.Load(target); ok {
		return known.([]field)
	}

	var visible []field

	all := declaredFields(target, field{})
	for index, f := range all {
		others := slices.Concat(all[:index], all[index+1:])
		if !slices.ContainsFunc(others, func(other field) bool { return other.hides(f) }) {
			visible = append(visible, f)
		}
	}

	fieldsByType.Store(target, visible)
	return visible
}

// declaredFields lists a struct's own fields and those of the structs that it embeds. outer carries the
// embedders and the group through which the struct itself was reached, and every listed field inherits
// those.
func declaredFields(target reflect.Type, outer field) (fields []field) {
	for declared := range target.Fields() {
		tag := declared.Tag.Get("json")
		options := strings.Split(tag, ",")
		name, options := options[0], options[1:]

		inner, isPointer := declared.Type, declared.Type.Kind() == reflect.Pointer
		if isPointer {
			inner = inner.Elem()
		}

		isEmbedded := declared.Anonymous && inner.Kind() == reflect.Struct
		isOptional := isPointer || slices.Contains(options, "omitempty") || slices.Contains(options, "omitzero")
		isCycle := slices.ContainsFunc(outer.embedders, func(each *reflect.StructField) bool { return each.Type == declared.Type })

		f := outer

		switch {
		case tag == "-", !declared.IsExported() && !isEmbedded:
		case !isEmbedded || name != "":
			f.name, f.target, f.optional, f.tagged = cmp.Or(name, declared.Name), declared.Type, isOptional, name != ""
			fields = append(fields, f)
		case !isCycle:
			f.embedders = append(slices.Clip(f.embedders), &declared)
			if isOptional {
				f.group = &declared
			}
			fields = append(fields, declaredFields(inner, f)...)
		}
	}

	return fields
}
