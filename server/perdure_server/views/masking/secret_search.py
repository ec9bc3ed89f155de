"""Finds any of many strings in a text, whole or cut short, at a cost that does not grow with their number."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import cached_property

from perdure._shared.truncation import CUT_MARKER

SHORTEST_SECRET = 4

# Other libraries mark their cuts with an ellipsis. Ordinary text has those too, so the piece must be longer.
_SHORTEST_BEFORE_ELLIPSIS = 8
_ELLIPSIS = re.compile(r"\.\.\.|…")
_ANY_MARKER = re.compile(rf"{re.escape(CUT_MARKER)}|{_ELLIPSIS.pattern}")
# A cut can fall inside an escape, whose remains then stand between the piece and the marker.
_UP_TO_CUT_MARKER = re.compile(rf".{{0,16}}?(?={re.escape(CUT_MARKER)})", re.DOTALL)
_UP_TO_ELLIPSIS = re.compile(rf"(?:[%&\\]\S{{0,8}}?)?(?={_ELLIPSIS.pattern})")
_FIRST_WINDOW = 64


class SecretSearch:
    def __init__(self, secrets: Collection[str]) -> None:
        """There must be at least one, and none may have fewer than `SHORTEST` characters."""
        self._secrets = secrets
        self._sorted = sorted(secrets)

        lengths = defaultdict(set)
        for secret in secrets:
            lengths[secret[:SHORTEST_SECRET]].add(len(secret))
        self._lengths = {prefix: sorted(found, reverse=True) for prefix, found in lengths.items()}

        columns = ("".join(sorted({prefix[at] for prefix in lengths})) for at in range(SHORTEST_SECRET))
        self._prefix_pattern = re.compile("".join(f"[{re.escape(column)}]" for column in columns))

    def spans(self, text: str) -> Iterator[tuple[int, int, str]]:
        """The start and end of each secret or piece of one, and which secret it is. They may overlap."""
        has_marker = _ANY_MARKER.search(text) is not None
        yield from self._match_from_start(text, has_marker)

        # A cut in the middle also leaves the secret's end, which is its beginning when read backwards.
        if has_marker and _ELLIPSIS.search(text):
            for start, end, secret in self._reversed._match_from_start(text[::-1], has_marker):
                if text[len(text) - end : len(text) - start] not in self._secrets:
                    yield len(text) - end, len(text) - start, secret[::-1]

    @cached_property
    def _reversed(self) -> "SecretSearch":
        return SecretSearch({secret[::-1] for secret in self._secrets})

    def _match_from_start(self, text: str, has_marker: bool) -> Iterator[tuple[int, int, str]]:
        found = self._prefix_pattern.search(text)
        while found:
            start = found.start()
            if lengths := self._lengths.get(found[0]):
                window = self._window(text, start, lengths[0])
                for length in lengths:
                    if length <= len(window) and window[:length] in self._secrets:
                        yield start, start + length, window[:length]
                if has_marker:
                    yield from self._match_truncated(text, start, window)
            found = self._prefix_pattern.search(text, start + 1)

    def _window(self, text: str, start: int, longest: int) -> str:
        """The text from `start` for as long as it could be a secret. A long secret costs only where it matches."""
        size = _FIRST_WINDOW
        while size < longest and start + size < len(text):
            window = text[start : start + size]
            if not any(secret.startswith(window) for secret in self._sorted_neighbours(window)):
                return window
            size *= 4
        return text[start : start + min(size, longest)]

    def _match_truncated(self, text: str, start: int, window: str) -> Iterator[tuple[int, int, str]]:
        length, secret = max(
            (_common_prefix_length(window, each), each) for each in self._sorted_neighbours(window)
        )
        if length == len(secret):
            return

        # The marker's first characters may happen to be the secret's next ones.
        for end in range(start + length, start + max(length - 3, SHORTEST_SECRET - 1), -1):
            rest = _UP_TO_CUT_MARKER.match(text, end)
            if rest is None and end - start >= _SHORTEST_BEFORE_ELLIPSIS:
                rest = _UP_TO_ELLIPSIS.match(text, end)
            if rest is not None:
                yield start, rest.end(), secret
                return

    def _sorted_neighbours(self, text: str) -> list[str]:
        """The secrets that have the longest beginning in common with the text are next to it in sorted order."""
        at = bisect_left(self._sorted, text)
        return self._sorted[max(at - 1, 0) : at + 1]


def _common_prefix_length(one: str, other: str) -> int:
    """How many characters the two have in common at their beginning."""
    return bisect_left(range(1, len(one) + 1), True, key=lambda length: not other.startswith(one[:length]))
