"""Reads YAML as the JSON that it stands for, from libyaml's events, which carry their places."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml

from perdure._shared import limits
from perdure_server.cli.pipeline_file.errors import ParseError, ValuePath, repeated_key
from perdure_server.cli.pipeline_file.yaml_scalars import CORE_TAG, UNKNOWN_TAG, Unreadable, meaning

# The library's classes for events have no exact types.
Event = Any

# An input lies three deep: in its stage, in the list of stages, in the pipeline.
_DEEPEST = limits.PAYLOAD_DEPTH + 3
# Sizes are estimated here, so this leaves room. The exact limit is checked later.
_MOST_ALIASED = 3 * limits.PAYLOAD_BYTES
# What YAML forbids, and the three characters that libyaml would take for line breaks, as YAML 1.1 did.
_NEEDS_ESCAPE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u2028\u2029\ufffe\uffff]")
_TEXT_AS_COMMENT = re.compile(r"[ \t]+#[^\s#]")
_MERGE = "<<"

_FIXES = {
    "mapping values are not allowed": "check the indentation, and put text that holds ': ' in quotes",
    "cannot start any token": "put text that begins with it in quotes",
    "unknown escape character": "put text with backslashes in single quotes",
    "hexdecimal number": "put text with backslashes in single quotes",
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
        raise _syntax_flaw(error, text) from None


def locate(text: str, trail: ValuePath, is_in_key: bool) -> int:
    """For a value that comes from an alias or a merge, the place is where it is brought in."""
    events = _events(text)
    key = node = next((event for event in events if isinstance(event, yaml.NodeEvent)), None)
    if node is None:
        return 0

    for step in trail:
        member = _find_member(events, node, step)
        if member is None:
            return _offset(node)
        key, node = member
    return _offset(key if is_in_key else node)


class _Reader:
    def __init__(self, text: str) -> None:
        self._text = text
        self._events = _events(text)
        # None while the anchor's own value is being read.
        self._anchors: dict[str, _Anchored | None] = {}
        # About how much JSON has been read so far, with the aliases written out.
        self._size = 0
        # How much of that aliases have brought into each stage, value or secret.
        self._aliased: Counter[ValuePath] = Counter()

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

    def _value(self, event: Event, trail: ValuePath) -> Any:
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event, trail)
        if event.anchor is None:
            return self._content(event, trail)
        if _is_blank(event):
            raise ParseError(
                "'&' begins an anchor, which has no value; put text in quotes", trail, _offset(event)
            )

        self._anchors[event.anchor], size_before = None, self._size
        value = self._content(event, trail)
        self._anchors[event.anchor] = _Anchored(value, self._size - size_before)
        return value

    def _alias(self, event: Event, trail: ValuePath) -> Any:
        if event.anchor not in self._anchors:
            problem = "'*' begins an alias, but no such anchor comes before it; put text in quotes"
            raise ParseError(problem, trail, _offset(event))

        anchored = self._anchors[event.anchor]
        if anchored is None:
            raise ParseError(
                "the alias is inside its own anchor, so it would never end", trail, _offset(event)
            )

        self._size += anchored.size
        self._aliased[trail[:2]] += anchored.size
        if self._aliased[trail[:2]] > _MOST_ALIASED:
            problem = (
                f"aliases expand this far past a payload's limit of {limits.PAYLOAD_BYTES // limits.MIB} MiB"
            )
            raise ParseError(problem, trail[:3], _offset(event))
        if self._size > limits.REQUEST_BYTES:
            problem = (
                f"aliases expand the file past a request's limit of {limits.REQUEST_BYTES // limits.MIB} MiB"
            )
            raise ParseError(problem, offset=_offset(event))
        return anchored.value

    def _content(self, event: Event, trail: ValuePath) -> Any:
        if isinstance(event, yaml.ScalarEvent):
            self._size += len(event.value) + 3
            try:
                return meaning(event)
            except Unreadable as error:
                raise ParseError(str(error), trail, _offset(event)) from None

        is_list = isinstance(event, yaml.SequenceStartEvent)
        if event.tag not in (None, "!", CORE_TAG + ("seq" if is_list else "map")):
            raise ParseError(UNKNOWN_TAG, trail, _offset(event))
        if len(trail) >= _DEEPEST:
            raise ParseError(f"nested deeper than the limit of {limits.PAYLOAD_DEPTH}", trail, _offset(event))

        self._size += 3
        if is_list:
            return [self._value(item, (*trail, index)) for index, item in enumerate(_members(self._events))]
        return self._mapping(event, trail)

    def _mapping(self, start: Event, trail: ValuePath) -> dict[str, Any]:
        entries: dict[str, Any] = {}
        merged = None
        for key_event in _members(self._events):
            key = self._key(key_event, trail)
            event = next(self._events)
            if _is_blank(event):
                self._refuse_lost_text(start, key_event, event, trail)

            is_merge = key == _MERGE and _is_bare(key_event)
            if merged is not None if is_merge else key in entries:
                raise repeated_key((*trail, key), _offset(key_event))
            if is_merge:
                merged = self._merged(event, (*trail, key))
            else:
                entries[key] = self._value(event, (*trail, key))
        return entries if merged is None else merged | entries

    def _key(self, event: Event, trail: ValuePath) -> str:
        key = self._value(event, trail)
        if not isinstance(key, str):
            fix = (
                "put text that begins with '{' or '[' in quotes"
                if isinstance(key, dict | list)
                else "put it in quotes"
            )
            raise ParseError(f"a key must be a string; {fix}", trail, _offset(event))
        return key

    def _refuse_lost_text(self, mapping: Event, key: Event, blank: Event, trail: ValuePath) -> None:
        """In `{note: Hello, world}`, `{id:42}` and `colour: #fff`, YAML sees a key whose value is null."""
        if mapping.flow_style and ":" not in self._text[key.end_mark.index : _offset(blank)]:
            problem = (
                "read as a key with no value; put a space after ':', or text with commas or braces in quotes"
            )
            raise ParseError(problem, trail, _offset(key))
        if comment := _TEXT_AS_COMMENT.match(self._text, _offset(blank)):
            problem = "'#' begins a comment, which leaves no value; put text in quotes, or write null"
            raise ParseError(problem, trail, comment.end() - 2)

    def _merged(self, event: Event, trail: ValuePath) -> dict[str, Any]:
        given = self._value(event, trail)
        merged: dict[str, Any] = {}
        for source in given if isinstance(given, list) else [given]:
            if not isinstance(source, dict):
                raise ParseError("only mappings can be merged, as in '<<: *defaults'", trail, _offset(event))
            for key, value in source.items():
                merged.setdefault(key, value)
        return merged


def _events(text: str) -> Iterator[Event]:
    events: Iterator[Event] = yaml.parse(text, yaml.CBaseLoader)
    return events


def _members(events: Iterator[Event]) -> Iterator[Event]:
    """The first event of each item or key of an open collection. The caller reads the rest of each."""
    while not isinstance(event := next(events), yaml.CollectionEndEvent):
        yield event


def _find_member(events: Iterator[Event], node: Event, step: str | int) -> tuple[Event, Event] | None:
    if not isinstance(node, yaml.CollectionStartEvent):
        return None

    is_list = isinstance(node, yaml.SequenceStartEvent)
    for index, first in enumerate(_members(events)):
        value = first if is_list else next(events)
        if step == (index if is_list else getattr(first, "value", None)):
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
    return isinstance(event, yaml.ScalarEvent) and not event.style and event.tag is None


def _is_blank(event: Event) -> bool:
    return _is_bare(event) and not event.value


def _syntax_flaw(error: yaml.MarkedYAMLError, text: str) -> ParseError:
    """libyaml's own messages are fixed phrases, with nothing of the text in them."""
    offset = error.problem_mark.index if error.problem_mark else 0
    if text.startswith("\t", offset):
        return ParseError("not valid YAML: a tab can't indent; use spaces", offset=offset)

    problem = f"not valid YAML: {error.problem}"
    if error.context_mark and error.problem_mark and error.context_mark.line != error.problem_mark.line:
        problem += f", {error.context} that begins on line {error.context_mark.line + 1}"
    fixes = [fix for phrase, fix in _FIXES.items() if phrase in problem]
    return ParseError("; ".join([problem, *fixes]), offset=offset)
