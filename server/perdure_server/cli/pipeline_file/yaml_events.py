r"""Gives libyaml's events for a text, including the YAML 1.2 that libyaml itself refuses.

libyaml is fast enough for the largest pipeline, but it has the syntax of YAML 1.1. It refuses `{ip: ::1}`,
`{q: ?page=2}`, `{approval:}`, `&base.retry`, `"\ud83d\ude00"`, and tabs that do not indent anything.

This module patches each such spot with harmless text of the same length, so that every position stays right, and puts
the real names and values back into the events. The same characters may also be ordinary text inside a string. To
tell which is which, libyaml first scans the text with every spot patched, and only the patches that prove to be needed
are kept.
"""

import json
import re
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import yaml

# PyYAML's type stubs do not give precise types to the attributes of its events and tokens.
Event = Any
_Token = Any

# This matches an escaped backslash too, so that its second half is never taken for the start of an escape.
_PAIR = re.compile(r"\\\\|(?P<pair>\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})")
_NAME_CHARACTER = r"""[^\s,\[\]{}"'\\:]"""
_SPOT = re.compile(
    # The first test only saves time. It lets the search pass over most characters at once.
    r"""(?=[\\&*?:\t"'])(?:"""
    + _PAIR.pattern
    # An anchor or an alias whose name has more than ASCII letters, digits, '_' and '-'.
    + rf"|(?<![^\s,\[{{])(?P<name>[&*](?![0-9A-Za-z_-]++:?(?![^\s,\[\]{{}}]))(?::*+{_NAME_CHARACTER})++)"
    # In `{"id" :42}`, the colon belongs to the key before it. Matching it here keeps it from being patched.
    + r"""|["']\s++:"""
    # A '?' or a ':' that begins a word.
    + r"|(?<![^\s,\[{])(?P<first>[?:])(?=[^\s,\[\]{}])"
    # A ':' that has no space and no value after it.
    + r"""|(?<![\s:"'\]}])(?P<colon>:)(?=[,}])"""
    # Tabs after a dash, before a comment, or at the end of a line.
    + r"|(?P<tabs>(?<=-)\t[ \t]*+|(?<!\t)\t++(?= *+(?![^\t#\r\n])))"
    + ")"
)
# libyaml's time grows with the square of the depth. A file this deep is refused by the parser in any case.
_MAX_SCANNED_DEPTH = 500


class _Patch(NamedTuple):
    kind: str
    start: int
    text: str

    @property
    def end(self) -> int:
        return self.start + len(self.text)


def events_of(text: str) -> Iterator[Event]:
    """Return the text's events. Raises `yaml.MarkedYAMLError` for a mistake in its syntax."""
    patches = list(_possible_patches(text))
    if not patches:
        return _parse(text)

    repairs = _Repairs(text)
    patched = _apply(patches, text)
    try:
        repairs.find(deque(patches), yaml.scan(patched, yaml.CBaseLoader))
    except yaml.MarkedYAMLError:
        # The parser may find an earlier mistake than the scanner did, and the earliest is the likeliest cause.
        deque(_parse(patched), maxlen=0)
        raise
    return map(repairs.restore, _parse(_apply(repairs.patches, text)))


class _Repairs:
    """The patches that a text needs, and the names and values that they hide."""

    def __init__(self, text: str) -> None:
        self._text = text
        self.patches: list[_Patch] = []
        # The names of anchors and aliases, by the offset at which their node starts.
        self._names: dict[int, str] = {}
        # The first characters of unquoted scalars, and the values of quoted ones, by the offset at which they end.
        self._firsts: dict[int, str] = {}
        self._values: dict[int, str] = {}

    def find(self, patches: deque[_Patch], tokens: Iterable[_Token]) -> None:
        """Decide on each patch by the token that it falls in."""
        brackets: list[_Token] = []
        previous = None
        for token in tokens:
            while patches and patches[0].start < token.end_mark.index:
                is_in_mapping = bool(brackets) and isinstance(brackets[-1], yaml.FlowMappingStartToken)
                self._decide(patches.popleft(), token, previous, is_in_mapping)

            if isinstance(token, yaml.FlowMappingStartToken | yaml.FlowSequenceStartToken):
                brackets.append(token)
            elif isinstance(token, yaml.FlowMappingEndToken | yaml.FlowSequenceEndToken):
                del brackets[-1:]
            if not patches or len(brackets) > _MAX_SCANNED_DEPTH:
                return
            previous = token

    def restore(self, event: Event) -> Event:
        if getattr(event, "anchor", None):
            event.anchor = self._names.get(event.start_mark.index, event.anchor)
        if getattr(event, "value", None):
            if first := self._firsts.get(event.end_mark.index):
                event.value = first + event.value[1:]
            event.value = self._values.get(event.end_mark.index, event.value)
        return event

    def _decide(self, patch: _Patch, token: _Token, previous: _Token, is_in_mapping: bool) -> None:
        start, end = token.start_mark.index, token.end_mark.index
        is_scalar = isinstance(token, yaml.ScalarToken)
        is_plain = is_scalar and token.plain

        if patch.kind == "tabs" and patch.start < start:
            self.patches.append(patch)
        elif patch.kind == "name" and patch.start == start:
            self.patches.append(patch)
            node = previous if isinstance(previous, yaml.TagToken) else token
            self._names[node.start_mark.index] = self._text[start + 1 : patch.end]
        elif patch.kind == "first" and is_plain and patch.start == start:
            self.patches.append(patch)
            self._firsts[end] = self._text[start]
        elif patch.kind == "colon" and is_plain and patch.end == end:
            if is_in_mapping and isinstance(previous, yaml.FlowMappingStartToken | yaml.FlowEntryToken):
                self.patches.append(patch._replace(text=" "))
                if end in self._firsts:
                    self._firsts[patch.start] = self._firsts.pop(end)
        elif patch.kind == "pair" and is_scalar and token.style == '"' and patch.start > start:
            self.patches.append(patch)
            if end not in self._values:
                joined = _PAIR.sub(_joined, self._text[start:end])
                self._values[end] = yaml.load(joined, yaml.CBaseLoader)


def _possible_patches(text: str) -> Iterator[_Patch]:
    for spot in _SPOT.finditer(text):
        if spot.lastgroup == "tabs":
            yield _Patch("tabs", spot.start(), " " * len(spot[0]))
        elif spot.lastgroup == "name":
            yield _Patch("name", spot.start(), spot[0][0].ljust(len(spot[0]), "_"))
        elif spot.lastgroup:
            yield _Patch(spot.lastgroup, spot.start(), "_" * len(spot[0]))


def _apply(patches: Iterable[_Patch], text: str) -> str:
    parts, done = [], 0
    for patch in patches:
        parts += [text[done : patch.start], patch.text]
        done = patch.end
    return "".join([*parts, text[done:]])


def _joined(found: re.Match[str]) -> str:
    """Rewrite a surrogate pair as the one escape that libyaml accepts for its character."""
    if not found["pair"]:
        return found[0]
    character = json.loads(f'"{found[0]}"')
    return f"\\U{ord(character):08x}"


def _parse(text: str) -> Iterator[Event]:
    events: Iterator[Event] = yaml.parse(text, yaml.CBaseLoader)
    return events
