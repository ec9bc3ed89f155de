"""Parses a YAML file into the values that the equivalent JSON would give.

This module builds the values from libyaml's stream of events instead of using a PyYAML loader. That lets it apply
YAML 1.2's rules, give the position of each mistake, and refuse aliases that would expand to a huge size.
"""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml

from perdure._shared import limits
from perdure_server.cli.pipeline_file.errors import ParseError, ValuePath, repeated_key
from perdure_server.cli.pipeline_file.yaml_events import Event, events_of
from perdure_server.cli.pipeline_file.yaml_scalars import CORE_TAG, UNKNOWN_TAG, InvalidScalar, scalar_value

# A stage's input is already three levels deep in the file: the pipeline, the list of stages, and the stage.
_MAX_DEPTH = limits.PAYLOAD_DEPTH + 3
# The most bytes that aliases may add to one stage, value or secret. The parser only estimates sizes, so it allows
# three times a payload's limit. The exact limit is checked later.
_MAX_ALIASED_BYTES = 3 * limits.PAYLOAD_BYTES
# The characters that YAML forbids, plus U+0085, U+2028 and U+2029, which libyaml would treat as line breaks.
_NEEDS_ESCAPE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u2028\u2029\ufffe\uffff]")
_TEXT_AS_COMMENT = re.compile(r"[ \t]+#[^\s#]")
_MERGE = "<<"
# The keys that take both strings and numbers. Anywhere else, the schema says which of the two is meant.
_FREE_FORM_KEYS = frozenset({"input", "values", "secrets", "equals", "message"})

# Advice that is added to a syntax error, by a phrase in libyaml's message.
_FIXES = {
    "mapping values are not allowed": "check the indentation, and put text that holds ': ' in quotes",
    "cannot start any token": "put text that begins with it in quotes",
    "unknown escape character": "put text with backslashes in single quotes",
    "hexdecimal number": "put text with backslashes in single quotes",
    "invalid Unicode character": "an escape must be a whole character, or both halves of a surrogate pair",
    "found unexpected ':'": "put text that ends with ':' in quotes",
    "did not find expected key": "check the indentation and the quotes",
    "did not find expected '-'": "check the indentation",
    "incompatible YAML document": "only YAML 1.2 is read",
}


class _Anchored(NamedTuple):
    value: Any
    size: int


def parse(text: str) -> Any:
    if found := _NEEDS_ESCAPE.search(text):
        problem = 'a control character must be an escape in double quotes, as in "\\u001b"'
        raise ParseError(problem, offset=found.start())

    try:
        return _Reader(text).document()
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text) from None


def locate(text: str, path: ValuePath, is_in_key: bool) -> int:
    """Return the offset in the text of the value at `path`, or of its key.

    For a value that comes from an alias, this is the offset of the alias. For a value that comes from a merge, it is
    the offset of the mapping that has the merge.
    """
    events = events_of(text)
    key = node = next((event for event in events if isinstance(event, yaml.NodeEvent)), None)
    if node is None:
        return 0

    for part in path:
        member = _find_member(events, node, part)
        if member is None:
            return _offset(node)
        key, node = member
    return _offset(key if is_in_key else node)


class _Reader:
    def __init__(self, text: str) -> None:
        self._text = text
        self._events = events_of(text)
        # The anchors seen so far, by name. An entry is None while that anchor's own value is being read.
        self._anchors: dict[str, _Anchored | None] = {}
        # The approximate size in bytes, as JSON, of everything read so far, with aliases expanded.
        self._size = 0
        # How many bytes aliases have added to each stage, value or secret, by the first two parts of its path.
        self._aliased_bytes: Counter[ValuePath] = Counter()

    def document(self) -> Any:
        document = None
        for event in self._events:
            if not isinstance(event, yaml.DocumentStartEvent):
                continue
            if event.version not in (None, (1, 2)):
                problem = "only YAML 1.2 is read, where yes and no are strings; remove this %YAML line"
                raise ParseError(problem, offset=_offset(event))

            first = next(self._events)
            if document is None:
                document = self._value(first, ())
            elif not _is_blank(first):
                raise ParseError(
                    "a second document begins here; give it a file of its own", offset=_offset(event)
                )
        return document

    def _value(self, event: Event, path: ValuePath) -> Any:
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event, path)
        if event.anchor is None:
            return self._content(event, path)
        if _is_blank(event):
            raise ParseError(
                "'&' begins an anchor, which has no value; put text in quotes", path, _offset(event)
            )

        self._anchors[event.anchor], size_before = None, self._size
        value = self._content(event, path)
        self._anchors[event.anchor] = _Anchored(value, self._size - size_before)
        return value

    def _alias(self, event: Event, path: ValuePath) -> Any:
        if event.anchor not in self._anchors:
            problem = "'*' begins an alias, but no such anchor comes before it; put text in quotes"
            raise ParseError(problem, path, _offset(event))

        anchored = self._anchors[event.anchor]
        if anchored is None:
            raise ParseError(
                "the alias is inside its own anchor, so it would never end", path, _offset(event)
            )

        self._size += anchored.size
        self._aliased_bytes[path[:2]] += anchored.size
        if self._aliased_bytes[path[:2]] > _MAX_ALIASED_BYTES:
            problem = (
                f"aliases expand this far past a payload's limit of {limits.PAYLOAD_BYTES // limits.MIB} MiB"
            )
            raise ParseError(problem, path[:3], _offset(event))
        if self._size > limits.REQUEST_BYTES:
            problem = (
                f"aliases expand the file past a request's limit of {limits.REQUEST_BYTES // limits.MIB} MiB"
            )
            raise ParseError(problem, offset=_offset(event))
        return anchored.value

    def _content(self, event: Event, path: ValuePath) -> Any:
        if isinstance(event, yaml.ScalarEvent):
            self._size += len(event.value) + 3
            try:
                return scalar_value(event, may_be_text=not _FREE_FORM_KEYS.isdisjoint(path))
            except InvalidScalar as error:
                raise ParseError(str(error), path, _offset(event)) from None

        is_list = isinstance(event, yaml.SequenceStartEvent)
        if event.tag not in (None, "!", CORE_TAG + ("seq" if is_list else "map")):
            raise ParseError(UNKNOWN_TAG, path, _offset(event))
        if len(path) >= _MAX_DEPTH:
            raise ParseError(f"nested deeper than the limit of {limits.PAYLOAD_DEPTH}", path, _offset(event))

        self._size += 3
        if is_list:
            return [self._value(item, (*path, index)) for index, item in enumerate(_members(self._events))]
        return self._mapping(event, path)

    def _mapping(self, start: Event, path: ValuePath) -> dict[str, Any]:
        entries: dict[str, Any] = {}
        merged = None
        for key_event in _members(self._events):
            key = self._key(key_event, path)
            event = next(self._events)
            if _is_blank(event):
                self._refuse_lost_text(start, key_event, event, path)

            is_merge = key == _MERGE and _is_bare(key_event)
            is_repeated = (merged is not None) if is_merge else (key in entries)
            if is_repeated:
                raise repeated_key((*path, key), _offset(key_event))
            if is_merge:
                merged = self._merged(event, (*path, key))
            else:
                entries[key] = self._value(event, (*path, key))
        return entries if merged is None else merged | entries

    def _key(self, event: Event, path: ValuePath) -> str:
        key = self._value(event, path)
        if not isinstance(key, str):
            fix = (
                "put text that begins with '{' or '[' in quotes"
                if isinstance(key, dict | list)
                else "put it in quotes"
            )
            raise ParseError(f"a key must be a string; {fix}", path, _offset(event))
        return key

    def _refuse_lost_text(self, mapping: Event, key: Event, blank: Event, path: ValuePath) -> None:
        """Raise `ParseError` if a key has no value only because YAML misread the author's text.

        That happens in `{note: Hello, world}`, `{id:42}` and `colour: #fff`.
        """
        if mapping.flow_style and ":" not in self._text[key.end_mark.index : _offset(blank)]:
            problem = (
                "read as a key with no value; put a space after ':', or text with commas or braces in quotes"
            )
            raise ParseError(problem, path, _offset(key))
        if comment := _TEXT_AS_COMMENT.match(self._text, _offset(blank)):
            problem = "'#' begins a comment, which leaves no value; put text in quotes, or write null"
            raise ParseError(problem, path, comment.end() - 2)

    def _merged(self, event: Event, path: ValuePath) -> dict[str, Any]:
        given = self._value(event, path)
        merged: dict[str, Any] = {}
        for source in given if isinstance(given, list) else [given]:
            if not isinstance(source, dict):
                raise ParseError("only mappings can be merged, as in '<<: *defaults'", path, _offset(event))
            for key, value in source.items():
                merged.setdefault(key, value)
        return merged


def _members(events: Iterator[Event]) -> Iterator[Event]:
    """Yield the first event of each item of the current list, or of each key of the current mapping.

    The caller must consume the rest of that item, or the rest of that key and its value, before it asks for the next.
    """
    while not isinstance(event := next(events), yaml.CollectionEndEvent):
        yield event


def _find_member(events: Iterator[Event], node: Event, part: str | int) -> tuple[Event, Event] | None:
    """Advance to the key or index `part` of the collection `node`. Return the first events of its key and value."""
    if not isinstance(node, yaml.CollectionStartEvent):
        return None

    is_list = isinstance(node, yaml.SequenceStartEvent)
    for index, first in enumerate(_members(events)):
        value = first if is_list else next(events)
        if part == (index if is_list else getattr(first, "value", None)):
            return first, value
        _skip(events, value)
    return None


def _skip(events: Iterator[Event], node: Event) -> None:
    if isinstance(node, yaml.CollectionStartEvent):
        for member in _members(events):
            _skip(events, member)


def _offset(event: Event) -> int:
    offset: int = event.start_mark.index
    return offset


def _is_bare(event: Event) -> bool:
    """Whether the event is a scalar that has no quotes, block style or tag."""
    return isinstance(event, yaml.ScalarEvent) and not event.style and event.tag is None


def _is_blank(event: Event) -> bool:
    return _is_bare(event) and not event.value


def _syntax_error(error: yaml.MarkedYAMLError, text: str) -> ParseError:
    """Reword a libyaml error. Its messages are fixed phrases that never quote the file, so they can't leak a secret."""
    offset = error.problem_mark.index if error.problem_mark else 0
    if text.startswith("\t", offset):
        return ParseError("not valid YAML: a tab can't indent; use spaces", offset=offset)

    problem = f"not valid YAML: {error.problem}"
    if error.context_mark and error.problem_mark and error.context_mark.line != error.problem_mark.line:
        problem += f", {error.context} that begins on line {error.context_mark.line + 1}"
    fixes = [fix for phrase, fix in _FIXES.items() if phrase in problem]
    return ParseError("; ".join([problem, *fixes]), offset=offset)
